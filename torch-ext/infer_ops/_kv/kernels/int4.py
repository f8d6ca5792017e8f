"""Reads sealed 4-bit pages. formats/int4.py describes the format."""

import triton
import triton.language as tl

from . import specs

PAGE = tl.constexpr(specs.INT4_PAGE)
TOP_CODE = tl.constexpr(specs.INT4_TOP_CODE)
KEY_UNIT = tl.constexpr(specs.INT4_KEY_UNIT)
KEY_STEP_UNIT = tl.constexpr(specs.INT4_KEY_STEP_UNIT)
VALUE_UNIT = tl.constexpr(specs.INT4_VALUE_UNIT)


@triton.jit
def part(page: tl.tensor, START: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The address of a part that holds floats."""
    return (page + START).to(tl.pointer_type(DTYPE))


@triton.jit
def codes(words: tl.tensor, QUARTER: tl.constexpr) -> tl.tensor:
    return (words >> (4 * QUARTER)) & TOP_CODE


@triton.constexpr_function
def code_unit(quarter: int, subnormal: bool) -> float:
    """What `unpack` gives for the code 1."""
    if not subnormal:
        return 1.0
    return 2.0**-20 if quarter % 2 else 2.0**-24


@triton.constexpr_function
def _masking(quarter: int) -> str:
    mask = "0x00F000F0" if quarter % 2 else "0x000F000F"
    return f"{{ .reg .b32 word; shr.b32 word, $1, {quarter // 2 * 8}; and.b32 $0, word, {mask}; }}"


@triton.jit
def unpack(words: tl.tensor, QUARTER: tl.constexpr, SUBNORMAL: tl.constexpr) -> tl.tensor:
    """One quarter's codes as fp16, times `code_unit`.

    A code that is masked where it stands is a subnormal fp16, and NVIDIA's cards compute with those at full speed.
    So one instruction unpacks two.
    """
    if SUBNORMAL:
        result = tl.inline_asm_elementwise(_masking(QUARTER), "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        result = codes(words, QUARTER).to(tl.float16)
    return result


@triton.jit
def decode_keys(
    page: tl.tensor, words: tl.tensor, word: tl.tensor, readable: tl.tensor, QUARTER: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """As fp32. `words` is `[tokens, n]`, and `word [1, n]` holds their indices in a token."""
    channel = QUARTER * LAYOUT.k_words + word
    step = tl.load(part(page, LAYOUT.k_steps, tl.float16) + channel, readable, 0.0).to(tl.float32)
    low = tl.load(part(page, LAYOUT.k_lows, tl.float16) + channel, readable, 0.0).to(tl.float32)
    return (codes(words, QUARTER) * (step * (1 / KEY_STEP_UNIT)) + low) * (1 / KEY_UNIT)


@triton.jit
def load_scales(page: tl.tensor, readable: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What the page's keys, and its values, are multiples of."""
    scales = part(page, LAYOUT.scales, tl.float32)
    return tl.load(scales, readable, 0.0), tl.load(scales + 1, readable, 0.0)
