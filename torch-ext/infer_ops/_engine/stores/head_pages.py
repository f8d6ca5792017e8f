"""One layer's compressed KV. Each (row, KV head) is its own sequence in a paged cache, with its own length."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kv.formats import Heads, KVFormat, Scales
from ..._runtime import checks as check
from ..._runtime.sizes import ceil_div
from .batch import Pass
from .parts import Part


class Size(NamedTuple):
    rows: int
    budget: int  # the tokens that a head keeps at an eviction, on average
    chunk: int  # that it takes before the next
    adaptive: bool  # the heads of a row may differ in length


class Layout(NamedTuple):
    """Where each head's tokens are. It is replaced whole and never changed, so an earlier one can be put back.

    `slots` and `positions` also cover the keys that are still to come, so that a decode step only looks them up.
    """

    table: Tensor  # [B, Hkv, pages]
    slots: Tensor  # [B, Hkv, n]
    positions: Tensor  # [B, Hkv, n], ascending: each token's place among its row's real tokens
    lengths: Tensor  # [B, Hkv, 1]


@dataclass
class Mark:
    """How the pages were before a pass."""

    layout: Layout
    counts: list[int]  # each row's real tokens
    tokens: int  # in the pass
    saved: dict[Any, Any] = field(default_factory=dict)  # what the pass has overwritten


class Choice(NamedTuple):
    """What an eviction keeps of a row that has had `seen` real tokens: the best `counts[head]` of each head."""

    row: int
    scores: Tensor  # [Hkv, n]
    counts: list[int]
    seen: int
    protection: dict[str, Any]  # arguments of `compress_kv`, and fields of `Selection`


class HeadPages(ABC):
    """A row owns a fixed set of pages, and deals the free ones out among its heads after each eviction."""

    page_size: int

    def __init__(self, size: Size, heads: Heads, kv_format: KVFormat, scales: Scales, device: torch.device) -> None:
        self.rows, self.budget, self.chunk, self.adaptive = size
        self.heads = heads.kv_heads
        self.one_head = heads._replace(kv_heads=1)
        self.format = kv_format
        self.scales = scales
        self.device = device
        head_pages = ceil_div(self.budget + self.chunk, self.page_size)
        self.row_pages = self.heads * head_pages
        if self.adaptive:
            self.row_pages += self.heads  # uneven heads each waste part of a page
        self.pools = self._allocate()  # each row has an equal run of each one's first dimension
        self.template = torch.empty(self.rows, 0, self.heads, heads.k_dim, dtype=heads.dtype, device=device)

        table = self._count(self.heads * head_pages).view(self.heads, head_pages) + self._first_pages()
        positions = self._count(head_pages * self.page_size).repeat(self.rows, self.heads, 1)
        lengths = table.new_zeros(self.rows, self.heads, 1, dtype=torch.int64)
        self.layout = Layout(table, self._slots_of(table), positions, lengths)

    @property
    def lengths(self) -> Tensor:
        return self.layout.lengths

    @abstractmethod
    def append(self, k: Tensor, v: Tensor, real: Tensor | None, mark: Mark) -> None:
        """`real [B, T]` is False for padding, which comes first."""

    @abstractmethod
    def append_and_attend(self, inputs: Pass, real: Tensor | None, mark: Mark) -> Tensor: ...

    @abstractmethod
    def read(self, row: int, length: int) -> tuple[Tensor, Tensor]:
        """Keys and values `[1, Hkv, length, D]`. Past a head's own length, they hold anything."""

    @abstractmethod
    def evict(self, choice: Choice, mark: Mark) -> None: ...

    @abstractmethod
    def go_back(self, mark: Mark) -> None:
        """It may be interrupted, and called again."""

    @abstractmethod
    def export(self) -> dict[str, Tensor]:
        """The keys and values that it holds, by row and then by head."""

    @abstractmethod
    def _allocate(self) -> list[Tensor]: ...

    @abstractmethod
    def _fill(self, tensors: dict[str, Tensor]) -> None:
        """From what `export` returned, once the layout is that of those tokens."""

    def part(self, is_even: bool) -> Part:
        tables = {"page_table": self.layout.table.flatten(0, 1), "lengths": self.lengths.flatten()}
        return Part(self.pools, tables, self.scales, by_head=True, is_even=is_even)

    def restore(self, tensors: dict[str, Tensor], counts: list[int]) -> None:
        """`positions [B, Hkv, n]` among the tensors ends in -1 where a head has fewer."""
        for row, positions in enumerate(tensors["positions"]):
            lengths = (positions >= 0).sum(1, keepdim=True)
            layout = self._dealt(row, lengths[:, 0].tolist(), moves=True) if self.adaptive else self.layout
            self.layout = self._with_row(layout, row, positions, lengths, counts[row])
        self._fill(tensors)

    def kept_positions(self) -> Tensor:
        width = int(self.lengths.max()) if self.rows else 0
        return self.layout.positions[..., :width].masked_fill(self._count(width) >= self.lengths, -1)

    def select_rows(self, rows: Tensor) -> None:
        own_pages = (self.layout.table - self._first_pages())[rows].clamp_min(0)
        by_row = [check.as_words(pool).unflatten(0, (self.rows, len(pool) // self.rows)) for pool in self.pools]
        self.pools = [own[rows].flatten(0, 1).view(pool.dtype) for own, pool in zip(by_row, self.pools, strict=True)]
        self.rows = len(rows)
        self.template = self.template[rows]
        table = own_pages + self._first_pages()
        self.layout = Layout(table, self._slots_of(table), self.layout.positions[rows], self.lengths[rows])

    def _layout_keeping(self, choice: Choice, kept: Tensor, lengths: Tensor) -> Layout:
        """Lays a row out for the tokens that were at the places `kept [Hkv, n]`, which ends in -1."""
        layout = self.layout
        if self.adaptive:
            layout = self._dealt(choice.row, choice.counts)
            kept = kept.clamp_min(0)
        held = layout.positions[choice.row].gather(1, kept.long())
        return self._with_row(layout, choice.row, held, lengths, choice.seen)

    def _with_row(self, layout: Layout, row: int, held: Tensor, lengths: Tensor, seen: int) -> Layout:
        """Each head of the row holds the first `lengths [Hkv, 1]` positions of `held`, which may have any width."""
        width = layout.positions.shape[2]
        ahead = self._count(width) - lengths  # how many tokens are still to come before a place is filled
        held = torch.nn.functional.pad(held, (0, width - held.shape[1]))
        positions = layout.positions.clone()
        positions[row] = torch.where(ahead < 0, held, ahead + seen)
        all_lengths = layout.lengths.clone()
        all_lengths[row] = lengths
        return layout._replace(positions=positions, lengths=all_lengths)

    def _dealt(self, row: int, lengths: list[int], moves: bool = False) -> Layout:
        """Gives each head of the row room for its next tokens. Unless it `moves`, it keeps the pages that it uses."""
        size = self.page_size
        held: list[list[int]] = [[] for _ in lengths]
        if not moves:
            held = [own[: ceil_div(n, size)] for own, n in zip(self.layout.table[row].tolist(), lengths, strict=True)]
        first = row * self.row_pages
        free = iter(sorted(set(range(first, first + self.row_pages)).difference(*held)))
        room = ((self.row_pages - self.heads) * size - sum(lengths)) // self.heads if moves else self.chunk
        for pages, length in zip(held, lengths, strict=True):
            pages += itertools.islice(free, ceil_div(length + room, size) - len(pages))

        more = max(max(map(len, held)) - self.layout.table.shape[2], 0)
        table = torch.nn.functional.pad(self.layout.table, (0, more)).clone()
        table[row] = table.new_tensor([pages + pages[-1:] * (table.shape[2] - len(pages)) for pages in held])
        later = self.layout.positions[..., -1:] + 1 + self._count(more * size)
        return Layout(table, self._slots_of(table), torch.cat([self.layout.positions, later], 2), self.lengths)

    def _slots_of(self, table: Tensor) -> Tensor:
        return (table[..., None] * self.page_size + self._count(self.page_size)).flatten(2)

    def _first_pages(self) -> Tensor:
        return self._count(self.rows)[:, None, None] * self.row_pages

    def _count(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.device)
