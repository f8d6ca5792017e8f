"""Passes by one program over the active groups of its row: those whose peak reaches some bound.

Each pass loads a tile ahead of the one that it works on. Sums run in a fixed order, so results repeat exactly.
"""

import triton
import triton.language as tl

from ..._runtime.kernels import bits
from . import layout, rows
from .rows import ACTIVE, CUT, KEPT, Cut, Row

CANDIDATES = tl.constexpr(layout.CANDIDATES)
CUT_ENTRIES = tl.constexpr(layout.CUT_ENTRIES)
THREADS = tl.constexpr(32 * layout.ROW_WARPS)


@triton.jit
def _list(row: Row, SPEC: tl.constexpr) -> tl.tensor:
    """The address of the candidates: positions among the active groups' tokens. A bitmap follows them."""
    return rows.section(row, CUT, SPEC) + CUT_ENTRIES


@triton.jit
def _mark(row: Row, first: tl.tensor, flags: tl.tensor, SPEC: tl.constexpr) -> None:
    """Packs flags into the bitmap, from word `first` on."""
    BITS: tl.constexpr = min(flags.numel, 32)
    by_word = tl.reshape(flags, [flags.numel // BITS, BITS]).to(tl.int32)
    words = tl.sum(by_word << tl.arange(0, BITS)[None, :], 1)
    tl.store(_list(row, SPEC) + CANDIDATES + first + tl.arange(0, words.shape[0]), words.to(tl.float32, bitcast=True))


@triton.jit
def _list_marks(
    row: Row,
    length: tl.tensor,
    target: tl.tensor,
    limit: tl.tensor,
    SPEC: tl.constexpr,
    AT_ONCE: tl.constexpr = THREADS,
) -> tl.tensor:
    """Lists the set bits of the bitmap's `length` words in order, and counts them. It gives up past `limit`."""
    tl.debug_barrier()
    first = tl.full([], 0, tl.int32)
    size = tl.full([], 0, tl.int32)
    while (first < length) & (size <= limit):
        word_index = first + tl.arange(0, AT_ONCE)
        stored = tl.load(_list(row, SPEC) + CANDIDATES + word_index, word_index < length, 0.0)
        words = stored.to(tl.int32, bitcast=True)
        counts = bits.count(words)
        place = size + tl.cumsum(counts, 0) - counts
        for _ in range(tl.max(counts, 0)):
            # Each word gives up its lowest set bit, whose number is the count of the zeros below it.
            position = word_index * 32 + bits.count(~words & (words - 1))
            tl.store(target + place, position.to(tl.float32), (words != 0) & (place < limit))
            words &= words - 1
            place += 1
        first += AT_ONCE
        size += tl.sum(counts, 0)
    tl.debug_barrier()
    return size


@triton.jit
def activate(row: Row, peaks: tl.tensor, bound: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Lists the active groups in order, and counts them. If most are active, all count as such and need no list."""
    _mark(row, 0, (peaks >= bound) & (peaks > float("-inf")), SPEC)
    count = _list_marks(row, (SPEC.groups + 31) // 32, rows.section(row, ACTIVE, SPEC), SPEC.groups, SPEC)
    return tl.where(4 * count > 3 * SPEC.groups, SPEC.groups, count)


@triton.jit
def group_at(row: Row, place: tl.tensor, active: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The group at a place among the `active` ones. Past the last of those, it lies past the vocabulary."""
    listed = tl.load(rows.section(row, ACTIVE, SPEC) + place, (place < active) & (active < SPEC.groups), SPEC.groups)
    return tl.where(active < SPEC.groups, listed.to(tl.int32), place)


@triton.jit
def _fetch(row: Row, first: tl.tensor, active: tl.tensor, SPEC: tl.constexpr, STRIDE: tl.constexpr = 1) -> tl.tensor:
    group = group_at(row, first + STRIDE * tl.arange(0, SPEC.tile), active, SPEC)
    return rows.fetch(row, rows.tokens_of(group, SPEC), SPEC)


@triton.jit
def _advance(
    row: Row, fetched: tl.tensor, first: tl.tensor, active: tl.tensor, SPEC: tl.constexpr, STRIDE: tl.constexpr = 1
) -> tuple[tl.tensor, ...]:
    """Starts to load the next tile. Returns that, and the tokens and logits of the `fetched` one."""
    ahead = _fetch(row, first + STRIDE * SPEC.tile, active, SPEC, STRIDE)
    group = group_at(row, first + STRIDE * tl.arange(0, SPEC.tile), active, SPEC)
    token = rows.tokens_of(group, SPEC)
    return ahead, token, rows.adjust(row, fetched, token, group, SPEC)


@triton.jit
def _fold(tile: tl.tensor) -> tl.tensor:
    """Adds neighbours, which one thread holds, so that a running sum needs few registers and no shuffle."""
    return tl.sum(tl.reshape(tile, [tile.numel // 4, 4]), 1)


@triton.jit
def weigh(row: Row, top: tl.tensor, active: tl.tensor, cut: Cut, SPEC: tl.constexpr) -> tl.tensor:
    """The weight that a cut keeps."""
    total = tl.zeros([SPEC.tile * SPEC.width // 4], tl.float32)
    fetched = _fetch(row, 0, active, SPEC)
    for first in range(0, active, SPEC.tile):
        fetched, token, logits = _advance(row, fetched, first, active, SPEC)
        total += _fold(tl.where(rows.keeps(cut, logits, token), rows.weight(logits, top, row, SPEC), 0.0))
    return tl.sum(total, 0)


@triton.jit
def weigh_groups(row: Row, top: tl.tensor, active: tl.tensor, cut: Cut, TIES: tl.constexpr, SPEC: tl.constexpr) -> None:
    """Stores in KEPT, at each active group's place, the weight that a cut keeps, or with `TIES` its ties' count."""
    fetched = _fetch(row, 0, active, SPEC)
    for first in range(0, active, SPEC.tile):
        fetched, token, logits = _advance(row, fetched, first, active, SPEC)
        if TIES:
            units = (logits == cut.threshold).to(tl.float32)
        else:
            units = tl.where(rows.keeps(cut, logits, token), rows.weight(logits, top, row, SPEC), 0.0)
        tl.store(rows.section(row, KEPT, SPEC) + first + tl.arange(0, SPEC.tile), tl.sum(units, 1))
    tl.debug_barrier()


@triton.jit
def _add_each(sums: tl.tuple, levels: tl.tuple, logits: tl.tensor, units: tl.tensor) -> tl.tuple:
    added = ()
    for n in tl.static_range(len(levels)):
        # A product is quicker than a choice, which would wait for the same unit as the comparison.
        added = added + (sums[n] + _fold((logits >= levels[n]).to(tl.float32) * units),)
    return added


@triton.jit
def measure(
    row: Row,
    top: tl.tensor,
    active: tl.tensor,
    levels: tl.tuple,
    by_weight: tl.tensor,
    STRIDE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The weight, or the count, of the logits that reach each level. With a stride, an estimate from fewer groups."""
    sums = ()
    for _ in tl.static_range(len(levels)):
        sums = sums + (tl.zeros([SPEC.tile * SPEC.width // 4], tl.float32),)
    fetched = _fetch(row, 0, active, SPEC, STRIDE)
    for first in range(0, active, SPEC.tile * STRIDE):
        fetched, token, logits = _advance(row, fetched, first, active, SPEC, STRIDE)
        units = tl.where(by_weight, rows.weight(logits, top, row, SPEC), 1.0)
        sums = _add_each(sums, levels, logits, units)
    totals = ()
    for n in tl.static_range(len(levels)):
        totals = totals + (STRIDE * tl.sum(sums[n], 0),)
    return totals


@triton.jit
def gather(row: Row, active: tl.tensor, low: tl.tensor, high: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Lists the logits in `[low, high)` and counts them. It gives up once they are more than fit."""
    WORDS: tl.constexpr = SPEC.width // 32
    fetched = _fetch(row, 0, active, SPEC)
    for first in range(0, active, SPEC.tile):
        fetched, token, logits = _advance(row, fetched, first, active, SPEC)
        _mark(row, first * WORDS, (logits >= low) & ~(logits >= high), SPEC)  # `high` may be NaN
    return _list_marks(row, active * WORDS, _list(row, SPEC), CANDIDATES, SPEC)


@triton.jit
def mark_and_measure(
    row: Row, top: tl.tensor, active: tl.tensor, low: tl.tensor, high: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Marks the logits in `[low, high)` for `list_marked`. Returns the counts, then the weights, that reach the two."""
    zeros = tl.zeros([SPEC.tile * SPEC.width // 4], tl.float32)
    counts = (zeros, zeros)
    weights = (zeros, zeros)
    fetched = _fetch(row, 0, active, SPEC)
    for first in range(0, active, SPEC.tile):
        fetched, token, logits = _advance(row, fetched, first, active, SPEC)
        counts = _add_each(counts, (low, high), logits, 1.0)
        weights = _add_each(weights, (low, high), logits, rows.weight(logits, top, row, SPEC))
        _mark(row, first * (SPEC.width // 32), (logits >= low) & ~(logits >= high), SPEC)
    return [tl.sum(each, 0) for each in counts], [tl.sum(each, 0) for each in weights]


@triton.jit
def list_marked(row: Row, active: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """As the end of `gather`, in the longer steps that suit a few marks in a whole row."""
    return _list_marks(row, active * (SPEC.width // 32), _list(row, SPEC), CANDIDATES, SPEC, 4 * THREADS)


@triton.jit
def listed_tokens(row: Row, active: tl.tensor, size: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The `size` tokens that `gather` listed, padded with a token past the vocabulary."""
    place = tl.arange(0, CANDIDATES)
    position = tl.load(_list(row, SPEC) + place, place < size, SPEC.groups * SPEC.width).to(tl.int32)
    return group_at(row, position // SPEC.width, active, SPEC) * SPEC.width + position % SPEC.width


@triton.jit(noinline=True)
def nth_tie(row: Row, active: tl.tensor, value: tl.tensor, number: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The token of the `number`-th logit, from 1, that equals `value`; past the vocabulary if there is none."""
    weigh_groups(row, value, active, Cut(value, 0), True, SPEC)
    place = tl.arange(0, SPEC.lanes)
    counts = tl.load(rows.section(row, KEPT, SPEC) + place, place < active, 0.0)
    is_earlier = tl.cumsum(counts, 0) < number
    group = group_at(row, tl.sum(is_earlier.to(tl.int32), 0), active, SPEC)
    token = group * SPEC.width + tl.arange(0, SPEC.width)
    earlier_ties = tl.sum(tl.where(is_earlier, counts, 0.0), 0)
    is_tie = rows.read(row, token, SPEC) == value
    rank = earlier_ties + tl.cumsum(is_tie.to(tl.float32), 0)
    return tl.min(tl.where(rank >= number, token, SPEC.vocab), 0)
