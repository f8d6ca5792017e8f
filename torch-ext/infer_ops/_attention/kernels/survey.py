"""Reads a mask once for all heads, and lists the blocks of keys that each tile of rows must visit.

A block is *hidden* if no row sees any of its keys, *whole* if every row sees all of them unbiased, and else *partial*.
A tile's list has the number of partial blocks, the number of both kinds, the partial ones, and then the whole ones.
"""

import triton
import triton.language as tl

from ..._kv.kernels import sequences
from . import specs
from .common import logits
from .common import rows as tile_rows
from .common.logits import Rows, Rules

HEADER = tl.constexpr(specs.LIST_HEADER)
HIDDEN = tl.constexpr(0)
PARTIAL = tl.constexpr(1)
WHOLE = tl.constexpr(2)
UNKNOWN = tl.constexpr(3)
VECTOR_BYTES = tl.constexpr(16)  # the widest load
LISTED_AT_ONCE = tl.constexpr(256)
_INTEGERS = [
    "width",
    "splits",
    "batch",
    "tokens",
    "capacity",
    "left",
    "right",
    "least_queries",
    "mask_sequence_stride",
    "mask_head_stride",
    "mask_query_stride",
    "mask_key_stride",
    "mask_height",
    "mask_width",
]
_POINTERS = [
    "cu_seqlens_q",
    "cu_seqlens_k",
    "kv_starts",
    "kv_lens",
    "boundaries",
    "key_ranges",
    "tree_mask",
    "mask",
    "mask_starts",
    "mask_offsets",
]


@triton.jit
def _store_bits(target: tl.tensor, visible: tl.tensor) -> None:
    """Each row's bits, lowest first, and then a row for the keys that any of them sees."""
    ROWS: tl.constexpr = visible.shape[0]
    WORDS: tl.constexpr = visible.shape[1] // 32
    bits = visible.to(tl.int32).reshape(ROWS, WORDS, 32)
    shift = tl.arange(0, 32)
    word = tl.arange(0, WORDS)
    tl.store(target + tl.arange(0, ROWS)[:, None] * WORDS + word[None, :], tl.sum(bits << shift[None, None, :], 2))
    tl.store(target + ROWS * WORDS + word, tl.sum(tl.max(bits, 0) << shift[None, :], 1))


