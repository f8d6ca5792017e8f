"""The 8-bit float formats that a cache may have."""

import torch

from ..._runtime.card import Card
from ..kernels.specs import Fp8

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
