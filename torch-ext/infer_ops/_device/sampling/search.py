"""Finds a row's exact cut. Top-k and top-p ask the same: where does a measure, count or weight, reach a target?

The answer lies in a band `[low, high)` of keys, which are floats numbered in order. The summary gives a first band. A
band of too many logits is narrowed by passes over its groups, so nothing overflows. The rest is bisected in registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import groups, layout, rows
from .groups import Summary
from .layout import Logits
from .rows import CUT, Cut, Row

CANDIDATES = tl.constexpr(layout.CANDIDATES)
PIVOTS = tl.constexpr(4)
FIXED_ONE = tl.constexpr(2.0**40)
COUNT_BITS = tl.constexpr(11)
COUNT_MASK = tl.constexpr(2**11 - 1)


class Band(NamedTuple):
    low: Any
    high: Any
    reached: Any  # the measure from `low` up
    above: Any  # the measure from `high` up, which is short of the target
    target: Any


@triton.jit
def _key(value: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    bits = tl.cast(value, tl.float32).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) >> SPEC.unused_bits


@triton.jit
def _value(key: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The key after that of +inf gives NaN, which nothing reaches."""
    bits = key << SPEC.unused_bits
    return tl.where(bits < 0, -bits - 2147483647 - 1, bits).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _unit(logit: tl.tensor, by_weight: tl.tensor, row: Row, summary: Summary, SPEC: tl.constexpr) -> tl.tensor:
    return tl.where(by_weight, rows.weight(logit, summary.top, row, SPEC), 1.0)


