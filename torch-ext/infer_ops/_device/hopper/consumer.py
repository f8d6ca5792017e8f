"""A warpgroup that owns 64 rows of each tile.

Blocks run from the diagonal backwards, so only the first few need a mask, and under a window the last few.
"""

from typing import Any, NamedTuple

from ..attention import segments
from ..attention.softmax import LOG2_E, finish
from ..specs import View
from . import blocks, rings, schedule, transfers
from .blocks import ROWS, Operands, for_values
from .rings import Ring
from .schedule import Item, Work
from .versions import gl, jit, mma_wait, tma_store_wait


class Staged(NamedTuple):
    """An output that is written with TMA, through a buffer for each consumer."""

    tensor: Any
    buffers: Any


class Extras(NamedTuple):
    scale: Any
    tanh_scale: Any
    lse: Any
    carry_lse: Any
    sinks: Any


@jit
def _sweep(
    operands: Operands,
    item: Item,
    row: gl.tensor,
    use: gl.tensor,
    start: gl.tensor,
    count: gl.tensor,
    TOP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """`count` blocks from key `start` on, but for the last product with the values. `TOP` is the first of the rows."""
    KEYS: gl.constexpr = SPEC.keys
    last_start = start + (count - 1) * KEYS
    end, first = gl.minimum(item.first_row_end + row, item.keys) - last_start, item.first_row_start + row - last_start
    state = blocks.first_step(operands, use, end, first, SPEC)
    masked = gl.maximum(count - gl.maximum(item.first_row_end + TOP - start, 0) // KEYS, 1)
    for block in range(1, masked):
        state = blocks.step(state, operands, use + block, end + block * KEYS, first + block * KEYS, SPEC)
    plain = count
    if SPEC.window:
        plain = gl.maximum(plain - gl.cdiv(gl.maximum(item.first_row_start + TOP + ROWS - 1 - start, 0), KEYS), masked)
    for later in range(use + masked, use + plain):
        state = blocks.step(state, operands, later, None, first, SPEC)
    if SPEC.window:
        for block in range(plain, count):
            state = blocks.step(state, operands, use + block, end + block * KEYS, first + block * KEYS, SPEC)
    return state


@jit
def _addresses(view: View, item: Item, token: gl.tensor, acc: gl.tensor) -> gl.tensor:
    head = view.base + item.q_outer.to(gl.int64) * view.outer + item.head.to(gl.int64) * view.head
    column = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
    return head + for_values(token, acc).to(gl.int64) * view.token + column[None, :]


@jit
def _store_lse(extras: Extras, work: Work, item: Item, token: gl.tensor, level: gl.tensor, SPEC: gl.constexpr) -> None:
    if extras.lse is not None:
        gl.store(extras.lse + (item.q_outer * work.tokens + token) * SPEC.heads + item.head, level, token < item.q_end)


@jit
def _in_one_sweep(
    work: Work,
    operands: Operands,
    item: Item,
    row: gl.tensor,
    q_use: gl.tensor,
    use: gl.tensor,
    carry: View | None,
    extras: Extras,
    TOP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    token, last_use = item.q_first + row, use + item.blocks - 1
    if SPEC.carry:
        # Fetched now, since it decides which rows of the carry are read at the end.
        own_row = (item.q_outer * work.tokens + token) * SPEC.heads + item.head
        carried_level = gl.load(extras.carry_lse + own_row, token < item.q_end, float("-inf"))
    acc, words, peak, total = _sweep(operands, item, row, use, 0, item.blocks, TOP, SPEC)
    rings.release(operands.q_ring, q_use)

    pv, p = blocks.start_values(operands.v_ring, last_use, acc, words)
    top, decay = peak, 1.0
    if SPEC.carry:
        is_carried = for_values(carried_level, acc) != float("-inf")
        carried = gl.load(_addresses(carry, item, token, acc), is_carried, 0.0)
        top = gl.maximum(top, carried_level * LOG2_E)
    if extras.sinks is not None:
        sink = gl.load(extras.sinks + item.head).to(gl.float32) * LOG2_E
        top = gl.maximum(top, sink)
    if SPEC.carry or extras.sinks is not None:
        decay = gl.exp2(peak - top)
        total *= decay
    if SPEC.carry:
        carried_weight = gl.exp2(carried_level * LOG2_E - top)
        total += carried_weight
    if extras.sinks is not None:
        total += gl.exp2(sink - top)
    normaliser, level = finish(top, total)
    _store_lse(extras, work, item, token, level, SPEC)
    acc, p = mma_wait(0, deps=[pv, p])
    rings.release(operands.v_ring, last_use)
    result = acc * for_values(decay * normaliser, acc)
    if SPEC.carry:
        result += carried * for_values(carried_weight * normaliser, acc)
    return result


@jit
def _in_segments(
    work: Work,
    operands: Operands,
    item: Item,
    row: gl.tensor,
    q_use: gl.tensor,
    use: gl.tensor,
    extras: Extras,
    TOP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """Bit for bit what the portable kernel computes with segments."""
    BLOCKS: gl.constexpr = SPEC.segment // SPEC.keys
    V_DIM: gl.constexpr = SPEC.v_dim
    sink = gl.full([ROWS], float("-inf"), gl.float32, row.type.layout)
    if extras.sinks is not None:
        sink = gl.maximum(sink, gl.load(extras.sinks + item.head).to(gl.float32) * LOG2_E)
    peak, total = segments.from_sink(sink)
    sums, count = gl.zeros([ROWS, V_DIM], gl.float32, blocks.layout(V_DIM)), gl.cdiv(item.blocks, BLOCKS)
    for step in range(count):
        first = (count - 1 - step) * BLOCKS
        own = gl.minimum(item.blocks - first, BLOCKS)
        acc, words, own_peak, own_total = _sweep(operands, item, row, use, first * SPEC.keys, own, TOP, SPEC)
        if first == 0:
            rings.release(operands.q_ring, q_use)
        use += own
        pv, p = blocks.start_values(operands.v_ring, use - 1, acc, words)
        peak, total, decay, weight = segments.shares(peak, total, own_peak, own_total)
        sums *= for_values(decay, sums)
        acc, p = mma_wait(0, deps=[pv, p])
        rings.release(operands.v_ring, use - 1)
        sums += acc * for_values(weight, acc)
    normaliser, level = finish(peak, total)
    _store_lse(extras, work, item, item.q_first + row, level, SPEC)
    return sums * for_values(normaliser, sums)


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
    q_use, use = gl.to_tensor(PART), gl.to_tensor(0)
    for turn in range(schedule.rounds(work)):
        item = schedule.item(work, turn, SPEC)
        if item.q_first < item.q_end:
            operands = Operands(q_ring, rings.acquire(q_ring, q_use), k_ring, v_ring, extras.scale, extras.tanh_scale)
            if SPEC.segment:
                result = _in_segments(work, operands, item, row, q_use, use, extras, PART * ROWS, SPEC)
            else:
                result = _in_one_sweep(work, operands, item, row, q_use, use, carry, extras, PART * ROWS, SPEC)
            q_use, use = q_use + SPEC.consumers, use + item.blocks
            if SPEC.staged:
                first, narrow = item.q_first + PART * ROWS, result.to(v_ring.buffers.dtype)
                transfers.write(out.buffers.index(PART), narrow, out.tensor, item.q_outer, item.head, first, item.q_end)
            else:
                token = item.q_first + row
                gl.store(_addresses(out, item, token, result), result, for_values(token, result) < item.q_end)
    tma_store_wait(0)
