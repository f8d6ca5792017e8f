"""The records that describe a cache to a kernel. This module does not need Triton."""

from dataclasses import dataclass

from ..._runtime.kernels.specs import Constant


@dataclass(frozen=True)
class Fp8(Constant):
    """An 8-bit float format that a kernel reads or writes as plain bytes."""

    mantissa_bits: int
    bias: int
    largest: float
    unsigned_zero: bool = False  # 0x80 is NaN, not -0