@triton.jit
def _kind_if_uniform(mask: tl.tensor, starts: tl.tensor, valid: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The kind of a block whose entries, from each row's index in `starts` on, are all the same. Else UNKNOWN.

    Rows may start at any address. So it reads the entries at their two ends singly, and aligned vectors in between.
    """
    ENTRY_BYTES: tl.constexpr = mask.dtype.element_ty.primitive_bitwidth // 8
    EDGE: tl.constexpr = VECTOR_BYTES // ENTRY_BYTES
    WORDS: tl.constexpr = SPEC.keys * ENTRY_BYTES // 4
    # The first row is always valid, and stands in for those that are not.
    first_start = tl.sum(tl.where(tl.arange(0, SPEC.rows) == 0, starts, 0))
    row_starts = mask + tl.where(valid, starts, first_start)
    entry = tl.load(mask + first_start)
    word = _repeated(entry)

    aligned = (row_starts.to(tl.int64, bitcast=True) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    vectors = tl.multiple_of(aligned.to(tl.pointer_type(tl.int32), bitcast=True), VECTOR_BYTES)
    index = tl.arange(0, WORDS)[None, :]
    middles = tl.load(vectors[:, None] + index, index < WORDS - VECTOR_BYTES // 4, word)
    edge = row_starts[:, None] + tl.arange(0, EDGE)[None, :]
    heads = _repeated(tl.load(edge))
    tails = _repeated(tl.load(edge + (SPEC.keys - EDGE)))
    differences = tl.reduce(middles ^ word, None, _either) | tl.reduce((heads ^ word) | (tails ^ word), None, _either)

    kind = tl.where(logits.hides(entry), HIDDEN, tl.where(_has_no_bias(entry), WHOLE, UNKNOWN))
    return tl.where(differences == 0, kind, UNKNOWN)


@triton.jit
def _repeated(entry: tl.tensor) -> tl.tensor:
    """The int32 that holds nothing but this entry's bits."""
    WIDTH: tl.constexpr = entry.dtype.primitive_bitwidth
    if WIDTH == 8:
        word = entry.to(tl.uint8, bitcast=True).to(tl.int32) * 0x01010101
    elif WIDTH == 16:
        word = entry.to(tl.uint16, bitcast=True).to(tl.int32) * 0x00010001
    else:
        word = entry.to(tl.int32, bitcast=True)
    return word


@triton.jit
def _has_no_bias(entry: tl.tensor) -> tl.tensor:
    return entry.to(tl.float32) == 0 if entry.dtype.is_floating() else entry != 0


@triton.jit
def _examine(
    bits: tl.tensor | None,
    key: tl.tensor,
    keys: tl.tensor,
    cached: tl.tensor,
    rows: Rows,
    rules: Rules,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """A block's kind, from a test of each row and key. Unless it is hidden, its `bits` are stored."""
    wanted = key < keys
    key_position = logits.key_positions(key, wanted, rules, SPEC)
    visible = logits.in_reach(key, key_position, wanted, rows, rules, SPEC) & rows.valid[:, None]
    is_plain = visible
    if rules.mask is not None:
        is_masked = (wanted if SPEC.mask_cached else key >= cached)[None, :]
        zeros = tl.zeros(visible.shape, tl.float32)
        bias, shown = logits.apply_mask(zeros, visible & is_masked, key, rows, rules, SPEC)
        visible = tl.where(is_masked, shown, visible)
        is_plain = visible & (bias == 0)
    # One reduction answers both questions: it is 0 for a hidden block, and 2 for a whole one.
    findings = tl.where(visible, 2, 0) | tl.where(rows.valid[:, None] & ~is_plain, 1, 0)
    found = tl.reduce(findings, None, _either)
    if bits is not None:
        if found >= 2:
            _store_bits(bits, visible)
    return tl.where(found == 2, WHOLE, tl.where(found == 3, PARTIAL, HIDDEN))


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=_POINTERS)
def classify(
    kinds: tl.tensor,  # [tiles, width]. Only the entries within a tile's span are written
    spans: tl.tensor,  # [tiles, 2]
    bits: tl.tensor | None,  # [tiles, width, rows + 1, keys / 32], for the blocks that are not hidden
    width: tl.tensor,
    splits: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    cu_seqlens_q: tl.tensor | None,
    cu_seqlens_k: tl.tensor | None,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    left: tl.tensor,
    right: tl.tensor,
    least_queries: tl.tensor,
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
    mask_width: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One program for each slot, lane and split of the blocks. The other arguments are the portable kernel's."""
    ROWS: tl.constexpr = SPEC.rows
    KEYS: tl.constexpr = SPEC.keys
    GROUP: tl.constexpr = SPEC.group
    split = tl.program_id(0) % splits
    index = tl.program_id(0) // splits
    sequence, q_start, q_count, tile = sequences.find_queries(
        index // SPEC.lanes, cu_seqlens_q, batch, tokens, GROUP, ROWS
    )
    is_wanted = (sequence >= 0) & (sequence < batch) & (tile * ROWS < q_count * GROUP) & (q_count >= least_queries)
    sequence = tl.where(is_wanted, sequence, 0)
    q_count = tl.where(is_wanted, q_count, 0)
    first_query = q_start + (sequence * tokens if cu_seqlens_q is None else 0)
    _, cached = sequences.find_keys(sequence, cu_seqlens_k, kv_starts, kv_lens, capacity)
    keys = cached + q_count if SPEC.fresh else cached

    row = tile * ROWS + tl.arange(0, ROWS)
    token = row // GROUP
    valid = token < q_count
    tree = None if tree_mask is None else tree_mask + first_query
    own_ranges = None if key_ranges is None else key_ranges + 2 * first_query
    tile_tokens = (tile * ROWS // GROUP, (tile * ROWS + ROWS - 1) // GROUP)
    bounds, by_row, tree_start = tile_rows.find_reach(
        sequence, keys - q_count, q_count, tile_tokens, token, left, right, boundaries, own_ranges, tree
    )
    position, first, last, ancestors = by_row
    if SPEC.flat_mask:
        mask_start, mask_keys = tile_rows.in_flat_mask(sequence, token, keys, mask_starts, mask_offsets, mask_width)
    else:
        head = index % SPEC.lanes * GROUP + row % GROUP
        strides = (mask_sequence_stride, mask_head_stride, mask_query_stride)
        mask_start, mask_keys = tile_rows.in_dense_mask(sequence, head, token, strides, mask_height, mask_width)
    rows = Rows(valid, token, position, first, last, token, token, ancestors, mask_start, mask_keys)
    rules = Rules(None, None, tree, tree_start, mask, mask_key_stride)

    first_block = tl.maximum(bounds[0], 0) // KEYS
    end_block = tl.where(is_wanted, tl.minimum(tl.cdiv(tl.maximum(tl.minimum(bounds[1], keys), 0), KEYS), width), 0)
    if split == 0:
        tl.store(spans + 2 * index, first_block)
        tl.store(spans + 2 * index + 1, end_block)
    _, _, shared_low, shared_high = bounds
    covered = tl.minimum(tl.min(tl.where(valid, mask_keys, keys)), keys)  # every row has a mask for so many keys
    for block in tl.range(first_block + split, end_block, splits, num_stages=1):
        start = block * KEYS
        end = start + KEYS
        # Most blocks lie far from any edge, and their kind is known without a test of each row and key.
        kind = tl.full([], WHOLE, tl.int32)
        if mask is not None:
            if (end > cached) | SPEC.mask_cached:
                kind = tl.full([], UNKNOWN, tl.int32)
                if not SPEC.mask_bits:
                    if (end <= covered) & ((start >= cached) | SPEC.mask_cached) & (mask_key_stride == 1):
                        kind = _kind_if_uniform(mask, mask_start + start, valid, SPEC)
        is_in_reach = (start >= shared_low) & (end <= tl.minimum(shared_high, keys))
        kind = tl.where((kind == WHOLE) & ~is_in_reach, UNKNOWN, kind)

        place = index.to(tl.int64) * width + block
        own_bits = None if bits is None else bits + place * ((ROWS + 1) * KEYS // 32)
        if kind == UNKNOWN:
            kind = _examine(own_bits, start + tl.arange(0, KEYS), keys, cached, rows, rules, SPEC)
        elif bits is not None:
            if kind == WHOLE:
                tl.store(own_bits + tl.arange(0, ROWS * KEYS // 32), -1)
                tl.store(own_bits + ROWS * KEYS // 32 + tl.arange(0, KEYS // 32), -1)
        tl.store(kinds + place, kind)


@triton.jit
def _either(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return first | second


@triton.jit(do_not_specialize=["width"])
def make_lists(lists: tl.tensor, kinds: tl.tensor, spans: tl.tensor, width: tl.tensor) -> None:
    """One program for each tile. `lists` is `[tiles, HEADER + width]`."""
    index = tl.program_id(0).to(tl.int64)
    first_block = tl.load(spans + 2 * index)
    end_block = tl.load(spans + 2 * index + 1)
    own = lists + index * (HEADER + width)
    count = first_block * 0
    for kind in tl.static_range(PARTIAL, WHOLE + 1):
        for start in range(first_block, end_block, LISTED_AT_ONCE):
            block = start + tl.arange(0, LISTED_AT_ONCE)
            is_listed = tl.load(kinds + index * width + block, block < end_block, 0) == kind
            ranks = tl.cumsum(is_listed.to(tl.int32), 0)
            tl.store(own + HEADER + count + ranks - 1, block, is_listed)
            count += tl.max(ranks)
        tl.store(own + kind - PARTIAL, count)
