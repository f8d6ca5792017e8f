"""Conversions between 8-bit floats and their bytes, for any card and any format."""

import triton
import triton.language as tl


@triton.jit
def decode(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Exactly, as fp16: the bits move into an fp16's fields, and a product corrects the exponent's bias."""
    code = byte.to(tl.uint16)
    bits = ((code & 0x80) << 8) | ((code & 0x7F) << (10 - FORMAT.mantissa_bits))
    value = bits.to(tl.uint16).to(tl.float16, bitcast=True)
    if FORMAT.bias != 15:
        is_nan = (code == 0x80) if FORMAT.unsigned_zero else ((code & 0x7F) == 0x7F)
        value = tl.where(is_nan, float("nan"), value * (1 << (15 - FORMAT.bias))).to(tl.float16)
    return value


@triton.jit
def encode(value: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From fp32, rounding to nearest even and saturating."""
    DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
    size = tl.minimum(tl.abs(value), FORMAT.largest)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - FORMAT.bias) << FORMAT.mantissa_bits)
    # Adding 2^23 rounds to an integer, which then stands in the low bits.
    steps = size * (1 << (FORMAT.bias + FORMAT.mantissa_bits - 1))
    subnormal = (steps + 8388608.0).to(tl.int32, bitcast=True) & 0x7F
    code = tl.where(bits < ((128 - FORMAT.bias) << 23), subnormal, normal)
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FORMAT.unsigned_zero:
        code = tl.where(value != value, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(value != value, 0x7F, code) | sign
    return code.to(tl.uint8)
