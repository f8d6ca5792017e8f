"""One layer's compressed KV. Each (row, KV head) is its own sequence in a paged cache, with its own length."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .._runtime.sizes import ceil_div
from ..attention import paged_attention
from ..compress import compress_kv
from ..kv_cache import write_kv

PAGE_SIZE = 16


class HeadPages:
    """A row owns a fixed set of pages, and deals the free ones out among its heads after each eviction.

    `slots` and `positions` also cover the keys that are still to come, so that a decode step only looks them up.
    """

    def __init__(self, k: Tensor, v: Tensor, budget: int, chunk: int, adaptive: bool) -> None:
        """For tokens shaped like `k` and `v`, which are `[B, tokens, Hkv, D]`."""
        (self.rows, _, self.heads, _), self.chunk, self.adaptive = k.shape, chunk, adaptive
        each = ceil_div(budget + chunk, PAGE_SIZE)
        self.row_pages = self.heads * (each + adaptive)  # uneven heads each waste part of a page
        self.k, self.v = (x.new_empty(self.rows * self.row_pages, PAGE_SIZE, 1, x.shape[3]) for x in (k, v))
        self._set_table(self._count(self.heads * each).view(self.heads, each) + self._first_pages())
        self.positions = self._count(each * PAGE_SIZE).repeat(self.rows, self.heads, 1)
        self.lengths = self.table.new_zeros(self.rows, self.heads, 1, dtype=torch.int64)

    def append(self, k: Tensor, v: Tensor, real: Tensor | None) -> None:
        """`real [B, T]` is False for padding, which comes first."""
        added: Any = k.shape[1]
        if real is None:
            slots = self.slots.gather(2, self.lengths if added == 1 else self.lengths + self._count(added))
        else:
            ranks = real.cumsum(1)[:, None]
            slots = self.slots.gather(2, (self.lengths + ranks - 1).clamp_min(0)).masked_fill(~real[:, None], -1)
            added = ranks[..., -1:]
        write_kv(self._by_head(k), self._by_head(v), self.k, self.v, slots.flatten(0, 1))
        self.lengths = self.lengths + added

    def attend(self, q: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
        tables = self.table.flatten(0, 1), self.lengths.flatten()
        out: Any = paged_attention(self._by_head(q), self.k, self.v, *tables, return_lse=sinks is not None, **options)
        if sinks is not None:  # each sequence has sinks of its own, so they join afterwards
            out, lse = out
            out = (out * torch.sigmoid(lse - sinks.view(self.heads, 1, -1).repeat(self.rows, 1, 1))[..., None]).to(q)
        return out.unflatten(0, (self.rows, self.heads)).transpose(1, 2).flatten(2, 3)

    def read(self, row: int, heads: slice, length: int) -> list[Tensor]:
        """Keys and values `[1, heads, length, D]`."""
        pages = self.table[row, heads, : ceil_div(length, PAGE_SIZE)]
        return [x[pages].flatten(1, 3)[None, :, :length] for x in (self.k, self.v)]

    def evict(self, row: int, scores: Tensor, counts: list[int], seen: int, **protection: Any) -> None:
        """Keeps `counts[head]` tokens of each head, by `scores [Hkv, n]`. The row has had `seen` real tokens."""
        result = compress_kv(
            self.k, self.v, scores[:, None], max(counts), page_table=self.table[row], kv_lens=self.lengths[row],
            counts=self.lengths.new_tensor(counts) if self.adaptive else None, **protection,
        )  # fmt: skip
        if self.adaptive:
            self._deal(row, counts)
        kept, positions = result.positions[:, 0], self.positions[row]
        earlier = positions.gather(1, kept.clamp_min(0).long())
        positions[:] = self._count(positions.shape[1]) + (seen - result.lengths)
        positions[:, : kept.shape[1]] = earlier.where(kept >= 0, positions[:, : kept.shape[1]])
        self.lengths[row] = result.lengths

    def kept_positions(self) -> Tensor:
        width = int(self.lengths.max()) if self.rows else 0
        return self.positions[..., :width].masked_fill(self._count(width) >= self.lengths, -1)

    def select_rows(self, rows: Tensor) -> None:
        own = (self.table - self._first_pages())[rows].clamp_min(0)
        self.k, self.v = (x.unflatten(0, (self.rows, -1))[rows].flatten(0, 1) for x in (self.k, self.v))
        self.rows, self.lengths, self.positions = len(own), self.lengths[rows], self.positions[rows]
        self._set_table(own + self._first_pages())

    def _deal(self, row: int, lengths: list[int]) -> None:
        """Gives each head of the row room for one more chunk, from the pages that hold nothing."""
        held = [pages[: ceil_div(n, PAGE_SIZE)] for pages, n in zip(self.table[row].tolist(), lengths, strict=True)]
        first = row * self.row_pages
        free = iter(sorted(set(range(first, first + self.row_pages)).difference(*held)))
        for pages, length in zip(held, lengths, strict=True):
            pages += itertools.islice(free, ceil_div(length + self.chunk, PAGE_SIZE) - len(pages))
        more = max(max(map(len, held)) - self.table.shape[2], 0)
        table = torch.nn.functional.pad(self.table, (0, more))
        table[row] = table.new_tensor([pages + pages[-1:] * (table.shape[2] - len(pages)) for pages in held])
        self.positions = torch.nn.functional.pad(self.positions, (0, more * PAGE_SIZE))
        self._set_table(table)

    def _set_table(self, table: Tensor) -> None:
        self.table = table  # [B, Hkv, pages]
        self.slots = (table[..., None] * PAGE_SIZE + self._count(PAGE_SIZE)).flatten(2)

    def _by_head(self, x: Tensor) -> Tensor:
        """From `[B, T, H, D]` to `[B * Hkv, T, H / Hkv, D]`."""
        if x.shape[1] == 1:  # a decode step waits for the host, and this is one op
            return x.reshape(self.rows * self.heads, 1, x.shape[2] // self.heads, x.shape[3])
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2).flatten(0, 1)

    def _first_pages(self) -> Tensor:
        return self._count(self.rows)[:, None, None] * self.row_pages

    def _count(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.k.device)