@triton.jit
def _fold(tile: tl.tensor) -> tl.tensor:
    """Adds neighbours, which one thread holds, so that a running sum needs few registers and no shuffle."""
    return tl.sum(tl.reshape(tile, [tile.numel // 4, 4]), 1)


@triton.jit
def _least_peak(summary: Summary) -> tl.tensor:
    return tl.min(tl.where(summary.peaks > float("-inf"), summary.peaks, summary.top), 0)


@triton.jit
def _bound_by_count(summary: Summary, k: tl.tensor, floor: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A key that the peaks of k groups reach, and of few more than that; `floor` if there are not k."""
    count = tl.sum((summary.peaks > float("-inf")).to(tl.int32), 0)
    low, high = _key(_least_peak(summary), SPEC), _key(summary.top, SPEC) + 1
    few = tl.cdiv(k + k // 8 + 6, SPEC.tile) * SPEC.tile
    while (count > few) & (high - low > 1):
        middle = (low + high) >> 1
        reached = tl.sum((summary.peaks >= _value(middle, SPEC)).to(tl.int32), 0)
        enough = reached >= k
        low, high, count = (
            tl.where(enough, middle, low),
            tl.where(enough, high, middle),
            tl.where(enough, reached, count),
        )
    return tl.where(count >= k, low, floor)


@triton.jit
def _bound_by_weight(row: Row, summary: Summary, target: tl.tensor, floor: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A key below which the row surely holds too little weight to be needed for `target`."""
    spare = (summary.total - target) * 0.999 - summary.total * 1e-6
    others = summary.masses - rows.weight(summary.peaks, summary.top, row, SPEC)
    low, level, step = floor, tl.full([], -24.0, tl.float32), tl.full([], 12.0, tl.float32)
    for _ in range(7):
        value = rows.logit_at(level, summary.top, row, SPEC)
        at_most = tl.minimum(others, (SPEC.width - 1) * rows.weight(value, summary.top, row, SPEC))
        safe = tl.sum(tl.where(summary.peaks >= value, at_most, summary.masses), 0) <= spare
        low = tl.where(safe, tl.maximum(low, _key(value, SPEC)), low)
        level, step = level + tl.where(safe, step, -step), step / 2
    return low


@triton.jit
def _pivot(
    band: Band, summary: Summary, least: tl.tensor, turn: tl.tensor, N: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """Evenly spread at first, then around the interpolated answer, then evenly in keys, which always ends."""
    # Few logits lie further below the least peak than twice its distance from the top.
    start = tl.maximum(_value(band.low, SPEC), least - 2 * (summary.top - least))
    guess = (band.reached - band.target) / tl.maximum(band.reached - band.above, 1e-30)
    OFFSET: tl.constexpr = (-0.15 if N == 0 else -0.03) if N < 2 else (0.03 if N == 2 else 0.15)
    share = tl.where(turn == 0, (N + 1) / (PIVOTS + 1), guess + OFFSET)
    pivot = _key(start + share * (_value(band.high - 1, SPEC) - start), SPEC) + N // 2
    pivot = tl.where(turn < 3, pivot, band.low + (band.high - band.low) * (N + 1) // (PIVOTS + 1))
    return tl.minimum(tl.maximum(pivot, band.low + 1), band.high - 1)


@triton.jit
def _narrow(
    row: Row, summary: Summary, active: tl.tensor, band: Band, by_weight: tl.tensor, turn: tl.tensor, SPEC: tl.constexpr
) -> Band:
    """One pass that measures the row at `low` and at each pivot."""
    least, nothing = _least_peak(summary), tl.zeros([SPEC.tile * SPEC.width // 4], tl.float32)
    keys, sums = (band.low,), (nothing,)
    for n in tl.static_range(PIVOTS):
        keys, sums = keys + (_pivot(band, summary, least, turn, n, SPEC),), sums + (nothing,)
    for first in tl.range(0, active, SPEC.tile, num_stages=3):
        _, _, logits = groups.read_active(row, first, active, SPEC)
        units = _unit(logits, by_weight, row, summary, SPEC)
        sums = _add_each(sums, keys, logits, units, SPEC)
    low, high, reached, above = band.low, band.high, tl.sum(sums[0], 0), band.above
    target = tl.minimum(band.target, reached)
    for n in tl.static_range(1, PIVOTS + 1):
        measure = tl.sum(sums[n], 0)
        rises, falls = (measure >= target) & (keys[n] > low), (measure < target) & (keys[n] < high)
        low, reached = tl.where(rises, keys[n], low), tl.where(rises, measure, reached)
        high, above = tl.where(falls, keys[n], high), tl.where(falls, measure, above)
    return Band(low, high, reached, above, target)


@triton.jit
def _add_each(sums: tl.tuple, keys: tl.tuple, logits: tl.tensor, units: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    added = ()
    for n in tl.static_range(PIVOTS + 1):
        added = added + (sums[n] + _fold(tl.where(logits >= _value(keys[n], SPEC), units, 0.0)),)
    return added


@triton.jit
def _candidates(row: Row, SPEC: tl.constexpr) -> tl.tensor:
    """Their logits, and `CANDIDATES` entries later their tokens."""
    return rows.section(row, CUT, SPEC) + 16


@triton.jit
def _gather(
    row: Row, summary: Summary, active: tl.tensor, band: Band, skipped: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Lists what fits of the band's logits in token order, less the first `skipped`. Counts all, and weighs the rest."""
    low, high = _value(band.low, SPEC), _value(band.high, SPEC)
    count, above = active * 0, tl.zeros([SPEC.tile * SPEC.width // 4], tl.float32)
    for first in tl.range(0, active, SPEC.tile, num_stages=3):
        _, token, logits = groups.read_active(row, first, active, SPEC)
        above += _fold(tl.where(logits >= high, rows.weight(logits, summary.top, row, SPEC), 0.0))
        inside = (logits >= low) & ~(logits >= high)
        sizes = tl.sum(inside.to(tl.int32), 1)
        place = (count - skipped - 1 + tl.cumsum(sizes, 0) - sizes)[:, None] + tl.cumsum(inside.to(tl.int32), 1)
        fits = inside & (place >= 0) & (place < CANDIDATES)
        tl.store(_candidates(row, SPEC) + place, logits, fits)
        tl.store(_candidates(row, SPEC) + CANDIDATES + place, token.to(tl.float32), fits)
        count += tl.sum(sizes, 0)
    tl.debug_barrier()
    return count, tl.sum(above, 0)


@triton.jit
def _isolate(
    row: Row, summary: Summary, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr
) -> tuple[Band, tl.tensor, tl.tensor, tl.tensor]:
    """Narrows the band until its logits fit the list or are all equal, and lists them.

    Returns the band, how many logits it holds, how many of those the list skips, and the weight above it.
    """
    active = groups.activate(row, summary.peaks >= _value(band.low, SPEC), SPEC)
    size = tl.where(active <= CANDIDATES // 2, 0, CANDIDATES + 1)  # a guess until `_gather` has counted
    turn, skipped, weight_above, is_done = active * 0, active * 0, summary.total * 0, active < 0
    while ~is_done:
        all_equal = band.high - band.low == 1
        if (size <= CANDIDATES) | all_equal:
            # Of many equal logits, list those from the last that top-p keeps.
            unit = tl.maximum(_unit(_value(band.low, SPEC), by_weight, row, summary, SPEC), 1e-30)
            whole = tl.minimum(tl.maximum(tl.ceil((band.target - band.above) / unit) - 1, 0.0), SPEC.vocab)
            skipped = tl.where(all_equal & by_weight, whole.to(tl.int32), 0)
            size, weight_above = _gather(row, summary, active, band, skipped, SPEC)
            is_done = (size <= CANDIDATES) | all_equal
        else:
            band = _narrow(row, summary, active, band, by_weight, turn, SPEC)
            unit = tl.maximum(_unit(_value(band.low, SPEC), by_weight, row, summary, SPEC), 1e-30)
            size, turn = tl.minimum((band.reached - band.above) / unit, 1e9).to(tl.int32), turn + 1
    return band, size, skipped, weight_above


@triton.jit
def _bisect(
    logits: tl.tensor,
    units: tl.tensor,
    band: Band,
    missing: tl.tensor,
    by_weight: tl.tensor,
    row: Row,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The key and the last tie at which the listed logits supply the `missing` measure."""
    # One integer sum gives both the measure, in fixed point, and the count.
    fixed = (units * FIXED_ONE).to(tl.int64)
    packed = (fixed << COUNT_BITS) + 1
    low, high = band.low, band.high
    reached = tl.sum(tl.where(logits >= _value(low, SPEC), packed, 0), 0)
    above = reached * 0
    needed = tl.minimum(tl.maximum((missing * FIXED_ONE).to(tl.int64), 1), reached >> COUNT_BITS)
    while (high - low > 1) & (((reached - above) & COUNT_MASK) > 1) & (reached >> COUNT_BITS != needed):
        middle = (low + high) >> 1
        measure = tl.sum(tl.where(logits >= _value(middle, SPEC), packed, 0), 0)
        enough = measure >> COUNT_BITS >= needed
        low, reached = tl.where(enough, middle, low), tl.where(enough, measure, reached)
        high, above = tl.where(enough, high, middle), tl.where(enough, above, measure)
    last_tie = tl.full([], SPEC.vocab, tl.int32)
    if not SPEC.keep_ties:
        if by_weight & (high - low == 1):
            tied = tl.where(logits == _value(low, SPEC), fixed, 0)
            dropped = (logits == _value(low, SPEC)) & ((above >> COUNT_BITS) + tl.cumsum(tied, 0) - tied >= needed)
            token = tl.load(_candidates(row, SPEC) + CANDIDATES + tl.arange(0, CANDIDATES), dropped, SPEC.vocab + 1)
            last_tie = tl.min(token, 0).to(tl.int32) - 1
    return low, last_tie


@triton.jit
def filters_of(source: Logits, row: Row, summary: Summary, SPEC: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Top-k (0 if off), top-p (1 if off), and the least logit that min-p keeps. Greedy is a top-p of 0."""
    k = rows.parameter(source.top_k, row.request, tl.float32)
    p = rows.parameter(source.top_p, row.request, tl.float32)
    share = rows.parameter(source.min_p, row.request, tl.float32)
    k = tl.where((k >= 1) & (k < SPEC.vocab) & ~row.greedy, k, 0.0).to(tl.int32)
    p = tl.where(row.greedy, 0.0, tl.where(p < 1, tl.maximum(p, 0.0), 1.0))
    clamped = tl.minimum(tl.where(share > 0, share, 1.0), 1.0)
    least = summary.top * clamped if SPEC.probabilities else summary.top + row.temperature * tl.log(clamped)
    return k, p, tl.where(share > 0, least, float("-inf"))


@triton.jit
def find_cut(row: Row, summary: Summary, k: tl.tensor, p: tl.tensor, least: tl.tensor, SPEC: tl.constexpr) -> Cut:
    """Of a row in which some token is possible."""
    floor, ceiling = _key(float("-inf"), SPEC) + 1, _key(summary.top, SPEC) + 1
    last_tie, basis = tl.full([], SPEC.vocab, tl.int32), summary.total
    size, is_listed = k * 0, k < 0  # whether the list holds all that top-k kept
    for stage in range(tl.where(k > 0, 0, 1), tl.where(p < 1, 2, 1)):
        by_weight = k * 0 + stage == 1
        target = tl.where(by_weight, p * basis, k.to(tl.float32))
        band = Band(floor, ceiling, target, target * 0, target)
        skipped, weight_above = k * 0, target * 0
        if ~is_listed:
            if by_weight:
                low = _bound_by_weight(row, summary, target, floor, SPEC)
            else:
                low = _bound_by_count(summary, k, floor, SPEC)
            band = Band(low, ceiling, target, target * 0, target)
            band, size, skipped, weight_above = _isolate(row, summary, band, by_weight, SPEC)

        place = tl.arange(0, CANDIDATES)
        logits = tl.load(_candidates(row, SPEC) + place, place < size - skipped, float("-inf"))
        weights = rows.weight(logits, summary.top, row, SPEC)
        tie_weight = rows.weight(_value(band.low, SPEC), summary.top, row, SPEC)
        missing = band.target - tl.where(by_weight, weight_above + skipped * tie_weight, band.above)
        floor, last_tie = _bisect(logits, tl.where(by_weight, weights, 1.0), band, missing, by_weight, row, SPEC)
        if not SPEC.joint:
            if ~by_weight & (p < 1):
                listed = tl.sum(tl.where(logits >= _value(floor, SPEC), weights, 0.0), 0)
                basis = weight_above + tl.where(size > CANDIDATES, size * tie_weight, listed)
        is_listed = (band.high == ceiling) & (size <= CANDIDATES)
    threshold = _value(floor, SPEC)
    return Cut(tl.maximum(threshold, least), tl.where(least > threshold, SPEC.vocab, last_tie))
