"""The forward passes of flash-attn 2. transformers reads these signatures, so its options are named explicitly."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._flash import calls, options
from .._flash.options import Window


@overload
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Window = ...,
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
    window_size: Window = ...,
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
    window_size: Window = ...,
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
    window_size: Window = (-1, -1),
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
        window_size: how many keys before and after its own a query sees. Negative is all. It may be a tensor.
        softcap: a soft cap, if positive.
        alibi_slopes: `[H]` or `[B, H]`; `-slope * distance` is added to the logits.
        deterministic: concerns the original's backward pass. Here it changes nothing.
        s_aux: `[H]` attention sinks: logits that join each row's softmax and carry no value.

    Returns:
        `out [B, T, H, Dv]`; with `return_attn_probs`, `(out, lse [B, H, T], an empty tensor)`.
    """
    given = options.read(
        softmax_scale,
        causal,
        window_size,
        softcap,
        dropout_p=dropout_p,
        return_attn_probs=return_attn_probs,
        alibi_slopes=alibi_slopes,
        s_aux=s_aux,
    )
    if given.right == 0 and not torch.compiler.is_compiling():
        calls.warn_of_a_static_cache(k)
    result = calls.heads_first(calls.attend_batched(q, k, v, *given))
    if isinstance(result, Tensor):
        return result
    return *result, q.new_empty(0)


@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = ...,
    max_seqlen_q: int | Tensor | None = ...,
    max_seqlen_k: int | Tensor | None = ...,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Window = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
    block_table: Tensor | None = ...,
    *,
    seqused_k: Tensor | None = ...,
    s_aux: Tensor | None = ...,
    return_softmax_lse: Literal[False] = ...,
    **newer: Any,
) -> Tensor: ...
@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = ...,
    max_seqlen_q: int | Tensor | None = ...,
    max_seqlen_k: int | Tensor | None = ...,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Window = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    *,
    return_attn_probs: Literal[True],
    block_table: Tensor | None = ...,
    seqused_k: Tensor | None = ...,
    s_aux: Tensor | None = ...,
    return_softmax_lse: Literal[False] = ...,
    **newer: Any,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = ...,
    max_seqlen_q: int | Tensor | None = ...,
    max_seqlen_k: int | Tensor | None = ...,
    dropout_p: float = ...,
    softmax_scale: float | None = ...,
    causal: bool = ...,
    window_size: Window = ...,
    softcap: float = ...,
    alibi_slopes: Tensor | None = ...,
    deterministic: bool = ...,
    return_attn_probs: bool = ...,
    block_table: Tensor | None = ...,
    *,
    seqused_k: Tensor | None = ...,
    s_aux: Tensor | None = ...,
    return_softmax_lse: bool = ...,
    **newer: Any,
) -> Tensor | tuple[Tensor, ...]: ...


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
    seqused_q: Tensor | None = None,
    page_table: Tensor | None = None,
    **newer: Any,
) -> Tensor | tuple[Tensor, ...]:
    """`flash_attn_func` for packed sequences: `q [T, H, D]`, `k [S, Hkv, D]` and `v [S, Hkv, Dv]`.

    Args:
        cu_seqlens_q: `[B + 1]` running sum of the query counts. `cu_seqlens_k` is that of the key counts.
        max_seqlen_q: sizes the original's grid, as does `max_seqlen_k`. Here they change nothing.
        block_table: `[B, pages a sequence]`. `k` and `v` are then `[pages, page size, Hkv, D or Dv]`.
        seqused_k: `[B]` keys to use of each sequence. With a `block_table` it replaces `cu_seqlens_k`.
        return_softmax_lse: return `(out, lse [H, T])`.
        newer: with `seqused_q` and `page_table`, the other keywords of `compat.flash_attn_3.flash_attn_varlen_func`
            and `compat.vllm_flash_attn.flash_attn_varlen_func`.

    Returns:
        `out [T, H, Dv]`; with `return_attn_probs`, `(out, lse [H, T], an empty tensor)`.
    """
    given = options.read(
        softmax_scale,
        causal,
        window_size,
        softcap,
        dropout_p=dropout_p,
        return_attn_probs=return_attn_probs,
        return_softmax_lse=return_softmax_lse,
        alibi_slopes=alibi_slopes,
        s_aux=s_aux,
        **newer,
    )
    layout = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, block_table, page_table
    result = calls.heads_first(calls.attend_packed(q, k, v, *layout, *given))
    if isinstance(result, Tensor) or return_softmax_lse:
        return result
    return *result, q.new_empty(0)
