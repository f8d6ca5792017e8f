"""flash-attn 2's attention over a cache."""

from typing import Any, Literal, overload

from torch import Tensor

from .._flash import cache, calls, options
from .._flash.options import Window


@overload
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = ...,
    v: Tensor | None = ...,
    rotary_cos: Tensor | None = ...,
    rotary_sin: Tensor | None = ...,
    cache_seqlens: int | Tensor | None = ...,
    cache_batch_idx: Tensor | None = ...,
    cache_leftpad: Tensor | None = ...,
    block_table: Tensor | None = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Window = ...,
    softcap: float = ...,
    rotary_interleaved: bool = ...,
    alibi_slopes: Tensor | None = ...,
    num_splits: int = ...,
    return_softmax_lse: Literal[False] = ...,
    *,
    s_aux: Tensor | None = ...,
    **newer: Any,
) -> Tensor: ...
@overload
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = ...,
    v: Tensor | None = ...,
    rotary_cos: Tensor | None = ...,
    rotary_sin: Tensor | None = ...,
    cache_seqlens: int | Tensor | None = ...,
    cache_batch_idx: Tensor | None = ...,
    cache_leftpad: Tensor | None = ...,
    block_table: Tensor | None = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Window = ...,
    softcap: float = ...,
    rotary_interleaved: bool = ...,
    alibi_slopes: Tensor | None = ...,
    num_splits: int = ...,
    *,
    return_softmax_lse: Literal[True],
    s_aux: Tensor | None = ...,
    **newer: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = ...,
    v: Tensor | None = ...,
    rotary_cos: Tensor | None = ...,
    rotary_sin: Tensor | None = ...,
    cache_seqlens: int | Tensor | None = ...,
    cache_batch_idx: Tensor | None = ...,
    cache_leftpad: Tensor | None = ...,
    block_table: Tensor | None = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Window = ...,
    softcap: float = ...,
    rotary_interleaved: bool = ...,
    alibi_slopes: Tensor | None = ...,
    num_splits: int = ...,
    return_softmax_lse: bool = ...,
    *,
    s_aux: Tensor | None = ...,
    **newer: Any,
) -> Tensor | tuple[Tensor, Tensor]: ...


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    **newer: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v` to a cache in place, then runs `flash_attn_func` of `q [B, T, H, D]` over the cache.

    Args:
        k_cache: `[rows, capacity, Hkv, D]`, or with a `block_table` `[pages, page size, Hkv, D]`. So is `v_cache`.
        k: `[B, new tokens, Hkv, D]`, written from `cache_seqlens` on. So is `v`.
        rotary_cos: `[at least the capacity, n]`, as is `rotary_sin`. They turn the first `2 n` channels of `k` and `q`
            from position `cache_seqlens` on. Without `causal` or a window, all queries take that first position.
        cache_seqlens: a number or `[B]`: where each sequence ends before the append. Default: the capacity.
        cache_batch_idx: `[B]`, each sequence's row of the cache. Default: the first B.
        cache_leftpad: `[B]`, where each sequence starts.
        block_table: `[B, pages a sequence]`.
        rotary_interleaved: pair neighbouring channels rather than channels n apart.
        num_splits: into how many parts to cut the keys on a GPU. 0 is enough to fill the card.
        newer: with the four before it, the other keywords of `compat.flash_attn_3.flash_attn_with_kvcache`.

    Returns:
        `out [B, T, H, Dv]`; with `return_softmax_lse`, `(out, lse [B, H, T])`.
    """
    given = options.read(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse=return_softmax_lse,
        alibi_slopes=alibi_slopes,
        s_aux=s_aux,
        **newer,
    )
    given = options.with_splits(given, num_splits)
    rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
    layout: tuple[Any, ...] = (
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        block_table,
        page_table,
        cu_seqlens_q,
        cu_seqlens_k_new,
    )
    return calls.heads_first(cache.attend(q, k_cache, v_cache, k, v, *rotary, *layout, *given))
