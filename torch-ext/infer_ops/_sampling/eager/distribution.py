"""Rows of logits after penalties and masks, and what the filters keep of them.

Weights are in fp64, which Apple's GPUs lack, so everything here is computed on the CPU, wherever the inputs are.
"""

import functools
import math

import torch
from torch import Tensor

from ..call import Sampling
from ..kernels.layout import GREEDY_BELOW
from ..parameters import Value


def for_each_row(value: float | Tensor, request: Tensor, dtype: torch.dtype) -> Tensor:
    """A number, or a tensor with one for each request, as one for each row. `request` holds each row's request."""
    if isinstance(value, Tensor):
        return value.cpu()[request].to(dtype)
    return torch.full(request.shape, value, dtype=dtype)


class Distribution:
    """Of the rows of some requests. A token's weight is its probability over that of the row's best token."""

    def __init__(self, call: Sampling, requests: slice) -> None:
        row = torch.arange(requests.start * call.steps, requests.stop * call.steps)
        self.call = call
        self.request = row // call.steps
        self.step = row % call.steps

        temperature = self._column(call.parameters.temperature)
        self.greedy = ~(temperature >= GREEDY_BELOW)  # NaN is greedy too
        self.temperature = torch.where(self.greedy, 1.0, temperature.clamp_max(1e30))
        top_k = self._column(call.parameters.top_k)
        self.top_k = torch.where((top_k >= 1) & (top_k < call.vocab) & ~self.greedy, top_k, 0).long()
        top_p = self._column(call.parameters.top_p)
        top_p = torch.where(top_p < 1, top_p.clamp_min(0), 1.0)
        self.top_p = torch.where(self.greedy, 0.0, top_p)
        self.min_p = self._column(call.parameters.min_p).clamp_max(1)

        logits = self._read_logits()
        if call.parameters.has_penalties:
            logits = self._penalise(logits)
        possible = self._possible(logits)
        self.logits = logits.masked_fill(~possible, -math.inf)
        top = self.logits.amax(1, keepdim=True).double()
        self.valid = top[:, 0] > -math.inf
        if call.conventions.probabilities:
            log_weights = (logits / top).log()
        else:
            log_weights = (logits - top) / self.temperature
        log_weights = log_weights.masked_fill(logits == top, 0)  # the top may be infinite
        self.log_weights = log_weights.masked_fill(~possible, -math.inf)

    @functools.cached_property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    @functools.cached_property
    def kept(self) -> Tensor:
        kept = self.logits > -math.inf
        if bool(((self.top_k > 0) | (self.top_p < 1)).any()):
            kept &= self._in_top_k_and_top_p()
        below_min_p = self.log_weights < self.min_p.double().log()
        return kept & ~below_min_p

    @functools.cached_property
    def probabilities(self) -> Tensor:
        weights = self.weights.masked_fill(~self.kept, 0)
        return weights / weights.sum(1, keepdim=True).clamp_min(1)

    def _column(self, value: Value) -> Tensor:
        return for_each_row(value.given, self.request, torch.float32)[:, None]

    def _read_logits(self) -> Tensor:
        logits = self.call.logits
        indices = self.call.conventions.indices
        origin = self.request
        if indices is not None:
            origin = indices.cpu()[self.request].clamp(0, len(logits) - 1)
        return logits[origin, self.step].cpu().float()

    def _possible(self, logits: Tensor) -> Tensor:
        impossible_value = 0 if self.call.conventions.probabilities else -math.inf
        possible = logits > impossible_value
        allowed = self.call.context.allowed
        if allowed is not None:
            words = allowed[self.request % allowed.shape[0], self.step % allowed.shape[1]].cpu()
            bits = (words[..., None] >> torch.arange(32, dtype=torch.int32)) & 1
            possible &= bits.flatten(1)[:, : self.call.vocab] != 0
        return possible

    def _in_top_k_and_top_p(self) -> Tensor:
        conventions = self.call.conventions
        ranked, order = self.logits.sort(dim=1, descending=True, stable=True)
        kth_largest = ranked.gather(1, (self.top_k - 1).clamp_min(0))
        in_top_k = (self.top_k == 0) | (ranked >= kth_largest)

        weights = self.weights.gather(1, order)
        counted = weights if conventions.joint else weights.masked_fill(~in_top_k, 0)
        # Rounded as in the kernels, so that a top-p of 0.3 keeps three of ten equal tokens.
        limit = (self.top_p * counted.sum(1, keepdim=True)).float()
        weight_before = weights.cumsum(1) - weights
        in_top_p = (self.top_p >= 1) | (weight_before < limit)
        in_top_p[:, 0] = True
        if conventions.keep_ties:
            last_kept = ranked.gather(1, in_top_p.sum(1, keepdim=True) - 1)
            in_top_p = ranked >= last_kept
        return torch.empty_like(in_top_k).scatter_(1, order, in_top_k & in_top_p)

    def _penalise(self, logits: Tensor) -> Tensor:
        context = self.call.context
        in_prompt = torch.zeros_like(logits)
        in_output = torch.zeros_like(logits)
        if context.prompt_tokens is not None:
            _count(in_prompt, context.prompt_tokens[self.request].cpu())
        if context.output_tokens is not None:
            _count(in_output, context.output_tokens[self.request].cpu())
        if self.call.drafts.tokens is not None:
            _count(in_output, self._drafts_before(self.call.drafts.tokens))

        repetition = self._column(self.call.parameters.repetition_penalty)
        frequency = self._column(self.call.parameters.frequency_penalty)
        presence = self._column(self.call.parameters.presence_penalty)
        penalised = torch.where(logits < 0, logits * repetition, logits / repetition)
        penalised -= frequency * in_output + torch.where(in_output > 0, presence, 0.0)
        return torch.where(in_prompt + in_output > 0, penalised, logits)

    def _drafts_before(self, drafts: Tensor) -> Tensor:
        """For each row, the drafts that lead to it, and -1 in place of the others."""
        draft = torch.arange(drafts.shape[1])
        leads_here = draft < self.step[:, None]
        tree_mask = self.call.drafts.tree_mask
        if tree_mask is not None:
            ancestors = tree_mask.cpu()[self.request, self.step, None]
            leads_here &= ((ancestors >> (draft + 1)) & 1) != 0
        return drafts.cpu()[self.request].masked_fill(~leads_here, -1)


def _count(counts: Tensor, tokens: Tensor) -> None:
    """Adds 1 to `counts` for each token that lies in the vocabulary."""
    vocab = counts.shape[1]
    tokens = tokens.long()
    is_real = (tokens >= 0) & (tokens < vocab)
    counts.scatter_add_(1, tokens.clamp(0, vocab - 1), is_real.float())
