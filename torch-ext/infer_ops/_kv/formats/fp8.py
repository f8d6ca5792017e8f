"""The 8-bit float formats that a cache may have."""

import math

import torch
from torch import Tensor

from ..._runtime.card import Card
from ..kernels.specs import Fp8
from .base import Heads, KVFormat, Scales
from .plain import PLAIN

STORED_DTYPE = torch.float8_e4m3fn
# Later tokens may be this many times larger than a layer's first before they saturate.
LEAST_HEADROOM = 8
MOST_HEADROOM = 1024  # with more, ordinary numbers would be subnormal

FP8_FORMATS = {
    torch.float8_e4m3fn: Fp8(mantissa_bits=3, bias=7, largest=448.0),
    torch.float8_e5m2: Fp8(mantissa_bits=2, bias=15, largest=57344.0),
    torch.float8_e4m3fnuz: Fp8(mantissa_bits=3, bias=8, largest=240.0, unsigned_zero=True),
}


def format_to_decode(dtype: torch.dtype, card: Card) -> Fp8 | None:
    """The format, if a kernel has to decode it from bytes. NVIDIA's cards from sm_89 on convert their two natively."""
    if card.arch >= 89 and dtype != torch.float8_e4m3fnuz:
        return None
    return FP8_FORMATS.get(dtype)


class Float8(KVFormat):
    """e4m3, with one scale for a layer's keys and one for its values."""

    name = "fp8"
    has_scales = True

    def allocate(self, pages: int, page_size: int, heads: Heads, device: torch.device) -> list[Tensor]:
        return PLAIN.allocate(pages, page_size, heads._replace(dtype=STORED_DTYPE), device)

    def choose_scales(self, k: Tensor, v: Tensor) -> Scales:
        return Scales(_scale(k), _scale(v))

    def encode(self, k: Tensor, v: Tensor, scales: Scales) -> list[Tensor]:
        largest = FP8_FORMATS[STORED_DTYPE].largest
        scaled = k.float() / scales.k, v.float() / scales.v
        return [each.clamp_(-largest, largest).to(STORED_DTYPE) for each in scaled]

    def decode(self, pages: list[Tensor], heads: Heads, scales: Scales) -> tuple[Tensor, Tensor]:
        k, v = pages
        return k.to(heads.dtype) * scales.k, v.to(heads.dtype) * scales.v


def _scale(first_tokens: Tensor) -> float:
    """1 where that leaves enough headroom, and not too much. A power of two changes no other rounding."""
    if first_tokens.numel() == 0:
        return 1.0
    largest = float(first_tokens.abs().nan_to_num(0, 0).max())
    if largest == 0:
        return 1.0
    tight = 2.0 ** math.ceil(math.log2(largest / FP8_FORMATS[STORED_DTYPE].largest))
    return min(max(1.0, tight * LEAST_HEADROOM), tight * MOST_HEADROOM)


FP8 = Float8()
