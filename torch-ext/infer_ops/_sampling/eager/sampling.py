"""Filtering, sampling and verification in plain PyTorch, a block of requests at a time."""

import math

import torch
from torch import Tensor

from ..call import Sampling
from ..kernels.layout import ATTEMPT_TOP_P, ATTEMPTS, COIN_STREAM, RESIDUAL_STREAM, TRIAL_STREAM
from .distribution import Distribution, of_requests
from .noise import Noise

LOGITS_PER_BLOCK = 2**21


@torch.no_grad()
def run(call: Sampling) -> None:
    steps, vocab = call.logits.shape[1:]
    size = max(1, LOGITS_PER_BLOCK // (steps * max(vocab, 128)))
    with torch.device("cpu"):
        for first in range(0, call.requests, size):
            requests = slice(first, min(first + size, call.requests))
            rows = Distribution(call, torch.arange(requests.start * steps, requests.stop * steps))
            if call.filtered is not None:
                logits = (rows.logits / rows.temperature).masked_fill(~rows.kept, -math.inf)
                results = {"filtered": rows.probabilities if call.normalise else logits}
            elif call.accept_len is None:
                results = _sample(call, rows)
            elif call.draft_logits is None:
                results = _match(call, rows, requests)
            else:
                results = _reject(call, rows, requests)
            for name, result in results.items():
                if (out := getattr(call, name)) is not None:
                    out[requests] = result.to(out.dtype)


def _noise(call: Sampling, rows: Distribution) -> Noise:
    seed = of_requests(call.seed if call.seeds is None else call.seeds, rows.request, torch.int64) & (2**63 - 1)
    offset = of_requests(call.offset if call.offsets is None else call.offsets, rows.request, torch.int64)
    if call.salted:
        return Noise(seed, rows.request * call.logits.shape[1] + rows.step, offset)
    depth = rows.step
    if call.tree_mask is not None:
        depth = ((call.tree_mask.cpu()[rows.request, rows.step, None] >> torch.arange(64)) & 1).sum(1) - 1
    return Noise(seed, torch.zeros_like(seed), offset + depth)


def _draw(call: Sampling, rows: Distribution) -> Tensor:
    tokens, noise = rows.logits.argmax(1), _noise(call, rows)
    attempts = (ATTEMPTS * ((rows.top_k == 0) & (rows.top_p >= ATTEMPT_TOP_P)))[:, 0]
    pending, stream = (rows.valid & ~rows.greedy[:, 0]).nonzero()[:, 0], 0
    while len(pending):
        allowed = rows.kept[pending] | (stream < attempts[pending, None])
        tokens[pending] = noise.select(pending).draw(rows.weights[pending] * allowed, stream)
        pending, stream = pending[~rows.kept[pending, tokens[pending]]], stream + 1
    return tokens


def _sample(call: Sampling, rows: Distribution) -> dict[str, Tensor]:
    results = {"tokens": _draw(call, rows), "valid": rows.valid}
    if call.logprobs is not None:
        logprobs = rows.log_weights - rows.weights.sum(1, keepdim=True).clamp_min(1).log()
        results["logprobs"] = logprobs.gather(1, results["tokens"][:, None])[:, 0]
        if call.top_tokens is not None and (count := call.top_tokens.shape[1]):
            ranked, order = (x[:, :count] for x in rows.logits.sort(dim=1, descending=True, stable=True))
            results |= {"top_tokens": order * (ranked > -math.inf), "top_logprobs": logprobs.gather(1, order)}
    return results


def _match(call: Sampling, rows: Distribution, requests: slice) -> dict[str, Tensor]:
    assert call.drafts is not None
    steps = call.logits.shape[1]
    drawn, valid, node = _draw(call, rows).view(-1, steps), rows.valid.view(-1, steps), torch.arange(steps)
    own = torch.nn.functional.pad(call.drafts[requests].cpu(), (1, 0), value=-1)
    parent = (node - 1).expand_as(drawn)
    if call.tree_mask is not None:
        is_ancestor = ((call.tree_mask[requests, :, None].cpu() >> node) & 1 != 0) & (node < node[:, None])
        parent = torch.where(is_ancestor, node, -1).amax(2)
    matches = (parent >= 0) & (drawn.gather(1, parent.clamp_min(0)) == own) & valid.gather(1, parent.clamp_min(0))
    path = torch.zeros_like(drawn)
    for depth in range(1, steps):
        children = matches & (parent == path[:, depth - 1, None])
        path[:, depth] = torch.where(children.any(1), children.int().argmax(1), -1)
    return {
        "accept_len": (path > 0).sum(1),
        "tokens": drawn.gather(1, path.clamp_min(0)).masked_fill(path < 0, -1),
        "valid": valid.gather(1, path.amax(1, keepdim=True))[:, 0],
        "path": path,
    }


def _reject(call: Sampling, rows: Distribution, requests: slice) -> dict[str, Tensor]:
    assert call.drafts is not None
    steps, vocab = call.logits.shape[1:]
    draft = Distribution(call.of_draft(), torch.arange(requests.start * (steps - 1), requests.stop * (steps - 1)))
    token = torch.nn.functional.pad(call.drafts[requests].cpu().long(), (0, 1), value=-1)
    greedy, noise, step = rows.greedy.view_as(token), _noise(call, rows), torch.arange(steps)
    p = rows.probabilities.view(-1, steps, vocab)
    q = torch.nn.functional.pad(draft.probabilities.view(-1, steps - 1, vocab), (0, 0, 0, 1))
    q = q * ((token >= 0) & ~greedy)[..., None]
    own_p, own_q = (x.gather(2, token.clamp(0, vocab - 1)[..., None])[..., 0] for x in (p, q))

    def passes(stream: int) -> Tensor:
        coin = noise.uniform(stream, torch.zeros(1, 1, dtype=torch.int64)).view_as(token)
        is_lucky = ((own_q > 0) | call.probabilities) & (coin * own_q < own_p)
        return (token >= 0) & (token < vocab) & (own_p > 0) & (greedy | is_lucky)

    accepted = passes(COIN_STREAM).long().cumprod(1).sum(1)
    stop = torch.arange(len(token)) * steps + accepted
    p, q = p.flatten(0, 1)[stop], q.flatten(0, 1)[stop]
    residual = (p - q).clamp_min(0)
    last = noise.select(stop).draw(torch.where(residual.any(1, keepdim=True), residual, p), RESIDUAL_STREAM)
    before = step < accepted[:, None]
    return {
        "accept_len": accepted,
        "tokens": torch.where(before, token, torch.where(step == accepted[:, None], last[:, None], -1)),
        "valid": rows.valid[stop],
        "trials": (before | passes(TRIAL_STREAM)).sum(1),
    }
