"""Compressed KV in a format that stores each token by itself, so that an eviction only moves tokens.

To undo a pass, it keeps a copy of the tokens that were there before it and have been evicted.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks as check
from ..._runtime.sizes import ceil_div
from ...attention import paged_attention
from ...compress import compress_kv
from .batch import Pass
from .head_pages import Choice, HeadPages, Mark
from .parts import from_heads, to_heads, values_of, write


class Tokens(NamedTuple):
    """Some of a row's tokens, in any order."""

    heads: Tensor  # [n]
    positions: Tensor  # [n]
    k: Tensor  # [n, D], as integers
    v: Tensor

    def where(self, chosen: Tensor) -> "Tokens":
        return Tokens(*(part[chosen] for part in self))


class Saved(NamedTuple):
    """Of the tokens that a row held before the pass: those that are gone, and if `is_complete`, all the others."""

    parts: list[Tokens]
    is_complete: bool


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
        write(to_heads(k, self.heads), to_heads(v, self.heads), self.pools, slots.flatten(0, 1), self.scales)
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

    def read(self, row: int, heads: slice, length: int) -> tuple[Tensor, Tensor]:
        pages = self.layout.table[row, heads, : ceil_div(length, self.page_size)]
        stored = [check.as_words(pool)[pages].view(pool.dtype) for pool in self.pools]
        k, v = (each.flatten(1, 3)[None, :, :length] for each in self.format.decode(stored, self.one_head, self.scales))
        return k, values_of(k, v, k.shape[3])

    def evict(self, choice: Choice, mark: Mark) -> None:
        row = choice.row
        if mark.counts[row] == 0:
            self._compact(choice)
            return
        gone = mark.saved[row].parts if row in mark.saved else []
        held = self._tokens_before(row, mark.counts[row])
        mark.saved[row] = Saved([*gone, held], is_complete=True)
        self._compact(choice)
        mark.saved[row] = Saved([*gone, held.where(~self._holds(row, held))], is_complete=False)

    def go_back(self, mark: Mark) -> None:
        for row, saved in mark.saved.items():
            if not saved.is_complete:
                mark.saved[row] = Saved([*saved.parts, self._tokens_before(row, mark.counts[row])], is_complete=True)
        self.layout = mark.layout
        for row, saved in mark.saved.items():
            for tokens in saved.parts:
                self._put_back(row, tokens)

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

    def _compact(self, choice: Choice) -> None:
        k, v = self.pools
        result = compress_kv(
            k,
            values_of(k, v, 1),
            choice.scores[:, None],
            max(choice.counts),
            page_table=self.layout.table[choice.row],
            kv_lens=self.lengths[choice.row],
            counts=self.lengths.new_tensor(choice.counts) if self.adaptive else None,
            **choice.protection,
        )
        self._keep(choice, result.positions[:, 0], result.lengths)

    def _by_slot(self) -> list[Tensor]:
        return [check.as_words(pool).flatten(0, 2) for pool in self.pools]

    def _held_slots(self) -> Tensor:
        slots = self.layout.slots
        return slots[self._count(slots.shape[2]) < self.lengths]

    def _tokens_before(self, row: int, position: int) -> Tokens:
        """A copy of those that the row holds. This syncs."""
        _, slots, positions, lengths = (part[row] for part in self.layout)
        is_held = self._count(positions.shape[1]) < lengths
        heads, places = (is_held & (positions < position)).nonzero(as_tuple=True)
        k, v = (pool[slots[heads, places]] for pool in self._by_slot())
        return Tokens(heads, positions[heads, places], k, v)

    def _holds(self, row: int, tokens: Tokens) -> Tensor:
        places = self._places_of(row, tokens)
        positions = self.layout.positions[row]
        return positions[tokens.heads, places.clamp_max(positions.shape[1] - 1)] == tokens.positions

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
