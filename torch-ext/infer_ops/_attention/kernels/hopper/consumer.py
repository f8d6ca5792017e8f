"""A warpgroup that owns 64 rows of each tile.

Blocks run from the diagonal backwards, so only the first few need a mask, and under a window the last few.
"""

from typing import Any, NamedTuple

from ...._runtime.kernels.specs import View
from ..common import segments
from ..common.softmax import LOG2_E, finish
from . import blocks, lists, rings, schedule, transfers
from .blocks import ROWS, Operands, for_values
from .rings import Ring
from .schedule import Item, Work
from .versions import gl, jit, mma_wait, tma_store_wait


class Staged(NamedTuple):
    """An output that is written with TMA, through a buffer for each consumer."""

    tensor: Any
    buffers: Any


class Extras(NamedTuple):
    """The kernel's arguments that only consumers read."""

    scale: Any
    tanh_scale: Any
    lse: Any
    carry_lse: Any
    sinks: Any
    alibi_slopes: Any
    slopes_stride: Any


@jit
def _sweep(
    work: Work,
    operands: Operands,
    folded: gl.tuple,
    item: Item,
    row: gl.tensor,
    use: gl.tensor,
    TOP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """All of the item's blocks, but for the last product with the values. `TOP` is the first of the rows."""
    KEYS: gl.constexpr = SPEC.keys
    last = (item.blocks - 1) * KEYS  # the first key of the last block, from which `end` and `first` count
    end = gl.minimum(item.first_row_end + row, item.keys) - last
    first = item.first_row_start + row - last
    shared_start = item.first_row_start + TOP + ROWS - 1  # all of these rows see the keys from here on
    shared_end = item.first_row_end + TOP
    if SPEC.ranges:
        range_first, range_end = schedule.read_ranges(work, item.q_outer, item.q_first + row, item.q_end)
        first = gl.maximum(first, range_first - item.origin - last)
        end = gl.minimum(end, range_end - item.origin - last)
        shared_start = item.shared_start
        shared_end = item.shared_end
    stop = item.origin + last + KEYS
    state = blocks.first_step(operands, use, stop, (end, first), SPEC)
    masked = gl.maximum(item.blocks - gl.maximum(shared_end, 0) // KEYS, 1)
    for block in range(1, masked):
        back = block * KEYS
        state, folded = blocks.step(state, folded, operands, use + block, stop - back, (end + back, first + back), SPEC)
    plain = item.blocks  # counted from the last, the blocks `masked .. plain - 1` need no mask
    if SPEC.window:
        plain = gl.maximum(plain - gl.cdiv(gl.maximum(shared_start, 0), KEYS), masked)
    for later in range(use + masked, use + plain):
        state, folded = blocks.step(state, folded, operands, later, stop - (later - use) * KEYS, None, SPEC)
    if SPEC.window:
        for block in range(plain, item.blocks):
            back = block * KEYS
            later = use + block
            state, folded = blocks.step(state, folded, operands, later, stop - back, (end + back, first + back), SPEC)
    return state, folded


@jit
def _sweep_listed(
    work: Work, operands: Operands, folded: gl.tuple, item: Item, row: gl.tensor, use: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    """The same for the blocks that a survey has listed. Their places matter only to ALiBi, which takes no lists."""
    KEYS: gl.constexpr = SPEC.keys
    words = lists.row_words(work, item.tile, lists.block_at(work, item.tile, 0, item.listed), row, KEYS)
    block = lists.block_at(work, item.tile, 1, item.partial)
    state = blocks.first_step(operands, use, use, words, SPEC)
    for step in range(1, item.partial):
        words = lists.row_words(work, item.tile, block, row, KEYS)
        block = lists.block_at(work, item.tile, step + 1, item.partial)
        state, folded = blocks.step(state, folded, operands, use + step, use, words, SPEC)
    for later in range(use + gl.maximum(item.partial, 1), use + item.blocks):
        state, folded = blocks.step(state, folded, operands, later, use, None, SPEC)
    return state, folded


@jit
def _in_columns(rows: gl.tensor, acc: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """A mask for some rows, without the columns that pad them."""
    if SPEC.v_columns < SPEC.v_dim:
        rows = rows & (gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout)) < SPEC.v_columns)[None, :]
    return rows


@jit
def _addresses(view: View, item: Item, token: gl.tensor, acc: gl.tensor) -> gl.tensor:
    head = view.base + item.q_outer.to(gl.int64) * view.outer + item.head.to(gl.int64) * view.head
    column = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
    return head + for_values(token, acc).to(gl.int64) * view.token + column[None, :]


@jit
def _start_fold(extras: Extras, item: Item, row: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """The sink alone, as sums, a peak and a total. Rows outside every sequence have no sink."""
    sink = gl.full([ROWS], float("-inf"), gl.float32, row.type.layout)
    if extras.sinks is not None:
        head_sink = gl.load(extras.sinks + item.head).to(gl.float32) * LOG2_E
        sink = gl.maximum(sink, gl.where(item.is_real, head_sink, float("-inf")))
    peak, total = segments.from_sink(sink)
    V_DIM: gl.constexpr = SPEC.v_dim
    return gl.zeros([ROWS, V_DIM], gl.float32, blocks.layout(V_DIM)), peak, total


@jit
def consume(
    work: Work,
    q_ring: Ring,
    k_ring: Ring,
    v_ring: Ring,
    out: Staged | View,
    carry: View | None,
    extras: Extras,
    PART: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = SPEC.keys
    row = PART * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, blocks.layout(KEYS)))
    q_use = gl.to_tensor(PART)  # the next use of the queries' ring
    use = gl.to_tensor(0)  # and of the keys' and the values'
    for turn in range(schedule.rounds(work, SPEC)):
        item = schedule.item(work, turn, SPEC)
        if item.q_first < item.q_end:
            token = item.q_first + row
            flat_row = (item.q_outer * work.tokens + token) * SPEC.heads + item.head
            if SPEC.carry:
                # Fetched now, since it decides which rows of the carry are read at the end.
                carried_lse = gl.load(extras.carry_lse + flat_row, token < item.q_end, float("-inf"))
            slope = extras.scale  # never read without ALiBi
            if SPEC.alibi:
                own_slope = extras.alibi_slopes + item.sequence * extras.slopes_stride + item.head
                slope = gl.load(own_slope).to(gl.float32) * LOG2_E / extras.scale
            position = item.origin + item.position + row
            q_stage = rings.acquire(q_ring, q_use)
            operands = Operands(q_ring, q_stage, k_ring, v_ring, extras.scale, extras.tanh_scale, slope, position)
            folded = _start_fold(extras, item, row, SPEC)
            if SPEC.list_lanes:
                state, folded = _sweep_listed(work, operands, folded, item, row, use, SPEC)
            else:
                state, folded = _sweep(work, operands, folded, item, row, use, PART * ROWS, SPEC)
            acc, words, peak, total = state
            rings.release(q_ring, q_use)
            q_use = q_use + SPEC.consumers
            use = use + item.blocks

            # While the last product is in flight, the sink and the carry join the softmax.
            pv, operand = blocks.start_values(v_ring, use - 1, acc, words)
            final_peak = peak
            decay = 1.0
            if extras.sinks is not None and not SPEC.invariant:
                sink_peak = folded[1]
                sink_total = folded[2]
                final_peak, total, decay, _ = segments.shares(peak, total, sink_peak, sink_total)
            if SPEC.carry:
                is_carried = for_values(carried_lse, acc) != float("-inf")
                carried = gl.load(_addresses(carry, item, token, acc), _in_columns(is_carried, acc, SPEC), 0.0)
                final_peak, total, carry_decay, carried_weight = segments.shares(
                    final_peak, total, carried_lse * LOG2_E, 1.0
                )
                decay *= carry_decay
            if not SPEC.invariant:
                normaliser, row_lse = finish(final_peak, total)
            acc, operand = mma_wait(0, deps=[pv, operand])
            rings.release(v_ring, use - 1)
            if SPEC.invariant:
                acc, final_peak, total = blocks.fold(folded, acc, peak, total)
                normaliser, row_lse = finish(final_peak, total)
            if extras.lse is not None:
                gl.store(extras.lse + flat_row, row_lse, token < item.q_end)
            result = acc * for_values(decay * normaliser, acc)
            if SPEC.carry:
                result += carried * for_values(carried_weight * normaliser, acc)
            if SPEC.staged:
                first = item.q_first + PART * ROWS
                narrow = result.to(operand.dtype)
                transfers.write(out.buffers.index(PART), narrow, out.tensor, item.q_outer, item.head, first, item.q_end)
            else:
                is_stored = _in_columns(for_values(token, acc) < item.q_end, acc, SPEC)
                gl.store(_addresses(out, item, token, acc), result, is_stored)
    tma_store_wait(0)
