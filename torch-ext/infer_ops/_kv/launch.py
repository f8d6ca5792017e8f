"""Launches the cache write."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.driver import stride, view
from .._runtime.kernels.specs import View
from .._runtime.sizes import ceil_div, power_of_two
from .call import Stream, WriteCall
from .formats.fp8 import FP8_FORMATS

BLOCK_ELEMENTS = 2048

_NO_VALUES = {
    "v": None,
    "v_cache": None,
    "v_factor": 1.0,
    "v_scale": None,
    "v_scale_stride": 0,
    "V_DIM": 0,
    "V_STEP": 0,
}


def write(call: WriteCall) -> None:
    from .kernels.write import write_kv

    keys = call.keys()
    tokens, heads, k_dim = keys.new.shape
    pages, page_size = keys.cache.shape[:2]
    value_arguments = _value_arguments(call.values())
    widest = power_of_two(max(k_dim, value_arguments["V_DIM"]))
    head_block = min(power_of_two(heads), max(1, BLOCK_ELEMENTS // widest))
    driver.launch(
        write_kv,
        tokens * ceil_div(heads, head_block),
        call.slots.device,
        slots=call.slots,
        slot_count=pages * page_size,
        k=view(keys.new),
        k_cache=target(keys.cache),
        k_factor=keys.factor,
        k_scale=keys.scale,
        k_scale_stride=stride(keys.scale, 0),
        K_DIM=k_dim,
        K_STEP=keys.cache.stride(3),
        **value_arguments,
        HEADS=heads,
        HEAD_BLOCK=head_block,
        PAGE_SIZE=page_size,
        FORMAT=FP8_FORMATS.get(keys.cache.dtype),
    )


def _value_arguments(values: Stream | None) -> dict[str, Any]:
    if values is None:
        return _NO_VALUES
    return {
        "v": view(values.new),
        "v_cache": target(values.cache),
        "v_factor": values.factor,
        "v_scale": values.scale,
        "v_scale_stride": stride(values.scale, 0),
        "V_DIM": values.new.shape[2],
        "V_STEP": values.cache.stride(3),
    }


def target(cache: Tensor) -> View:
    """The cache, marked as written. The kernel encodes fp8 itself, and stores bytes."""
    driver.mark_written(cache)
    if cache.dtype in FP8_FORMATS:
        cache = cache.view(torch.uint8)
    return view(cache)
