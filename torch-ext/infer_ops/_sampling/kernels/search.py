"""Finds a row's exact cut.

Top-k and top-p ask the same question: going down from the largest logit, where does a *measure* reach a target? The
measure is the count of tokens for top-k, and their weight for top-p.

The summary gives a first band of keys that holds the answer. `bands.isolate` narrows that until its logits are listed,
and those are bisected in registers.
"""

import triton
import triton.language as tl

from . import bands, layout, passes, rows
from .bands import UNKNOWN_WEIGHT, Band, midpoint, to_key, to_value
from .groups import Summary
from .layout import Logits
from .rows import Cut, Row

CANDIDATES = tl.constexpr(layout.CANDIDATES)
# Sums over the list are in fixed point, which makes them exact, and leaves the low bits of an int64 for a count.
FIXED_ONE = tl.constexpr(2.0**40)
FIXED_UNIT = tl.constexpr(2**40)  # the same, as an integer
COUNT_BITS = tl.constexpr(11)
COUNT_MASK = tl.constexpr(2**11 - 1)


@triton.jit
def _bound_by_count(summary: Summary, top_k: tl.tensor, floor: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A key that `top_k` peaks reach, and few more than that. It is `floor` if there are not that many peaks."""
    count = tl.sum((summary.peaks > float("-inf")).to(tl.int32), 0)
    low = to_key(bands.least_peak(summary), SPEC)
    high = to_key(summary.top, SPEC) + 1
    few = tl.cdiv(top_k + top_k // 8 + 6, SPEC.tile) * SPEC.tile
    while (count > few) & (high > low + 1):
        # One sum counts the peaks at two keys, each in its half of a word.
        third = tl.maximum((high.to(tl.int64) - low) // 3, 1).to(tl.int32)
        pivots = (low + third, high - third)
        in_low_half = tl.where(summary.peaks >= to_value(pivots[0], SPEC), 1, 0)
        in_high_half = tl.where(summary.peaks >= to_value(pivots[1], SPEC), 1 << 16, 0)
        both = tl.sum(in_low_half + in_high_half, 0)
        counts = (both & 0xFFFF, both >> 16)
        for n in tl.static_range(2):
            enough = counts[n] >= top_k
            low = tl.where(enough, pivots[n], low)
            high = tl.where(enough, high, tl.minimum(pivots[n], high))
            count = tl.where(enough, counts[n], count)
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
        low = tl.where(safe, tl.maximum(low, to_key(value, SPEC)), low)
        level += tl.where(safe, step, -step)
        step /= 2
    return low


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
    # Top-k's cut is seldom far above the bound that the peaks gave, so its first try is an eighth of the way up.
    middle = tl.where(by_weight, midpoint(low, high), low + tl.maximum((high >> 3) - (low >> 3), 1))
    while (high > low + 1) & (((reached - above) & COUNT_MASK) > 1) & (reached >> COUNT_BITS != needed):
        measure = tl.sum(tl.where(keys >= middle, packed, 0), 0)
        enough = measure >> COUNT_BITS >= needed
        low = tl.where(enough, middle, low)
        reached = tl.where(enough, measure, reached)
        high = tl.where(enough, high, middle)
        above = tl.where(enough, above, measure)
        middle = midpoint(low, high)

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
                middle = midpoint(too_low, last_tie)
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
    floor = to_key(float("-inf"), SPEC) + 1  # the cut's key so far
    ceiling = to_key(summary.top, SPEC) + 1
    last_tie = top_k * 0 + SPEC.vocab
    basis = summary.total  # the weight of which top-p is a share
    active = top_k * 0
    size = top_k * 0  # of the list
    is_listed = top_k < 0  # whether the list holds all that top-k kept; False so far

    # Stage 0 is top-k and stage 1 is top-p. As a loop, they share their compiled code. It has two turns at most, so
    # nothing is worth moving out of it.
    for stage in tl.range(tl.where(top_k > 0, 0, 1), tl.where(top_p < 1, 2, 1), disable_licm=True):
        by_weight = top_k * 0 + stage == 1
        target = tl.where(by_weight, top_p * basis, top_k.to(tl.float32))
        band = Band(floor, ceiling, target, target * 0, target)
        weight_above = target * 0  # of the logits above the band
        if ~is_listed:
            if by_weight:
                low = _bound_by_weight(row, summary, target, floor, SPEC)
            else:
                low = _bound_by_count(summary, top_k, floor, SPEC)
            active = passes.activate(row, summary.peaks, to_value(low, SPEC), SPEC)
            band = Band(low, ceiling, target, target * 0, target)
            share = tl.where(by_weight & (low == floor) & (not SPEC.joint), top_p, 0.0)
            band, size, weight_above = bands.isolate(row, active, band, by_weight, share, SPEC)
        is_listed = (band.high == ceiling) & (size <= CANDIDATES)
        weight_above = tl.where(is_listed, 0.0, weight_above)
        needs_basis = ~by_weight & (top_p < 1) & (not SPEC.joint)
        floor = band.low

        if size <= CANDIDATES:
            tokens = passes.listed_tokens(row, active, size, SPEC)
            logits = rows.read(row, tokens, SPEC)
            keys = to_key(logits, SPEC)
            weights = _fixed(rows.weight(logits, summary.top, row, SPEC))
            units = tl.where(by_weight, weights, FIXED_UNIT)
            floor, last_tie = _bisect(tokens, keys, units, band, by_weight, SPEC)
            if needs_basis:
                basis = weight_above + tl.sum(tl.where(keys >= floor, weights, 0), 0).to(tl.float32) / FIXED_ONE
        elif by_weight & (not SPEC.keep_ties):  # more logits tie at the cut than the list holds
            lacking = band.target - band.above
            wanted = tl.ceil(tl.div_rn(lacking, bands.least_unit(row, summary, band, by_weight, SPEC)))
            last_tie = passes.nth_tie(row, active, to_value(floor, SPEC), tl.maximum(wanted, 1.0), SPEC)
        if needs_basis & (weight_above == UNKNOWN_WEIGHT):
            basis = passes.weigh(row, summary.top, active, Cut(to_value(floor, SPEC), last_tie), SPEC)

    threshold = to_value(floor, SPEC)
    if (min_logit > threshold) | (active == 0):
        threshold = tl.maximum(threshold, min_logit)
        last_tie = top_k * 0 + SPEC.vocab
        active = passes.activate(row, summary.peaks, threshold, SPEC)
    return Cut(threshold, last_tie), active
