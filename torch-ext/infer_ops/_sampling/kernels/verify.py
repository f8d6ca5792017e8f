"""Speculative verification: by rejection sampling against the drafter's distribution, or by matching drawn tokens.

As usual, p is the target's distribution and q the drafter's. The *residual* is max(p - q, 0).
"""

import triton
import triton.language as tl

from . import groups, layout, noise, rows
from .layout import Logits
from .rows import KEPT, SUMS, Row

COIN_STREAM = tl.constexpr(layout.COIN_STREAM)
RESIDUAL_STREAM = tl.constexpr(layout.RESIDUAL_STREAM)
TRIAL_STREAM = tl.constexpr(layout.TRIAL_STREAM)


@triton.jit
def _probability(row: Row, token: tl.tensor, wanted: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    token = tl.where(wanted, token, SPEC.vocab).to(tl.int32)
    return rows.probability(row, token, rows.read(row, token, SPEC), SPEC)


@triton.jit
def _test(
    target: Logits,
    draft: Logits,
    request: tl.tensor,
    steps: tl.tensor,
    token: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    stream: tl.tensor,
    SPEC: tl.constexpr,
    DRAFT: tl.constexpr,
) -> tl.tensor:
    """Whether each draft token passes, with probability min(1, p / q). Lanes past the drafts hold -1.

    A draft with q = 0 cannot have been drawn and fails, except under FlashInfer's conventions.
    """
    step = tl.minimum(tl.arange(0, token.shape[0]), steps - 2)
    real = (token >= 0) & (token < SPEC.vocab)
    row = rows.open_row(target, request * steps + step, steps, SPEC)
    p = _probability(row, token, real, SPEC)
    draft_row = rows.open_row(draft, request * (steps - 1) + step, steps - 1, DRAFT)
    q = _probability(draft_row, token, real, DRAFT)
    row_noise = noise.open_noise(seed, offset, row, request * steps + step, row.step, SPEC)
    coin = noise.uniform(row_noise, stream, step * 0)
    is_possible = p > 0
    could_be_drafted = (q > 0) | SPEC.probabilities
    return is_possible & (row.greedy | (could_be_drafted & (coin * q < p)))


@triton.jit
def _drafts(
    drafts: tl.tensor, stride: tl.tensor, request: tl.tensor, count: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    step = tl.arange(0, LANES)
    return tl.load(drafts + request.to(tl.int64) * stride + step, step < count, -1)


@triton.jit(
    do_not_specialize=["steps", "drafts_stride", "seed", "offset", "count"], do_not_specialize_on_alignment=["drafts"]
)
def judge(
    target: Logits,
    draft: Logits,
    steps: tl.tensor,
    stops: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    SPEC: tl.constexpr,
    DRAFT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Tests the first `count` drafts. A stop is twice the number accepted, plus 1 if a real draft was rejected."""
    rows.begin(SPEC, True)
    request = tl.program_id(0)
    token = _drafts(drafts, drafts_stride, request, count, LANES)
    passes = _test(target, draft, request, steps, token, seed, offset, COIN_STREAM, SPEC, DRAFT)
    stop_address = stops + request
    past_all_stops = 2 * steps
    stop_if_failed = 2 * tl.arange(0, LANES) + (token >= 0).to(tl.int32)
    tl.store(stop_address, tl.min(tl.where(passes, past_all_stops, stop_if_failed), 0))


@triton.jit
def _last_rows(
    target: Logits,
    draft: Logits,
    steps: tl.tensor,
    stops: tl.tensor,
    request: tl.tensor,
    SPEC: tl.constexpr,
    DRAFT: tl.constexpr,
) -> tuple[tl.tensor, Row, Row, tl.tensor]:
    """How many drafts are accepted, the target and draft rows there, and whether to draw from their residual."""
    stop = tl.load(stops + request)
    accepted = stop >> 1
    row = rows.open_row(target, request * steps + accepted, steps, SPEC)
    draft_row = rows.open_row(draft, request * (steps - 1) + tl.minimum(accepted, steps - 2), steps - 1, DRAFT)
    is_rejected = ((stop & 1) == 1) & ~row.greedy
    return accepted, row, draft_row, is_rejected


@triton.jit(do_not_specialize=["steps"])
def survey_residual(
    target: Logits,
    draft: Logits,
    steps: tl.tensor,
    stops: tl.tensor,
    SPEC: tl.constexpr,
    DRAFT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """At the row where a request stops, stores each group's share of p in SUMS and of max(p - q, 0) in KEPT."""
    rows.begin(SPEC, True)
    request, group = groups.own_groups(SPEC, TILE)
    _, row, draft_row, is_rejected = _last_rows(target, draft, steps, stops, request, SPEC, DRAFT)
    # Without filters the survey's sums already give p.
    if is_rejected | SPEC.filters:
        token, logits = rows.read_groups(row, group, SPEC)
        draft_group = tl.where(is_rejected, group, SPEC.groups)  # past the vocabulary, nothing is read
        draft_logits = rows.read_groups(draft_row, draft_group, DRAFT)[1]
        p = rows.probability(row, token, logits, SPEC)
        q = rows.probability(draft_row, token, draft_logits, DRAFT)
        tl.store(rows.section(row, KEPT, SPEC) + group, tl.sum(tl.maximum(p - q, 0.0), 1), group < SPEC.groups)
        if SPEC.filters:
            tl.store(rows.section(row, SUMS, SPEC) + group, tl.sum(p, 1), group < SPEC.groups)


@triton.jit(do_not_specialize=["steps", "drafts_stride", "seed", "offset"], do_not_specialize_on_alignment=["drafts"])
def emit(
    target: Logits,
    draft: Logits,
    steps: tl.tensor,
    stops: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    accept_len: tl.tensor,
    tokens: tl.tensor,
    valid: tl.tensor | None,
    trials: tl.tensor | None,
    SPEC: tl.constexpr,
    DRAFT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Draws each request's last token: from the residual after a rejection, if there is any, and otherwise from p."""
    rows.begin(SPEC, False)
    request = tl.program_id(0)
    step = tl.arange(0, LANES)
    token = _drafts(drafts, drafts_stride, request, steps - 1, LANES)
    accepted, row, draft_row, is_rejected = _last_rows(target, draft, steps, stops, request, SPEC, DRAFT)
    if SPEC.filters:
        masses = groups.load(row, SUMS, 0.0, SPEC)
    else:
        masses = groups.summarise(row, SPEC).masses
    if is_rejected:
        residual = groups.load(row, KEPT, 0.0, SPEC)
        is_rejected &= tl.max(residual, 0) > 0
        masses = tl.where(is_rejected, residual, masses)

    row_noise = noise.open_noise(seed, offset, row, request * steps + accepted, row.step, SPEC)
    first = noise.draw_group(masses, row_noise, RESIDUAL_STREAM, SPEC)
    group_tokens = first + tl.arange(0, SPEC.width)
    p = _probability(row, group_tokens, True, SPEC)
    q = _probability(draft_row, group_tokens, is_rejected, DRAFT)
    weights = tl.maximum(p - q, 0.0)
    # If p and q differ only by rounding, this launch may round the residual away.
    weights = tl.where(tl.max(weights, 0) > 0, weights, p)
    last = first + noise.draw_token(first, weights, row_noise, RESIDUAL_STREAM, SPEC)

    result = tl.where(step < accepted, token, tl.where(step == accepted, last, -1))
    tl.store(tokens + request.to(tl.int64) * steps + step, result, step < steps)
    tl.store(accept_len + request, accepted)
    if valid is not None:
        tl.store(valid + request, tl.max(p, 0) > 0)
    if trials is not None:
        again = _test(target, draft, request, steps, token, seed, offset, TRIAL_STREAM, SPEC, DRAFT)
        tl.store(trials + request, tl.sum(((step < accepted) | again).to(tl.int32), 0))


@triton.jit(do_not_specialize=["steps", "drafts_stride"], do_not_specialize_on_alignment=["drafts", "tree_mask"])
def follow(
    drawn: tl.tensor,
    drawn_valid: tl.tensor,
    steps: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: tl.tensor,
    tree_mask: tl.tensor | None,
    accept_len: tl.tensor,
    tokens: tl.tensor,
    valid: tl.tensor | None,
    path: tl.tensor | None,
    SPEC: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Walks from the root to the first child that holds the token drawn at its parent. Node n holds draft n - 1."""
    rows.begin(SPEC, False)
    request = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, LANES)
    index = request * steps + node
    exists = node < steps
    node_token = tl.load(drafts + request * drafts_stride + node - 1, exists & (node > 0), -1)
    parent = node - 1
    if tree_mask is not None:
        is_ancestor = ((tl.load(tree_mask + index, exists, 0)[:, None] >> node[None, :]) & 1) != 0
        parent = tl.max(tl.where(is_ancestor & (node[None, :] < node[:, None]), node[None, :], -1), 1)
    has_parent = exists & (parent >= 0)
    parent_index = request * steps + parent
    matches = tl.load(drawn + parent_index, has_parent, 0) == node_token
    matches &= tl.load(drawn_valid + parent_index, has_parent, 0) != 0

    visited = tl.full([LANES], -1, tl.int32)  # the node at each depth of the walk
    accepted = steps * 0 - 1
    current = steps * 0
    while current < LANES:
        accepted += 1
        visited = tl.where(node == accepted, current, visited)
        current = tl.min(tl.where(matches & (parent == current), node, LANES), 0)
    tl.store(tokens + index, tl.load(drawn + request * steps + visited, visited >= 0, -1), exists)
    tl.store(accept_len + request, accepted)
    if valid is not None:
        tl.store(valid + request, tl.load(drawn_valid + request * steps + tl.max(visited, 0)))
    if path is not None:
        tl.store(path + index, visited, exists)
