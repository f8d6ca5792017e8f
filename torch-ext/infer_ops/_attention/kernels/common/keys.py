"""Loads blocks of keys and values. One address formula serves batched, packed, paged and token-indexed KV."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._kv.kernels import fp8
from ...._runtime.kernels.specs import View


class Source(NamedTuple):
    """Key j of the sequence is token `j + shift` of page `outer`, or of the pages in `table`."""

    outer: Any
    shift: Any
    head: Any
    table: Any
    pages: Any


@triton.jit
def locate(source: Source, key: tl.tensor, wanted: tl.tensor, PAGE_SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each key's page and place in it, and whether to read it. A page outside the pool reads as zeros."""
    token = key + source.shift
    if PAGE_SIZE == 0:
        page, place = source.outer, token
    else:
        token = token.to(tl.uint32)  # never negative, and unsigned division is cheaper
        page, place = tl.load(source.table + token // PAGE_SIZE, wanted, -1), token % PAGE_SIZE
        wanted = (page >= 0) & (page < source.pages)
    return page.to(tl.int64), place.to(tl.int64), wanted


@triton.jit
def row_starts(view: View, outer: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (
        view.base + head.to(tl.int64) * view.head + (outer.to(tl.int64) * view.outer + token.to(tl.int64) * view.token)
    )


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
    mask = wanted[:, None] if WHOLE else wanted[:, None] & (column < DIM)
    block = tl.load(starts[:, None] + column, mask, 0.0)
    if FORMAT is not None:
        block = fp8.decode(block, FORMAT)
    return block.to(DTYPE)
