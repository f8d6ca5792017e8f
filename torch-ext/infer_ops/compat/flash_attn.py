"""The forward passes of flash-attn 2. transformers reads these signatures, so every option is named explicitly."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from .. import _attention
from .._attention.launch.tuning import MAX_SPLITS
from .._runtime import checks as check
from .._runtime.gradients import refuse_gradients
from ..kv_cache import write_kv
from . import _cache, _flash


@overload
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
    *,
    s_aux: Tensor | None = ...,
) -> Tensor: ...
@overload
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    *,
    return_attn_probs: Literal[True],
    s_aux: Tensor | None = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    return_attn_probs: bool = ...,
    *,
    s_aux: Tensor | None = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention of `q [B, T, H, D]` over `k [B, S, Hkv, D]` and `v [B, S, Hkv, Dv]`. Query i sits at `S - T + i`.

    Args:
        dropout_p: must be 0.
        softmax_scale: multiplies `q . k`. Default `D ** -0.5`.
        window_size: how many keys before and after its own a query sees. Negative is all.
        softcap: a soft cap, if positive.
        alibi_slopes: `[H]` or `[B, H]`; `-slope * distance` is added to the logits.
        deterministic: concerns the original's backward pass. Here it changes nothing.
        s_aux: `[H]` attention sinks: logits that join each row's softmax and carry no value.

    Returns:
        `out [B, T, H, Dv]`; with `return_attn_probs`, `(out, lse [B, H, T], an empty tensor)`.
    """
    _flash.refuse_dropout(dropout_p)
    causal = check.flag("causal", causal)
    return_lse = check.flag("return_attn_probs", return_attn_probs)
    if causal and not torch.compiler.is_compiling():
        _flash.warn_of_a_static_cache(k)
    left, right = _flash.window_sides(window_size)
    result = _flash.attend_batched(
        q, k, v, softmax_scale, causal, left, right, softcap, alibi_slopes, s_aux, return_lse
    )
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, _flash.heads_first(lse), q.new_empty(0)


@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
    block_table: Tensor | None = ...,
    *,
    seqused_k: Tensor | None = ...,
    s_aux: Tensor | None = ...,
) -> Tensor: ...
@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    *,
    return_attn_probs: Literal[True],
    block_table: Tensor | None = ...,
    seqused_k: Tensor | None = ...,
    s_aux: Tensor | None = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    return_attn_probs: bool = ...,
    block_table: Tensor | None = ...,
    *,
    seqused_k: Tensor | None = ...,
    s_aux: Tensor | None = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_func` for packed sequences: `q [T, H, D]`, `k [S, Hkv, D]` and `v [S, Hkv, Dv]`.

    Args:
        cu_seqlens_q: `[B + 1]` running sum of the query counts. `cu_seqlens_k` is that of the key counts.
        max_seqlen_q: sizes the original's grid, as does `max_seqlen_k`. Here they change nothing.
        block_table: `[B, pages a sequence]`. `k` and `v` are then `[pages, page size, Hkv, D or Dv]`.
        seqused_k: `[B]` keys to use of each sequence. With a `block_table` it replaces `cu_seqlens_k`.

    Returns:
        `out [T, H, Dv]`; with `return_attn_probs`, `(out, lse [H, T], an empty tensor)`.
    """
    _flash.refuse_dropout(dropout_p)
    causal = check.flag("causal", causal)
    return_lse = check.flag("return_attn_probs", return_attn_probs)
    left, right = _flash.window_sides(window_size)
    result = _flash.attend_packed(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        block_table,
        seqused_k,
        softmax_scale,
        causal,
        left,
        right,
        softcap,
        alibi_slopes,
        s_aux,
        return_lse,
    )
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, _flash.heads_first(lse), q.new_empty(0)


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
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    rotary_interleaved: bool = ...,
    alibi_slopes: Tensor | None = ...,
    num_splits: int = ...,
    return_softmax_lse: Literal[False] = ...,
    *,
    s_aux: Tensor | None = ...,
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
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    rotary_interleaved: bool = ...,
    alibi_slopes: Tensor | None = ...,
    num_splits: int = ...,
    *,
    return_softmax_lse: Literal[True],
    s_aux: Tensor | None = ...,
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
    window_size: Sequence[int] = ...,
    softcap: float = ...,
    rotary_interleaved: bool = ...,
    alibi_slopes: Tensor | None = ...,
    num_splits: int = ...,
    return_softmax_lse: bool = ...,
    *,
    s_aux: Tensor | None = ...,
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
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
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

    Returns:
        `out [B, T, H, Dv]`; with `return_softmax_lse`, `(out, lse [B, H, T])`.
    """
    causal = check.flag("causal", causal)
    return_lse = check.flag("return_softmax_lse", return_softmax_lse)
    interleaved = check.flag("rotary_interleaved", rotary_interleaved)
    left, right = _flash.window_sides(window_size)
    call = _cache.call_on(q, k_cache, v_cache, cache_batch_idx, block_table)
    _flash.set_options(call, softmax_scale, causal, left, right, softcap, alibi_slopes, s_aux)
    call.tuning.num_splits = min(check.integer("num_splits", num_splits, minimum=0), MAX_SPLITS)
    added = _cache.check_new_tokens(call, k, v, k_cache, v_cache)
    ends = _cache.old_ends(call, cache_seqlens, added)
    _cache.set_lengths(call, ends, added, cache_leftpad)

    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin apply only together with new tokens, but k is None")
        tables = _cache.check_rotary(call, rotary_cos, rotary_sin)
        q_positions = q.shape[1] if causal or max(left, right) >= 0 else 1
        call.queries.q = _cache.rotate(call.queries.q, tables, _cache.positions_from(ends, q_positions), interleaved)
        k = _cache.rotate(k, tables, _cache.positions_from(ends, added), interleaved)
    if k is not None:
        write_kv(k, v, k_cache, v_cache, _cache.slots(call, _cache.positions_from(ends, added)))
    _attention.attend(call, return_lse)

    outputs = call.outputs
    refuse_gradients((outputs.out, outputs.lse), (k, v))
    if outputs.lse is None:
        return outputs.out
    return outputs.out, _flash.heads_first(outputs.lse)
