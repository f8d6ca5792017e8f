"""Merges `(out, lse)` states. Empty states are left out rather than weighted by 0, since they may hold NaN."""

import triton
import triton.language as tl

from ..._runtime.kernels.specs import View
from .balance import read_plan
from .common import segments, softmax
from .common.keys import row_starts
from .common.softmax import FLOOR, LN_2, LOG2_E, State


@triton.jit
def _weight(lse: tl.tensor, peak: tl.tensor, BASE2: tl.constexpr) -> tl.tensor:
    return tl.exp2(lse - peak if BASE2 else (lse - peak) * LOG2_E)


@triton.jit
def _finish(peak: tl.tensor, total: tl.tensor, BASE2: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    divisor = tl.where(total == 0, 1.0, total)
    lse = peak + (tl.log2(divisor) if BASE2 else tl.log2(divisor) * LN_2)
    return 1 / divisor, tl.where(total == 0, float("-inf"), lse)


@triton.jit
def _weighted(rows: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(weight == 0, 0.0, rows.to(tl.float32) * weight)


@triton.jit
def _fold(
    first_state: tl.tuple,  # the addresses of each row's values, and of its LSE
    out_step: tl.tensor,
    lse_step: tl.tensor,
    states: tl.tensor,
    valid: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    STATES: tl.constexpr,
    BASE2: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    outs, lses = first_state
    SEGMENTS: tl.constexpr = lses.dtype.element_ty == tl.int64
    acc = tl.zeros([valid.shape[0], column.shape[0]], tl.float32)
    peak, total = tl.full(valid.shape, FLOOR, tl.float32), tl.zeros(valid.shape, tl.float32)
    # While the states are being written, an empty first turn brings this loop's code into the cache.
    for first in range(-STATES if DEPENDENT else 0, states, STATES):
        if DEPENDENT:
            if first == 0:
                tl.extra.cuda.gdc_wait()
        if SEGMENTS:
            for offset in tl.static_range(STATES):
                state = tl.cast(states - 1 - first - offset, tl.int64)
                present = valid & (state >= 0) & (state < states)
                sums = tl.load(outs[:, None] + state * out_step + column, present[:, None] & (column < DIM), 0.0)
                own_peak, own_total = segments.unpack(tl.load(lses + state * lse_step, present, 0))
                own = State(sums, tl.where(present, own_peak, FLOOR), own_total)
                acc, peak, total = segments.fold(State(acc, peak, total), own)
        else:
            state = (first + tl.arange(0, STATES)).to(tl.int64)[None, :]
            present = valid[:, None] & (state >= 0) & (state < states)
            starts = outs[:, None] + state * out_step
            block = tl.load(starts[:, :, None] + column[None, None, :], present[:, :, None] & (column < DIM), 0.0)
            levels = tl.load(lses[:, None] + state * lse_step, present, float("-inf")).to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(levels, 1))
            weights, decay = _weight(levels, new_peak[:, None], BASE2), _weight(peak, new_peak, BASE2)
            acc = _weighted(acc, decay[:, None]) + tl.sum(_weighted(block, weights[:, :, None]), 1)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
    normaliser, level = softmax.finish(peak, total) if SEGMENTS else _finish(peak, total, BASE2)
    return acc * normaliser[:, None], level


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["lse", "a_lse", "b_lse", "keep"])
def merge_pair(
    out: View,
    lse: tl.tensor,
    a: View,
    a_lse: tl.tensor,
    b: View,
    b_lse: tl.tensor,
    keep: tl.tensor | None,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BASE2: tl.constexpr,
) -> None:
    """`out` may be `a`. Tokens whose `keep` is 0 are not written."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, zero = row // HEADS, row % HEADS, tl.full([], 0, tl.int32)
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    valid = row < row_count
    if keep is not None:
        valid &= tl.load(keep + token, valid, 0) != 0
    inside = valid & (column < DIM)
    a_rows = tl.load(row_starts(a, zero, token, head) + column, inside, 0.0)
    b_rows = tl.load(row_starts(b, zero, token, head) + column, inside, 0.0)
    a_level = tl.load(a_lse + row, valid, 0.0).to(tl.float32)
    b_level = tl.load(b_lse + row, valid, 0.0).to(tl.float32)
    peak = tl.maximum(tl.maximum(a_level, b_level), FLOOR)
    a_weight, b_weight = _weight(a_level, peak, BASE2), _weight(b_level, peak, BASE2)
    normaliser, level = _finish(peak, a_weight + b_weight, BASE2)
    merged = _weighted(a_rows, a_weight * normaliser) + _weighted(b_rows, b_weight * normaliser)
    tl.store(row_starts(out, zero, token, head) + column, merged, inside)
    tl.debug_barrier()  # in place, every thread must have read the old LSE
    tl.store(lse + row, level, valid)


@triton.jit(
    do_not_specialize=["states", "row_count", "tokens", "batch", "lses_state", "lses_token", "lses_head"],
    do_not_specialize_on_alignment=["lse", "lses", "cu_seqlens"],
)
def merge_stack(
    out: View,
    lse: tl.tensor | None,
    outs: View,  # [state, B * T, H, Dv]
    lses: tl.tensor,
    lses_state: tl.tensor,
    lses_token: tl.tensor,
    lses_head: tl.tensor,
    states: tl.tensor,
    row_count: tl.tensor,
    tokens: tl.tensor,
    cu_seqlens: tl.tensor | None,  # if given, tokens outside its span are left alone
    batch: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STATES: tl.constexpr,
    COLUMNS: tl.constexpr,
    BASE2: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Works on blocks `[ROWS, STATES, COLUMNS]`, so that a few rows with many states still fill the card."""
    BLOCKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // BLOCKS * ROWS + tl.arange(0, ROWS)
    token, head = row // HEADS, row % HEADS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    valid = row < row_count
    if cu_seqlens is not None:
        valid &= (token >= tl.load(cu_seqlens)) & (token < tl.load(cu_seqlens + batch))
    levels = lses + token.to(tl.int64) * lses_token + head.to(tl.int64) * lses_head
    first = row_starts(outs, token * 0, token, head), levels
    merged, level = _fold(first, outs.outer, lses_state, states, valid, column, DIM, STATES, BASE2, DEPENDENT)
    target = row_starts(out, token // tokens, token % tokens, head)
    tl.store(target[:, None] + column[None, :], merged, valid[:, None] & (column < DIM))
    if lse is not None:
        tl.store(lse + row, level, valid & (tl.program_id(0) % BLOCKS == 0))


@triton.jit(do_not_specialize=["tokens", "row_blocks"], do_not_specialize_on_alignment=["lse"])
def merge_planned(
    out: View,
    lse: tl.tensor | None,
    outs: tl.tensor,  # [slot, KV head, row of the tile, Dv]
    lses: tl.tensor,
    plan: tl.tensor,
    tokens: tl.tensor,  # of a batch entry, or 0 if they are packed
    row_blocks: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    STATES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The programs of a tile's first slot merge its splits, if it has several."""
    BLOCKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    KV_HEADS: tl.constexpr = HEADS // GROUP
    program, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    own_row, program = program % row_blocks * ROWS + tl.arange(0, ROWS), program // row_blocks
    sequence, q_start, q_count, tile, split, splits = read_plan(plan, program // KV_HEADS)
    if (split == 0) & (splits > 1):
        row = tile * TILE + own_row
        token, head, valid = q_start + row // GROUP, program % KV_HEADS * GROUP + row % GROUP, row // GROUP < q_count
        place = program.to(tl.int64) * TILE + own_row
        first, step = (outs + place * DIM, lses + place), KV_HEADS * TILE
        merged, level = _fold(first, step * DIM, step, splits, valid, column, DIM, STATES, False, DEPENDENT)
        outer = tl.where(tokens > 0, sequence, 0)
        tl.store(
            row_starts(out, outer, token, head)[:, None] + column[None, :], merged, valid[:, None] & (column < DIM)
        )
        if lse is not None:
            tl.store(lse + (outer * tokens + token) * HEADS + head, level, valid & (tl.program_id(0) % BLOCKS == 0))
    elif DEPENDENT:
        if tl.program_id(0) == 0:
            tl.extra.cuda.gdc_wait()  # or this kernel might end before the one that it follows
