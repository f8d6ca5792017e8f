"""Filtering, sampling and verification in plain PyTorch, on the CPU, a block of requests at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..call import Outputs, Sampling
from ..kernels.layout import ATTEMPT_TOP_P, ATTEMPTS, COIN_STREAM, RESIDUAL_STREAM, TRIAL_STREAM
from .distribution import Distribution, for_each_row
from .noise import Noise

LOGITS_PER_BLOCK = 2**21


def run(call: Sampling) -> None:
    block_size = max(1, LOGITS_PER_BLOCK // (call.steps * max(call.vocab, 128)))
    with torch.device("cpu"):
        for first in range(0, call.requests, block_size):
            requests = slice(first, min(first + block_size, call.requests))
            results = _run_block(call, requests)
            for name in Outputs.__dataclass_fields__:
                out = getattr(call.outputs, name)
                result = getattr(results, name)
                if out is not None and result is not None:
                    out[requests] = result.to(out.dtype)  # cast first, so that no fp64 reaches the device


def _run_block(call: Sampling, requests: slice) -> Outputs:
    rows = Distribution(call, requests)
    if call.outputs.filtered is not None:
        return _filter(call, rows)
    if call.outputs.accept_len is None:
        return _sample(call, rows)
    if call.drafts.logits is None:
        return _verify_by_matching(call, rows, requests)
    return _verify_by_rejection(call, rows, requests)


def _filter(call: Sampling, rows: Distribution) -> Outputs:
    if call.conventions.normalise:
        return Outputs(filtered=rows.probabilities)
    return Outputs(filtered=(rows.logits / rows.temperature).masked_fill(~rows.kept, -math.inf))


def _noise(call: Sampling, rows: Distribution) -> Noise:
    randomness = call.randomness
    given_seed = randomness.seed if randomness.seeds is None else randomness.seeds
    given_offset = randomness.offset if randomness.offsets is None else randomness.offsets
    seed = for_each_row(given_seed, rows.request, torch.int64) & (2**63 - 1)
    offset = for_each_row(given_offset, rows.request, torch.int64)
    if call.conventions.salted:
        return Noise(seed, salt=rows.request * call.steps + rows.step, position=offset)
    depth = rows.step
    if call.drafts.tree_mask is not None:
        ancestors = call.drafts.tree_mask.cpu()[rows.request, rows.step, None]
        depth = ((ancestors >> torch.arange(64)) & 1).sum(1) - 1
    return Noise(seed, salt=torch.zeros_like(seed), position=offset + depth)


def _draw(call: Sampling, rows: Distribution) -> Tensor:
    """As in the kernels, some rows first try unfiltered draws, and take the first that the filters keep."""
    tokens = rows.logits.argmax(1)
    noise = _noise(call, rows)
    attempts = torch.where((rows.top_k == 0) & (rows.top_p >= ATTEMPT_TOP_P), ATTEMPTS, 0)
    pending = (rows.valid & ~rows.greedy[:, 0]).nonzero()[:, 0]
    stream = 0
    while len(pending):
        may_be_drawn = rows.kept[pending] | (stream < attempts[pending])
        weights = rows.weights[pending].masked_fill(~may_be_drawn, 0)
        tokens[pending] = noise.select(pending).draw(weights, stream)
        pending = pending[~rows.kept[pending, tokens[pending]]]
        stream += 1
    return tokens


def _sample(call: Sampling, rows: Distribution) -> Outputs:
    tokens = _draw(call, rows)
    results = Outputs(tokens=tokens, valid=rows.valid)
    if call.outputs.logprobs is None:
        return results
    logprobs = rows.log_weights - rows.weights.sum(1, keepdim=True).clamp_min(1).log()
    results.logprobs = logprobs.gather(1, tokens[:, None])[:, 0]
    top_n = 0 if call.outputs.top_tokens is None else call.outputs.top_tokens.shape[1]
    if top_n > 0:
        ranked, order = rows.logits.sort(dim=1, descending=True, stable=True)
        best = order[:, :top_n]
        results.top_tokens = best.masked_fill(ranked[:, :top_n] == -math.inf, 0)
        results.top_logprobs = logprobs.gather(1, best)
    return results


def _verify_by_matching(call: Sampling, rows: Distribution, requests: slice) -> Outputs:
    """Walks from the root to the first child that holds the token drawn at its parent. Node n holds draft n - 1."""
    assert call.drafts.tokens is not None
    drawn = _draw(call, rows).view(-1, call.steps)
    valid = rows.valid.view(-1, call.steps)
    node = torch.arange(call.steps)
    node_token = pad(call.drafts.tokens[requests].cpu(), (1, 0), value=-1)
    parent = (node - 1).expand_as(drawn)
    if call.drafts.tree_mask is not None:
        ancestors = call.drafts.tree_mask[requests, :, None].cpu()
        is_ancestor = (((ancestors >> node) & 1) != 0) & (node < node[:, None])
        parent = torch.where(is_ancestor, node, -1).amax(2)
    drawn_at_parent = drawn.gather(1, parent.clamp_min(0))
    valid_at_parent = valid.gather(1, parent.clamp_min(0))
    matches = (parent >= 0) & (drawn_at_parent == node_token) & valid_at_parent

    path = torch.zeros_like(drawn)
    for depth in range(1, call.steps):
        children = matches & (parent == path[:, depth - 1, None])
        path[:, depth] = torch.where(children.any(1), children.int().argmax(1), -1)
    return Outputs(
        accept_len=(path > 0).sum(1),
        tokens=drawn.gather(1, path.clamp_min(0)).masked_fill(path < 0, -1),
        valid=valid.gather(1, path.amax(1, keepdim=True))[:, 0],
        path=path,
    )


def _verify_by_rejection(call: Sampling, rows: Distribution, requests: slice) -> Outputs:
    """Rejection sampling. As usual, p is the target's distribution and q the drafter's."""
    assert call.drafts.tokens is not None
    _, steps, vocab = call.logits.shape
    drafter = Distribution(call.of_drafter(), requests)
    noise = _noise(call, rows)
    # The last step has no draft, so it gets token -1 and a q of 0.
    token = pad(call.drafts.tokens[requests].cpu().long(), (0, 1), value=-1)
    greedy = rows.greedy.view_as(token)
    p = rows.probabilities.view(-1, steps, vocab)
    q = pad(drafter.probabilities.view(-1, steps - 1, vocab), (0, 0, 0, 1))
    q = q.masked_fill(((token < 0) | greedy)[..., None], 0)
    token_index = token.clamp(0, vocab - 1)[..., None]
    token_p = p.gather(2, token_index)[..., 0]
    token_q = q.gather(2, token_index)[..., 0]

    def passes(stream: int) -> Tensor:
        coin = noise.uniform(stream, torch.zeros(1, 1, dtype=torch.int64)).view_as(token)
        could_be_drafted = (token_q > 0) | call.conventions.probabilities
        is_lucky = could_be_drafted & (coin * token_q < token_p)
        return (token >= 0) & (token < vocab) & (token_p > 0) & (greedy | is_lucky)

    accepted = passes(COIN_STREAM).long().cumprod(1).sum(1)
    last_row = torch.arange(len(token)) * steps + accepted
    last_p = p.flatten(0, 1)[last_row]
    last_q = q.flatten(0, 1)[last_row]
    residual = (last_p - last_q).clamp_min(0)
    weights = torch.where(residual.any(1, keepdim=True), residual, last_p)
    last_token = noise.select(last_row).draw(weights, RESIDUAL_STREAM)

    step = torch.arange(steps)
    is_accepted = step < accepted[:, None]
    ending = torch.where(step == accepted[:, None], last_token[:, None], -1)
    return Outputs(
        accept_len=accepted,
        tokens=torch.where(is_accepted, token, ending),
        valid=rows.valid[last_row],
        trials=(is_accepted | passes(TRIAL_STREAM)).sum(1),
    )
