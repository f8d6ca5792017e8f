"""Compressed KV in a format that stores each token by itself, so that an eviction only moves tokens.

To undo a pass, it keeps a copy of the tokens that the pass evicts. Making that copy must not sync, or the GPU would
wait for Python at each eviction.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compress.call import Compaction, Selection, selection
from ..._compress.op import GATHER, SCATTER, SELECT
from ..._runtime import checks as check
from ..._runtime.sizes import ceil_div
from ...attention import paged_attention
from .batch import Pass
from .head_pages import Choice, HeadPages, Layout, Mark
from .parts import from_heads, to_heads, values_of, write

UNFINISHED = "unfinished"  # in `Mark.saved`, beside the rows


class Tokens(NamedTuple):
    """Some of a row's tokens, in any order."""

    heads: Tensor  # [n]
    positions: Tensor  # [n]
    k: Tensor  # [n, D], as integers
    v: Tensor

    def where(self, chosen: Tensor) -> "Tokens":
        return Tokens(*(part[chosen] for part in self))


class Saved(NamedTuple):
    """Covers the tokens that a row held before the pass and has lost, and if `is_complete`, all the others."""

    parts: list[Tokens]
    is_complete: bool


class Eviction(NamedTuple):
    """The two steps that change the pages. They can be repeated, so `go_back` may finish them after an interrupt."""

    move: Compaction
    layout: Layout


