"""RMSNorm."""

import triton
import triton.language as tl

from . import chain


@triton.jit
def load_gain(weight: tl.tensor, column: tl.tensor, is_inside: tl.tensor, ZERO_CENTERED: tl.constexpr) -> tl.tensor:
    gain = tl.load(weight + column, is_inside, 0.0).to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    return gain


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """From `[rows, columns]` to `[rows, 1]`."""
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + tl.cast(eps, tl.float32))


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    addend: tl.tensor | None,
    total: tl.tensor | None,
    residual: tl.tensor | None,
    scale: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each block of rows. All tensors but `x` are contiguous."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    place = row * WIDTH + column
    chain.wait(DEPENDENT)

    gain = load_gain(norm_weight, column, column < WIDTH, ZERO_CENTERED)
    values = tl.load(x + row * x_stride + column, is_inside, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + place, is_inside, 0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)  # type: ignore[union-attr]
        tl.store(total + place, rounded, is_inside)
        values = rounded.to(tl.float32)
    result = values * inverse_rms(values * values, eps, WIDTH) * gain
    if residual is not None:
        result += tl.load(residual + place, is_inside, 0.0).to(tl.float32)
    if scale is not None:
        result *= tl.load(scale).to(tl.float32)
    tl.store(out + place, result, is_inside)
