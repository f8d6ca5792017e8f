"""Rows of logits after penalties and masks, and what the filters keep of them. In fp64, on the CPU."""

import functools
import math

import torch
from torch import Tensor

from ..call import Sampling
from ..kernels.layout import GREEDY_BELOW


def of_requests(value: float | Tensor, request: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.cpu()[request].to(dtype)
    return torch.full(request.shape, value, dtype=dtype)


class Distribution:
    """Of the given rows, counted across requests."""

    def __init__(self, call: Sampling, index: Tensor) -> None:
        steps, vocab = call.logits.shape[1:]
        self.call, self.request, self.step = call, index // steps, index % steps
        values = [of_requests(value, self.request, torch.float32)[:, None] for value in call.parameters]
        temperature, top_k, top_p, self.min_p, *penalties = values
        self.greedy = ~(temperature >= GREEDY_BELOW)
        self.temperature = torch.where(self.greedy, 1.0, temperature.clamp_max(1e30))
        self.top_k = torch.where((top_k >= 1) & (top_k < vocab) & ~self.greedy, top_k, 0).long()
        self.top_p = torch.where(self.greedy, 0.0, torch.where(top_p < 1, top_p.clamp_min(0), 1.0))

        origin = self.request if call.indices is None else call.indices.cpu()[self.request]
        logits = call.logits[origin.clamp(0, len(call.logits) - 1), self.step].cpu().float()
        if call.has_penalties:
            logits = self._penalise(logits, *penalties)
        possible = logits > (0 if call.probabilities else -math.inf)
        if call.allowed is not None:
            words = call.allowed[self.request % call.allowed.shape[0], self.step % call.allowed.shape[1]].cpu()
            possible &= ((words[..., None] >> torch.arange(32, dtype=torch.int32)) & 1).flatten(1)[:, :vocab] != 0
        self.logits = logits.masked_fill(~possible, -math.inf)
        top = self.logits.amax(1, keepdim=True).double()
        self.valid = top[:, 0] > -math.inf
        relative = (logits / top).log() if call.probabilities else (logits - top) / self.temperature
        self.log_weights = relative.masked_fill(logits == top, 0).masked_fill(~possible, -math.inf)

    @functools.cached_property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    @functools.cached_property
    def kept(self) -> Tensor:
        kept = self.logits > -math.inf
        if bool(((self.top_k > 0) | (self.top_p < 1)).any()):
            ranked, order = self.logits.sort(dim=1, descending=True, stable=True)
            in_k = (self.top_k == 0) | (ranked >= ranked.gather(1, (self.top_k - 1).clamp_min(0)))
            weights = self.weights.gather(1, order)
            basis = (weights if self.call.joint else weights * in_k).sum(1, keepdim=True)
            # Rounded as in the kernels, so that a top-p of 0.3 keeps three of ten equal tokens.
            limit = (self.top_p * basis).float()
            in_p = (self.top_p >= 1) | (weights.cumsum(1) - weights < limit)
            in_p[:, 0] = True
            if self.call.keep_ties:
                in_p = ranked >= ranked.gather(1, in_p.sum(1, keepdim=True) - 1)
            kept &= torch.empty_like(kept).scatter_(1, order, in_k & in_p)
        return kept & ~(self.log_weights < self.min_p.clamp_max(1).double().log())

    @functools.cached_property
    def probabilities(self) -> Tensor:
        weights = self.weights * self.kept
        return weights / weights.sum(1, keepdim=True).clamp_min(1)

    def _penalise(self, logits: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor) -> Tensor:
        call = self.call
        prompt, output = (
            self._count(x if x is None else x[self.request]) for x in (call.prompt_tokens, call.output_tokens)
        )
        if call.drafts is not None:
            draft = torch.arange(call.drafts.shape[1])
            leads_here = draft < self.step[:, None]
            if call.tree_mask is not None:
                leads_here &= (call.tree_mask.cpu()[self.request, self.step, None] >> (draft + 1)) & 1 != 0
            output = output + self._count(call.drafts.cpu()[self.request].masked_fill(~leads_here, -1))
        repeated = torch.where(logits < 0, logits * repetition, logits / repetition)
        return torch.where(prompt + output > 0, repeated - (frequency * output + presence * (output > 0)), logits)

    def _count(self, tokens: Tensor | None) -> Tensor:
        vocab = self.call.logits.shape[2]
        counts = torch.zeros(len(self.request), vocab, dtype=torch.float32)
        if tokens is None:
            return counts
        tokens = tokens.cpu().long()
        return counts.scatter_add_(1, tokens.clamp(0, vocab - 1), ((tokens >= 0) & (tokens < vocab)).float())
