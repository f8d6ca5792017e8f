"""Cache writes in plain PyTorch."""

import torch
from torch import Tensor


def write(parts: list[tuple[Tensor, Tensor, float, Tensor | None]], slots: Tensor) -> None:
    """Each part is new tokens `[T, H, D]`, their cache `[pages, page size, H, D]`, and the two factors of a scale."""
    pages, page_size = parts[0][1].shape[:2]
    valid = (slots >= 0) & (slots < pages * page_size)
    slots = slots[valid].long()
    for new, cache, factor, scale in parts:
        values = new[valid].float() / (factor if scale is None else scale.float()[:, None])
        if cache.element_size() == 1:
            largest = torch.finfo(cache.dtype).max
            values = values.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)
            cache = cache.view(torch.uint8)
        cache[slots // page_size, slots % page_size] = values.to(cache.dtype)
