"""Cache writes in plain PyTorch."""

import torch
from torch import Tensor

from .call import Stream, WriteCall


def write(call: WriteCall) -> None:
    is_written = (call.slots >= 0) & (call.slots < call.k_cache.shape[:-2].numel())
    slots = call.slots[is_written].long()
    for stream in call.keys(), call.values():
        if stream is not None:
            _write(stream, is_written, slots)


def _write(stream: Stream, is_written: Tensor, slots: Tensor) -> None:
    new, cache, factor, scale = stream
    divisor = factor if scale is None else scale.float()[:, None]
    values = new[is_written].float() / divisor
    if cache.element_size() == 1:
        largest = torch.finfo(cache.dtype).max
        values = values.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)
        cache = cache.view(torch.uint8)
    page_size = cache.shape[1]
    cache[slots // page_size, slots % page_size] = values.to(cache.dtype)
