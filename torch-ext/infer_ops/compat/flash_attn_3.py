"""FlashAttention-3's `flash_attn_interface`. The functions also take the keywords that SGLang's fork adds."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from ..merge import merge_attention
from ._flash import cache, calls, options
from ._flash.options import Window

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **newer: Any,
) -> Any:
    """The top-level `flash_attn_func`, with these additions. `q` may be fp8, and the result is then bf16.

    Args:
        qv: `[B, T, H, Dv]`; `qv . v` is added to `q . k`, as in MLA. The default scale is then `(D + Dv) ** -0.5`.
        q_descale: `[B, Hkv]` factors for an fp8 `q`. `k_descale` and `v_descale` are those of fp8 keys and values.
        attention_chunk: if positive, a query sees only the chunk of this many keys in which it sits.
        num_splits: 1 keeps the keys whole. Any other number lets the kernel choose.
        newer: `sinks [H]`, `out`, and `return_softmax_lse`, which is another name for `return_attn_probs`.

    `pack_gqa`, `deterministic`, `sm_margin` and `ver` tune the original. Here they change nothing.

    Returns:
        `out [B, T, H, Dv]`; with `return_attn_probs`, `(out, lse [B, H, T])`.
    """
    given = options.read(
        softmax_scale,
        causal,
        window_size,
        softcap,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
        return_attn_probs=return_attn_probs,
        **newer,
    )
    return calls.heads_first(calls.attend_batched(q, k, v, *given))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of `qkv [B, T, 3, H, D]`, or with `num_heads_q` of `[B, T, H + 2 Hkv, D]`."""
    if check.tensor("qkv", qkv, check.STORED).dim() == 4:
        heads = check.integer("num_heads_q", num_heads_q, 1, qkv.shape[2] - 2)
        q = qkv[:, :, :heads]
        k, v = qkv[:, :, heads:].tensor_split(2, 2)
    else:
        q, k, v = calls.unstack("qkv", qkv, dims=5, parts=3)
    descales = q_descale, k_descale, v_descale
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale,
        causal,
        None,
        *descales,
        window_size,
        attention_chunk,
        softcap,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    page_table: Tensor | None = None,
    **newer: Any,
) -> Any:
    """`flash_attn_func` for packed sequences, as in the top-level `flash_attn_varlen_func`. The LSE is `[H, T]`.

    Args:
        seqused_q: `[B]` queries to use of each sequence. The last of those sits on the last key, and the rest get 0.
        page_table: `[B, pages a sequence]`, for `k` and `v` in pages.

    With no lengths of any kind, the tensors are batched, and this is `flash_attn_func`.
    """
    given = options.read(
        softmax_scale,
        causal,
        window_size,
        softcap,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
        return_attn_probs=return_attn_probs,
        **newer,
    )
    layout: tuple[Any, ...] = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, page_table
    if all(each is None for each in layout):
        return calls.heads_first(calls.attend_batched(q, k, v, *given))
    return calls.heads_first(calls.attend_packed(q, k, v, *layout, *given))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **newer: Any,
) -> Any:
    """The top-level `flash_attn_with_kvcache`, with the options of this module's `flash_attn_func`, and these.

    Args:
        page_table: `[B, pages a sequence]`. `cache_batch_idx` may choose among its rows.
        cu_seqlens_q: `[B + 1]`, for a packed `q [T, H, D]`.
        cu_seqlens_k_new: `[B + 1]`, for packed `k` and `v`. Without them it is not read.
        rotary_seqlens: `[B]`, the rotary position of each sequence's first new token. Default: `cache_seqlens`.

    Returns:
        `out`; with `return_softmax_lse`, `(out, lse, None, None)`. The LSE is `[B, H, T]`, or `[H, T]` if packed.
    """
    given = options.read(
        softmax_scale,
        causal,
        window_size,
        softcap,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
        **newer,
    )
    rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
    layout: tuple[Any, ...] = (
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        None,
        page_table,
        cu_seqlens_q,
        cu_seqlens_k_new,
    )
    result = calls.heads_first(cache.attend(q, k_cache, v_cache, k, v, *rotary, *layout, *given))
    if isinstance(result, Tensor):
        return result
    return *result, None, None  # in the original, the splits' partial results


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`merge_attention` of `out_partial [splits, B, T, H, Dv]` and `lse_partial [splits, B, T, H]`."""
    check.tensor("out_partial", out_partial, check.FLOATS, dims=(5,))
    check.tensor("lse_partial", lse_partial, check.FLOATS, out_partial.device)
    if out is None:
        return merge_attention(out_partial, lse_partial, out_dtype=out_dtype)
    check.output_dtype(out_dtype)
    check.tensor("out", out, check.FLOATS if out_dtype is None else (out_dtype,), out_partial.device)
    check.shape("out", out, out_partial.shape[1:], "that of one split")
    merged, lse = merge_attention(out_partial, lse_partial, out_dtype=out.dtype)
    return out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor. Our kernels balance each call on the device, so there is nothing to prepare."""
    return check.tensor("cache_seqlens", cache_seqlens, check.INDICES).new_empty(0, dtype=torch.int32)
