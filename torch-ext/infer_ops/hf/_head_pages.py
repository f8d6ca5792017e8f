"""One layer's compressed KV. Each (row, KV head) is its own sequence in a paged cache, with its own length."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .._tuning import ceil_div
from ..attention import paged_attention
from ..compress import compress_kv
from ..kv_cache import write_kv

PAGE_SIZE = 16


class HeadPages:
    """A row owns a fixed set of pages, and deals the free ones out among its heads after each eviction."""

    def __init__(self, k: Tensor, v: Tensor, budget: int, chunk: int, adaptive: bool) -> None:
        """For tokens shaped like `k` and `v`, which are `[B, tokens, Hkv, D]`."""
        (self.rows, _, self.heads, _), self.chunk = k.shape, chunk
        each = ceil_div(budget + chunk, PAGE_SIZE)
        self.row_pages = self.heads * (each + adaptive)  # uneven heads each waste part of a page
        self.k, self.v = (x.new_empty(self.rows * self.row_pages, PAGE_SIZE, 1, x.shape[3]) for x in (k, v))
        self.positions = k.new_zeros(self.rows * self.row_pages, PAGE_SIZE, dtype=torch.int32)
        own = torch.arange(self.heads * each, dtype=torch.int32, device=k.device).view(self.heads, each)
        self.table = own + self._first_pages()  # [B, Hkv, pages]
        self.lengths = self.table.new_zeros(self.rows, self.heads)
        self.counts = self.table.new_zeros(self.rows, 1)  # real tokens so far

    def append(self, k: Tensor, v: Tensor, real: Tensor | None) -> None:
        """`real [B, T]` is False for padding, which comes first."""
        rank = torch.arange(k.shape[1], device=k.device) if real is None else real.cumsum(1)[:, None] - 1
        key = (self.lengths[..., None] + rank).clamp_min(0)
        slots = self.table.gather(2, key // PAGE_SIZE) * PAGE_SIZE + key % PAGE_SIZE
        positions = (self.counts[..., None] + rank).int().expand_as(slots)
        if real is None:
            self.positions.view(-1)[slots] = positions
        else:
            chosen = real[:, None].expand_as(slots)
            self.positions.view(-1)[slots[chosen]], slots = positions[chosen], slots.masked_fill(~chosen, -1)
        k_rows, v_rows = (x.transpose(1, 2).flatten(0, 1)[:, :, None] for x in (k, v))
        write_kv(k_rows, v_rows, self.k, self.v, slots.flatten(0, 1))
        added = k.shape[1] if real is None else real.sum(1, keepdim=True, dtype=torch.int32)
        self.lengths, self.counts = self.lengths + added, self.counts + added

    def attend(self, q: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
        by_head = q.unflatten(2, (self.heads, -1)).transpose(1, 2).flatten(0, 1)
        tables = self.table.flatten(0, 1), self.lengths.flatten()
        out, lse = (
            x.unflatten(0, (self.rows, self.heads)).transpose(1, 2)
            for x in paged_attention(by_head, self.k, self.v, *tables, return_lse=True, **options)
        )
        if sinks is not None:  # each sequence has sinks of its own, so they join afterwards
            out = (out * torch.sigmoid(lse - sinks.view(self.heads, -1))[..., None]).to(out.dtype)
        return out.flatten(2, 3)

    def read(self, row: int, heads: slice, length: int) -> list[Tensor]:
        """Keys and values `[1, heads, length, D]`."""
        pages = self.table[row, heads, : ceil_div(length, PAGE_SIZE)]
        return [x[pages].flatten(1, 3)[None, :, :length] for x in (self.k, self.v)]

    def evict(self, row: int, scores: Tensor, counts: list[int], **protection: Any) -> None:
        """Keeps `counts[head]` tokens of each head, by `scores [Hkv, n]`."""
        uneven = len(set(counts)) > 1
        result = compress_kv(
            self.k, self.v, scores[:, None], max(counts), counts=self.lengths.new_tensor(counts) if uneven else None,
            page_table=self.table[row], kv_lens=self.lengths[row], **protection,
        )  # fmt: skip
        slots, kept, flat = self._slots(row), result.positions[:, 0], self.positions.view(-1)
        source, target = slots.gather(1, kept.clamp_min(0).long()), slots[:, : kept.shape[1]]
        source, target = (source[kept >= 0], target[kept >= 0]) if uneven else (source, target)
        flat[target], self.lengths[row] = flat[source], result.lengths[:, 0]

    def deal(self, row: int, lengths: list[int]) -> None:
        """Gives each head of the row room for one more chunk, from the pages that hold nothing."""
        held = [pages[: ceil_div(n, PAGE_SIZE)] for pages, n in zip(self.table[row].tolist(), lengths, strict=True)]
        first = row * self.row_pages
        free = iter(sorted(set(range(first, first + self.row_pages)).difference(*held)))
        for pages, length in zip(held, lengths, strict=True):
            pages += itertools.islice(free, ceil_div(length + self.chunk, PAGE_SIZE) - len(pages))
        width = max(self.table.shape[2], *map(len, held))
        self.table = torch.nn.functional.pad(self.table, (0, width - self.table.shape[2]))
        self.table[row] = self.table.new_tensor([pages + pages[-1:] * (width - len(pages)) for pages in held])

    def kept_positions(self) -> Tensor:
        width = int(self.lengths.max()) if self.rows else 0
        positions = self.positions[self.table].flatten(2)[..., :width]
        return positions.masked_fill(torch.arange(width, device=positions.device) >= self.lengths[..., None], -1)

    def select_rows(self, rows: Tensor) -> None:
        own = (self.table - self._first_pages())[rows].clamp_min(0)
        self.k, self.v, self.positions = (
            x.unflatten(0, (self.rows, -1))[rows].flatten(0, 1) for x in (self.k, self.v, self.positions)
        )
        self.rows, self.lengths, self.counts = len(own), self.lengths[rows], self.counts[rows]
        self.table = own + self._first_pages()

    def _first_pages(self) -> Tensor:
        return torch.arange(self.rows, dtype=torch.int32, device=self.k.device)[:, None, None] * self.row_pages

    def _slots(self, row: int) -> Tensor:
        return (self.table[row, :, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=self.k.device)).flatten(1)
