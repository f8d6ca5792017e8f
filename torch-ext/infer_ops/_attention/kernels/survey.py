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
PARTIAL = tl.constexpr(1)
WHOLE = tl.constexpr(2)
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
    for block in tl.range(first_block + split, end_block, splits, num_stages=1):
        key = block * KEYS + tl.arange(0, KEYS)
        wanted = key < keys
        key_position = logits.key_positions(key, wanted, rules, SPEC)
        visible = logits.in_reach(key, key_position, wanted, rows, rules, SPEC) & valid[:, None]
        is_plain = visible
        if mask is not None:
            is_masked = (wanted if SPEC.mask_cached else key >= cached)[None, :]
            bias, shown = logits.apply_mask(
                tl.zeros([ROWS, KEYS], tl.float32), visible & is_masked, key, rows, rules, SPEC
            )
            visible = tl.where(is_masked, shown, visible)
            is_plain = visible & (bias == 0)
        # One reduction answers both questions: it is 0 for a hidden block, and 2 for a whole one.
        findings = tl.where(visible, 2, 0) | tl.where(valid[:, None] & ~is_plain, 1, 0)
        found = tl.reduce(findings, None, _either)
        place = index.to(tl.int64) * width + block
        tl.store(kinds + place, tl.where(found == 2, WHOLE, tl.where(found == 3, PARTIAL, 0)))
        if bits is not None:
            if found >= 2:
                _store_bits(bits + place * ((ROWS + 1) * KEYS // 32), visible)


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
