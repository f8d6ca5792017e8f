"""Works out which keys each row of a tile may see, from the fields of `Visibility`."""

import triton
import triton.language as tl

from ...._runtime.kernels.bits import depth
from . import reach
from .logits import MAX_TREE_TOKENS


@triton.jit
def find_reach(
    sequence: tl.tensor,
    prefix: tl.tensor,  # the position of its first query
    q_count: tl.tensor,
    tile_tokens: tl.tuple,  # the tile's first and last
    token: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    boundaries: tl.tensor | None,
    key_ranges: tl.tensor | None,  # these two start at the sequence's first query
    tree: tl.tensor | None,
) -> tuple[tl.tuple, tl.tuple, tl.tensor]:
    """Returns the tile's bounds, as `reach.bounds` does; four fields of `Rows`; and `Rules.tree_start`."""
    valid = token < q_count
    first_position = prefix + tile_tokens[0]
    last_position = prefix + tl.minimum(tile_tokens[1], q_count - 1)
    low = reach.first_key(first_position, left)
    high = reach.last_key(last_position, right, boundaries, sequence) + 1
    shared_low = reach.first_key(last_position, left)
    shared_high = reach.last_key(first_position, right, boundaries, sequence) + 1
    position = prefix + token
    ancestors = token  # never read without a tree
    tree_start = prefix + q_count
    if tree is not None:
        # A sequence with more queries than a word has bits is plainly causal.
        has_tree = q_count <= MAX_TREE_TOKENS
        ancestors = tl.load(tree + token, valid & has_tree, 1)
        position = tl.where(has_tree, prefix + depth(ancestors), position)
        tree_start = tl.where(has_tree, prefix, tree_start)
        low = tl.where(has_tree, reach.first_key(prefix, left), low)
        shared_high = tl.minimum(shared_high, tree_start)
    last = reach.last_key(prefix + token, right, boundaries, sequence)
    first = reach.first_key(position, left)
    if key_ranges is not None:
        first = tl.maximum(first, reach.clamp(tl.load(key_ranges + 2 * token, valid, 0)))
        last = tl.minimum(last, reach.clamp(tl.load(key_ranges + 2 * token + 1, valid, 0)) - 1)
        low, high, shared_low, shared_high = reach.bounds(first, last + 1, valid)
    return (low, high, shared_low, shared_high), (position, first, last, ancestors), tree_start


@triton.jit
def in_flat_mask(
    sequence: tl.tensor,
    token: tl.tensor,
    keys: tl.tensor,
    starts: tl.tensor | None,
    offsets: tl.tensor | None,
    size: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """`Rows.mask_start` and `Rows.mask_width`."""
    offset = 0 if offsets is None else tl.load(offsets + sequence).to(tl.int64)
    start = token.to(tl.int64) * (offset + keys) + offset
    if starts is not None:
        start += tl.load(starts + sequence)
    return start, tl.where(start >= 0, size - start, 0)


@triton.jit
def in_dense_mask(
    sequence: tl.tensor, head: tl.tensor, token: tl.tensor, strides: tl.tuple, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The same for a mask with these strides between sequences, heads and queries."""
    start = sequence.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    start += token.to(tl.int64) * strides[2]
    return start, tl.where(token < height, width, 0)
