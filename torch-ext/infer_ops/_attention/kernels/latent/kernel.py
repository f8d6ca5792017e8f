"""Attention over latent KV (MLA): keys of 512 + 64 columns, whose first 512 are also the values.

A tile's sums fill the registers of two warpgroups, so there is no producer. Each warpgroup scores half of a block's
keys, and then sums half of the columns. Tiles, splits and their results are those of the portable kernel.
"""

from typing import Any, NamedTuple

from ...._kv.kernels.pages import Source, locate, row_starts
from ...._kv.kernels.sequences import find_keys, split_keys
from ...._runtime.kernels.specs import View
from ..balance import find_tile
from ..common import reach, segments
from ..common.softmax import FLOOR, LOG2_E, finish, invariant_total
from ..hopper import rings
from ..hopper.blocks import ROWS, for_values
from ..hopper.versions import Buffer, async_copy, async_load, barrier, fence_async_shared, gl, jit, mma, mma_wait
from ..specs import LATENT_QK_DIM, LATENT_V_DIM

KEYS = gl.constexpr(64)
MAIN = gl.constexpr(LATENT_V_DIM)
REST = gl.constexpr(LATENT_QK_DIM - LATENT_V_DIM)
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 2], instr_shape=[16, 32, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 2], instr_shape=[16, 256, 16]))

_INTEGERS = ["splits", "batch", "tokens", "capacity", "table_stride", "pages", "left", "right"]
_POINTERS = ["lse", "cu_seqlens_q", "cu_seqlens_k", "kv_starts", "kv_lens", "page_table"]


class Tile(NamedTuple):
    mains: Any  # the first stage holds the queries, and the other two take turns with the keys
    rests: Any
    gain: Any
    first: Any  # each row sees the keys `first .. end - 1`
    end: Any


class Span(NamedTuple):
    """The keys `low .. high - 1`, of which those from `cached` on are fresh."""

    low: Any
    high: Any
    cached: Any
    fresh_shift: Any  # from a fresh key to its token


@jit
def _copy(main: Buffer, rest: Buffer, rows: gl.tensor, wanted: gl.tensor) -> None:
    async_load(main, rows[:, None] + gl.arange(0, MAIN, gl.SliceLayout(0, COPY))[None, :], wanted[:, None])
    async_load(rest, rows[:, None] + MAIN + gl.arange(0, REST, gl.SliceLayout(0, COPY))[None, :], wanted[:, None])
    async_copy.commit_group()


