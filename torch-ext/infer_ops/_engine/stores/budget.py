"""A layer of a padded batch that never holds more than a budget of tokens and one chunk.

An eviction overwrites tokens in the middle of a pass. So that the pass can still be undone, the layer keeps a copy of
those that it held before the pass, until the pass is committed.
"""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from . import eviction, rounds
from .batch import BatchLayer, Pass
from .eviction import Policy
from .head_pages import HeadPages, Layout, Tokens
from .rounds import Round


@dataclass
class Schedule:
    """The rounds of the current forward pass, which the first layer works out for all."""

    rounds: list[Round] | None = None


class Saved(NamedTuple):
    """Of the tokens that a row held before the pass: those that are gone, and if `is_complete`, all the others."""

    parts: list[Tokens]
    is_complete: bool


@dataclass
class Undo:
    past: int
    layout: Layout
    counts: list[int]
    queries: Tensor | None
    saved: dict[int, Saved] = field(default_factory=dict)  # for the rows that have evicted


class BudgetLayer(BatchLayer):
    def __init__(self, policy: Policy, schedule: Schedule) -> None:
        self.policy = policy
        self.schedule = schedule
        self.pages: HeadPages | None = None
        self.queries: Tensor | None = None  # [B, n, H, D], each row's latest, aligned right
        self.counts: list[int] = []  # each row's real tokens so far
        self._undo: Undo | None = None

    @property
    def device_bytes(self) -> int:
        return 0 if self.pages is None else self.pages.k.nbytes + self.pages.v.nbytes

    @property
    def template(self) -> Tensor | None:
        if self.pages is None:
            return None
        return self.pages.k[:0].view(self.pages.rows, 0, self.pages.heads, self.pages.k.shape[3])

    @property
    def shortest(self) -> int:
        return sys.maxsize

    def attend(self, inputs: Pass) -> Tensor:
        q, k, v = inputs[:3]
        batch, tokens, heads, _ = q.shape
        pages = self.pages or self._allocate(k, v)
        self._undo = Undo(inputs.past, pages.layout, self.counts, self.queries)
        if self.schedule.rounds is None:
            real = rounds.real_tokens(inputs.visibility, tokens, inputs.past + tokens)
            self.schedule.rounds = rounds.plan(real, tokens, self.counts, self.policy.budget, self.policy.chunk)

        planned = self.schedule.rounds
        if len(planned) == 1 and isinstance(planned[0].tokens, slice):
            return self._take(pages, planned[0], inputs, None).contiguous()
        out = q.new_zeros(batch, tokens + 1, heads, v.shape[3])  # the spare token is for padding
        for each in planned:
            place, real = rounds.select(each, batch, q.device)
            out[place] = self._take(pages, each, inputs._replace(q=q[place], k=k[place], v=v[place]), real)
        return out[:, :tokens].contiguous()

    def go_back_to(self, tokens: int) -> None:
        self.schedule.rounds = None
        undo = self._undo
        if undo is not None and undo.past == tokens and self.pages is not None:
            with torch.inference_mode():
                self._restore(self.pages, undo)
        self._undo = None

    def select_rows(self, rows: Tensor) -> None:
        assert self.pages is not None
        self.pages.select_rows(rows)
        self.counts = [self.counts[row] for row in rows.tolist()]
        if self.queries is not None:
            self.queries = self.queries[rows]

    def export(self) -> dict[str, Tensor]:
        assert self.pages is not None
        by_row = [self.pages.tokens_before(row, count) for row, count in enumerate(self.counts)]
        tensors = {
            "k": torch.cat([tokens.k for tokens in by_row]),
            "v": torch.cat([tokens.v for tokens in by_row]),
            "positions": self.pages.kept_positions(),
            "counts": torch.tensor(self.counts, device="cpu"),
        }
        return tensors if self.queries is None else tensors | {"queries": self.queries}

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        positions = tensors["positions"].to(device)
        k = tensors["k"].to(device)
        v = tensors["v"].to(device)
        rows, heads, _ = positions.shape
        pages = self._allocate(k.new_empty(rows, 0, heads, k.shape[1]), v.new_empty(rows, 0, heads, v.shape[1]))
        self.counts = tensors["counts"].tolist()
        self.queries = tensors["queries"].to(device) if "queries" in tensors else None
        sizes = (positions >= 0).sum((1, 2)).tolist()
        for row, (row_k, row_v) in enumerate(zip(k.split(sizes), v.split(sizes), strict=True)):
            pages.fill_row(row, positions[row], row_k, row_v, self.counts[row])

    def clear(self) -> None:
        self._undo = None
        self.pages = None
        self.queries = None
        self.counts = []
        self.schedule.rounds = None

    def _allocate(self, k: Tensor, v: Tensor) -> HeadPages:
        self.counts = [0] * len(k)
        self.pages = HeadPages(k, v, self.policy.budget, self.policy.chunk, self.policy.adaptive)
        return self.pages

    def _take(self, pages: HeadPages, each: Round, inputs: Pass, real: Tensor | None) -> Tensor:
        """Stores a round's tokens, attends, and then evicts from the rows that are full."""
        pages.append(inputs.k, inputs.v, real)
        out = pages.attend(inputs.q, inputs.scoring)
        self.counts = [earlier + count for earlier, count in zip(self.counts, each.counts, strict=True)]
        self._remember_queries(inputs.q, real)
        for row in each.full:
            self._evict(pages, row, inputs)
        return out

    def _remember_queries(self, q: Tensor, real: Tensor | None) -> None:
        size = self.policy.scorer.recent_queries
        if not size:
            return
        earlier = q.new_zeros(len(q), size, *q.shape[2:]) if self.queries is None else self.queries
        joined = torch.cat([earlier, q[:, -size:]], 1)
        if real is not None:
            is_real = torch.nn.functional.pad(real[:, -size:], (size, 0), value=True).to(torch.int8)
            joined = joined.take_along_dim(is_real.argsort(dim=1, stable=True)[..., None, None], 1)
        self.queries = joined[:, -size:]

    def _evict(self, pages: HeadPages, row: int, inputs: Pass) -> None:
        undo = self._undo
        assert undo is not None
        queries = None if self.queries is None else self.queries[row, -self.counts[row] :]
        scores, counts = eviction.choose(self.policy, pages, row, inputs.module, queries, inputs.scoring)
        if undo.counts[row] == 0:
            pages.evict(row, scores, counts, self.counts[row], self.policy.protection)
            return
        gone = undo.saved[row].parts if row in undo.saved else []
        held = pages.tokens_before(row, undo.counts[row])
        undo.saved[row] = Saved([*gone, held], is_complete=True)
        pages.evict(row, scores, counts, self.counts[row], self.policy.protection)
        undo.saved[row] = Saved([*gone, held.where(~pages.holds(row, held))], is_complete=False)

    def _restore(self, pages: HeadPages, undo: Undo) -> None:
        for row, saved in undo.saved.items():
            if not saved.is_complete:
                undo.saved[row] = Saved([*saved.parts, pages.tokens_before(row, undo.counts[row])], is_complete=True)
        pages.layout = undo.layout
        self.counts = undo.counts
        self.queries = undo.queries
        for row, saved in undo.saved.items():
            for tokens in saved.parts:
                pages.put_back(row, tokens)
