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
# Within a page, numbers are stored as multiples of a power of two that is above the largest of them, so that no size
# overflows fp16. These factors then put them where fp16 has its full precision.
INT4_KEY_UNIT = 2.0**-7
INT4_KEY_STEP_UNIT = 2.0**24  # a further factor on keys' steps: see `int4.unpack`
INT4_VALUE_UNIT = 2.0**14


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
