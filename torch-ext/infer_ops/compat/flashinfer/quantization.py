"""Of FlashInfer's `quantization` module, the packing of masks."""

import torch
from torch import Tensor

from ..._runtime import checks as check
from .. import _places
from .jit.core import spec_generator

__all__ = ["packbits", "segment_packbits"]

gen_quantization_module = spec_generator("quantization")

_BITS = (torch.bool, torch.uint8)


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """Eight elements of a bool `x [n]` in each byte. With "little", the first is the lowest bit."""
    check.tensor("x", x, _BITS, dims=(1,))
    check.choice("bitorder", bitorder, ("big", "little"))
    bits = torch.cat([x != 0, x.new_zeros(-x.shape[0] % 8, dtype=torch.bool)]).view(-1, 8)
    shifts = torch.arange(8, dtype=torch.uint8, device=x.device)
    if bitorder == "big":
        shifts = 7 - shifts
    return (bits.to(torch.uint8) << shifts).sum(1, dtype=torch.uint8)


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """`packbits` of each segment that `indptr` bounds, and the running sum of their bytes. It waits for the device."""
    check.tensor("x", x, _BITS, dims=(1,))
    indptr = check.running_sum("indptr", indptr, x.device).clamp(0, x.shape[0])
    counts = indptr.diff().clamp_min(0)
    byte_bounds = torch.cat([indptr.new_zeros(1), ((counts + 7) // 8).cumsum(0, dtype=indptr.dtype)])
    segment, offset = _places.packed(8 * byte_bounds.long(), 8 * int(byte_bounds[-1]))
    bits = x[(indptr[segment] + offset).clamp_max(x.shape[0] - 1)] != 0
    return packbits(bits & (offset < counts[segment]), bitorder), byte_bounds
