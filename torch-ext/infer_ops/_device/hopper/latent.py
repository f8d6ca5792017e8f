"""Attention over latent KV (MLA): keys of 512 + 64 columns, whose first 512 are also the values.

A tile's sums fill the registers of two warpgroups, so there is no producer. Each warpgroup scores half of a block's
keys, and then sums half of the columns. Tiles, splits and their results are those of the portable kernel.
"""

from ..attention.balance import find_tile
from ..attention.keys import Source, locate, row_starts
from ..attention.sequences import find_keys, split_keys
from ..attention.softmax import FLOOR, LOG2_E, finish
from ..specs import LATENT_DIMS, View
from . import rings
from .blocks import ROWS, for_values
from .versions import Buffer, async_copy, async_load, barrier, fence_async_shared, gl, jit, mma, mma_wait

KEYS = gl.constexpr(64)
MAIN, REST = gl.constexpr(LATENT_DIMS[1]), gl.constexpr(LATENT_DIMS[0] - LATENT_DIMS[1])
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 2], instr_shape=[16, 32, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 2], instr_shape=[16, 256, 16]))

_INTEGERS = "splits batch tokens capacity table_stride pages left right".split()
_POINTERS = "lse cu_seqlens_q cu_seqlens_k kv_starts kv_lens page_table".split()


@jit
def _copy(main: Buffer, rest: Buffer, rows: gl.tensor, wanted: gl.tensor) -> None:
    async_load(main, rows[:, None] + gl.arange(0, MAIN, gl.SliceLayout(0, COPY))[None, :], wanted[:, None])
    async_load(rest, rows[:, None] + MAIN + gl.arange(0, REST, gl.SliceLayout(0, COPY))[None, :], wanted[:, None])
    async_copy.commit_group()


@jit
def _find_block(
    k: View, fresh: View | None, source: Source, ends: gl.tuple, start: gl.tensor, PAGE_SIZE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each key's address, and whether to read it."""
    cached, high, fresh_shift = ends
    key = start + gl.arange(0, KEYS, gl.SliceLayout(1, COPY))
    page, place, wanted = locate(source, key, key < gl.minimum(cached, high), PAGE_SIZE)
    rows = row_starts(k, page, place, source.head)
    if fresh is not None:
        is_fresh = (key >= cached) & (key < high)
        own = row_starts(fresh, start * 0, key + fresh_shift, source.head)
        rows, wanted = gl.multiple_of(gl.where(is_fresh, own, rows), 16), wanted | is_fresh
    return rows, wanted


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
) -> None:
    DTYPE: gl.constexpr = q.base.dtype.element_ty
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

    # The first stage holds the queries, and the other two take turns with the keys.
    mains, rests = rings.allocate(DTYPE, 3, ROWS, MAIN), rings.allocate(DTYPE, 3, ROWS, REST)
    copied = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPY))
    queries = row_starts(q, q_outer, q_start + copied // HEADS, copied % HEADS)
    _copy(mains.index(0), rests.index(0), queries, copied < q_count * HEADS)

    prefix = cached - q_count if fresh is None else cached
    low = gl.maximum(prefix + tile * ROWS // HEADS - left, 0)
    high = gl.minimum(prefix + (tile * ROWS + ROWS - 1) // HEADS + right + 1, prefix + q_count)
    low, high = split_keys(low, gl.where(is_real, high, 0), split, splits)
    table = None if page_table is None else page_table + sequence.to(gl.int64) * table_stride
    source, ends = Source(sequence, kv_start, sequence * 0, table, pages), (cached, high, q_start - cached)
    rows, wanted = _find_block(k, fresh, source, ends, low, PAGE_SIZE)
    following, wanted_next = _find_block(k, fresh, source, ends, low + KEYS, PAGE_SIZE)
    _copy(mains.index(1), rests.index(1), rows, wanted)

    row = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    first, end = prefix + row // HEADS - left, gl.minimum(prefix + row // HEADS + right + 1, high)
    peak = gl.full([ROWS], FLOOR, gl.float32, gl.SliceLayout(1, SCORES))
    # Summed over the keys only at the end, since that takes both warpgroups.
    totals, acc = gl.zeros([ROWS, KEYS], gl.float32, SCORES), gl.zeros([ROWS, MAIN], gl.float32, SUMS)
    for block in range(gl.cdiv(gl.maximum(high - low, 0), KEYS)):
        start, stage = low + block * KEYS, 1 + block % 2
        barrier()
        _copy(mains.index(3 - stage), rests.index(3 - stage), following, wanted_next)
        async_copy.wait_group(1)
        fence_async_shared()
        barrier()
        keys, scores = mains.index(stage), gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        scores = mma(mains.index(0), keys.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = mma(rests.index(0), rests.index(stage).permute((1, 0)), scores, is_async=True)
        following, wanted_next = _find_block(k, fresh, source, ends, start + 2 * KEYS, PAGE_SIZE)
        scores = mma_wait(0, deps=[scores])
        key = start + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
        logits = gl.where((key >= first[:, None]) & (key < end[:, None]), scores * (scale * LOG2_E), float("-inf"))
        new_peak = gl.maximum(peak, gl.max(logits, 1))
        weights, decay = gl.exp2(logits - new_peak[:, None]), gl.exp2(peak - new_peak)
        p = gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, SUMS, k_width=2))
        peak, totals, acc = new_peak, totals * decay[:, None] + weights, acc * for_values(decay, acc)
        acc, p = mma_wait(0, deps=[mma(p, keys, acc, is_async=True), p])
    async_copy.wait_group(0)

    normaliser, level = finish(peak, gl.sum(totals, 1))
    result, valid = acc * for_values(normaliser, acc), row < q_count * HEADS
    column, flat_row = gl.arange(0, MAIN, gl.SliceLayout(0, SUMS))[None, :], (q_outer * tokens + q_start) * HEADS + row
    if splits > 1:
        place = flat_row.to(gl.int64) * splits + split if plan is None else slot.to(gl.int64) * ROWS + row % ROWS
        gl.store(split_out + for_values(place, acc) * MAIN + column, result, for_values(valid, acc))
        gl.store(split_lse + place, level, valid)
    else:
        own = for_values(row, acc)
        gl.store(row_starts(out, q_outer, q_start + own // HEADS, own % HEADS) + column, result, for_values(valid, acc))
        if lse is not None:
            gl.store(lse + flat_row, level, valid)
