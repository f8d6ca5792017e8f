"""A warpgroup that owns 64 rows of each tile.

Blocks run from the diagonal backwards, so only the first few need a mask, and under a window the last few.
"""

from typing import Any, NamedTuple

from ..attention.softmax import LN_2, LOG2_E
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
    operands: Operands, item: Item, row: gl.tensor, use: gl.tensor, TOP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """All of the item's blocks, but for the last product with the values. `TOP` is the first of the rows."""
    KEYS: gl.constexpr = SPEC.keys
    last_start = (item.blocks - 1) * KEYS
    end, first = gl.minimum(item.first_row_end + row, item.keys) - last_start, item.first_row_start + row - last_start
    state = blocks.first_step(operands, use, end, first, SPEC)
    masked = gl.maximum(item.blocks - gl.maximum(item.first_row_end + TOP, 0) // KEYS, 1)
    for block in range(1, masked):
        state = blocks.step(state, operands, use + block, end + block * KEYS, first + block * KEYS, SPEC)
    plain = item.blocks
    if SPEC.window:
        plain = gl.maximum(plain - gl.cdiv(gl.maximum(item.first_row_start + TOP + ROWS - 1, 0), KEYS), masked)
    for later in range(use + masked, use + plain):
        state = blocks.step(state, operands, later, None, first, SPEC)
    if SPEC.window:
        for block in range(plain, item.blocks):
            state = blocks.step(state, operands, use + block, end + block * KEYS, first + block * KEYS, SPEC)
    return state


@jit
def _addresses(view: View, item: Item, token: gl.tensor, acc: gl.tensor) -> gl.tensor:
    head = view.base + item.q_outer.to(gl.int64) * view.outer + item.head.to(gl.int64) * view.head
    column = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
    return head + for_values(token, acc).to(gl.int64) * view.token + column[None, :]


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
            if SPEC.carry:
                # Fetched now, since it decides which rows of the carry are read at the end.
                own_token = item.q_first + row
                own_row = (item.q_outer * work.tokens + own_token) * SPEC.heads + item.head
                carried_level = gl.load(extras.carry_lse + own_row, own_token < item.q_end, float("-inf"))
            operands = Operands(q_ring, rings.acquire(q_ring, q_use), k_ring, v_ring, extras.scale, extras.tanh_scale)
            acc, words, peak, total = _sweep(operands, item, row, use, PART * ROWS, SPEC)
            rings.release(q_ring, q_use)
            q_use, use = q_use + SPEC.consumers, use + item.blocks

            pv, p = blocks.start_values(v_ring, use - 1, acc, words)
            token, top, decay = item.q_first + row, peak, 1.0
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
            divisor = gl.where(total == 0, 1.0, total)
            normaliser = decay / divisor
            if extras.lse is not None:
                at = (item.q_outer * work.tokens + token) * SPEC.heads + item.head
                level = gl.where(total == 0, float("-inf"), (top + gl.log2(divisor)) * LN_2)
                gl.store(extras.lse + at, level, token < item.q_end)
            acc, p = mma_wait(0, deps=[pv, p])
            rings.release(v_ring, use - 1)
            result = acc * for_values(normaliser, acc)
            if SPEC.carry:
                result += carried * for_values(carried_weight / divisor, acc)
            if SPEC.staged:
                first, narrow = item.q_first + PART * ROWS, result.to(p.dtype)
                transfers.write(out.buffers.index(PART), narrow, out.tensor, item.q_outer, item.head, first, item.q_end)
            else:
                gl.store(_addresses(out, item, token, acc), result, for_values(token, acc) < item.q_end)
    tma_store_wait(0)
