"""Finds a tile's sequence and that sequence's keys. Scalar code only, so that Gluon kernels can call it too.

Every length read here is clamped: a bad value gives a wrong result, never an access outside a tensor.
"""

import triton
import triton.language as tl


@triton.jit
def read_length(pointer: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), 0), limit).to(tl.int32)


@triton.jit
def find_queries(
    slot: tl.tensor,
    cu_seqlens: tl.tensor | None,
    batch: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A slot's sequence, that sequence's first token and token count, and the slot's tile in it.

    Packed sequence s owns the slots from `first token * GROUP // ROWS + s + 1` on: enough for its tiles, and found by
    bisection with no table. Its last slots may be idle. The tokens before and after all sequences count as the
    sequences -1 and `batch`.
    """
    if cu_seqlens is None:
        tiles = (tokens * GROUP + ROWS - 1) // ROWS
        sequence = slot // tiles
        start = slot * 0
        count = tokens
        tile = slot % tiles
    else:
        sequence = slot * 0 - 1
        highest = batch
        start = slot * 0
        end = tokens
        while sequence < highest:
            middle = (sequence + highest + 1) >> 1
            first = read_length(cu_seqlens + middle, tokens)
            reached = first * GROUP // ROWS + middle < slot
            sequence = tl.where(reached, middle, sequence)
            start = tl.where(reached, first, start)
            highest = tl.where(reached, highest, middle - 1)
            end = tl.where(reached, end, first)
        count = end - start
        tile = slot - (start * GROUP // ROWS + sequence + 1)
    return sequence, start, count, tile


@triton.jit
def find_keys(
    sequence: tl.tensor,
    cu_seqlens: tl.tensor | None,
    starts: tl.tensor | None,
    lengths: tl.tensor | None,
    capacity: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Where a sequence's cached keys start, and how many there are."""
    start = sequence * 0
    end = capacity
    if cu_seqlens is not None:
        start = read_length(cu_seqlens + sequence, capacity)
        end = read_length(cu_seqlens + sequence + 1, capacity)
    if starts is not None:
        start = tl.minimum(start + read_length(starts + sequence, capacity), capacity)
    count = tl.maximum(end - start, 0)
    if lengths is not None:
        count = tl.minimum(count, read_length(lengths + sequence, capacity))
    return start, count


@triton.jit
def split_keys(low: tl.tensor, high: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One split's even share of the keys `low .. high - 1`."""
    share = (tl.maximum(high - low, 0) + 16 * splits - 1) // (16 * splits) * 16
    return low + split * share, tl.minimum(high, low + (split + 1) * share)
