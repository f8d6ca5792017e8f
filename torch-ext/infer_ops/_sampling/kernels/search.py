"""Finds a row's exact cut.

Top-k and top-p ask the same question: going down from the largest logit, where does a *measure* reach a target? The
measure is the count of tokens for top-k, and their weight for top-p.

The search runs on *keys*, which number the floats in order. It keeps a *band* of keys, `[low, high)`, that holds the
answer. The summary gives a first band. While that holds more logits than fit in registers, a pass over the active
groups narrows it. Then its logits are listed, and bisected in registers. If the cut keeps thousands of tokens, passes
over a sample of the groups first tell where to look.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import layout, passes, rows
from .groups import Summary
from .layout import Logits
from .rows import Cut, Row

CANDIDATES = tl.constexpr(layout.CANDIDATES)
PIVOTS = tl.constexpr(4)  # the keys that one pass tries
SAMPLE_STRIDE = tl.constexpr(8)
SAMPLE_PASSES = tl.constexpr(3)
SAMPLED_FROM = tl.constexpr(2 * layout.CANDIDATES)  # a target. No token adds more than 1, so a sample is then fair
# Sums over the list are in fixed point, which makes them exact, and leaves the low bits of an int64 for a count.
FIXED_ONE = tl.constexpr(2.0**40)
FIXED_UNIT = tl.constexpr(2**40)  # the same, as an integer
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
    """The inverse of `_key`. The key after that of +inf gives NaN, which nothing reaches."""
    bits = key << SPEC.unused_bits
    return tl.where(bits < 0, -bits - 2147483647 - 1, bits).to(tl.float32, bitcast=True)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Their mean, rounded down. Their sum, like their difference, may not fit in int32."""
    return (low & high) + ((low ^ high) >> 1)


@triton.jit
def _least_peak(summary: Summary) -> tl.tensor:
    return tl.min(tl.where(summary.peaks > float("-inf"), summary.peaks, summary.top), 0)


