"""The online softmax state of a tile, with logits in units of log 2."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# A finite start for the running maximum: hidden keys then weigh exp2(-inf), not exp2(nan).
FLOOR = tl.constexpr(-1e38)
UNIT = tl.constexpr(2.0**-23)


class State(NamedTuple):
    acc: Any  # the sum of weights times values
    peak: Any  # the largest logit so far, whose weight is 1
    total: Any  # the sum of weights


@triton.jit
def start(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> State:
    peak = tl.full([ROWS], FLOOR, tl.float32)
    return State(tl.zeros([ROWS, COLUMNS], tl.float32), peak, tl.zeros([ROWS], tl.float32))


@triton.jit
def invariant_total(weights: tl.tensor) -> tl.tensor:
    """Sums each row's weights of at most 1 as whole numbers of `UNIT`, which gives the same bits in any order."""
    units = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000  # less the bits of 1.0
    return tl.sum(units, 1).to(tl.float32) * UNIT


@triton.jit
def update(state: State, logits: tl.tensor, v: tl.tensor, INVARIANT: tl.constexpr) -> State:
    acc, peak, total = state
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    added = invariant_total(weights) if INVARIANT else tl.sum(weights, 1)
    return State(acc, new_peak, total * decay + added)


@triton.jit
def add_result(state: State, lse: tl.tensor, rows: tl.tensor) -> State:
    """Adds a finished result, with its LSE in units of log 2. A sink is one whose rows are 0."""
    acc, peak, total = state
    new_peak = tl.maximum(peak, lse)
    decay = tl.exp2(peak - new_peak)
    weight = tl.exp2(lse - new_peak)
    return State(acc * decay[:, None] + rows * weight[:, None], new_peak, total * decay + weight)


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What to multiply `acc` by, and the natural LSE."""
    divisor = tl.where(total == 0, 1.0, total)
    return 1 / divisor, tl.where(total == 0, float("-inf"), (peak + tl.log2(divisor)) * LN_2)
