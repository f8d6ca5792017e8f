"""Activations, alone or as the gate of a second tensor."""

import triton
import triton.language as tl

from . import chain


@triton.jit
def apply(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """In fp32."""
    if ACTIVATION == "silu" or ACTIVATION == "sigmoid":
        gate = tl.sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        gate = tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2 y), and the factor is 2 sqrt(2 / pi).
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    if ACTIVATION != "sigmoid":
        gate *= x
    return gate


@triton.jit
def activate(
    x: tl.tensor,
    x_stride: tl.tensor,
    up: tl.tensor | None,
    up_stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program for each row and block of columns."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = column < width
    chain.wait(DEPENDENT)
    result = apply(tl.load(x + row * x_stride + column, is_inside, 0.0).to(tl.float32), ACTIVATION)
    if up is not None:
        result *= tl.load(up + row * up_stride + column, is_inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, result, is_inside)
