"""Which keys a query sees, by its position. `Reach.key_range` is the PyTorch twin.

These functions do only arithmetic, so Triton and Gluon kernels can both call them, on scalars or on a tile's rows.
"""

import triton
import triton.language as tl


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
def includes(distance: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Whether a query sees the key that is `distance` after its position."""
    return (distance <= right) & (distance >= -left)
