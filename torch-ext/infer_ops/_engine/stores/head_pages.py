"""One layer's compressed KV. Each (row, KV head) is its own sequence in a paged cache, with its own length."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.sizes import ceil_div
from ...attention import paged_attention
from ...compress import compress_kv
from ...kv_cache import write_kv
from .base import Scoring

PAGE_SIZE = 16


class Layout(NamedTuple):
    """Where each head's tokens are. It is replaced whole and never changed, so an earlier one can be put back.

    `slots` and `positions` also cover the keys that are still to come, so that a decode step only looks them up.
    """

    table: Tensor  # [B, Hkv, pages]
    slots: Tensor  # [B, Hkv, n]
    positions: Tensor  # [B, Hkv, n], ascending: each token's place among its row's real tokens
    lengths: Tensor  # [B, Hkv, 1]


class Tokens(NamedTuple):
    """Some of a row's tokens, in any order."""

    heads: Tensor  # [n]
    positions: Tensor  # [n]
    k: Tensor  # [n, D]
    v: Tensor

    def where(self, chosen: Tensor) -> "Tokens":
        return Tokens(*(part[chosen] for part in self))


class HeadPages:
    """A row owns a fixed set of pages, and deals the free ones out among its heads after each eviction."""

    def __init__(self, k: Tensor, v: Tensor, budget: int, chunk: int, adaptive: bool) -> None:
        """For tokens shaped like `k` and `v`, which are `[B, tokens, Hkv, D]`."""
        self.rows, _, self.heads, _ = k.shape
        self.chunk = chunk
        self.adaptive = adaptive
        head_pages = ceil_div(budget + chunk, PAGE_SIZE)
        self.row_pages = self.heads * head_pages
        if adaptive:
            self.row_pages += self.heads  # uneven heads each waste part of a page
        self.k = k.new_empty(self.rows * self.row_pages, PAGE_SIZE, 1, k.shape[3])
        self.v = v.new_empty(self.rows * self.row_pages, PAGE_SIZE, 1, v.shape[3])

        table = self._count(self.heads * head_pages).view(self.heads, head_pages) + self._first_pages()
        positions = self._count(head_pages * PAGE_SIZE).repeat(self.rows, self.heads, 1)
        lengths = table.new_zeros(self.rows, self.heads, 1, dtype=torch.int64)
        self.layout = Layout(table, self._slots_of(table), positions, lengths)

    @property
    def lengths(self) -> Tensor:
        return self.layout.lengths

    def append(self, k: Tensor, v: Tensor, real: Tensor | None) -> None:
        """`real [B, T]` is False for padding, which comes first."""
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
        write_kv(self._by_head(k), self._by_head(v), self.k, self.v, slots.flatten(0, 1))
        self.layout = self.layout._replace(lengths=self.lengths + added)

    def attend(self, q: Tensor, scoring: Scoring) -> Tensor:
        inputs = self._by_head(q), self.k, self.v, self.layout.table.flatten(0, 1), self.lengths.flatten()
        if scoring.sinks is None:
            out = paged_attention(*inputs, scale=scoring.scale, softcap=scoring.softcap)
        else:  # each sequence has sinks of its own, so they join afterwards
            out, lse = paged_attention(*inputs, scale=scoring.scale, softcap=scoring.softcap, return_lse=True)
            sinks = scoring.sinks.view(self.heads, 1, -1).repeat(self.rows, 1, 1)
            out = (out * torch.sigmoid(lse - sinks)[..., None]).to(q)
        return out.unflatten(0, (self.rows, self.heads)).transpose(1, 2).flatten(2, 3)

    def read(self, row: int, heads: slice, length: int) -> tuple[Tensor, Tensor]:
        """Keys and values `[1, heads, length, D]`."""
        pages = self.layout.table[row, heads, : ceil_div(length, PAGE_SIZE)]
        return self.k[pages].flatten(1, 3)[None, :, :length], self.v[pages].flatten(1, 3)[None, :, :length]

    def tokens_before(self, row: int, position: int) -> Tokens:
        """A copy of those that the row holds. This syncs."""
        _, slots, positions, lengths = (part[row] for part in self.layout)
        is_held = self._count(positions.shape[1]) < lengths
        heads, places = (is_held & (positions < position)).nonzero(as_tuple=True)
        own_slots = slots[heads, places]
        return Tokens(heads, positions[heads, places], self.k.flatten(0, 2)[own_slots], self.v.flatten(0, 2)[own_slots])

    def holds(self, row: int, tokens: Tokens) -> Tensor:
        places = self._places_of(row, tokens)
        positions = self.layout.positions[row]
        return positions[tokens.heads, places.clamp_max(positions.shape[1] - 1)] == tokens.positions

    def put_back(self, row: int, tokens: Tokens) -> None:
        """Writes tokens to where the layout has their positions."""
        slots = self.layout.slots[row, tokens.heads, self._places_of(row, tokens)]
        self.k.flatten(0, 2)[slots] = tokens.k
        self.v.flatten(0, 2)[slots] = tokens.v

    def evict(self, row: int, scores: Tensor, counts: list[int], seen: int, protection: dict[str, Any]) -> None:
        """Keeps `counts[head]` tokens of each head, by `scores [Hkv, n]`. The row has had `seen` real tokens."""
        result = compress_kv(
            self.k,
            self.v,
            scores[:, None],
            max(counts),
            page_table=self.layout.table[row],
            kv_lens=self.lengths[row],
            counts=self.lengths.new_tensor(counts) if self.adaptive else None,
            **protection,
        )
        layout = self._dealt(row, counts) if self.adaptive else self.layout
        kept = result.positions[:, 0]
        kept_positions = layout.positions[row].gather(1, kept.clamp_min(0).long())
        self._set_row(layout, row, kept_positions.where(kept >= 0, -1), result.lengths, seen)

    def fill_row(self, row: int, positions: Tensor, k: Tensor, v: Tensor, seen: int) -> None:
        """`positions [Hkv, n]` ends in -1 where a head has fewer. `k` and `v` are `[tokens, D]`, head after head."""
        is_held = positions >= 0
        lengths = is_held.sum(1, keepdim=True)
        layout = self._dealt(row, lengths[:, 0].tolist(), moves=True) if self.adaptive else self.layout
        self._set_row(layout, row, positions, lengths, seen)
        self.put_back(row, Tokens(is_held.nonzero()[:, 0], positions[is_held], k, v))

    def kept_positions(self) -> Tensor:
        width = int(self.lengths.max()) if self.rows else 0
        return self.layout.positions[..., :width].masked_fill(self._count(width) >= self.lengths, -1)

    def select_rows(self, rows: Tensor) -> None:
        own_pages = (self.layout.table - self._first_pages())[rows].clamp_min(0)
        self.k = self.k.unflatten(0, (self.rows, -1))[rows].flatten(0, 1)
        self.v = self.v.unflatten(0, (self.rows, -1))[rows].flatten(0, 1)
        self.rows = len(rows)
        table = own_pages + self._first_pages()
        self.layout = Layout(table, self._slots_of(table), self.layout.positions[rows], self.lengths[rows])

    def _set_row(self, layout: Layout, row: int, held: Tensor, lengths: Tensor, seen: int) -> None:
        positions = layout.positions.clone()
        positions[row] = self._count(positions.shape[2]) + (seen - lengths)
        first = positions[row, :, : held.shape[1]]
        first.copy_(held.where(held >= 0, first))
        all_lengths = layout.lengths.clone()
        all_lengths[row] = lengths
        self.layout = layout._replace(positions=positions, lengths=all_lengths)

    def _dealt(self, row: int, lengths: list[int], moves: bool = False) -> Layout:
        """Gives each head of the row room for its next tokens. Unless it `moves`, it keeps the pages that it uses."""
        held: list[list[int]] = [[] for _ in lengths]
        if not moves:
            held = [
                own[: ceil_div(n, PAGE_SIZE)] for own, n in zip(self.layout.table[row].tolist(), lengths, strict=True)
            ]
        first = row * self.row_pages
        free = iter(sorted(set(range(first, first + self.row_pages)).difference(*held)))
        room = ((self.row_pages - self.heads) * PAGE_SIZE - sum(lengths)) // self.heads if moves else self.chunk
        for pages, length in zip(held, lengths, strict=True):
            pages += itertools.islice(free, ceil_div(length + room, PAGE_SIZE) - len(pages))

        more = max(max(map(len, held)) - self.layout.table.shape[2], 0)
        table = torch.nn.functional.pad(self.layout.table, (0, more)).clone()
        table[row] = table.new_tensor([pages + pages[-1:] * (table.shape[2] - len(pages)) for pages in held])
        later = self.layout.positions[..., -1:] + 1 + self._count(more * PAGE_SIZE)
        return Layout(table, self._slots_of(table), torch.cat([self.layout.positions, later], 2), self.lengths)

    def _places_of(self, row: int, tokens: Tokens) -> Tensor:
        positions = self.layout.positions[row]
        by_head = (self._count(self.heads).long()[:, None] << 32) + positions
        return (
            torch.searchsorted(by_head.flatten(), (tokens.heads << 32) + tokens.positions)
            - tokens.heads * positions.shape[1]
        )

    def _slots_of(self, table: Tensor) -> Tensor:
        return (table[..., None] * PAGE_SIZE + self._count(PAGE_SIZE)).flatten(2)

    def _by_head(self, states: Tensor) -> Tensor:
        """From `[B, T, H, D]` to `[B * Hkv, T, H / Hkv, D]`."""
        if states.shape[1] == 1:  # a decode step waits for the host, and this is one op
            return states.reshape(self.rows * self.heads, 1, states.shape[2] // self.heads, states.shape[3])
        return states.unflatten(2, (self.heads, -1)).transpose(1, 2).flatten(0, 1)

    def _first_pages(self) -> Tensor:
        return self._count(self.rows)[:, None, None] * self.row_pages

    def _count(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.k.device)
