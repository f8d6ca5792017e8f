"""A paged KV cache of 4-bit numbers, and attention over it.

A sequence's latest page is *open*: its tokens are exact. When the page is full it is *sealed* in 4 bits.
"""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from . import _attention
from ._attention.launch.int4 import MAX_TOKENS as MAX_DECODE_TOKENS
from ._attention.layouts import MAX_HEAD_DIM
from ._kv.formats import int4
from ._kv.seal import SEAL, SealCall
from ._runtime import checks as check

__all__ = ["Cache", "allocate", "attention", "read", "write"]

PAGE_SIZE = int4.PAGE
OPEN_PAGES = 2  # of a sequence: the page that is being filled, and the one before it


class Cache(NamedTuple):
    """One layer's pools of pages. To copy or move a page, index a tensor's first dimension."""

    sealed: Tensor
    open_k: Tensor
    open_v: Tensor


def allocate(
    pages: int,
    open_pages: int,
    kv_heads: int,
    head_dim: int,
    *,
    v_head_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
) -> Cache:
    """An empty cache. Its pages hold 128 tokens.

    Args:
        pages: how many sealed pages it has.
        open_pages: how many exact ones. Each running sequence needs two.
        kv_heads: the heads of the keys and values.
        head_dim: of the keys.
        v_head_dim: of the values. Default: `head_dim`.
        dtype: of the keys, values and queries: fp16, bf16 or fp32.
        device: where the cache is.
    """
    pages = check.integer("pages", pages, minimum=0)
    open_pages = check.integer("open_pages", open_pages, minimum=0)
    kv_heads = check.integer("kv_heads", kv_heads, minimum=1)
    k_dim = check.integer("head_dim", head_dim, 1, MAX_HEAD_DIM)
    v_dim = k_dim if v_head_dim is None else check.integer("v_head_dim", v_head_dim, 1, MAX_HEAD_DIM)
    if dtype not in check.FLOATS:
        raise TypeError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype}")
    sealed = torch.zeros(pages, kv_heads, int4.layout(k_dim, v_dim).words, dtype=int4.DTYPE, device=device)
    open_k = torch.zeros(open_pages, PAGE_SIZE, kv_heads, k_dim, dtype=dtype, device=device)
    open_v = torch.zeros(open_pages, PAGE_SIZE, kv_heads, v_dim, dtype=dtype, device=device)
    return Cache(sealed, open_k, open_v)


def write(
    k: Tensor,
    v: Tensor,
    cache: Cache,
    page_table: Tensor,
    open_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
) -> None:
    """Appends tokens to their sequences, and seals the pages that they fill.

    To take tokens back, such as rejected drafts, lower the sequence's length: to at most 128 below its greatest so far.

    Args:
        k: `[B, T, Hkv, D]`; `[B, Hkv, D]` for one token a sequence; or `[T, Hkv, D]`, packed with `cu_seqlens`.
        v: like `k`, with the values' head dim.
        cache: from `allocate`.
        page_table: `[B, pages a sequence]`: each sequence's sealed pages. Sequences may share full ones.
        open_table: `[B, 2]`: the two open pages that each sequence owns. They stay the same for as long as it runs.
        kv_lens: `[B]` keys in each sequence, these included.
        cu_seqlens: `[B + 1]` running sum of the new tokens' counts.
    """
    SEAL(_seal_call(k, v, cache, page_table, open_table, kv_lens, cu_seqlens))