class TokenPages(HeadPages):
    page_size = 16

    def append(self, k: Tensor, v: Tensor, real: Tensor | None, mark: Mark) -> None:
        added: Any = k.shape[1]
        if real is not None:
            ranks = real.cumsum(1)[:, None]
            slots = self.layout.slots.gather(2, (self.lengths + ranks - 1).clamp_min(0))
            slots = slots.masked_fill(~real[:, None], -1)
            added = ranks[..., -1:]
        elif added == 1:
            slots = self.layout.slots.gather(2, self.lengths)
        else:
            slots = self.layout.slots.gather(2, self.lengths + self._count(added))
        # `write_kv` would copy these itself, and could then not replay its launch.
        k = to_heads(k, self.heads).contiguous()
        v = to_heads(v, self.heads).contiguous()
        write(k, v, self.pools, slots.flatten(0, 1), self.scales)
        self.layout = self.layout._replace(lengths=self.lengths + added)

    def append_and_attend(self, inputs: Pass, real: Tensor | None, mark: Mark) -> Tensor:
        self.append(inputs.k, inputs.stored_v, real, mark)
        scoring = inputs.scoring
        k, v = self.pools
        v = values_of(k, v, inputs.v.shape[3])
        tensors = to_heads(inputs.q, self.heads), k, v, self.layout.table.flatten(0, 1), self.lengths.flatten()
        options: dict[str, Any] = {"scale": scoring.scale, "softcap": scoring.softcap}
        options |= {"k_scale": self.scales.k, "v_scale": self.scales.v}
        if scoring.sinks is None:
            return from_heads(paged_attention(*tensors, **options), self.heads)
        # Each sequence has sinks of its own, so they join afterwards.
        out, lse = paged_attention(*tensors, **options, return_lse=True)
        sinks = scoring.sinks.view(self.heads, 1, -1).repeat(self.rows, 1, 1)
        return from_heads((out * torch.sigmoid(lse - sinks)[..., None]).to(inputs.q), self.heads)

    def read(self, row: int, length: int) -> tuple[Tensor, Tensor]:
        pages = self.layout.table[row, :, : ceil_div(length, self.page_size)]
        stored = [check.as_words(pool)[pages].view(pool.dtype) for pool in self.pools]
        k, v = (each.flatten(1, 3)[None, :, :length] for each in self.format.decode(stored, self.one_head, self.scales))
        return k, values_of(k, v, k.shape[3])

    def evict(self, choice: Choice, mark: Mark) -> None:
        kept = self._select(choice)
        places = kept.positions[:, 0]
        self._save(choice.row, places, mark)
        move = self._gather(choice.row, kept.positions)
        mark.saved[UNFINISHED] = Eviction(move, self._layout_keeping(choice, places, kept.lengths))
        self._finish_eviction(mark)

    def go_back(self, mark: Mark) -> None:
        if UNFINISHED in mark.saved:
            self._finish_eviction(mark)
        for row, saved in mark.saved.items():
            if not saved.is_complete:
                held = self._copy(row, self._is_held(row), int(self.lengths[row].sum()))
                mark.saved[row] = Saved([*saved.parts, held], is_complete=True)
        self.layout = mark.layout
        for row, saved in mark.saved.items():
            for tokens in saved.parts:
                self._put_back(row, tokens.where(tokens.positions < mark.counts[row]))

    def export(self) -> dict[str, Tensor]:
        slots = self._held_slots()
        k, v = (own[slots].view(pool.dtype) for own, pool in zip(self._by_slot(), self.pools, strict=True))
        return {"k": k, "v": v}

    def _allocate(self) -> list[Tensor]:
        return self.format.allocate(self.rows * self.row_pages, self.page_size, self.one_head, self.device)

    def _fill(self, tensors: dict[str, Tensor]) -> None:
        slots = self._held_slots()
        for pool, name in zip(self._by_slot(), ("k", "v"), strict=True):
            pool[slots] = check.as_words(tensors[name])

    def _select(self, choice: Choice) -> Selection:
        call = selection(check.unit_stride(choice.scores)[:, None], max(choice.counts), **choice.protection)
        call.kv_lens = self.lengths[choice.row, :, 0]
        if self.adaptive:
            call.counts = self.lengths.new_tensor(choice.counts)[:, None]
        SELECT(call)
        return call

    def _save(self, row: int, kept: Tensor, mark: Mark) -> None:
        """Before a full row loses all but the places `kept [Hkv, n]`, which ends in -1."""
        saved = mark.saved.get(row, Saved([], is_complete=mark.counts[row] == 0))
        if saved.is_complete:
            return
        is_held = self._is_held(row)
        if mark.tokens > self.budget:  # the pass may evict more than the row holds
            held = self._copy(row, is_held, self.heads * (self.budget + self.chunk))
            mark.saved[row] = Saved([held], is_complete=True)
            return
        if self.adaptive:
            kept = kept.maximum(kept[:, :1])  # a place that is kept anyway, instead of -1
        is_evicted = is_held.scatter_(1, kept.long(), False)
        evicted = self._copy(row, is_evicted, self.heads * self.chunk)
        mark.saved[row] = Saved([*saved.parts, evicted], is_complete=False)

    def _gather(self, row: int, kept: Tensor) -> Compaction:
        """Copies the kept tokens out. Returns the call that writes them to the front of their heads' pages."""
        k, v = self.pools
        v = values_of(k, v, 1)
        kept_k = k.new_empty(self.heads, kept.shape[2], 1, k.shape[3])
        kept_v = v.new_empty(self.heads, kept.shape[2], 1, v.shape[3])
        call = Compaction(kept_k, kept_v, k, v, self.layout.table[row], kept)
        GATHER(call)
        return dataclasses.replace(call, back=True)

    def _finish_eviction(self, mark: Mark) -> None:
        move, layout = mark.saved[UNFINISHED]
        SCATTER(move)
        self.layout = layout
        del mark.saved[UNFINISHED]

    def _by_slot(self) -> list[Tensor]:
        return [check.as_words(pool).flatten(0, 2) for pool in self.pools]

    def _held_slots(self) -> Tensor:
        return self.layout.slots[self._is_held(slice(None))]

    def _is_held(self, rows: int | slice) -> Tensor:
        return self._count(self.layout.slots.shape[2]) < self.lengths[rows]

    def _copy(self, row: int, is_chosen: Tensor, count: int) -> Tokens:
        """`is_chosen [Hkv, n]` marks `count` of the row's places."""
        # As `nonzero`, which would sync. Number n is the first place where their running count exceeds n.
        running_count = is_chosen.flatten().cumsum(0, dtype=torch.int32)
        places = torch.searchsorted(running_count, self._count(count), right=True)
        slots = self.layout.slots[row].flatten().index_select(0, places)
        positions = self.layout.positions[row].flatten().index_select(0, places)
        k, v = (pool.index_select(0, slots) for pool in self._by_slot())
        return Tokens(places // is_chosen.shape[1], positions, k, v)

    def _put_back(self, row: int, tokens: Tokens) -> None:
        """Writes tokens to where the layout has their positions."""
        slots = self.layout.slots[row, tokens.heads, self._places_of(row, tokens)]
        k, v = self._by_slot()
        k[slots] = tokens.k
        v[slots] = tokens.v

    def _places_of(self, row: int, tokens: Tokens) -> Tensor:
        positions = self.layout.positions[row]
        by_head = (self._count(self.heads).long()[:, None] << 32) + positions
        found = torch.searchsorted(by_head.flatten(), (tokens.heads << 32) + tokens.positions)
        return found - tokens.heads * positions.shape[1]
