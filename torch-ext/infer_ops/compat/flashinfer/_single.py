"""Prefill and decode attention for one request."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..._runtime import checks as check
from .._refusals import unsupported
from . import _request


@overload
def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = ...,
    scale_k: Tensor | None = ...,
    scale_v: Tensor | None = ...,
    o_dtype: torch.dtype | None = ...,
    custom_mask: Tensor | None = ...,
    packed_custom_mask: Tensor | None = ...,
    causal: bool = ...,
    kv_layout: str = ...,
    pos_encoding_mode: str = ...,
    use_fp16_qk_reduction: bool = ...,
    sm_scale: float | None = ...,
    window_left: int = ...,
    logits_soft_cap: float | None = ...,
    rope_scale: float | None = ...,
    rope_theta: float | None = ...,
    backend: str = ...,
    return_lse: Literal[False] = ...,
    kv_cache_sf: Any = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
) -> Tensor: ...
@overload
def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = ...,
    scale_k: Tensor | None = ...,
    scale_v: Tensor | None = ...,
    o_dtype: torch.dtype | None = ...,
    custom_mask: Tensor | None = ...,
    packed_custom_mask: Tensor | None = ...,
    causal: bool = ...,
    kv_layout: str = ...,
    pos_encoding_mode: str = ...,
    use_fp16_qk_reduction: bool = ...,
    sm_scale: float | None = ...,
    window_left: int = ...,
    logits_soft_cap: float | None = ...,
    rope_scale: float | None = ...,
    rope_theta: float | None = ...,
    backend: str = ...,
    *,
    return_lse: Literal[True],
    kv_cache_sf: Any = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = ...,
    scale_k: Tensor | None = ...,
    scale_v: Tensor | None = ...,
    o_dtype: torch.dtype | None = ...,
    custom_mask: Tensor | None = ...,
    packed_custom_mask: Tensor | None = ...,
    causal: bool = ...,
    kv_layout: str = ...,
    pos_encoding_mode: str = ...,
    use_fp16_qk_reduction: bool = ...,
    sm_scale: float | None = ...,
    window_left: int = ...,
    logits_soft_cap: float | None = ...,
    rope_scale: float | None = ...,
    rope_theta: float | None = ...,
    backend: str = ...,
    return_lse: bool = ...,
    kv_cache_sf: Any = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: Any = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of `q [Lq, H, D]` over `k [Lk, Hkv, D]` and `v [Lk, Hkv, Dv]`. Query i sits at `Lk - Lq + i`.

    Args:
        scale_q: `[H]` factors that dequantise an fp8 `q`. `scale_k` and `scale_v` are `[Hkv]`.
        o_dtype: the result's dtype. Default: that of `q`.
        custom_mask: bool `[Lq, Lk]`, True where visible. It replaces `causal`.
        packed_custom_mask: the same, flat, eight elements a byte with the lowest bit first. It wins over `custom_mask`.
        kv_layout: "HND" swaps the first two dimensions of `k` and `v`.
        pos_encoding_mode: "NONE"; "ALIBI"; or "ROPE_LLAMA", with `rope_theta` (10,000) and `rope_scale` (1).
        sm_scale: multiplies `q . k`. Default `D ** -0.5`.
        window_left: unless negative, a query sees only this many keys before its own.
        logits_soft_cap: a soft cap, if positive.
        k_scale: what the keys are multiplied by. `v_scale` is the same for the values.

    `use_fp16_qk_reduction` and `backend` choose among the original's kernels. Here they change nothing.

    Returns:
        `out [Lq, H, Dv]`, or with `return_lse` also the base-2 `lse [Lq, H]`. A row that sees no key is `(0, -inf)`.
    """
    unsupported("scales stored beside the cache", kv_cache_sf=kv_cache_sf)
    causal = check.flag("causal", causal)
    return_lse = check.flag("return_lse", return_lse)
    result = _request.attend(
        q,
        k,
        v,
        kv_layout=kv_layout,
        o_dtype=o_dtype,
        sm_scale=sm_scale,
        scale_q=scale_q,
        scale_k=scale_k,
        scale_v=scale_v,
        k_scale=k_scale,
        v_scale=v_scale,
        causal=causal,
        window_left=window_left,
        custom_mask=custom_mask,
        packed_custom_mask=packed_custom_mask,
        pos_encoding_mode=pos_encoding_mode,
        rope_theta=rope_theta,
        rope_scale=rope_scale,
        logits_soft_cap=logits_soft_cap,
        return_lse=return_lse,
    )
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, lse * math.log2(math.e)


@overload
def single_prefill_with_kv_cache_return_lse(
    *args: Any, return_lse: Literal[True] = ..., **kwargs: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def single_prefill_with_kv_cache_return_lse(*args: Any, return_lse: Literal[False], **kwargs: Any) -> Tensor: ...
@overload
def single_prefill_with_kv_cache_return_lse(
    *args: Any, return_lse: bool, **kwargs: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def single_prefill_with_kv_cache_return_lse(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor]:
    """`single_prefill_with_kv_cache`, with `return_lse=True` as the default."""
    kwargs.setdefault("return_lse", True)
    return single_prefill_with_kv_cache(*args, **kwargs)


@overload
def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = ...,
    pos_encoding_mode: str = ...,
    use_tensor_cores: bool = ...,
    q_scale: float | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    window_left: int = ...,
    logits_soft_cap: float | None = ...,
    sm_scale: float | None = ...,
    rope_scale: float | None = ...,
    rope_theta: float | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = ...,
    pos_encoding_mode: str = ...,
    use_tensor_cores: bool = ...,
    q_scale: float | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    window_left: int = ...,
    logits_soft_cap: float | None = ...,
    sm_scale: float | None = ...,
    rope_scale: float | None = ...,
    rope_theta: float | None = ...,
    *,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = ...,
    pos_encoding_mode: str = ...,
    use_tensor_cores: bool = ...,
    q_scale: float | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    window_left: int = ...,
    logits_soft_cap: float | None = ...,
    sm_scale: float | None = ...,
    rope_scale: float | None = ...,
    rope_theta: float | None = ...,
    return_lse: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`single_prefill_with_kv_cache` for one query `q [H, D]`, multiplied by `q_scale`, at the last key's position.

    Returns `out [H, Dv]`, or with `return_lse` also the base-2 `lse [H]`. `use_tensor_cores` changes nothing.
    """
    check.tensor("q", q, check.STORED, dims=(2,))
    if q_scale is not None:
        sm_scale = q.shape[1] ** -0.5 if sm_scale is None else check.number("sm_scale", sm_scale)
        sm_scale *= check.number("q_scale", q_scale)
    result = single_prefill_with_kv_cache(
        q[None],
        k,
        v,
        kv_layout=kv_layout,
        pos_encoding_mode=pos_encoding_mode,
        sm_scale=sm_scale,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
        return_lse=return_lse,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    if isinstance(result, Tensor):
        return result[0]
    out, lse = result
    return out[0], lse[0]
