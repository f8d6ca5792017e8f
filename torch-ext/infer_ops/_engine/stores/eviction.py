"""Decides what a full row of a compressed cache keeps."""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._compress.call import selection
from ..._compress.op import SELECT
from .base import Scoring
from .batch import Pass
from .head_pages import Choice, HeadPages

LEAST_SHARE = 0.2  # of the budget, that every head keeps when heads share theirs


class Scorer(Protocol):
    @property
    def recent_queries(self) -> int:
        """How many of the latest queries it reads."""

    def score(
        self, module: Any, k: Tensor, v: Tensor, queries: Tensor | None, scoring: Scoring, heads: tuple[int, int]
    ) -> Tensor:
        """From `[1, heads, tokens, dim]` tensors to scores `[1, Hkv, n]`. `heads` are their first, and the layer's."""


class Policy(NamedTuple):
    scorer: Scorer
    budget: int
    chunk: int
    adaptive: bool
    protect_first: int
    protect_last: int
    least_share: float = LEAST_SHARE

    @property
    def protection(self) -> dict[str, int]:
        return {"protect_first": self.protect_first, "protect_last": self.protect_last}


def choose(policy: Policy, pages: HeadPages, row: int, seen: int, queries: Tensor | None, inputs: Pass) -> Choice:
    """For a row that has had `seen` real tokens. `queries [n, H, D]` are its latest."""
    scoring = inputs.scoring
    lengths = pages.lengths[row, :, 0]
    sizes = lengths.tolist() if policy.adaptive else [policy.budget + policy.chunk]
    keys, values = pages.read(row, max(sizes))

    def score(heads: slice, length: int) -> Tensor:
        own_queries = None
        if queries is not None:
            own_queries = queries.transpose(0, 1).unflatten(0, (pages.heads, -1))[heads].flatten(0, 1)[None]
        own_scoring = scoring
        if scoring.sinks is not None:
            own_scoring = scoring._replace(sinks=scoring.sinks.view(pages.heads, -1)[heads].flatten())
        k = keys[:, heads, :length]
        v = values[:, heads, :length]
        return policy.scorer.score(inputs.module, k, v, own_queries, own_scoring, (heads.start, pages.heads))[0]

    if not policy.adaptive:
        scores = score(slice(0, pages.heads), sizes[0])
        return Choice(row, scores, [policy.budget] * pages.heads, seen, policy.protection)
    by_head = [score(slice(head, head + 1), length)[0] for head, length in enumerate(sizes)]
    scores = torch.nn.utils.rnn.pad_sequence(by_head, batch_first=True)
    return Choice(row, scores, _share_out(policy, scores, lengths), seen, policy.protection)


def _share_out(policy: Policy, scores: Tensor, lengths: Tensor) -> list[int]:
    """Each head gets its least share, and the rest go to the best scores of all heads."""
    heads, width = scores.shape
    least = max(math.ceil(policy.least_share * policy.budget), policy.protect_first + policy.protect_last, 1)
    own = _best(scores[:, None], least, kv_lens=lengths, **policy.protection)[:, 0]
    is_safe = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, own, True)
    # NaN ranks last, so it stands for the keys that a head does not have.
    is_present = torch.arange(width, device=scores.device) < lengths[:, None]
    scores = torch.where(is_present, scores.nan_to_num(-math.inf, math.inf, -math.inf), math.nan)
    # Ordered by position and then by head, so that ties spread evenly.
    kept = _best(scores.T.reshape(1, 1, -1), heads * policy.budget, protected=is_safe.T.reshape(1, 1, -1))
    return torch.bincount(kept.flatten() % heads, minlength=heads).tolist()


def _best(scores: Tensor, keep: int, **options: Any) -> Tensor:
    call = selection(scores, keep, **options)
    SELECT(call)
    return call.positions.long()
