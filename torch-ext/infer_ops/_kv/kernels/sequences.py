"""Finds a tile's sequence and that sequence's keys. Scalar code only, so that Gluon kernels can call it too.

Every length read here is clamped: a bad value gives a wrong result, never an access outside a tensor.
"""

import triton
import triton.language as tl


@triton.jit
def read_length(pointer: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), 0), limit).to(tl.int32)


@triton.jit
def _find_owner(
    slot: tl.tensor,
    cu_seqlens: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPARE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The last sequence s whose `first token * GROUP // ROWS + SPARE * (s + 1)` the slot reaches, and its tokens."""
    sequence = slot * 0 - 1
    highest = batch
    start = slot * 0
    end = tokens
    while sequence < highest:
        middle = (sequence + highest + 1) >> 1
        first = read_length(cu_seqlens + middle, tokens)
        reached = first * GROUP // ROWS + SPARE * (middle + 1) <= slot
        sequence = tl.where(reached, middle, sequence)
        start = tl.where(reached, first, start)
        highest = tl.where(reached, highest, middle - 1)
        end = tl.where(reached, end, first)
    return sequence, start, end - start


@triton.jit
def own_tokens(
    sequence: tl.tensor, cu_seqlens: tl.tensor, batch: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first token and the token count of a packed sequence from -1 to `batch`."""
    start = read_length(cu_seqlens + tl.maximum(sequence, 0), tokens)
    end = read_length(cu_seqlens + tl.minimum(sequence + 1, batch), tokens)
    start = tl.where(sequence < 0, 0, start)
    end = tl.where(sequence < batch, end, tokens)
    return start, end - start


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
        sequence, start, count = _find_owner(slot, cu_seqlens, batch, tokens, GROUP, ROWS, 1)
        tile = slot - (start * GROUP // ROWS + sequence + 1)
    return sequence, start, count, tile


@triton.jit
def find_few_queries(
    slot: tl.tensor, cu_seqlens: tl.tensor, batch: tl.tensor, tokens: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """As `find_queries`, with as many slots, in an order that suits packed sequences of one tile.

    The sequences' first tiles come first, and need no bisection. The slots for further tiles follow, so that no idle
    program stands between the busy ones. The last two are for the first tiles of the sequences -1 and `batch`.
    """
    further = slot - batch
    further_slots = tokens * GROUP // ROWS
    if (further < 0) | (further >= further_slots):
        sequence = tl.where(further < 0, slot, tl.where(further == further_slots, -1, batch))
        start, count = own_tokens(sequence, cu_seqlens, batch, tokens)
        tile = slot * 0
    else:
        sequence, start, count = _find_owner(further, cu_seqlens, batch, tokens, GROUP, ROWS, 0)
        tile = 1 + further - start * GROUP // ROWS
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
