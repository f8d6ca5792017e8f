"""The portable attention kernel. The arguments are fields of `AttentionCall`'s records, which document them."""

import triton
import triton.language as tl

from ...._kv.kernels import sequences
from ...._kv.kernels.pages import Source, load_rows, row_starts
from ...._runtime.kernels.specs import View
from .. import balance
from ..common import rows as tile_rows
from ..common import segments, softmax
from ..common.logits import Rows, Rules
from ..common.softmax import LOG2_E, State
from .sweep import LIST_HEADER, Queries, narrowed, sweep, sweep_listed

# What changes from call to call stays outside the records: Triton would compile a variant for its value there.
_INTEGERS = [
    "batch",
    "tokens",
    "capacity",
    "pages",
    "table_stride",
    "left",
    "right",
    "splits",
    "xai_length",
    "slopes_stride",
    "mask_sequence_stride",
    "mask_head_stride",
    "mask_query_stride",
    "mask_key_stride",
    "mask_height",
    "mask_width",
    "list_width",
]
_POINTERS = [
    "lse",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "kv_starts",
    "kv_lens",
    "page_table",
    "k_scale",
    "v_scale",
    "sinks",
    "alibi_slopes",
    "boundaries",
    "key_ranges",
    "tree_mask",
    "mask",
    "mask_starts",
    "mask_offsets",
    "carry_lse",
]


