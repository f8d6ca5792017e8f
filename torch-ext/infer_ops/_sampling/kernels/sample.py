"""Draws a token for each surveyed row."""

import triton
import triton.language as tl

from ..._runtime.kernels import bits
from . import groups, layout, noise, passes, rows, search
from .groups import Summary
from .layout import Logits
from .noise import Noise
from .rows import KEPT, PEAKS, Cut, Row

ATTEMPTS = tl.constexpr(layout.ATTEMPTS)
ATTEMPT_TOP_P = tl.constexpr(layout.ATTEMPT_TOP_P)
HEAT_FROM_TILES = tl.constexpr(4)  # of active groups. Fewer are weighed as quickly as a heat is chosen
HEAT_SPEED = tl.constexpr(1 / 6)  # over the kept weight. One winner in e^6 is slower
ROUNDING_ROOM = tl.constexpr(1.01)


@triton.jit
def _best(row: Row, peaks: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first of the largest logits: its token, and itself."""
    first = tl.argmax(peaks, 0) * SPEC.width
    logit, place = tl.max(rows.read(row, first + tl.arange(0, SPEC.width), SPEC), 0, return_indices=True)
    return first + place, logit


@triton.jit
def _race(
    row: Row, top: tl.tensor, active: tl.tensor, cut: Cut, row_noise: Noise, stream: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `noise.draw_group`, among what a cut keeps of the active groups. Returns the winner's speed too."""
    CHUNK: tl.constexpr = min(SPEC.lanes, 256)
    passes.weigh_groups(row, top, active, cut, False, SPEC)
    fastest = tl.zeros([CHUNK], tl.float32)
    winner = tl.zeros([CHUNK], tl.int32)
    for first in range(0, active, CHUNK):
        place = first + tl.arange(0, CHUNK)
        group = passes.group_at(row, place, active, SPEC)
        masses = tl.load(rows.section(row, KEPT, SPEC) + place, place < active, 0.0)
        speed = noise.speeds(masses, row_noise, stream, group)
        earlier_fastest = fastest
        fastest = tl.maximum(fastest, speed)
        winner = tl.where(speed > earlier_fastest, group, winner)
    best = tl.max(fastest, 0)
    return tl.min(tl.where(fastest == best, winner, SPEC.groups), 0) * SPEC.width, best


@triton.jit(noinline=True)
def _activate_heat(
    row: Row, cut: Cut, least_speed: tl.tensor, row_noise: Noise, stream: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """As `passes.activate`, for the groups that the cut may leave fast enough."""
    summary = groups.summarise(row, SPEC)
    bounds = noise.speeds(ROUNDING_ROOM * summary.masses, row_noise, stream, tl.arange(0, SPEC.lanes))
    peaks = tl.where(bounds >= least_speed, summary.peaks, float("-inf"))
    return passes.activate(row, peaks, cut.threshold, SPEC)


@triton.jit
def _draw_kept_group(
    row: Row,
    top: tl.tensor,
    active: tl.tensor,
    cut: Cut,
    kept_weight: tl.tensor,
    row_noise: Noise,
    stream: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """As `_race`, but it seldom weighs many groups. `kept_weight` is a guess, which affects only the time.

    A group's whole mass bounds its speed. So a *heat* of the few groups that could reach some speed races first. If
    its winner does reach that speed, no other group could have won.
    """
    has_heat = active > HEAT_FROM_TILES * SPEC.tile
    least_speed = tl.where(has_heat, HEAT_SPEED * kept_weight, 0.0)
    first = active * 0
    is_done = active < 0  # False
    while ~is_done:
        if has_heat:
            active = _activate_heat(row, cut, least_speed, row_noise, stream, SPEC)
        first, speed = _race(row, top, active, cut, row_noise, stream, SPEC)
        is_done = ~(speed < least_speed)
        least_speed *= 0  # all groups run the second race
    return first


@triton.jit
def _guess_kept_weight(
    row: Row, summary: Summary, cut: Cut, top_k: tl.tensor, top_p: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    least_of_top_k = top_k * rows.weight(cut.threshold, summary.top, row, SPEC)
    return tl.maximum(top_p * tl.where(top_k > 0, least_of_top_k, summary.total), 1.0)


@triton.jit
def _draw_in_group(
    row: Row, top: tl.tensor, first: tl.tensor, cut: Cut, row_noise: Noise, stream: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Draws among the tokens that a cut keeps in the group that starts at `first`. Returns the token and its logit."""
    place = tl.arange(0, SPEC.width)
    logits = rows.read(row, first + place, SPEC)
    weights = tl.where(rows.keeps(cut, logits, first + place), rows.weight(logits, top, row, SPEC), 0.0)
    winner = noise.draw_token(first, weights, row_noise, stream, SPEC)
    return first + winner, tl.max(tl.where(place == winner, logits, float("-inf")), 0)


@triton.jit
def _in_nucleus(
    row: Row, summary: Summary, token: tl.tensor, logit: tl.tensor, top_p: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Whether top-p keeps a token. The summary bounds the weight ranked before it, and that usually decides."""
    limit = top_p * summary.total
    own = rows.weight(logit, summary.top, row, SPEC)
    at_most = tl.sum(tl.where(summary.peaks >= logit, summary.masses, 0.0), 0) - own
    inside = (top_p >= 1) | (at_most < limit)
    if ~inside:
        # A higher peak ranks before the token, and so does any mass that its group's lighter tokens cannot hold.
        peak_weights = rows.weight(summary.peaks, summary.top, row, SPEC)
        surely_before = tl.maximum(peak_weights, summary.masses - (SPEC.width - 1) * own)
        at_least = tl.sum(tl.where(summary.peaks > logit, surely_before, 0.0), 0)
        if at_least < limit:
            if SPEC.keep_ties:
                last_tie = token * 0 - 1
            else:
                last_tie = token - 1
            active = passes.activate(row, summary.peaks, logit, SPEC)
            inside = passes.weigh(row, summary.top, active, Cut(logit, last_tie), SPEC) < limit
    return inside


@triton.jit
def _draw_filtered(
    source: Logits, row: Row, summary: Summary, row_noise: Noise, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """An unfiltered draw that the filters keep is as good as a filtered one, and needs no search for the cut."""
    top_k, top_p, min_logit = search.filters_of(source, row, summary, SPEC)
    token = top_k * 0
    logit = min_logit
    stream = top_k * 0
    is_kept = top_k < 0  # False
    if (top_k == 0) & (top_p >= ATTEMPT_TOP_P):
        while ~is_kept & (stream < ATTEMPTS):
            first = noise.draw_group(summary.masses, row_noise, stream, SPEC)
            token, logit = _draw_in_group(row, summary.top, first, Cut(float("-inf"), 0), row_noise, stream, SPEC)
            if logit >= min_logit:
                is_kept = _in_nucleus(row, summary, token, logit, top_p, SPEC)
            stream += 1
    if ~is_kept:
        cut, active = search.find_cut(row, summary, top_k, top_p, min_logit, SPEC)
        kept_weight = _guess_kept_weight(row, summary, cut, top_k, top_p, SPEC)
        first = _draw_kept_group(row, summary.top, active, cut, kept_weight, row_noise, stream, SPEC)
        token, logit = _draw_in_group(row, summary.top, first, cut, row_noise, stream, SPEC)
    return token, logit


@triton.jit
def _logprob(logit: tl.tensor, row: Row, summary: Summary) -> tl.tensor:
    relative = tl.where(logit == summary.top, 0.0, logit - summary.top) / row.temperature
    return tl.where(logit > float("-inf"), relative - tl.log(tl.maximum(summary.total, 1.0)), float("-inf"))


@triton.jit
def _list_best(
    row: Row, summary: Summary, tokens: tl.tensor, logprobs: tl.tensor, count: tl.tensor, SPEC: tl.constexpr
) -> None:
    """Takes the best token from its group, and lowers that group's peak to what is left, `count` times."""
    peaks = summary.peaks
    place = tl.arange(0, SPEC.width)
    taken = Cut(tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32))
    for rank in range(count):
        logit, group = tl.max(peaks, 0, return_indices=True)
        token = group * SPEC.width + place
        logits = rows.read(row, token, SPEC)
        is_next = (logits == logit) & ~rows.keeps(taken, logits, token)
        taken = Cut(logit, tl.min(tl.where(is_next, token, SPEC.vocab), 0))
        left = tl.max(tl.where(rows.keeps(taken, logits, token), float("-inf"), logits), 0)
        peaks = tl.where(tl.arange(0, SPEC.lanes) == group, left, peaks)
        tl.store(tokens + rank, tl.where(logit > float("-inf"), taken.last_tie, 0))
        tl.store(logprobs + rank, _logprob(logit, row, summary))


@triton.jit(
    do_not_specialize=["steps", "seed", "offset", "top_n"],
    do_not_specialize_on_alignment=["tree_mask"],
)
def sample(
    source: Logits,
    steps: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    tree_mask: tl.tensor | None,
    tokens: tl.tensor,
    valid: tl.tensor | None,
    logprobs: tl.tensor | None,
    top_tokens: tl.tensor | None,
    top_logprobs: tl.tensor | None,
    top_n: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One program for each row, and beside it one that lists the row's best tokens, if they are wanted."""
    rows.begin(SPEC, False)
    index = tl.program_id(0)
    if top_tokens is not None:
        index = index // 2
    row = rows.open_row(source, index, steps, SPEC)
    if SPEC.greedy:
        token, logit = _best(row, groups.load(row, PEAKS, float("-inf"), SPEC), SPEC)
    else:
        summary = groups.summarise(row, SPEC)
        if top_tokens is not None:
            if tl.program_id(0) % 2 == 1:
                start = index.to(tl.int64) * top_n
                _list_best(row, summary, top_tokens + start, top_logprobs + start, top_n, SPEC)
                return
        if tree_mask is None:
            depth = row.step
        else:
            depth = bits.depth(tl.load(tree_mask + index))
        row_noise = noise.open_noise(seed, offset, row, index, depth, SPEC)
        if row.greedy | (summary.total == 0):
            token, logit = _best(row, summary.peaks, SPEC)
        elif SPEC.filters:
            token, logit = _draw_filtered(source, row, summary, row_noise, SPEC)
        else:
            first = noise.draw_group(summary.masses, row_noise, 0, SPEC)
            token, logit = _draw_in_group(row, summary.top, first, Cut(float("-inf"), 0), row_noise, 0, SPEC)
        if logprobs is not None:
            tl.store(logprobs + index, _logprob(logit, row, summary))
    tl.store(tokens + index, tl.where(logit > float("-inf"), token, 0))
    if valid is not None:
        tl.store(valid + index, logit > float("-inf"))
