"""Merges `(out, lse)` states. Empty states are left out rather than weighted by 0, since they may hold NaN."""

import triton
import triton.language as tl

from ..._kv.kernels.pages import row_starts
from ..._runtime.kernels.specs import View
from .balance import read_plan
from .common import segments, softmax
from .common.softmax import FLOOR, LN_2, LOG2_E, State


@triton.jit
def _weight(lse: tl.tensor, peak: tl.tensor, BASE2: tl.constexpr) -> tl.tensor:
    exponent = lse - peak
    if not BASE2:
        exponent *= LOG2_E
    return tl.exp2(exponent)


@triton.jit
def _finish(peak: tl.tensor, total: tl.tensor, BASE2: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    divisor = tl.where(total == 0, 1.0, total)
    logarithm = tl.log2(divisor)
    if not BASE2:
        logarithm *= LN_2
    lse = peak + logarithm
    return 1 / divisor, tl.where(total == 0, float("-inf"), lse)


@triton.jit
def _weighted(rows: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(weight == 0, 0.0, rows.to(tl.float32) * weight)


@triton.jit
def _fold(
    outs: tl.tensor,  # the address of each row's values in the first state
    lses: tl.tensor,  # and of its LSE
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
    """The merged rows, and their LSEs."""
    SEGMENTS: tl.constexpr = lses.dtype.element_ty == tl.int64
    acc = tl.zeros([valid.shape[0], column.shape[0]], tl.float32)
    peak = tl.full(valid.shape, FLOOR, tl.float32)
    total = tl.zeros(valid.shape, tl.float32)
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
            state_lses = tl.load(lses[:, None] + state * lse_step, present, float("-inf")).to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(state_lses, 1))
            weights = _weight(state_lses, new_peak[:, None], BASE2)
            decay = _weight(peak, new_peak, BASE2)
            acc = _weighted(acc, decay[:, None]) + tl.sum(_weighted(block, weights[:, :, None]), 1)
            peak = new_peak
            total = total * decay + tl.sum(weights, 1)
    if SEGMENTS:
        normaliser, merged_lse = softmax.finish(peak, total)
    else:
        normaliser, merged_lse = _finish(peak, total, BASE2)
    return acc * normaliser[:, None], merged_lse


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
    token = row // HEADS
    head = row % HEADS
    zero = tl.full([], 0, tl.int32)
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    valid = row < row_count
    if keep is not None:
        valid &= tl.load(keep + token, valid, 0) != 0
    inside = valid & (column < DIM)
    a_rows = tl.load(row_starts(a, zero, token, head) + column, inside, 0.0)
    b_rows = tl.load(row_starts(b, zero, token, head) + column, inside, 0.0)
    a_row_lse = tl.load(a_lse + row, valid, 0.0).to(tl.float32)
    b_row_lse = tl.load(b_lse + row, valid, 0.0).to(tl.float32)
    peak = tl.maximum(tl.maximum(a_row_lse, b_row_lse), FLOOR)
    a_weight = _weight(a_row_lse, peak, BASE2)
    b_weight = _weight(b_row_lse, peak, BASE2)
    normaliser, merged_lse = _finish(peak, a_weight + b_weight, BASE2)
    merged = _weighted(a_rows, a_weight * normaliser) + _weighted(b_rows, b_weight * normaliser)
    tl.store(row_starts(out, zero, token, head) + column, merged, inside)
    tl.debug_barrier()  # in place, every thread must have read the old LSE
    tl.store(lse + row, merged_lse, valid)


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
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    row = tl.program_id(0) // BLOCKS * ROWS + tl.arange(0, ROWS)
    token = row // HEADS
    head = row % HEADS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    valid = row < row_count
    if cu_seqlens is not None:
        valid &= (token >= tl.load(cu_seqlens)) & (token < tl.load(cu_seqlens + batch))
    first_lses = lses + token.to(tl.int64) * lses_token + head.to(tl.int64) * lses_head
    first_outs = row_starts(outs, token * 0, token, head)
    merged, merged_lse = _fold(
        first_outs, first_lses, outs.outer, lses_state, states, valid, column, DIM, STATES, BASE2, DEPENDENT
    )
    target = row_starts(out, token // tokens, token % tokens, head)
    tl.store(target[:, None] + column[None, :], merged, valid[:, None] & (column < DIM))
    if lse is not None:
        tl.store(lse + row, merged_lse, valid & (tl.program_id(0) % BLOCKS == 0))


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
    """The programs of a tile's first slot merge its splits, if it has several. They take its rows in turns."""
    BLOCKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    KV_HEADS: tl.constexpr = HEADS // GROUP
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    program = tl.program_id(0) // BLOCKS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    first_row = program % row_blocks * ROWS
    program = program // row_blocks
    sequence, q_start, q_count, tile, split, splits = read_plan(plan, program // KV_HEADS)
    if (split == 0) & (splits > 1):
        used_rows = tl.minimum(q_count * GROUP - tile * TILE, TILE)
        for start in range(first_row, used_rows, row_blocks * ROWS):
            own_row = start + tl.arange(0, ROWS)
            row = tile * TILE + own_row
            token = q_start + row // GROUP
            head = program % KV_HEADS * GROUP + row % GROUP
            valid = row // GROUP < q_count
            place = program.to(tl.int64) * TILE + own_row
            first_outs = outs + place * DIM
            first_lses = lses + place
            step = KV_HEADS * TILE
            merged, merged_lse = _fold(
                first_outs, first_lses, step * DIM, step, splits, valid, column, DIM, STATES, False, DEPENDENT
            )
            outer = tl.where(tokens > 0, sequence, 0)
            target = row_starts(out, outer, token, head)
            tl.store(target[:, None] + column[None, :], merged, valid[:, None] & (column < DIM))
            if lse is not None:
                tl.store(
                    lse + (outer * tokens + token) * HEADS + head, merged_lse, valid & (tl.program_id(0) % BLOCKS == 0)
                )
    elif DEPENDENT:
        if tl.program_id(0) == 0:
            tl.extra.cuda.gdc_wait()  # or this kernel might end before the one that it follows
