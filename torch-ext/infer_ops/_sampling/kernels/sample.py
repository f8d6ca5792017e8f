"""Draws a token for each surveyed row."""

import triton
import triton.language as tl

from ..._runtime.kernels.bits import depth
from . import groups, layout, noise, passes, rows, search
from .groups import Summary
from .layout import Logits
from .noise import Noise
from .rows import KEPT, PEAKS, Cut, Row

ATTEMPTS, ATTEMPT_TOP_P = tl.constexpr(layout.ATTEMPTS), tl.constexpr(layout.ATTEMPT_TOP_P)


@triton.jit
def _best(row: Row, peaks: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = tl.argmax(peaks, 0) * SPEC.width
    logit, place = tl.max(rows.read(row, first + tl.arange(0, SPEC.width), SPEC), 0, return_indices=True)
    return first + place, logit


@triton.jit
def _draw_kept_group(
    row: Row, top: tl.tensor, active: tl.tensor, cut: Cut, source: Noise, stream: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """As `noise.draw_group`, among the active groups."""
    CHUNK: tl.constexpr = min(SPEC.lanes, 256)
    passes.weigh_groups(row, top, active, cut, False, SPEC)
    fastest, winner = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.int32)
    for first in range(0, active, CHUNK):
        place = first + tl.arange(0, CHUNK)
        group = passes.group_at(row, place, active, SPEC)
        speed = noise.speeds(tl.load(rows.section(row, KEPT, SPEC) + place, place < active, 0.0), source, stream, group)
        fastest, winner = tl.maximum(fastest, speed), tl.where(speed > fastest, group, winner)
    return tl.min(tl.where(fastest == tl.max(fastest, 0), winner, SPEC.groups), 0) * SPEC.width


@triton.jit
def _draw_in_group(
    row: Row, top: tl.tensor, first: tl.tensor, cut: Cut, source: Noise, stream: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    place = tl.arange(0, SPEC.width)
    logits = rows.read(row, first + place, SPEC)
    weights = tl.where(rows.keeps(cut, logits, first + place), rows.weight(logits, top, row, SPEC), 0.0)
    winner = noise.draw_token(first, weights, source, stream, SPEC)
    return first + winner, tl.max(tl.where(place == winner, logits, float("-inf")), 0)


@triton.jit
def _in_nucleus(
    row: Row, summary: Summary, token: tl.tensor, logit: tl.tensor, p: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Whether the weight ranked before a token is below p. The summary alone usually tells."""
    limit = p * summary.total
    own = rows.weight(logit, summary.top, row, SPEC)
    at_most = tl.sum(tl.where(summary.peaks >= logit, summary.masses, 0.0), 0) - own
    inside = (p >= 1) | (at_most < limit)
    if ~inside:
        ahead = tl.maximum(rows.weight(summary.peaks, summary.top, row, SPEC), summary.masses - (SPEC.width - 1) * own)
        if tl.sum(tl.where(summary.peaks > logit, ahead, 0.0), 0) < limit:
            before = Cut(logit, token * 0 - 1 if SPEC.keep_ties else token - 1)
            inside = passes.weigh(row, summary.top, passes.activate(row, summary, logit, SPEC), before, SPEC) < limit
    return inside


@triton.jit
def _draw_filtered(
    logits: Logits, row: Row, summary: Summary, source: Noise, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """An unfiltered draw that the filters keep is as good as a filtered one, and needs no search for the cut."""
    k, p, least = search.filters_of(logits, row, summary, SPEC)
    attempts = tl.where((k == 0) & (p >= ATTEMPT_TOP_P), ATTEMPTS, 0)
    cut = Cut(tl.full([], float("-inf"), tl.float32), k * 0)
    token, logit, stream, is_done = k * 0, least, k * 0, k < 0
    while ~is_done:
        is_done = stream == attempts
        if is_done:
            cut, active = search.find_cut(row, summary, k, p, least, SPEC)
            first = _draw_kept_group(row, summary.top, active, cut, source, stream, SPEC)
        else:
            first = noise.draw_group(summary.masses, source, stream, SPEC)
        token, logit = _draw_in_group(row, summary.top, first, cut, source, stream, SPEC)
        if ~is_done & (logit >= least):
            is_done = _in_nucleus(row, summary, token, logit, p, SPEC)
        stream += 1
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
    peaks, place = summary.peaks, tl.arange(0, SPEC.width)
    taken = Cut(tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32))
    for rank in range(count):
        logit, group = tl.max(peaks, 0, return_indices=True)
        token = group * SPEC.width + place
        logits = rows.read(row, token, SPEC)
        taken = Cut(
            logit, tl.min(tl.where((logits == logit) & ~rows.keeps(taken, logits, token), token, SPEC.vocab), 0)
        )
        left = tl.max(tl.where(rows.keeps(taken, logits, token), float("-inf"), logits), 0)
        peaks = tl.where(tl.arange(0, SPEC.lanes) == group, left, peaks)
        tl.store(tokens + rank, tl.where(logit > float("-inf"), taken.last_tie, 0))
        tl.store(logprobs + rank, _logprob(logit, row, summary))


@triton.jit(
    do_not_specialize=["steps", "seed", "offset", "top_n"],
    do_not_specialize_on_alignment=["tree_mask"],
)
def sample(
    logits: Logits,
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
    index = tl.program_id(0) if top_tokens is None else tl.program_id(0) // 2
    row = rows.open_row(logits, index, steps, SPEC)
    if SPEC.greedy:
        token, logit = _best(row, groups.load(row, PEAKS, float("-inf"), SPEC), SPEC)
    else:
        summary = groups.summarise(row, SPEC)
        if top_tokens is not None:
            if tl.program_id(0) % 2 == 1:
                at = index.to(tl.int64) * top_n
                _list_best(row, summary, top_tokens + at, top_logprobs + at, top_n, SPEC)
                return
        ahead = row.step if tree_mask is None else depth(tl.load(tree_mask + index))
        source = noise.open_noise(seed, offset, row, index, ahead, SPEC)
        if row.greedy | (summary.total == 0):
            token, logit = _best(row, summary.peaks, SPEC)
        elif SPEC.filters:
            token, logit = _draw_filtered(logits, row, summary, source, SPEC)
        else:
            first = noise.draw_group(summary.masses, source, 0, SPEC)
            token, logit = _draw_in_group(row, summary.top, first, Cut(float("-inf"), 0), source, 0, SPEC)
        if logprobs is not None:
            tl.store(logprobs + index, _logprob(logit, row, summary))
    tl.store(tokens + index, tl.where(logit > float("-inf"), token, 0))
    if valid is not None:
        tl.store(valid + index, logit > float("-inf"))
