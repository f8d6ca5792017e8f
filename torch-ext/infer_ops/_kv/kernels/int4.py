"""Reads sealed 4-bit pages. formats/int4.py describes the format."""

import triton
import triton.language as tl

from . import specs

PAGE = tl.constexpr(specs.INT4_PAGE)
TOP_CODE = tl.constexpr(specs.INT4_TOP_CODE)
UNIT = tl.constexpr(specs.INT4_UNIT)
STEP_UNIT = tl.constexpr(specs.INT4_STEP_UNIT)
LEAST_SCALE = tl.constexpr(specs.INT4_LEAST_SCALE)


@triton.jit
def part(page: tl.tensor, START: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The address of a part that holds floats."""
    return (page + START).to(tl.pointer_type(DTYPE))


@triton.jit
def load_grid(
    page: tl.tensor, index: tl.tensor, readable: tl.tensor, STEPS: tl.constexpr, LOWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The steps and the lows of some channels of the keys, or of some tokens of the values."""
    step = tl.load(part(page, STEPS, tl.float16) + index, readable, 0.0)
    return step, tl.load(part(page, LOWS, tl.float16) + index, readable, 0.0)


@triton.jit
def to_float(words: tl.tensor, step: tl.tensor, low: tl.tensor, QUARTER: tl.constexpr) -> tl.tensor:
    """One quarter's numbers as fp32 multiples of their page's scale."""
    codes = (words >> (4 * QUARTER)) & TOP_CODE
    return codes * (step.to(tl.float32) * (1 / (STEP_UNIT * UNIT))) + low.to(tl.float32) * (1 / UNIT)


@triton.constexpr_function
def half_unit(subnormal: bool) -> float:
    """What `to_half` gives for a number as large as its page's scale."""
    return specs.INT4_UNIT if subnormal else 2.0**14


@triton.constexpr_function
def _masking(quarter: int) -> str:
    mask = "0x00F000F0" if quarter % 2 else "0x000F000F"
    return f"{{ .reg .b32 word; shr.b32 word, $1, {quarter // 2 * 8}; and.b32 $0, word, {mask}; }}"


@triton.jit
def to_half(
    words: tl.tensor, step: tl.tensor, low: tl.tensor, QUARTER: tl.constexpr, SUBNORMAL: tl.constexpr
) -> tl.tensor:
    """`to_float` as fp16, times `half_unit`.

    A code that is masked where it stands is a subnormal fp16, and NVIDIA's cards compute with those at full speed. So
    one instruction unpacks two codes, and one more gives their numbers.
    """
    if SUBNORMAL:
        codes = tl.inline_asm_elementwise(_masking(QUARTER), "=r,r", [words], tl.float16, is_pure=True, pack=2)
        if QUARTER % 2:
            step = (step * (1 / 16)).to(tl.float16)  # these codes stand four bits higher
        result = codes * step + low
    else:
        result = (to_float(words, step, low, QUARTER) * half_unit(False)).to(tl.float16)
    return result


@triton.jit
def load_scales(page: tl.tensor, readable: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What the page's keys, and its values, are multiples of."""
    scales = part(page, LAYOUT.scales, tl.float32)
    return tl.load(scales, readable, 0.0), tl.load(scales + 1, readable, 0.0)
