"""Decides what a full row of `CompressedCache` keeps."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compress.call import selection
from .._compress.op import SELECT
from ..presses import ScorerPress
from ._head_pages import HeadPages

LEAST_SHARE = 0.2  # of the budget, that every head keeps when heads share theirs


class Policy(NamedTuple):
    press: ScorerPress
    budget: int
    chunk: int
    adaptive: bool
    protect_first: int
    protect_last: int


def evict(policy: Policy, pages: HeadPages, row: int, seen: int, module: Any, queries: Tensor | None) -> None:
    """The row has had `seen` real tokens, and `queries [n, H, D]` are its latest."""
    protection = {"protect_first": policy.protect_first, "protect_last": policy.protect_last}
    by_head = None if queries is None else queries.transpose(0, 1).unflatten(0, (pages.heads, -1))

    def score(heads: slice, length: int) -> Tensor:
        kwargs = {} if by_head is None else {"query_states": by_head[heads].flatten(0, 1)[None]}
        return policy.press._scores(module, None, *pages.read(row, heads, length), None, kwargs)[0]

    if not policy.adaptive:
        scores, counts = score(slice(None), policy.budget + policy.chunk), [policy.budget] * pages.heads
    else:
        lengths = pages.lengths[row, :, 0]
        each = [score(slice(head, head + 1), length)[0] for head, length in enumerate(lengths.tolist())]
        scores = torch.nn.utils.rnn.pad_sequence(each, batch_first=True)
        counts = _share_out(policy.budget, scores, lengths, protection)
    pages.evict(row, scores, counts, seen, **protection)


def _share_out(budget: int, scores: Tensor, lengths: Tensor, protection: dict[str, int]) -> list[int]:
    """Each head gets its least share, and the rest go to the best scores of all heads."""
    (heads, width), least = scores.shape, max(math.ceil(LEAST_SHARE * budget), sum(protection.values()))
    own = _best(scores[:, None], least, kv_lens=lengths, **protection)[:, 0]
    safe = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, own, True)
    # NaN ranks last, so it stands for the keys that a head does not have. Position-major, so that ties spread evenly.
    present = torch.arange(width, device=scores.device) < lengths[:, None]
    scores = torch.where(present, scores.nan_to_num(-math.inf, math.inf, -math.inf), math.nan)
    scores, safe = (x.T.reshape(1, 1, -1) for x in (scores, safe))
    return torch.bincount(_best(scores, heads * budget, protected=safe).flatten() % heads).tolist()


def _best(scores: Tensor, keep: int, **options: Any) -> Tensor:
    call = selection(scores, keep, **options)
    SELECT(call)
    return call.positions.long()
