"""Caches in the forms that other libraries keep them: one list of pages for a whole batch, and latents in two parts."""

import torch
from torch import Tensor

from .. import _attention
from .._attention import AttentionCall
from .._attention.layouts import Names
from .._runtime import checks as check


def listed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    bounds: Tensor,
    lengths: Tensor | None,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    names: Names,
) -> AttentionCall:
    """A call whose sequences share one row of a page table. `bounds` is the running sum of their slots in that row."""
    batch = bounds.shape[0] - 1
    table = indices[None]
    call = _attention.paged(
        q,
        k,
        v,
        table.expand(batch, -1),
        bounds[1:],
        scale=scale,
        cu_seqlens_q=cu_seqlens_q,
        out=out,
        out_dtype=out_dtype,
        names=names,
    )
    call.kv.page_table = table
    call.kv.cu_seqlens = bounds
    call.kv.lengths = lengths
    return call


def gather(cache: Tensor, pages: Tensor) -> Tensor:
    """A copy of these pages, in their order. A page outside the pool holds zeros."""
    if cache.shape[0] == 0:
        return cache.new_zeros((pages.shape[0], *cache.shape[1:]))
    inside = pages.clamp(0, cache.shape[0] - 1)
    words = check.as_words(cache.detach()).index_select(0, inside)
    is_outside = (inside != pages).view(-1, *[1] * (cache.dim() - 1))
    return words.masked_fill_(is_outside, 0).view(cache.dtype)


def side_by_side(first: Tensor, second: Tensor) -> Tensor:
    """Joins two tensors along the last dimension, without a copy if they already lie so."""
    if not _are_neighbours(first, second):
        return torch.cat([first, second], -1)
    return first.as_strided((*first.shape[:-1], first.shape[-1] + second.shape[-1]), first.stride())


def join_caches(first: Tensor, second: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`side_by_side` for two pools, and the page table of the result. It copies as few pages as it can."""
    if table is None or table.numel() >= first.shape[0] or _are_neighbours(first, second):
        return side_by_side(first, second), table
    pages = table.flatten()
    joined = torch.cat([gather(first, pages), gather(second, pages)], -1)
    return joined, torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape)


def starts_after(first: Tensor, second: Tensor) -> bool:
    """Whether `second` starts in memory where the first row of `first` ends."""
    if torch.compiler.is_compiling() or first.is_meta:
        return False
    return first.data_ptr() + first.shape[-1] * first.element_size() == second.data_ptr()


def _are_neighbours(first: Tensor, second: Tensor) -> bool:
    if torch.compiler.is_compiling() or first.is_meta or first.stride(-1) != 1 or second.stride(-1) != 1:
        return False
    if second.shape[-1] == 0:
        return True
    if not starts_after(first, second):
        return False
    steps = zip(first.shape[:-1], first.stride(), second.stride(), strict=False)
    return _attention.shares_memory(first, second) and all(size == 1 or own == other for size, own, other in steps)
