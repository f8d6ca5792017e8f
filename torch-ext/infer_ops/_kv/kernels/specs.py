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


INT4_PAGE = 128  # tokens
INT4_TOP_CODE = 15
# So that no size overflows fp16, a page stores multiples of its scale, a power of two above its largest number.
INT4_LEAST_SCALE = 2.0**-100
INT4_UNIT = 2.0**-7  # what a number as large as the scale is stored as
INT4_STEP_UNIT = 2.0**24  # a further factor on steps, since `int4.to_half` reads the code 1 as 2^-24


@dataclass(frozen=True)
class Int4Layout(Constant):
    """Where the parts of one head's sealed page start, in 16-bit words. formats/int4.py describes the format."""

    k_dim: int
    v_dim: int
    k_words: int  # of a token. Word w holds the channels w, w + k_words, w + 2 * k_words and w + 3 * k_words
    v_words: int
    v_codes: int  # [v_words, tokens], after the keys' [tokens, k_words]
    k_steps: int  # fp16 [4 * k_words]
    k_lows: int
    v_steps: int  # fp16 [tokens]
    v_lows: int
    scales: int  # two fp32: the powers of two of the keys and of the values
    words: int