@triton.jit
def _scaled(factor: tl.tensor, scale: tl.tensor | None, head: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Each row's `factor`, times its entry of `scale`, which serves `RUN` heads."""
    result = tl.full(head.shape, factor, tl.float32)
    if scale is not None:
        result *= tl.load(scale + head // RUN).to(tl.float32)
    return result


@triton.jit
def _sink(sinks: tl.tensor, head: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Only one split wants the sink, and rows outside every sequence have none."""
    return tl.where(is_wanted, tl.load(sinks + head).to(tl.float32) * LOG2_E, float("-inf"))


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def attend(
    q: View,
    out: View,
    k: View,
    v: View,
    fresh_k: View | None,
    fresh_v: View | None,
    carry: View | None,
    carry_lse: tl.tensor | None,
    lse: tl.tensor | None,
    split_out: tl.tensor,  # fp32 [B * T * H, splits, Dv]; with split_lse, it replaces out and lse if splits > 1
    split_lse: tl.tensor,  # int64 with segments
    splits: tl.tensor,
    plan: tl.tensor | None,  # gives each slot its own splits, whose results are then [slot, KV head, row, Dv]
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    cu_seqlens_q: tl.tensor | None,
    cu_seqlens_k: tl.tensor | None,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    page_table: tl.tensor | None,
    table_stride: tl.tensor,
    pages: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    k_factor: tl.tensor,
    v_factor: tl.tensor,
    k_scale: tl.tensor | None,
    v_scale: tl.tensor | None,
    numbers: tl.tuple,  # the floats of `Scoring`
    xai_length: tl.tensor,
    sinks: tl.tensor | None,
    alibi_slopes: tl.tensor | None,
    slopes_stride: tl.tensor,
    boundaries: tl.tensor | None,
    key_ranges: tl.tensor | None,
    tree_mask: tl.tensor | None,
    mask: tl.tensor | None,
    mask_starts: tl.tensor | None,
    mask_offsets: tl.tensor | None,
    mask_sequence_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_query_stride: tl.tensor,
    mask_key_stride: tl.tensor,
    mask_height: tl.tensor,
    mask_width: tl.tensor,  # of a flat mask, its number of elements
    lists: tl.tensor | None,  # see survey.py
    list_width: tl.tensor,
    CACHED: tl.constexpr,  # a Part, or None to skip it
    FRESH: tl.constexpr,
    HAS_FRESH: tl.constexpr,
    TILES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """One program for each tile of rows, block of value columns, split of the keys, and KV head."""
    ROWS: tl.constexpr = TILES.rows
    GROUP: tl.constexpr = FEATURES.group
    KV_HEADS: tl.constexpr = FEATURES.heads // GROUP
    V_BLOCKS: tl.constexpr = (FEATURES.v_dim + TILES.v_block - 1) // TILES.v_block
    if FEATURES.dependent_launch:
        tl.extra.cuda.gdc_wait()  # first, since the merge reads the plan as soon as it starts
        tl.extra.cuda.gdc_launch_dependents()

    # Neighbouring programs read neighbouring heads of the same tokens. The last tiles see most keys, so they go first.
    program = tl.program_id(0)
    kv_head = program % KV_HEADS
    v_block = program // KV_HEADS % V_BLOCKS
    split = program // (KV_HEADS * V_BLOCKS) % splits
    if FEATURES.invariant:
        split = splits - 1 - split  # the long segments go first, as they do in a plan
    programs_per_slot = KV_HEADS * V_BLOCKS * splits
    slots = tl.num_programs(0) // programs_per_slot
    slot = (tl.num_programs(0) - 1 - program) // programs_per_slot
    sequence, q_start, q_count, tile, split, splits = balance.find_tile(
        slot, slots, split, splits, plan, cu_seqlens_q, batch, tokens, GROUP, ROWS, not TILES.interior
    )
    is_real = (sequence >= 0) & (sequence < batch)
    if (tile * ROWS >= q_count * GROUP) | ~(is_real | FEATURES.clear_padding):
        return
    sequence = tl.where(is_real, sequence, 0)
    q_outer = sequence if cu_seqlens_q is None else sequence * 0
    kv_start, cached = sequences.find_keys(sequence, cu_seqlens_k, kv_starts, kv_lens, capacity)
    prefix = cached if HAS_FRESH else cached - q_count  # the position of the sequence's first query

    row = tile * ROWS + tl.arange(0, ROWS)
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    valid = token < q_count
    q_rows = row_starts(q, q_outer, q_start + token, head)
    DTYPE: tl.constexpr = tl.float32 if FEATURES.upcast else q.base.dtype.element_ty
    q_main = load_rows(q_rows, valid, 0, TILES.qk_main, FEATURES.qk_dim, False, None, DTYPE)
    q_rest = q_main
    if TILES.qk_rest > 0:
        q_rest = load_rows(q_rows, valid, TILES.qk_main, TILES.qk_rest, FEATURES.qk_dim, False, None, DTYPE)

    # Between them the rows see the keys low .. high - 1, and each sees shared_low .. shared_high - 1.
    first_query = q_outer * tokens + q_start
    tree = None if tree_mask is None else tree_mask + first_query
    own_ranges = None if key_ranges is None else key_ranges + 2 * first_query
    tile_tokens = (tile * ROWS // GROUP, (tile * ROWS + ROWS - 1) // GROUP)
    bounds, by_row, tree_start = tile_rows.find_reach(
        sequence, prefix, q_count, tile_tokens, token, left, right, boundaries, own_ranges, tree
    )
    low, high, shared_low, shared_high = bounds
    position, first, last, ancestors = by_row
    if CACHED is None:
        low = tl.maximum(low, cached)
    else:
        low = tl.maximum(low, 0)
    keys_end = cached
    if FRESH is not None:
        keys_end += q_count
    high = tl.where(is_real, tl.minimum(high, keys_end), 0)
    if not FEATURES.invariant:
        # Fresh keys have a loop of their own, which costs their split as much as another block would.
        FRESH_COST: tl.constexpr = 0 if FRESH is None else TILES.keys
        low, split_end = sequences.split_keys(low, high + FRESH_COST, split, splits)
        high = split_end if FRESH is None else tl.minimum(high, split_end)

    # `token` fills the places of options that are off. They are never read.
    temperature = token
    slope = token
    mask_start = token
    mask_keys = token
    if FEATURES.scoring.xai_length:
        temperature = tl.log2(tl.maximum(position, xai_length).to(tl.float32)) / tl.log2(xai_length.to(tl.float32))
    if FEATURES.scoring.alibi_slopes:
        slope = tl.load(alibi_slopes + sequence * slopes_stride + head).to(tl.float32) * LOG2_E
    if FEATURES.flat_mask:
        keys = prefix + q_count
        mask_start, mask_keys = tile_rows.in_flat_mask(sequence, token, keys, mask_starts, mask_offsets, mask_width)
    elif mask is not None:
        strides = (mask_sequence_stride, mask_head_stride, mask_query_stride)
        mask_start, mask_keys = tile_rows.in_dense_mask(sequence, head, token, strides, mask_height, mask_width)
    rows = Rows(valid, token, position, first, last, temperature, slope, ancestors, mask_start, mask_keys)
    rules = Rules(numbers, numbers.softcap * LOG2_E, tree, tree_start, mask, mask_key_stride)

    state = softmax.start(ROWS, TILES.v_block)
    v_first = v_block * TILES.v_block
    shared = (shared_low, shared_high)
    if CACHED is not None:
        table = None if page_table is None else page_table + sequence.to(tl.int64) * table_stride
        gain = _scaled(scale * k_factor * LOG2_E, k_scale, head, FEATURES.k_scale_run)
        queries = Queries(q_main, q_rest, gain, v_first)
        if CACHED.narrow:
            queries = narrowed(queries)
        source = Source(sequence, kv_start, kv_head, table, pages)
        if FEATURES.invariant:
            # Each split has one segment. The last split, where the fold starts, has the sink and all the others.
            first_segment = segments.index(low) + split
            is_last = split == splits - 1
            end_segment = tl.where(is_last, segments.count(high), first_segment + 1)
            if sinks is not None:
                peak, total = segments.from_sink(_sink(sinks, head, is_real & is_last))
                state = State(state.acc, peak, total)
            for step in range(end_segment - first_segment):
                start = segments.start(end_segment - 1 - step)
                stop = segments.start(end_segment - step)
                empty = softmax.start(ROWS, TILES.v_block)
                start = tl.maximum(low, start)
                stop = tl.minimum(high, stop)
                acc, peak, total = sweep(
                    empty, queries, k, v, source, rows, rules, start, stop, shared, CACHED, TILES, FEATURES
                )
                acc *= _scaled(v_factor, v_scale, head, FEATURES.v_scale_run)[:, None]
                state = segments.fold(state, State(acc, peak, total))
        else:
            stop = tl.minimum(high, cached)
            if lists is None:
                acc, peak, total = sweep(
                    state, queries, k, v, source, rows, rules, low, stop, shared, CACHED, TILES, FEATURES
                )
            else:
                LANES: tl.constexpr = CACHED.list_lanes
                own_list = lists + (slot * LANES + kv_head % LANES).to(tl.int64) * (LIST_HEADER + list_width)
                acc, peak, total = sweep_listed(
                    state, queries, k, v, source, rows, rules, stop, own_list, CACHED, TILES, FEATURES
                )
            acc *= _scaled(v_factor, v_scale, head, FEATURES.v_scale_run)[:, None]
            state = State(acc, peak, total)
    if FRESH is not None:
        queries = Queries(q_main, q_rest, _scaled(scale * LOG2_E, None, head, 1), v_first)
        fresh_source = Source(q_outer, q_start - cached, kv_head, None, pages)
        fresh_low = tl.maximum(low, cached)
        state = sweep(
            state, queries, fresh_k, fresh_v, fresh_source, rows, rules, fresh_low, high, shared, FRESH, TILES, FEATURES
        )

    # The sink and the carry count once, so only the first split takes them.
    if sinks is not None and not FEATURES.invariant:
        state = softmax.add_result(state, _sink(sinks, head, is_real & (split == 0)), 0.0)
    column = v_first + tl.arange(0, TILES.v_block)[None, :]
    inside = valid[:, None] & (column < FEATURES.v_dim)
    flat_row = (q_outer * tokens + q_start + token).to(tl.int64) * FEATURES.heads + head
    if FEATURES.carry:
        carried_lse = tl.load(carry_lse + flat_row, valid & (split == 0), float("-inf")) * LOG2_E
        carry_rows = row_starts(carry, q_outer, q_start + token, head)[:, None] + column
        carried = tl.load(carry_rows, inside & (carried_lse != float("-inf"))[:, None], 0.0)
        state = softmax.add_result(state, carried_lse, carried)

    normaliser, row_lse = softmax.finish(state.peak, state.total)
    result = state.acc * normaliser[:, None]
    if splits > 1:
        place = flat_row * splits + split
        if plan is not None:
            place = (slot.to(tl.int64) * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        if FEATURES.invariant:
            # Not normalised, so that the merge goes on with the very same fold.
            part_lse = segments.pack(state.peak, state.total)
            part = state.acc
        else:
            part_lse = row_lse
            part = result
        tl.store(split_out + place[:, None] * FEATURES.v_dim + column, part, inside)
        tl.store(split_lse + place, part_lse, valid & (v_block == 0))
    else:
        tl.store(row_starts(out, q_outer, q_start + token, head)[:, None] + column, result, inside)
        if lse is not None:
            tl.store(lse + flat_row, row_lse, valid & (v_block == 0))
