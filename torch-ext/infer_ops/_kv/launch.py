"""Launches the cache write."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.driver import stride, view
from .._runtime.sizes import ceil_div, power_of_two


def write(parts: list[tuple[Tensor, Tensor, float, Tensor | None]], slots: Tensor) -> None:
    """Each part is new tokens `[T, H, D]`, their cache `[pages, page size, H, D]`, and the two factors of a scale."""
    from .kernels.write import write_kv

    (tokens, heads, _), (pages, page_size) = parts[0][0].shape, parts[0][1].shape[:2]
    fp8 = driver.FP8_FORMATS.get(parts[0][1].dtype)
    arguments: list[Any] = []
    for new, cache, factor, scale in parts:
        driver.mark_written(cache)
        target = view(cache if fp8 is None else cache.view(torch.uint8))
        arguments += view(new), target, factor, scale, stride(scale, 0), new.shape[2], cache.stride(3)
    if len(parts) == 1:
        arguments += None, None, 1.0, None, 0, 0, 0
    head_block = min(power_of_two(heads), max(1, 2048 // power_of_two(max(part[0].shape[2] for part in parts))))
    programs = tokens * ceil_div(heads, head_block)
    driver.launch(
        write_kv, programs, slots.device, slots, pages * page_size, *arguments, heads, head_block, page_size, fp8
    )
