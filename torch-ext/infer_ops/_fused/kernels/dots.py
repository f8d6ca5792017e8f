"""The loops over the inputs of a product.

Those that take an `up` return a gate's result and an up's, which is 0 without one.
"""

import triton
import triton.language as tl

from .norm import inverse_rms, load_gain


@triton.jit
def _load_weights(starts: tl.tensor, column: tl.tensor, is_inside: tl.tensor) -> tl.tensor:
    """A step reads each weight once, so weights should not push anything else out of the cache."""
    return tl.load(starts + column, is_inside, 0.0, eviction_policy="evict_first")


@triton.jit
def of_one_row(
    x: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor | None,
    output: tl.tensor,  # the rows of the weights
    norm_weight: tl.tensor | None,
    eps: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    INPUTS: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `[outputs, 1]`. The norm's scale is the same for all inputs, so it is applied at the end."""
    BLOCK: tl.constexpr = TILES.inputs
    start = output.to(tl.int64)[:, None] * INPUTS
    total = tl.zeros([output.shape[0], BLOCK], tl.float32)
    up_total = tl.zeros_like(total)
    squares = tl.zeros([1, BLOCK], tl.float32)
    for first in tl.range(0, INPUTS, BLOCK, num_stages=1, loop_unroll_factor=TILES.stages):
        column = first + tl.arange(0, BLOCK)[None, :]
        is_inside = (column < INPUTS) | (INPUTS % BLOCK == 0)
        weights = _load_weights(weight + start, column, is_inside)
        if up is not None:
            up_weights = _load_weights(up + start, column, is_inside)
        values = tl.load(x + column, is_inside, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= load_gain(norm_weight, column, is_inside, ZERO_CENTERED)
        total += weights.to(tl.float32) * values
        if up is not None:
            up_total += up_weights.to(tl.float32) * values

    scale = 1.0
    if norm_weight is not None:
        scale = inverse_rms(squares, eps, INPUTS)
    return tl.sum(total, 1, keep_dims=True) * scale, tl.sum(up_total, 1, keep_dims=True) * scale


@triton.jit
def _dot(weights: tl.tensor, values: tl.tensor, total: tl.tensor, UPCAST: tl.constexpr) -> tl.tensor:
    if UPCAST:
        weights = weights.to(tl.float32)
        values = values.to(tl.float32)
    return tl.dot(weights, tl.trans(values), total, input_precision="ieee")


@triton.jit
def of_many_rows(
    rows: tl.tensor,  # where each row of x starts
    is_row: tl.tensor,
    weight: tl.tensor,
    up: tl.tensor | None,
    output: tl.tensor,
    INPUTS: tl.constexpr,
    TILES: tl.constexpr,
    UPCAST: tl.constexpr,  # the interpreter has no product of bf16
) -> tuple[tl.tensor, tl.tensor]:
    """As `[outputs, rows]`: tensor cores want the left factor tall, and there may be few rows.

    Splits are the batch of a batched product.
    """
    SPLITS: tl.constexpr = TILES.splits
    PART: tl.constexpr = TILES.inputs // SPLITS
    start = output.to(tl.int64)[:, None] * INPUTS
    if SPLITS == 1:
        offset = tl.arange(0, PART)[None, :]
        total = tl.zeros([output.shape[0], rows.shape[0]], tl.float32)
    else:
        offset = tl.arange(0, SPLITS)[:, None, None] * PART + tl.arange(0, PART)[None, None, :]
        total = tl.zeros([SPLITS, output.shape[0], rows.shape[0]], tl.float32)
    up_total = tl.zeros_like(total)
    for first in range(0, INPUTS, TILES.inputs):
        column = first + offset
        is_inside = (column < INPUTS) | (INPUTS % TILES.inputs == 0)
        values = tl.load(rows[:, None] + column, is_row[:, None] & is_inside, 0.0)
        total = _dot(_load_weights(weight + start, column, is_inside), values, total, UPCAST)
        if up is not None:
            up_total = _dot(_load_weights(up + start, column, is_inside), values, up_total, UPCAST)
    if SPLITS > 1:
        total = tl.sum(total, 0)
        up_total = tl.sum(up_total, 0)
    return total, up_total


@triton.jit
def of_one_row_transposed(
    x: tl.tensor,
    weight: tl.tensor,  # [inputs, STRIDE]
    output: tl.tensor,
    is_output: tl.tensor,
    start: tl.tensor,  # the inputs to sum over
    end: tl.tensor,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """As `[outputs, 1]`."""
    BLOCK: tl.constexpr = TILES.inputs
    total = tl.zeros([BLOCK, output.shape[0]], tl.float32)
    for first in tl.range(start, end, BLOCK, num_stages=TILES.stages):
        row = first + tl.arange(0, BLOCK)[:, None]
        weights = _load_weights(weight + row.to(tl.int64) * STRIDE, output[None, :], (row < end) & is_output[None, :])
        total += weights.to(tl.float32) * tl.load(x + row, row < end, 0.0).to(tl.float32)
    return tl.sum(total, 0)[:, None]


@triton.jit
def of_many_rows_transposed(
    rows: tl.tensor,
    is_row: tl.tensor,
    weight: tl.tensor,  # [INPUTS, STRIDE]
    output: tl.tensor,
    is_output: tl.tensor,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    UPCAST: tl.constexpr,
) -> tl.tensor:
    """As `[outputs, rows]`."""
    BLOCK: tl.constexpr = TILES.inputs
    total = tl.zeros([output.shape[0], rows.shape[0]], tl.float32)
    for first in range(0, INPUTS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        is_inside = (column < INPUTS) | (INPUTS % BLOCK == 0)
        values = tl.load(rows[:, None] + column, is_row[:, None] & is_inside, 0.0)
        weights = _load_weights(weight + output[:, None], column.to(tl.int64) * STRIDE, is_output[:, None] & is_inside)
        total = _dot(weights, values, total, UPCAST)
    return total