@triton.jit
def _bound_by_count(summary: Summary, top_k: tl.tensor, floor: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A key that `top_k` peaks reach, and few more than that. It is `floor` if there are not that many peaks."""
    count = tl.sum((summary.peaks > float("-inf")).to(tl.int32), 0)
    low = _key(_least_peak(summary), SPEC)
    high = _key(summary.top, SPEC) + 1
    few = tl.cdiv(top_k + top_k // 8 + 6, SPEC.tile) * SPEC.tile
    while (count > few) & (high > low + 1):
        middle = _middle(low, high)
        reached = tl.sum((summary.peaks >= _value(middle, SPEC)).to(tl.int32), 0)
        enough = reached >= top_k
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle)
        count = tl.where(enough, reached, count)
    return tl.where(count >= top_k, low, floor)


@triton.jit
def _bound_by_weight(row: Row, summary: Summary, target: tl.tensor, floor: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A key below which the row surely holds too little weight to be needed for `target`."""
    spare = (summary.total - target) * 0.999 - summary.total * 1e-6  # with room for rounding
    others = summary.masses - rows.weight(summary.peaks, summary.top, row, SPEC)
    low = floor
    # Bisects the base-2 logarithm of a token's weight, between -48 and 0.
    level = tl.full([], -24.0, tl.float32)
    step = tl.full([], 12.0, tl.float32)
    for _ in range(7):
        value = rows.logit_at(level, summary.top, row, SPEC)
        at_most = tl.minimum(others, (SPEC.width - 1) * rows.weight(value, summary.top, row, SPEC))
        safe = tl.sum(tl.where(summary.peaks >= value, at_most, summary.masses), 0) <= spare
        low = tl.where(safe, tl.maximum(low, _key(value, SPEC)), low)
        level += tl.where(safe, step, -step)
        step /= 2
    return low


@triton.jit
def _inside(band: Band, key: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(key, band.low + 1), band.high - 1).to(tl.int32)


@triton.jit
def _pivot(
    band: Band, summary: Summary, least: tl.tensor, turn: tl.tensor, N: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The N-th key to try in pass number `turn`.

    The first pass spreads its pivots evenly in value. The next two put them around the interpolated answer. Later ones
    spread them evenly in keys, which always comes to an end.
    """
    # Few logits lie further below the least peak than twice its distance from the top.
    start = tl.maximum(_value(band.low, SPEC), least - 2 * (summary.top - least))
    guess = (band.reached - band.target) / tl.maximum(band.reached - band.above, 1e-30)
    DISTANCE: tl.constexpr = 0.03 if N == 1 or N == 2 else 0.15
    OFFSET: tl.constexpr = -DISTANCE if N < 2 else DISTANCE
    share = tl.where(turn == 0, (N + 1) / (PIVOTS + 1), guess + OFFSET)
    pivot = _key(start + share * (_value(band.high - 1, SPEC) - start), SPEC)
    even = band.low + (band.high.to(tl.int64) - band.low) * (N + 1) // (PIVOTS + 1)
    pivot = tl.where(turn < 3, pivot.to(tl.int64) + N // 2, even)
    return _inside(band, pivot)


@triton.jit
def _pivots(band: Band, summary: Summary, turn: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    least = _least_peak(summary)
    pivots = ()
    for n in tl.static_range(PIVOTS):
        pivots = pivots + (_pivot(band, summary, least, turn, n, SPEC),)
    return pivots


@triton.jit
def _narrow(
    row: Row,
    summary: Summary,
    active: tl.tensor,
    band: Band,
    pivots: tl.tuple,
    by_weight: tl.tensor,
    STRIDE: tl.constexpr,
    SPEC: tl.constexpr,
) -> Band:
    """One pass that measures the row at `low` and at each pivot."""
    keys = (band.low,) + pivots
    levels = ()
    for n in tl.static_range(PIVOTS + 1):
        levels = levels + (_value(keys[n], SPEC),)
    measures = passes.measure(row, summary.top, active, levels, by_weight, STRIDE, SPEC)

    low = band.low
    high = band.high
    reached = measures[0]
    above = band.above
    target = tl.minimum(band.target, reached)
    for n in tl.static_range(1, PIVOTS + 1):
        raises_low = (measures[n] >= target) & (keys[n] > low)
        lowers_high = (measures[n] < target) & (keys[n] < high)
        low = tl.where(raises_low, keys[n], low)
        reached = tl.where(raises_low, measures[n], reached)
        high = tl.where(lowers_high, keys[n], high)
        above = tl.where(lowers_high, measures[n], above)
    return Band(low, high, reached, above, target)


@triton.jit
def _least_unit(row: Row, summary: Summary, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The least that one logit of the band adds to the measure."""
    return tl.where(by_weight, tl.maximum(rows.weight(_value(band.low, SPEC), summary.top, row, SPEC), 1e-30), 1.0)


@triton.jit
def _most_logits(row: Row, summary: Summary, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """How many the band may hold."""
    at_most = (band.reached - band.above) / _least_unit(row, summary, band, by_weight, SPEC)
    return tl.minimum(at_most, 1e9).to(tl.int32)


@triton.jit
def _pivots_from_sample(
    row: Row, summary: Summary, active: tl.tensor, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """Keys around the sample's answer, with most of a list between each two."""
    rough = band
    size = active * SPEC.width
    turn = active * 0
    while (turn < SAMPLE_PASSES) & (size > SAMPLE_STRIDE * CANDIDATES) & (rough.high > rough.low + 1):
        rough = _narrow(
            row, summary, active, rough, _pivots(rough, summary, turn, SPEC), by_weight, SAMPLE_STRIDE, SPEC
        )
        size = _most_logits(row, summary, rough, by_weight, SPEC)
        turn += 1
    start = _value(rough.low, SPEC)
    width = _value(rough.high - 1, SPEC) - start
    guess = (rough.reached - rough.target) / tl.maximum(rough.reached - rough.above, 1e-30)
    step = 0.75 * CANDIDATES / tl.maximum(size, 1)
    pivots = ()
    for n in tl.static_range(PIVOTS):
        pivot = _key(start + (guess + (n - (PIVOTS - 1) / 2) * step) * width, SPEC)
        pivots = pivots + (_inside(band, pivot.to(tl.int64) + n // 2),)
    return pivots


@triton.jit
def _isolate(
    row: Row, summary: Summary, active: tl.tensor, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr
) -> tuple[Band, tl.tensor]:
    """Narrows the band until its logits are listed, and counts them. If they still do not fit, all are equal."""
    size = tl.where(active <= CANDIDATES // 2, 0, CANDIDATES + 1)  # a guess, until `gather` has counted
    turn = active * 0
    is_done = active < 0  # False
    while ~is_done:
        if size <= CANDIDATES:
            size = passes.gather(row, active, _value(band.low, SPEC), _value(band.high, SPEC), SPEC)
        is_done = (size <= CANDIDATES) | (band.high == band.low + 1)
        if ~is_done:
            if (turn == 0) & (band.target >= SAMPLED_FROM):
                pivots = _pivots_from_sample(row, summary, active, band, by_weight, SPEC)
            else:
                pivots = _pivots(band, summary, turn, SPEC)
            band = _narrow(row, summary, active, band, pivots, by_weight, 1, SPEC)
            size = _most_logits(row, summary, band, by_weight, SPEC)
            turn += 1
    return band, size


@triton.jit
def _fixed(weight: tl.tensor) -> tl.tensor:
    return (weight * FIXED_ONE).to(tl.int64)


@triton.jit
def _bisect(
    tokens: tl.tensor, keys: tl.tensor, units: tl.tensor, band: Band, by_weight: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The key and the last tie at which the listed logits supply what the band's target lacks."""
    packed = (units << COUNT_BITS) + 1  # one sum gives both the measure and the count
    low = band.low
    high = band.high
    reached = tl.sum(tl.where(keys >= low, packed, 0), 0)
    above = reached * 0
    needed = tl.minimum(tl.maximum(_fixed(band.target - band.above), 1), reached >> COUNT_BITS)
    while (high > low + 1) & (((reached - above) & COUNT_MASK) > 1) & (reached >> COUNT_BITS != needed):
        middle = _middle(low, high)
        measure = tl.sum(tl.where(keys >= middle, packed, 0), 0)
        enough = measure >> COUNT_BITS >= needed
        low = tl.where(enough, middle, low)
        reached = tl.where(enough, measure, reached)
        high = tl.where(enough, high, middle)
        above = tl.where(enough, above, measure)

    # Top-p may need only some of the logits that tie at the cut. A bisection on token ids finds the first of those.
    last_tie = low * 0 + SPEC.vocab
    ties = ((reached - above) & COUNT_MASK).to(tl.int32)
    if not SPEC.keep_ties:
        if by_weight & (high == low + 1) & (ties > 1):
            tie_weight = tl.maximum(((reached - above) >> COUNT_BITS) // ties, 1)
            wanted = tl.cdiv(needed - (above >> COUNT_BITS), tie_weight).to(tl.int32)
            token = tl.where(keys == low, tokens, SPEC.vocab)
            too_low = low * 0 - 1
            while (ties > wanted) & (last_tie > too_low + 1):
                middle = _middle(too_low, last_tie)
                count = tl.sum((token <= middle).to(tl.int32), 0)
                enough = count >= wanted
                last_tie = tl.where(enough, middle, last_tie)
                ties = tl.where(enough, count, ties)
                too_low = tl.where(enough, too_low, middle)
    return low, last_tie


@triton.jit
def filters_of(source: Logits, row: Row, summary: Summary, SPEC: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Top-k (0 if off), top-p (1 if off), and the least logit that min-p keeps. Greedy is a top-p of 0."""
    top_k = rows.parameter(source.top_k, row.request, tl.float32)
    top_p = rows.parameter(source.top_p, row.request, tl.float32)
    min_p = rows.parameter(source.min_p, row.request, tl.float32)
    top_k = tl.where((top_k >= 1) & (top_k < SPEC.vocab) & ~row.greedy, top_k, 0.0).to(tl.int32)
    top_p = tl.where(row.greedy, 0.0, tl.where(top_p < 1, tl.maximum(top_p, 0.0), 1.0))
    share = tl.minimum(tl.where(min_p > 0, min_p, 1.0), 1.0)
    if SPEC.probabilities:
        min_logit = summary.top * share
    else:
        min_logit = summary.top + row.temperature * tl.log(share)
    return top_k, top_p, tl.where(min_p > 0, min_logit, float("-inf"))


@triton.jit
def find_cut(
    row: Row, summary: Summary, top_k: tl.tensor, top_p: tl.tensor, min_logit: tl.tensor, SPEC: tl.constexpr
) -> tuple[Cut, tl.tensor]:
    """The cut of a row in which some token is possible, and the number of active groups, which cover all it keeps."""
    floor = _key(float("-inf"), SPEC) + 1  # the cut's key so far
    ceiling = _key(summary.top, SPEC) + 1
    last_tie = top_k * 0 + SPEC.vocab
    basis = summary.total  # the weight of which top-p is a share
    active = top_k * 0
    size = top_k * 0  # of the list
    is_listed = top_k < 0  # whether the list holds all that top-k kept; False so far

    # Stage 0 is top-k and stage 1 is top-p. As a loop, they share their compiled code.
    for stage in range(tl.where(top_k > 0, 0, 1), tl.where(top_p < 1, 2, 1)):
        by_weight = top_k * 0 + stage == 1
        target = tl.where(by_weight, top_p * basis, top_k.to(tl.float32))
        band = Band(floor, ceiling, target, target * 0, target)
        if ~is_listed:
            if by_weight:
                low = _bound_by_weight(row, summary, target, floor, SPEC)
            else:
                low = _bound_by_count(summary, top_k, floor, SPEC)
            active = passes.activate(row, summary, _value(low, SPEC), SPEC)
            band = Band(low, ceiling, target, target * 0, target)
            band, size = _isolate(row, summary, active, band, by_weight, SPEC)
        is_listed = (band.high == ceiling) & (size <= CANDIDATES)
        floor = band.low

        if size <= CANDIDATES:
            tokens = passes.listed_tokens(row, active, size, SPEC)
            logits = rows.read(row, tokens, SPEC)
            keys = _key(logits, SPEC)
            weights = _fixed(rows.weight(logits, summary.top, row, SPEC))
            units = tl.where(by_weight, weights, FIXED_UNIT)
            floor, last_tie = _bisect(tokens, keys, units, band, by_weight, SPEC)
            if is_listed & ~by_weight & (not SPEC.joint):
                basis = tl.sum(tl.where(keys >= floor, weights, 0), 0).to(tl.float32) / FIXED_ONE
        elif by_weight & (not SPEC.keep_ties):  # more logits tie at the cut than the list holds
            lacking = band.target - band.above
            wanted = tl.ceil(tl.div_rn(lacking, _least_unit(row, summary, band, by_weight, SPEC)))
            last_tie = passes.nth_tie(row, active, _value(floor, SPEC), tl.maximum(wanted, 1.0), SPEC)
        if ~is_listed & ~by_weight & (top_p < 1) & (not SPEC.joint):
            basis = passes.weigh(row, summary.top, active, Cut(_value(floor, SPEC), last_tie), SPEC)

    threshold = _value(floor, SPEC)
    if (min_logit > threshold) | (active == 0):
        threshold = tl.maximum(threshold, min_logit)
        last_tie = top_k * 0 + SPEC.vocab
        active = passes.activate(row, summary, threshold, SPEC)
    return Cut(threshold, last_tie), active
