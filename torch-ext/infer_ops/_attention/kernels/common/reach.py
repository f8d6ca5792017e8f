"""Which keys a query sees, by its position. `Reach.key_range` is the PyTorch twin.

These functions do only arithmetic, so Triton and Gluon kernels can both call them, on scalars or on a tile's rows.
"""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(2**30 - 1)  # after the last key of any sequence


@triton.jit
def first_key(position: tl.tensor, left: tl.tensor) -> tl.tensor:
    """May be negative."""
    return position - left


@triton.jit
def last_key(
    position: tl.tensor, right: tl.tensor, boundaries: tl.tensor | None = None, sequence: tl.tensor | None = None
) -> tl.tensor:
    """May be past the sequence's keys. It never falls as the position grows, so a tile's last row sees furthest."""
    last = position + right
    if boundaries is not None:
        shared = tl.load(boundaries + 2 * sequence)
        block_end = tl.load(boundaries + 2 * sequence + 1)
        boundary = tl.where(position >= shared, tl.maximum(shared, block_end), shared)
        end = tl.minimum(boundary, 1 << 30).to(tl.int32)
        last = tl.where(shared >= 0, tl.maximum(last, end - 1), last)
    return last


@triton.jit
def clamp(key: tl.tensor) -> tl.tensor:
    """An entry of `key_ranges`, as an int32 that a count of keys can be added to."""
    return tl.minimum(tl.maximum(key, 0), NO_KEY).to(tl.int32)


@triton.jit
def bounds(first: tl.tensor, end: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of a tile's ranges: the keys `low .. high - 1` that some row sees, then those that every row sees."""
    has_keys = valid & (first < end)
    low = tl.min(tl.where(has_keys, first, NO_KEY))
    high = tl.max(tl.where(has_keys, end, 0))
    shared_low = tl.max(tl.where(valid, first, 0))
    shared_high = tl.min(tl.where(valid, end, NO_KEY))
    return low, high, shared_low, shared_high


@triton.jit
def includes(distance: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Whether a query sees the key that is `distance` after its position."""
    return (distance <= right) & (distance >= -left)
