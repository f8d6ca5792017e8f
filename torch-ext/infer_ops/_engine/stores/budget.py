"""A layer of a padded batch that never holds more than a budget of tokens and one chunk."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kv import formats
from ..._kv.formats import Heads, KVFormat, Scales
from . import eviction, parts, rounds
from .batch import BatchLayer, Frozen, Pass, export_scales, saved_dtype, saved_scales
from .eviction import Policy
from .head_pages import HeadPages, Mark, Size
from .head_sealed import SealedPages
from .head_tokens import TokenPages
from .rounds import Round
from .visibility import Visibility


@dataclass
class Schedule:
    """The rounds of the current forward pass, which the first layer works out for all."""

    rounds: list[Round] | None = None


class Undo(NamedTuple):
    past: int
    mark: Mark
    queries: Tensor | None


class BudgetLayer(BatchLayer):
    def __init__(self, policy: Policy, schedule: Schedule, kv_format: KVFormat) -> None:
        self.policy = policy
        self.schedule = schedule
        self.format = kv_format
        self.pages: HeadPages | None = None
        self.queries: Tensor | None = None  # [B, n, H, D], each row's latest, aligned right
        self.counts: list[int] = []  # each row's real tokens so far
        self._undo: Undo | None = None

    @property
    def device_bytes(self) -> int:
        return 0 if self.pages is None else sum(pool.nbytes for pool in self.pages.pools)

    @property
    def template(self) -> Tensor | None:
        return None if self.pages is None else self.pages.template

    @property
    def shortest(self) -> int:
        return sys.maxsize

    @property
    def takes_latents(self) -> bool:
        """A scorer that reads queries needs the keys of their own heads."""
        if self.pages is None:
            return not self.policy.scorer.recent_queries
        return self.pages.one_head.v_dim == 0

    @property
    def room(self) -> int:
        return min(rounds.room(count, self.policy.budget, self.policy.chunk) for count in self.counts)

    def look(self, inputs: Pass) -> Tensor:
        """The new tokens see each other exactly, and all that it holds now."""
        q, k, v, past, seen, scoring, *_ = inputs
        earlier = None
        if self.pages is not None:
            earlier = parts.over_parts(q, v.shape[3], [self.pages.part(is_even=False)], scoring)
        return parts.over_latest(q, k, v, seen.from_key(past), scoring, earlier, Scales())

    def add(self, inputs: Pass) -> None:
        pages, mark = self._begin(inputs)
        for _, own, real in self._rounds(pages, inputs, mark):
            pages.append(own.k, own.stored_v, real, mark)

    def attend(self, inputs: Pass) -> Tensor:
        if inputs.visibility.key_ranges is not None:  # no eviction may cut a block of tokens that see each other
            return super().attend(inputs)
        pages, mark = self._begin(inputs)
        batch, tokens, heads, _ = inputs.q.shape
        out = None
        for place, own, real in self._rounds(pages, inputs, mark):
            result = pages.append_and_attend(own, real, mark)
            if real is None and result.shape[1] == tokens:
                out = result
                continue
            if out is None:
                out = result.new_zeros(batch, tokens + 1, heads, result.shape[3])  # the spare token is for padding
            out[place] = result
        if out is None:
            return inputs.q.new_zeros(batch, tokens, heads, inputs.v.shape[3])
        if out.shape[1] > tokens:
            out = out[:, :tokens]
        return out.contiguous()

    def freeze(self, tokens: int, padding: Visibility) -> Frozen:
        pages = self.pages
        assert pages is not None
        is_even = not pages.adaptive and 2 * min(self.counts) >= min(max(self.counts), self.policy.budget)
        k, v = (pool.new_empty(pages.rows, 0, pages.heads, pool.shape[3]) for pool in pages.pools[:2])
        return Frozen([pages.part(is_even)], k, v, pages.scales, queries=self.queries)

    def go_back_to(self, tokens: int) -> None:
        self.schedule.rounds = None
        undo = self._undo
        if undo is not None and undo.past == tokens and self.pages is not None:
            self.pages.go_back(undo.mark)
            self.counts = undo.mark.counts
            self.queries = undo.queries
        self._undo = None

    def select_rows(self, rows: Tensor) -> None:
        assert self.pages is not None
        self.pages.select_rows(rows)
        self.counts = [self.counts[row] for row in rows.tolist()]
        if self.queries is not None:
            self.queries = self.queries[rows]

    def kept_positions(self) -> Tensor:
        assert self.pages is not None
        return self.pages.kept_positions()

    def export(self) -> dict[str, Tensor]:
        pages = self.pages
        assert pages is not None
        tensors = pages.export()
        tensors["positions"] = pages.kept_positions()
        tensors["counts"] = torch.tensor(self.counts, device="cpu")
        tensors |= export_scales(pages.format, pages.scales, pages.one_head.dtype)
        if self.queries is not None:
            tensors["queries"] = self.queries
        return tensors

    def restore(self, tensors: dict[str, Tensor], tokens: int, device: torch.device) -> None:
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        rows, kv_heads, _ = tensors["positions"].shape
        heads = Heads(kv_heads, tensors["k"].shape[1], tensors["v"].shape[1], saved_dtype(tensors))
        self.pages = self._allocate(rows, heads, saved_scales(tensors), device)
        self.counts = tensors["counts"].tolist()
        self.queries = tensors.get("queries")
        self.pages.restore(tensors, self.counts)

    def clear(self) -> None:
        self._undo = None
        self.pages = None
        self.queries = None
        self.counts = []
        self.schedule.rounds = None

    def _allocate(self, rows: int, heads: Heads, scales: Scales, device: torch.device) -> HeadPages:
        kv_format = formats.for_layer(self.format, is_latent=heads.v_dim == 0)
        size = Size(rows, self.policy.budget, self.policy.chunk, self.policy.adaptive)
        if kv_format.seals:
            return SealedPages(size, heads, kv_format, scales, device)
        return TokenPages(size, heads, kv_format, scales, device)

    def _begin(self, inputs: Pass) -> tuple[HeadPages, Mark]:
        k = inputs.k
        if self.pages is None:
            heads = Heads(k.shape[2], k.shape[3], inputs.stored_v.shape[3], k.dtype)
            kv_format = formats.for_layer(self.format, inputs.is_latent)
            scales = kv_format.choose_scales(k, k if inputs.is_latent else inputs.v)
            self.counts = [0] * len(k)
            self.pages = self._allocate(len(k), heads, scales, k.device)
        self._undo = Undo(inputs.past, Mark(self.pages.layout, self.counts, k.shape[1]), self.queries)
        return self.pages, self._undo.mark

    def _rounds(self, pages: HeadPages, inputs: Pass, mark: Mark) -> Iterator[tuple[Any, Pass, Tensor | None]]:
        """Each round's place in the pass, its inputs and which of them are real. It evicts once they are stored."""
        q, k, v = inputs[:3]
        batch, tokens = k.shape[:2]
        if self.schedule.rounds is None:
            real = rounds.real_tokens(inputs.visibility, tokens, inputs.past + tokens)
            self.schedule.rounds = rounds.plan(real, tokens, self.counts, self.policy.budget, self.policy.chunk)

        for each in self.schedule.rounds:
            place, real = rounds.select(each, batch, k.device)
            own = inputs
            if real is not None or each.counts[0] < tokens:
                own = inputs._replace(q=q[place], k=k[place], v=v[place])
            yield place, own, real
            self.counts = [earlier + count for earlier, count in zip(self.counts, each.counts, strict=True)]
            self._remember_queries(own.q, real)
            for row in each.full:
                queries = None if self.queries is None else self.queries[row, -self.counts[row] :]
                choice = eviction.choose(self.policy, pages, row, self.counts[row], queries, inputs)
                pages.evict(choice, mark)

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
