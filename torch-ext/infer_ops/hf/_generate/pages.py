"""A paged KV cache: one page table, and a pool of pages for each layer."""

import torch
from torch import Tensor

PAGE_SIZE = 128  # the Hopper kernel copies such pages whole


class Pages:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.owned: list[list[int]] = [[] for _ in range(rows)]
        self.count = 0
        self.table = torch.zeros(rows, 0, dtype=torch.int32, device=device)
        self.pools: list[list[Tensor]] = []  # each layer's keys and values, [pages, PAGE_SIZE, Hkv, D]

    def reserve(self, lengths: list[int]) -> None:
        """Gives each row pages for that many tokens. The table and the pools become new tensors."""
        for pages, length in zip(self.owned, lengths, strict=True):
            more = max(-(-length // PAGE_SIZE) - len(pages), 0)
            pages += range(self.count, self.count + more)
            self.count += more
        width = max(map(len, self.owned))
        self.table = self.table.new_tensor([pages + [0] * (width - len(pages)) for pages in self.owned])
        for pools in self.pools:
            for index, old in enumerate(pools):
                pools[index] = self._pool(old)
                pools[index][: len(old)] = old

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        return self.table[rows, positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE

    def layer(self, index: int, k: Tensor, v: Tensor) -> list[Tensor]:
        """A layer's pools are made when it first comes, in the shapes of its keys and values."""
        if index == len(self.pools):
            self.pools.append([self._pool(k), self._pool(v)])
        return self.pools[index]

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pools in self.pools for pool in pools)

    def _pool(self, like: Tensor) -> Tensor:
        """Not cleared, since attention reads no slot past a row's length."""
        return like.new_empty(self.count, PAGE_SIZE, *like.shape[-2:])
