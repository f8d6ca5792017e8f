"""Finds tokens in a pool of pages `[pages, page size, H, D]`. The PyTorch twin of kernels/pages.py."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import checks as check


class Places(NamedTuple):
    page: Tensor  # int64
    offset: Tensor  # within the page
    in_pool: Tensor  # False where the table names a page that the pool does not have


def capacity(pool: Tensor, page_table: Tensor | None) -> int:
    """How many tokens a sequence can address. Without a table, it has one page."""
    if page_table is None:
        return pool.shape[1]
    return pool.shape[1] * page_table.shape[1]


def page_size(pool: Tensor, page_table: Tensor | None) -> int:
    """As kernels take it: 0 says that there is no table."""
    if page_table is None:
        return 0
    return max(pool.shape[1], 1)


def look_up(table: Tensor, tokens: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each token's page and offset. `table` is one row with int64 `tokens [n]`, or several with `tokens [rows, n]`."""
    return table.gather(-1, tokens // size).long(), tokens % size


def locate(pool: Tensor, table: Tensor, tokens: Tensor) -> Places:
    pages, size = pool.shape[:2]
    page, offset = look_up(table, tokens, size)
    return Places(page, offset, (page >= 0) & (page < pages))


def read(pool: Tensor, places: Places) -> Tensor:
    """As fp32 `[n, H, D]`. A page outside the pool reads as zeros."""
    page, offset, in_pool = places
    rows = pool.new_zeros((len(page), *pool.shape[2:]), dtype=torch.float32)
    rows[in_pool] = check.as_words(pool)[page[in_pool], offset[in_pool]].view(pool.dtype).float()
    return rows
