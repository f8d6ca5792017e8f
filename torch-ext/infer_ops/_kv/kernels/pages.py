"""Finds tokens in a pool of pages, and loads them. Batched and packed KV count as pages without a table."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.kernels.specs import View
from . import fp8


class Source(NamedTuple):
    """Key j of the sequence is token `j + shift` of page `outer`, or of the pages in `table`."""

    outer: Any
    shift: Any
    head: Any
    table: Any  # the address of the sequence's row of the page table
    pages: Any  # how many the pool has


@triton.jit
def locate(source: Source, key: tl.tensor, wanted: tl.tensor, PAGE_SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each key's page and offset in it, and whether to read it. A page outside the pool reads as zeros."""
    token = key + source.shift
    if PAGE_SIZE == 0:
        page = source.outer
        offset = token
    else:
        token = token.to(tl.uint32)  # never negative, and unsigned division is cheaper
        page = tl.load(source.table + token // PAGE_SIZE, wanted, -1)
        offset = token % PAGE_SIZE
        wanted = (page >= 0) & (page < source.pages)
    return page.to(tl.int64), offset.to(tl.int64), wanted


@triton.jit
def row_starts(view: View, outer: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The address of each row's first element."""
    head_start = view.base + head.to(tl.int64) * view.head
    return head_start + (outer.to(tl.int64) * view.outer + token.to(tl.int64) * view.token)


@triton.jit
def load_rows(
    starts: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    WHOLE: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`WIDTH` columns from `first` on, with zeros in unwanted rows and, unless they are `WHOLE`, past `DIM`."""
    column = first + tl.arange(0, WIDTH)[None, :]
    mask = wanted[:, None]
    if not WHOLE:
        mask &= column < DIM
    block = tl.load(starts[:, None] + column, mask, 0.0)
    if FORMAT is not None:
        block = fp8.decode(block, FORMAT)
    return block.to(DTYPE)
