"""Narrows down where a row's cut lies.

*Keys* number the floats in order, and a *band* of keys, `[low, high)`, holds the answer. While it holds more logits
than fit in registers, a pass over the active groups narrows it. Then its logits are listed. If the cut keeps thousands
of tokens, a sample of the groups tells where to look, and one pass is often enough.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import groups, layout, passes, rows
from .groups import Summary
from .rows import Row

CANDIDATES = tl.constexpr(layout.CANDIDATES)
PIVOTS = tl.constexpr(4)  # the keys that one pass tries
SAMPLE_STRIDE = tl.constexpr(8)
SAMPLE_PASSES = tl.constexpr(3)
SAMPLED_FROM = tl.constexpr(2 * layout.CANDIDATES)  # a target. No token adds more than 1, so a sample is then fair
UNKNOWN_WEIGHT = tl.constexpr(-1.0)
GUESSES = tl.constexpr(2)
GUESSED_SIZE = tl.constexpr(0.875 * layout.CANDIDATES)  # the logits in a guessed band, with room for error


class Band(NamedTuple):
    low: Any
    high: Any
    reached: Any  # the measure from `low` up
    above: Any  # the measure from `high` up, which is short of the target
    target: Any


@triton.jit
def to_key(value: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    bits = tl.cast(value, tl.float32).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) >> SPEC.unused_bits


@triton.jit
def to_value(key: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The inverse of `to_key`. The key after that of +inf gives NaN, which nothing reaches."""
    bits = key << SPEC.unused_bits
    return tl.where(bits < 0, -bits - 2147483647 - 1, bits).to(tl.float32, bitcast=True)


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Their mean, rounded down. Their sum, like their difference, may not fit in int32."""
    return (low & high) + ((low ^ high) >> 1)


@triton.jit
def least_peak(summary: Summary) -> tl.tensor:
    return tl.min(tl.where(summary.peaks > float("-inf"), summary.peaks, summary.top), 0)


@triton.jit
def _inside(band: Band, key: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(key, band.low + 1), band.high - 1).to(tl.int32)


@triton.jit
def _crossing(reached: tl.tensor, above: tl.tensor, target: tl.tensor) -> tl.tensor:
    """How far through a range the measure would meet the target, if it fell evenly from `reached` to `above`."""
    return (reached - target) / tl.maximum(reached - above, 1e-30)


@triton.jit
def _pivot(
    band: Band, summary: Summary, least: tl.tensor, turn: tl.tensor, N: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The N-th key to try in pass number `turn`.

    The first pass spreads its pivots evenly in value. The next two put them around the interpolated answer. Later ones
    spread them evenly in keys, which always comes to an end.
    """
    # Few logits lie further below the least peak than twice its distance from the top.
    start = tl.maximum(to_value(band.low, SPEC), least - 2 * (summary.top - least))
    guess = _crossing(band.reached, band.above, band.target)
    DISTANCE: tl.constexpr = 0.03 if N == 1 or N == 2 else 0.15
    OFFSET: tl.constexpr = -DISTANCE if N < 2 else DISTANCE
    share = tl.where(turn == 0, (N + 1) / (PIVOTS + 1), guess + OFFSET)
    pivot = to_key(start + share * (to_value(band.high - 1, SPEC) - start), SPEC)
    even = band.low + (band.high.to(tl.int64) - band.low) * (N + 1) // (PIVOTS + 1)
    pivot = tl.where(turn < 3, pivot.to(tl.int64) + N // 2, even)
    return _inside(band, pivot)


@triton.jit
def _pivots(band: Band, summary: Summary, turn: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    least = least_peak(summary)
    pivots = ()
    for n in tl.static_range(PIVOTS):
        pivots = pivots + (_pivot(band, summary, least, turn, n, SPEC),)
    return pivots


@triton.jit
def _tighten(band: Band, pivots: tl.tuple, measures: tl.tuple) -> Band:
    """`measures` are those from each pivot up."""
    low, high, reached, above, target = band
    for n in tl.static_range(len(pivots)):
        raises_low = (measures[n] >= target) & (pivots[n] > low)
        lowers_high = (measures[n] < target) & (pivots[n] < high)
        low = tl.where(raises_low, pivots[n], low)
        reached = tl.where(raises_low, measures[n], reached)
        high = tl.where(lowers_high, pivots[n], high)
        above = tl.where(lowers_high, measures[n], above)
    return Band(low, high, reached, above, target)


@triton.jit
def _narrow(
    row: Row,
    summary: Summary,
    active: tl.tensor,
    band: Band,
    pivots: tl.tuple,
    by_weight: tl.tensor,
    share: tl.tensor,
    STRIDE: tl.constexpr,
    SPEC: tl.constexpr,
) -> Band:
    """One pass that measures the row at `low` and at each pivot. Unless `share` is 0, it sets the target anew."""
    keys = (band.low,) + pivots
    levels = ()
    for n in tl.static_range(PIVOTS + 1):
        levels = levels + (to_value(keys[n], SPEC),)
    measures = passes.measure(row, summary.top, active, levels, by_weight, STRIDE, SPEC)

    reached = measures[0]
    target = tl.where(share > 0, share * reached, tl.minimum(band.target, reached))
    return _tighten(Band(band.low, band.high, reached, band.above, target), pivots, measures[1:])


@triton.jit
def least_unit(row: Row, summary: Summary, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The least that one logit of the band adds to the measure."""
    return tl.where(by_weight, tl.maximum(rows.weight(to_value(band.low, SPEC), summary.top, row, SPEC), 1e-30), 1.0)


@triton.jit
def _most_logits(row: Row, summary: Summary, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """How many the band may hold."""
    at_most = (band.reached - band.above) / least_unit(row, summary, band, by_weight, SPEC)
    return tl.minimum(at_most, 1e9).to(tl.int32)


@triton.jit
def _guess_from_sample(
    row: Row,
    summary: Summary,
    active: tl.tensor,
    band: Band,
    by_weight: tl.tensor,
    share: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logit at the sample's cut, and the width of a range around it that about fills the list."""
    rough = band
    size = active * SPEC.width
    turn = active * 0
    while (turn < SAMPLE_PASSES) & (size > SAMPLE_STRIDE * CANDIDATES) & (rough.high > rough.low + 1):
        pivots = _pivots(rough, summary, turn, SPEC)
        first_share = tl.where(turn == 0, share, 0.0)
        rough = _narrow(row, summary, active, rough, pivots, by_weight, first_share, SAMPLE_STRIDE, SPEC)
        size = _most_logits(row, summary, rough, by_weight, SPEC)
        turn += 1
    start = to_value(rough.low, SPEC)
    width = to_value(rough.high - 1, SPEC) - start
    return start + _crossing(rough.reached, rough.above, rough.target) * width, width * GUESSED_SIZE / tl.maximum(
        size, 1
    )


@triton.jit
def _try_guesses(
    row: Row,
    summary: Summary,
    active: tl.tensor,
    band: Band,
    by_weight: tl.tensor,
    share: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[Band, tl.tensor, tl.tensor]:
    """As `isolate`, or else it returns too large a size. One pass both tests a guess and marks its logits."""
    centre, width = _guess_from_sample(row, summary, active, band, by_weight, share, SPEC)
    weight_above = tl.full([], UNKNOWN_WEIGHT, tl.float32)
    size = active * 0 + CANDIDATES + 1
    guesses = active * 0
    while (guesses < GUESSES) & (size > CANDIDATES) & (band.high > band.low + 1):
        low = _inside(band, to_key(centre - width / 2, SPEC))
        high = _inside(band, to_key(centre + width / 2, SPEC).to(tl.int64) + 1)
        start = to_value(low, SPEC)
        end = to_value(high, SPEC)
        counts, weights = passes.mark_and_measure(row, summary.top, active, start, end, SPEC)
        reached = tl.where(by_weight, weights[0], counts[0])
        above = tl.where(by_weight, weights[1], counts[1])
        count = counts[0] - counts[1]
        band = _tighten(band, (low, high), (reached, above))
        if (reached >= band.target) & (above < band.target) & (count <= CANDIDATES):
            size = passes.list_marked(row, active, SPEC)
            band = Band(low, high, reached, above, band.target)
            weight_above = weights[1]
        centre = start + _crossing(reached, above, band.target) * (end - start)
        width = (end - start) * GUESSED_SIZE / tl.maximum(count, 1)
        guesses += 1
    return band, size, weight_above


@triton.jit(noinline=True)
def _narrow_and_list(
    row: Row, active: tl.tensor, band: Band, by_weight: tl.tensor, share: tl.tensor, SPEC: tl.constexpr
) -> tuple[Band, tl.tensor, tl.tensor]:
    """As `isolate`, for a band that is too wide to be listed as it is."""
    summary = groups.summarise(row, SPEC)
    size = active * 0 + CANDIDATES + 1
    weight_above = tl.full([], UNKNOWN_WEIGHT, tl.float32)
    if band.target >= SAMPLED_FROM:
        band, size, weight_above = _try_guesses(row, summary, active, band, by_weight, share, SPEC)
    turn = active * 0
    while (size > CANDIDATES) & (band.high > band.low + 1):
        band = _narrow(row, summary, active, band, _pivots(band, summary, turn, SPEC), by_weight, 0.0, 1, SPEC)
        size = _most_logits(row, summary, band, by_weight, SPEC)
        if size <= CANDIDATES:
            size = passes.gather(row, active, to_value(band.low, SPEC), to_value(band.high, SPEC), SPEC)
        turn += 1
    return band, size, weight_above


@triton.jit
def isolate(
    row: Row, active: tl.tensor, band: Band, by_weight: tl.tensor, share: tl.tensor, SPEC: tl.constexpr
) -> tuple[Band, tl.tensor, tl.tensor]:
    """Narrows the band until its logits are listed, and counts them. If they still do not fit, all are equal.

    It also returns the weight above the band, or UNKNOWN_WEIGHT. `share` is the target over the measure from the band's
    `low` up, or 0 if that is not known. A sample tells a share better than an amount.
    """
    size = active * 0 + CANDIDATES + 1
    weight_above = tl.full([], UNKNOWN_WEIGHT, tl.float32)
    if active <= CANDIDATES // 2:
        size = passes.gather(row, active, to_value(band.low, SPEC), to_value(band.high, SPEC), SPEC)
    if size > CANDIDATES:
        band, size, weight_above = _narrow_and_list(row, active, band, by_weight, share, SPEC)
    return band, size, weight_above