@jit
def _find_block(
    k: View, fresh: View | None, source: Source, span: Span, start: gl.tensor, PAGE_SIZE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each key's address, and whether to read it."""
    key = start + gl.arange(0, KEYS, gl.SliceLayout(1, COPY))
    is_cached = (key >= span.low) & (key < gl.minimum(span.cached, span.high))
    page, offset, wanted = locate(source, key, is_cached, PAGE_SIZE)
    rows = row_starts(k, page, offset, source.head)
    if fresh is not None:
        is_fresh = (key >= span.cached) & (key < span.high)
        fresh_rows = row_starts(fresh, start * 0, key + span.fresh_shift, source.head)
        rows = gl.multiple_of(gl.where(is_fresh, fresh_rows, rows), 16)
        wanted = wanted | is_fresh
    return rows, wanted


@jit
def _start() -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The sums, the peak and the total of no keys."""
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    return gl.zeros([ROWS, MAIN], gl.float32, SUMS), total + FLOOR, total


@jit
def _sweep(
    tile: Tile,
    k: View,
    fresh: View | None,
    source: Source,
    span: Span,
    PAGE_SIZE: gl.constexpr,
    INVARIANT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The sums, the peak and the total of the span's keys."""
    mains, rests, gain, first, end = tile
    STEP: gl.constexpr = -KEYS if INVARIANT else KEYS
    origin = span.low
    blocks = gl.cdiv(gl.maximum(span.high - span.low, 0), KEYS)
    end = gl.minimum(end, span.high)
    if INVARIANT:
        origin = (span.high - 1) & -KEYS
        blocks = gl.where(blocks > 0, origin // KEYS - span.low // KEYS + 1, 0)
        barrier()
    rows, wanted = _find_block(k, fresh, source, span, origin, PAGE_SIZE)
    next_rows, next_wanted = _find_block(k, fresh, source, span, origin + STEP, PAGE_SIZE)
    _copy(mains.index(1), rests.index(1), rows, wanted)

    acc, peak, total = _start()
    totals = gl.zeros([ROWS, KEYS], gl.float32, SCORES)  # summed only at the end, since that takes both warpgroups
    for block in range(blocks):
        start = origin + block * STEP
        stage = 1 + block % 2
        barrier()
        _copy(mains.index(3 - stage), rests.index(3 - stage), next_rows, next_wanted)
        async_copy.wait_group(1)
        fence_async_shared()
        barrier()
        keys = mains.index(stage)
        scores = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        scores = mma(mains.index(0), keys.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = mma(rests.index(0), rests.index(stage).permute((1, 0)), scores, is_async=True)
        next_rows, next_wanted = _find_block(k, fresh, source, span, start + 2 * STEP, PAGE_SIZE)
        scores = mma_wait(0, deps=[scores])
        key = start + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
        logits = gl.where((key >= first[:, None]) & (key < end[:, None]), scores * gain, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(logits, 1))
        weights = gl.exp2(logits - new_peak[:, None])
        decay = gl.exp2(peak - new_peak)
        operand = gl.convert_layout(weights.to(mains.dtype), gl.DotOperandLayout(0, SUMS, k_width=2))
        peak = new_peak
        product = mma(operand, keys, acc * for_values(decay, acc), is_async=True)
        if INVARIANT:
            total = total * decay + invariant_total(weights)
        else:
            totals = totals * decay[:, None] + weights
        acc, operand = mma_wait(0, deps=[product, operand])
    async_copy.wait_group(0)
    if not INVARIANT:
        total = gl.sum(totals, 1)
    return acc, peak, total


@jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def attend(
    q: View,
    out: View,
    k: View,
    fresh: View | None,
    lse: gl.tensor | None,
    split_out: gl.tensor,
    split_lse: gl.tensor,
    splits: gl.tensor,
    plan: gl.tensor | None,
    batch: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    cu_seqlens_q: gl.tensor | None,
    cu_seqlens_k: gl.tensor | None,
    kv_starts: gl.tensor | None,
    kv_lens: gl.tensor | None,
    page_table: gl.tensor | None,
    table_stride: gl.tensor,
    pages: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,  # all on one KV head
    PAGE_SIZE: gl.constexpr,
    CLEAR_PADDING: gl.constexpr,
    INVARIANT: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = q.base.dtype.element_ty
    # Gluon has no names for these two steps of a dependent launch.
    if plan is not None:
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)
    program = gl.program_id(0)
    slot = (gl.num_programs(0) - 1 - program) // splits
    sequence, q_start, q_count, tile, split, splits = find_tile(
        slot, program % splits, splits, plan, cu_seqlens_q, batch, tokens, HEADS, ROWS
    )
    is_real = (sequence >= 0) & (sequence < batch)
    if (tile * ROWS >= q_count * HEADS) | ~(is_real | CLEAR_PADDING):
        return
    sequence = gl.where(is_real, sequence, 0)
    q_outer = sequence if cu_seqlens_q is None else sequence * 0
    kv_start, cached = find_keys(sequence, cu_seqlens_k, kv_starts, kv_lens, capacity)

    mains = rings.allocate(DTYPE, 3, ROWS, MAIN)
    rests = rings.allocate(DTYPE, 3, ROWS, REST)
    copied = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPY))
    queries = row_starts(q, q_outer, q_start + copied // HEADS, copied % HEADS)
    _copy(mains.index(0), rests.index(0), queries, copied < q_count * HEADS)

    prefix = cached - q_count if fresh is None else cached
    low = gl.maximum(reach.first_key(prefix + tile * ROWS // HEADS, left), 0)
    high = reach.last_key(prefix + (tile * ROWS + ROWS - 1) // HEADS, right) + 1
    high = gl.minimum(high, prefix + q_count)
    high = gl.where(is_real, high, 0)
    table = None if page_table is None else page_table + sequence.to(gl.int64) * table_stride
    source = Source(sequence, kv_start, sequence * 0, table, pages)
    row = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    gain = scale * LOG2_E
    position = prefix + row // HEADS
    own_tile = Tile(mains, rests, gain, reach.first_key(position, left), reach.last_key(position, right) + 1)

    acc, peak, total = _start()
    valid = row < q_count * HEADS
    flat_row = (q_outer * tokens + q_start) * HEADS + row
    if plan is None:
        place = flat_row.to(gl.int64) * splits + split
    else:
        place = slot.to(gl.int64) * ROWS + row % ROWS
    column = gl.arange(0, MAIN, gl.SliceLayout(0, SUMS))[None, :]
    inside = for_values(valid, acc)
    part = split_out + for_values(place, acc) * MAIN + column
    if INVARIANT:
        # Each split has one segment, and the last all the others. Registers hold only one set of sums, so those of
        # the fold wait in the split's result, which is there even for a single split.
        first = segments.index(low) + split
        end = gl.where(split == splits - 1, segments.count(high), first + 1)
        for step in range(end - first):
            if step > 0:
                gl.store(part, acc, inside)
            start = gl.maximum(low, segments.start(end - 1 - step))
            stop = gl.minimum(high, segments.start(end - step))
            acc, own_peak, own_total = _sweep(own_tile, k, fresh, source, Span(start, stop, cached, 0), PAGE_SIZE, True)
            peak, total, decay, weight = segments.shares(peak, total, own_peak, own_total)
            if step > 0:
                acc = gl.load(part, inside, 0.0) * for_values(decay, acc) + acc * for_values(weight, acc)
        async_copy.wait_group(0)
    else:
        low, high = split_keys(low, high, split, splits)
        acc, peak, total = _sweep(
            own_tile, k, fresh, source, Span(low, high, cached, q_start - cached), PAGE_SIZE, False
        )

    normaliser, row_lse = finish(peak, total)
    if splits > 1:
        if INVARIANT:
            gl.store(part, acc, inside)
            gl.store(split_lse + place, segments.pack(peak, total), valid)
        else:
            gl.store(part, acc * for_values(normaliser, acc), inside)
            gl.store(split_lse + place, row_lse, valid)
    else:
        target = row_starts(out, q_outer, q_start + for_values(row, acc) // HEADS, for_values(row, acc) % HEADS)
        gl.store(target + column, acc * for_values(normaliser, acc), inside)
        if lse is not None:
            gl.store(lse + flat_row, row_lse, valid)
