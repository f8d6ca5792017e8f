"""Finds a row's exact cut. Top-k and top-p ask the same: where does a measure, count or weight, reach a target?

The answer lies in a band `[low, high)` of keys, which are floats numbered in order. The summary gives a first band. A
band of too many logits is narrowed by passes over its groups, so nothing overflows. The rest is bisected in registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import layout, passes, rows
from .groups import Summary
from .layout import Logits
from .rows import Cut, Row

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
    bits = tl.cast(value, tl.float32).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) >> SPEC.unused_bits


@triton.jit
def _value(key: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The key after that of +inf gives NaN, which nothing reaches."""
    bits = key << SPEC.unused_bits
    return tl.where(bits < 0, -bits - 2147483647 - 1, bits).to(tl.float32, bitcast=True)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Their sum, like their difference, may not fit in int32."""
    return (low & high) + ((low ^ high) >> 1)


@triton.jit
def _least_peak(summary: Summary) -> tl.tensor:
    return tl.min(tl.where(summary.peaks > float("-inf"), summary.peaks, summary.top), 0)


@triton.jit
def _bound_by_count(summary: Summary, k: tl.tensor, floor: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A key that the peaks of k groups reach, and of few more than that; `floor` if there are not k."""
    count = tl.sum((summary.peaks > float("-inf")).to(tl.int32), 0)
    low, high = _key(_least_peak(summary), SPEC), _key(summary.top, SPEC) + 1
    few = tl.cdiv(k + k // 8 + 6, SPEC.tile) * SPEC.tile
    while (count > few) & (high > low + 1):
        middle = _middle(low, high)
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
    pivot = _key(start + share * (_value(band.high - 1, SPEC) - start), SPEC)
    even = band.low + (band.high.to(tl.int64) - band.low) * (N + 1) // (PIVOTS + 1)
    pivot = tl.where(turn < 3, pivot.to(tl.int64) + N // 2, even)
    return tl.minimum(tl.maximum(pivot, band.low + 1), band.high - 1).to(tl.int32)


@triton.jit
def _narrow(
    row: Row, summary: Summary, active: tl.tensor, band: Band, by_weight: tl.tensor, turn: tl.tensor, SPEC: tl.constexpr
) -> Band:
    """One pass that measures the row at `low` and at each pivot."""
    least, keys, levels = _least_peak(summary), (band.low,), (_value(band.low, SPEC),)
    for n in tl.static_range(PIVOTS):
        pivot = _pivot(band, summary, least, turn, n, SPEC)
        keys, levels = keys + (pivot,), levels + (_value(pivot, SPEC),)
    measures = passes.measure(row, summary.top, active, levels, by_weight, SPEC)
    low, high, reached, above = band.low, band.high, measures[0], band.above
    target = tl.minimum(band.target, reached)
    for n in tl.static_range(1, PIVOTS + 1):
        rises, falls = (measures[n] >= target) & (keys[n] > low), (measures[n] < target) & (keys[n] < high)
        low, reached = tl.where(rises, keys[n], low), tl.where(rises, measures[n], reached)
        high, above = tl.where(falls, keys[n], high), tl.where(falls, measures[n], above)
    return Band(low, high, reached, above, target)


@triton.jit
def _least_unit(row: Row, summary: Summary, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return tl.where(by_weight, tl.maximum(rows.weight(_value(band.low, SPEC), summary.top, row, SPEC), 1e-30), 1.0)


@triton.jit
def _isolate(
    row: Row, summary: Summary, active: tl.tensor, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr
) -> tuple[Band, tl.tensor]:
    """Narrows the band until its logits are listed, and counts them. A count above the list's size: all are equal."""
    size = tl.where(active <= CANDIDATES // 2, 0, CANDIDATES + 1)  # a guess, until `gather` has counted
    turn, is_done = active * 0, active < 0
    while ~is_done:
        if size <= CANDIDATES:
            size = passes.gather(row, active, _value(band.low, SPEC), _value(band.high, SPEC), SPEC)
        is_done = (size <= CANDIDATES) | (band.high == band.low + 1)
        if ~is_done:
            band = _narrow(row, summary, active, band, by_weight, turn, SPEC)
            at_most = (band.reached - band.above) / _least_unit(row, summary, band, by_weight, SPEC)
            size, turn = tl.minimum(at_most, 1e9).to(tl.int32), turn + 1
    return band, size


@triton.jit
def _fixed(weight: tl.tensor) -> tl.tensor:
    """Sums of the list are in fixed point: exact, and able to share a word with a count."""
    return (weight * FIXED_ONE).to(tl.int64)


@triton.jit
def _bisect(
    tokens: tl.tensor, keys: tl.tensor, units: tl.tensor, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The key and the last tie at which the listed logits supply what the band's target lacks."""
    packed = (units << COUNT_BITS) + 1  # one sum gives both the measure and the count
    low, high = band.low, band.high
    reached = tl.sum(tl.where(keys >= low, packed, 0), 0)
    above = reached * 0
    needed = tl.minimum(tl.maximum(_fixed(band.target - band.above), 1), reached >> COUNT_BITS)
    while (high > low + 1) & (((reached - above) & COUNT_MASK) > 1) & (reached >> COUNT_BITS != needed):
        middle = _middle(low, high)
        measure = tl.sum(tl.where(keys >= middle, packed, 0), 0)
        enough = measure >> COUNT_BITS >= needed
        low, reached = tl.where(enough, middle, low), tl.where(enough, measure, reached)
        high, above = tl.where(enough, high, middle), tl.where(enough, above, measure)

    last_tie, ties = low * 0 + SPEC.vocab, ((reached - above) & COUNT_MASK).to(tl.int32)
    if not SPEC.keep_ties:
        if by_weight & (high == low + 1) & (ties > 1):
            each = tl.maximum(((reached - above) >> COUNT_BITS) // ties, 1)
            wanted = tl.cdiv(needed - (above >> COUNT_BITS), each).to(tl.int32)
            token, too_low = tl.where(keys == low, tokens, SPEC.vocab), low * 0 - 1
            while (ties > wanted) & (last_tie > too_low + 1):
                middle = _middle(too_low, last_tie)
                count = tl.sum((token <= middle).to(tl.int32), 0)
                enough = count >= wanted
                last_tie, ties = tl.where(enough, middle, last_tie), tl.where(enough, count, ties)
                too_low = tl.where(enough, too_low, middle)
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
def find_cut(
    row: Row, summary: Summary, k: tl.tensor, p: tl.tensor, least: tl.tensor, SPEC: tl.constexpr
) -> tuple[Cut, tl.tensor]:
    """Of a row in which some token is possible. It leaves the groups that it keeps active, and says how many are."""
    floor, ceiling = _key(float("-inf"), SPEC) + 1, _key(summary.top, SPEC) + 1
    last_tie, basis = k * 0 + SPEC.vocab, summary.total
    active, size, is_listed = k * 0, k * 0, k < 0  # whether the list holds all that top-k kept
    for stage in range(tl.where(k > 0, 0, 1), tl.where(p < 1, 2, 1)):
        by_weight = k * 0 + stage == 1
        target = tl.where(by_weight, p * basis, k.to(tl.float32))
        band = Band(floor, ceiling, target, target * 0, target)
        if ~is_listed:
            if by_weight:
                low = _bound_by_weight(row, summary, target, floor, SPEC)
            else:
                low = _bound_by_count(summary, k, floor, SPEC)
            active = passes.activate(row, summary, _value(low, SPEC), SPEC)
            band, size = _isolate(row, summary, active, Band(low, ceiling, target, target * 0, target), by_weight, SPEC)
        is_listed, floor = (band.high == ceiling) & (size <= CANDIDATES), band.low

        if size <= CANDIDATES:
            tokens = passes.listed_tokens(row, active, size, SPEC)
            logits = rows.read(row, tokens, SPEC)
            keys, weights = _key(logits, SPEC), _fixed(rows.weight(logits, summary.top, row, SPEC))
            floor, last_tie = _bisect(tokens, keys, tl.where(by_weight, weights, 1 << 40), band, by_weight, SPEC)
            if is_listed & ~by_weight & (not SPEC.joint):
                basis = tl.sum(tl.where(keys >= floor, weights, 0), 0).to(tl.float32) / FIXED_ONE
        elif by_weight & (not SPEC.keep_ties):
            number = tl.ceil(tl.div_rn(band.target - band.above, _least_unit(row, summary, band, by_weight, SPEC)))
            last_tie = passes.nth_tie(row, active, _value(floor, SPEC), tl.maximum(number, 1.0), SPEC)
        if ~is_listed & ~by_weight & (p < 1) & (not SPEC.joint):
            basis = passes.weigh(row, summary.top, active, Cut(_value(floor, SPEC), last_tie), SPEC)

    threshold = _value(floor, SPEC)
    if (least > threshold) | (active == 0):
        threshold, last_tie = tl.maximum(threshold, least), k * 0 + SPEC.vocab
        active = passes.activate(row, summary, threshold, SPEC)
    return Cut(threshold, last_tie), active
