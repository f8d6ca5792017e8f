"""Exact top-k of each row, in position order, by a radix search for the k-th best. Nothing is sorted.

Scores become 32-bit ranks, lowest best. Each of four passes counts one byte of the ranks that match the bytes found so
far. Every block of a row is a program, and none waits for another: the launches are the barriers.
"""

import triton
import triton.language as tl

from ..._kv.kernels.sequences import find_keys

BLOCK = tl.constexpr(2048)
DIGITS = tl.constexpr(256)
PASSES = tl.constexpr(4)
# As int32, which the ranks are stored in. Protection outranks +inf; NaN ranks below -inf, and above absent keys.
PROTECTED = tl.constexpr(0)
NOT_A_NUMBER = tl.constexpr(-2)
ABSENT = tl.constexpr(-1)


@triton.jit
def _place(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's row, its block, and its offsets in the ranks."""
    program = tl.program_id(0)
    return (program // blocks).to(tl.int64), program % blocks, program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _count(digit: tl.tensor, wanted: tl.tensor, histogram: tl.tensor) -> tl.tensor:
    counts = tl.histogram(digit.to(tl.int32), DIGITS, wanted)
    tl.atomic_add(histogram + tl.arange(0, DIGITS), counts, counts > 0, sem="relaxed")
    return counts


@triton.jit
def _search(histograms: tl.tensor, wanted: tl.tensor, PASS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first `PASS` bytes of the cut, and how many of the ranks that start with them are kept."""
    prefix = tl.full([], 0, tl.uint32)
    for earlier in tl.static_range(PASS):
        counts = tl.load(histograms + earlier * DIGITS + tl.arange(0, DIGITS))
        passed = tl.cumsum(counts, 0) < wanted
        # One reduction for both sums. A row has fewer than 2^31 ranks.
        both = tl.sum(tl.where(passed, counts.to(tl.int64) + (1 << 32), 0))
        prefix = (prefix << 8) | (both >> 32).to(tl.uint32)
        wanted = wanted - both.to(tl.int32)
    return prefix, wanted


@triton.jit(
    do_not_specialize=(
        [
            "score_row",
            "score_head",
            "mask_row",
            "mask_head",
            "count_row",
            "count_head",
            "heads",
            "keys",
            "blocks",
            "keep",
            "protect_first",
            "protect_last",
        ]
    ),
    do_not_specialize_on_alignment=["scores", "protected", "counts", "kv_starts", "kv_lens", "lengths"],
)
def rank(
    ranks: tl.tensor,
    histograms: tl.tensor,
    lengths: tl.tensor,
    scores: tl.tensor,
    score_row: tl.tensor,
    score_head: tl.tensor,
    protected: tl.tensor | None,
    mask_row: tl.tensor,
    mask_head: tl.tensor,
    counts: tl.tensor | None,
    count_row: tl.tensor,
    count_head: tl.tensor,
    kv_starts: tl.tensor | None,
    kv_lens: tl.tensor | None,
    heads: tl.tensor,
    keys: tl.tensor,
    blocks: tl.tensor,
    keep: tl.tensor,
    protect_first: tl.tensor,
    protect_last: tl.tensor,
) -> None:
    """Writes the ranks and each row's length after the selection, and makes the first pass."""
    row, block, at = _place(blocks)
    sequence = row // heads
    head = row % heads
    start, count = find_keys(sequence.to(tl.int32), None, kv_starts, kv_lens, keys)
    key = block * BLOCK + tl.arange(0, BLOCK)
    present = (key >= start) & (key < start + count)
    score = tl.load(scores + sequence * score_row + head * score_head + key, present, 0).to(tl.float32)
    bits = score.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    result = tl.where((bits < 0) & (magnitude != 0), bits, 0x7FFFFFFF - magnitude)
    result = tl.where(magnitude > 0x7F800000, NOT_A_NUMBER, result)
    is_protected = (key - start < protect_first) | (start + count - key <= protect_last)
    if protected is not None:
        is_protected |= tl.load(protected + sequence * mask_row + head * mask_head + key, present, 0) != 0
    result = tl.where(present, tl.where(is_protected, PROTECTED, result), ABSENT)
    tl.store(ranks + at, result)
    _count((result >> 24) & 255, present, histograms + row * PASSES * DIGITS)

    length = tl.minimum(count, keep)
    if counts is not None:
        own = tl.load(counts + sequence * count_row + head * count_head)
        length = tl.minimum(tl.maximum(own, 0), length).to(tl.int32)
    tl.store(lengths + row, length, block == 0)


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["lengths"])
def refine(
    ranks: tl.tensor,
    histograms: tl.tensor,
    lengths: tl.tensor,
    tallies: tl.tensor,  # [rows, blocks, DIGITS + 1]; the last pass counts the ranks below each cut that is still open
    blocks: tl.tensor,
    PASS: tl.constexpr,
) -> None:
    """Makes one of the later passes."""
    row, _, at = _place(blocks)
    own = tl.load(ranks + at).to(tl.uint32, bitcast=True)
    histograms += row * PASSES * DIGITS
    prefix, _wanted = _search(histograms, tl.load(lengths + row), PASS)
    leading = own >> (32 - 8 * PASS)
    counts = _count((own >> (24 - 8 * PASS)) & 255, leading == prefix, histograms + PASS * DIGITS)
    if PASS == PASSES - 1:
        tallies += tl.program_id(0).to(tl.int64) * (DIGITS + 1)
        better = tl.sum((leading < prefix).to(tl.int32))
        tl.store(tallies, better)
        tl.store(tallies + 1 + tl.arange(0, DIGITS), better + tl.cumsum(counts, 0))


@triton.jit(do_not_specialize=["blocks", "keep"], do_not_specialize_on_alignment=["lengths", "positions"])
def emit(
    ranks: tl.tensor,
    histograms: tl.tensor,
    lengths: tl.tensor,
    tallies: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    keep: tl.tensor,
) -> None:
    """Keeps the ranks below the cut, and the first of those on it."""
    row, block, at = _place(blocks)
    own = tl.load(ranks + at).to(tl.uint32, bitcast=True)
    length = tl.load(lengths + row)
    cut, ties_kept = _search(histograms + row * PASSES * DIGITS, length, PASSES)
    below = tl.zeros([DIGITS], tl.int32)
    reached = tl.zeros([DIGITS], tl.int32)
    for first in range(0, block, DIGITS):
        earlier = first + tl.arange(0, DIGITS)
        tally = tallies + (row * blocks + earlier) * (DIGITS + 1) + (cut & 255).to(tl.int32)
        below += tl.load(tally, earlier < block, 0)
        reached += tl.load(tally + 1, earlier < block, 0)

    # One scan counts both: ranks below the cut in the low half of a word, and ties in the high half.
    both = tl.cumsum(tl.where(own < cut, 1, tl.where(own == cut, 1 << 16, 0)), 0)
    better = tl.sum(below) + (both & 0xFFFF)
    ties = tl.sum(reached - below) + (both >> 16)
    key = block * BLOCK + tl.arange(0, BLOCK)
    positions += row * keep
    target = positions + better + tl.minimum(ties, ties_kept) - 1
    is_kept = (own < cut) | ((own == cut) & (ties <= ties_kept))
    tl.store(target, key, is_kept)
    tl.store(positions + key, -1, (key >= length) & (key < keep))