def read(cache: Cache, pages: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values that some sealed pages stand for, as fp32 `[n, 128, Hkv, D]`. `pages` holds their numbers."""
    _check_cache(cache)
    pages = check.vector("pages", pages, cache.sealed.device)
    return int4.decode(cache.sealed[pages], cache.open_k.shape[3], cache.open_v.shape[3])


@overload
def attention(
    q: Tensor,
    cache: Cache,
    page_table: Tensor,
    open_table: Tensor,
    kv_lens: Tensor,
    *,
    k: Tensor | None = ...,
    v: Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    cache: Cache,
    page_table: Tensor,
    open_table: Tensor,
    kv_lens: Tensor,
    *,
    k: Tensor | None = ...,
    v: Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    cache: Cache,
    page_table: Tensor,
    open_table: Tensor,
    kv_lens: Tensor,
    *,
    k: Tensor | None = ...,
    v: Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    cache: Cache,
    page_table: Tensor,
    open_table: Tensor,
    kv_lens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_ranges: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention over the cache. With `k` and `v`, it also writes those.

    A call with at most 64 queries a sequence, not packed, is a *decode*: each query sees its own page exactly, and
    earlier pages in 4 bits. Any other is a *prefill*, which needs `k` and `v`, and sees all of those exactly.

    Args:
        q: `[B, T, H, D]`; `[B, H, D]` for one query a sequence; or `[T, H, D]`, packed with `cu_seqlens_q`.
        kv_lens: `[B]` keys in each sequence, those of its queries included.
        k: the queries' own keys, laid out like `q`. Leave them out if `write` has stored them.
        v: their values.

    The tables are those of `write`. The other arguments and the result are those of `paged_attention`.
    """
    _check_cache(cache)
    names = ("q", "cache.open_k", "cache.open_v", "out")
    call = _attention.paged(
        q,
        cache.open_k,
        cache.open_v,
        page_table,
        kv_lens,
        scale=scale,
        cu_seqlens_q=cu_seqlens_q,
        out=out,
        out_dtype=out_dtype,
        names=names,
    )
    call.kv.sealed = cache.sealed
    call.kv.open_table = _check_open_table(open_table, call.queries.batch, q.device)
    _attention.set_window(call, True, window)
    _attention.set_key_ranges(call, key_ranges, q)
    _attention.set_biases(call, softcap, sinks)
    return_lse = check.flag("return_lse", return_lse)

    is_decode = cu_seqlens_q is None and call.queries.tokens <= MAX_DECODE_TOKENS
    if k is None and v is None:
        if not is_decode:
            raise ValueError(
                f"packed queries, or more than {MAX_DECODE_TOKENS} a sequence, need their own keys and values: "
                "pass k and v, and do not write them first"
            )
        _attention.attend(call, return_lse)
        return _attention.result(call, q, out)

    new = _seal_call(k, v, cache, page_table, open_table, kv_lens, cu_seqlens_q)
    check.shape("k", new.k, (*call.queries.q.shape[:2], *new.k.shape[2:]), "one key for each query")
    if is_decode:
        SEAL(new)
        _attention.attend(call, return_lse)
    else:  # a long write replaces the open page that its queries need
        call.kv.fresh_k = new.k
        call.kv.fresh_v = new.v
        call.kv.lengths = new.kv_lens - (call.queries.tokens if new.cu_seqlens is None else new.cu_seqlens.diff())
        _attention.attend(call, return_lse)
        SEAL(new)
    return _attention.result(call, q, out)


def _check_cache(cache: Cache) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be an int4.Cache, as int4.allocate returns, got {type(cache).__name__}")
    open_k = check.tensor("cache.open_k", cache.open_k, check.FLOATS, dims=(4,))
    open_v = check.tensor("cache.open_v", cache.open_v, (open_k.dtype,), open_k.device, (4,))
    sealed = check.tensor("cache.sealed", cache.sealed, (int4.DTYPE,), open_k.device, (3,))
    pages, _, heads, k_dim = open_k.shape
    v_dim = open_v.shape[3]
    check.shape("cache.open_k", open_k, (pages, PAGE_SIZE, heads, k_dim), f"pages of {PAGE_SIZE} tokens")
    check.shape("cache.open_v", open_v, (pages, PAGE_SIZE, heads, v_dim), "open_k's pages and heads")
    check.shape("cache.sealed", sealed, (len(sealed), heads, int4.layout(k_dim, v_dim).words), "for these heads")
    for name, pool in zip(Cache._fields, cache, strict=True):
        if not pool.is_contiguous():
            raise ValueError(f"cache.{name} must be contiguous, got strides {pool.stride()}")


def _check_open_table(open_table: Tensor, batch: int, device: torch.device) -> Tensor:
    check.tensor("open_table", open_table, check.INDICES, device, (2,))
    check.shape("open_table", open_table, (batch, OPEN_PAGES), "two open pages for each sequence")
    return check.unit_stride(open_table)


def _seal_call(
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache,
    page_table: Tensor,
    open_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens: Tensor | None,
) -> SealCall:
    _check_cache(cache)
    device = cache.sealed.device
    k = check.tensor("k", k, (cache.open_k.dtype,), device, (3, 4) if cu_seqlens is None else (3,))
    v = check.tensor("v", v, (k.dtype,), device)
    check.shape("k", k, (*k.shape[:-2], *cache.open_k.shape[2:]), "the cache's heads and head dim")
    check.shape("v", v, (*k.shape[:-2], *cache.open_v.shape[2:]), "k's tokens, the cache's heads and head dim")
    batch = len(k)
    if cu_seqlens is not None:
        cu_seqlens = check.running_sum("cu_seqlens", cu_seqlens, device)
        batch = len(cu_seqlens) - 1
    if k.dim() == 3:
        new_axis = 1 if cu_seqlens is None else 0
        k = k.unsqueeze(new_axis)
        v = v.unsqueeze(new_axis)
    check.tensor("page_table", page_table, check.INDICES, device, (2,))
    check.shape("page_table", page_table, (batch, page_table.shape[1]), "one row for each sequence")
    return SealCall(
        check.unit_stride(k.detach()),
        check.unit_stride(v.detach()),
        *cache,
        page_table=check.unit_stride(page_table),
        open_table=_check_open_table(open_table, batch, device),
        kv_lens=check.vector("kv_lens", kv_lens, device, batch),
        cu_seqlens=cu_seqlens,
    )
