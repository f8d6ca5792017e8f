"""Prefill and decode attention for one request."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import _attention
from ..._attention.call import Problem
from ..._runtime import checks as check
from .. import _rotary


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
    if kv_cache_sf is not None:
        raise NotImplementedError("kv_cache_sf (block scales of an NVFP4 cache) is not supported; it must be None")
    check.choice("kv_layout", kv_layout, ("NHD", "HND"))
    check.choice("pos_encoding_mode", pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
    causal, return_lse = check.flag("causal", causal), check.flag("return_lse", return_lse)
    for name, tensor in ("q", q), ("k", k), ("v", v):
        check.tensor(name, tensor, check.STORED, dims=(3,))
    o_dtype = q.dtype if o_dtype is None else o_dtype
    if not isinstance(o_dtype, torch.dtype) or o_dtype not in check.STORED:
        raise TypeError(f"o_dtype must be an fp8, fp16, bf16 or fp32 dtype, got {o_dtype}")
    if q.dtype in check.FP8:
        check.tensor("k", k, check.FP8)
        q = q.to(torch.bfloat16 if o_dtype == torch.bfloat16 else torch.float16)  # exact in either
    if kv_layout == "HND":
        k, v = k.transpose(0, 1), v.transpose(0, 1)

    scale = None if sm_scale is None else check.number("sm_scale", sm_scale)
    problem = _attention.dense(q, k, v, scale=scale, out_dtype=torch.float32 if o_dtype in check.FP8 else o_dtype)
    _set_scales(problem, scale_q, scale_k, scale_v, k_scale, v_scale)
    _set_mask(problem, custom_mask, packed_custom_mask)
    left = check.integer("window_left", window_left)
    _attention.set_reach(problem, left if left >= 0 else None, 0 if causal and problem.mask is None else None)
    if logits_soft_cap is not None and (cap := check.number("logits_soft_cap", logits_soft_cap)) > 0:
        problem.softcap = min(max(cap, 1e-30), 1e30)  # further out it has no other effect, but leaves fp32's range
    if pos_encoding_mode == "ROPE_LLAMA":
        _apply_rope(problem, rope_theta, rope_scale)
    elif pos_encoding_mode == "ALIBI":
        problem.alibi_slopes, problem.alibi_signed = _alibi_slopes(q.shape[1], q.device)[None], True
    _attention.attend(problem, return_lse)

    out = problem.out[0]
    if o_dtype in check.FP8:
        out = out.clamp(-torch.finfo(o_dtype).max, torch.finfo(o_dtype).max).to(o_dtype)
    if problem.lse is None:
        return out
    lse = problem.lse[0]
    if problem.alibi_slopes is not None and not problem.softcap:
        # FlashInfer measures distances from a query's index, not its position, which shifts a whole row of logits.
        lse = lse + problem.alibi_slopes * (k.shape[0] - q.shape[0])
    return out, lse * math.log2(math.e)


def single_prefill_with_kv_cache_return_lse(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor]:
    """`single_prefill_with_kv_cache`, with `return_lse=True` as the default."""
    return single_prefill_with_kv_cache(*args, **{"return_lse": True, **kwargs})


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
        q[None], k, v, kv_layout=kv_layout, pos_encoding_mode=pos_encoding_mode, sm_scale=sm_scale,
        window_left=window_left, logits_soft_cap=logits_soft_cap, rope_scale=rope_scale, rope_theta=rope_theta,
        return_lse=return_lse, k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    return (result[0][0], result[1][0]) if isinstance(result, tuple) else result[0]


def _set_scales(problem: Problem, scale_q: Any, scale_k: Any, scale_v: Any, k_scale: Any, v_scale: Any) -> None:
    _attention.set_kv_scales(problem, k_scale, v_scale)
    problem.scale, problem.k_factor = problem.scale * problem.k_factor, 1.0  # the Hopper kernel takes only `scale`
    heads, kv_heads = problem.q.shape[2], problem.k.shape[2]

    def times(scales: Tensor | None, name: str, value: Any, count: int) -> Tensor | None:
        """The product, with one entry for each query head."""
        if value is None:
            return scales
        more = check.vector(name, value, problem.q.device, count, "one for each head", check.FLOATS)
        more = more.float().repeat_interleave(heads // count)
        return more if scales is None else more * scales.repeat_interleave(heads // scales.shape[0])

    problem.k_scale = times(times(problem.k_scale, "scale_q", scale_q, heads), "scale_k", scale_k, kv_heads)
    problem.v_scale = times(problem.v_scale, "scale_v", scale_v, kv_heads)


def _set_mask(problem: Problem, mask: Tensor | None, packed: Tensor | None) -> None:
    queries, keys = problem.q.shape[1], problem.k.shape[1]
    if packed is not None:
        size, meaning = (queries * keys + 7) // 8, f"a bit for each of {queries} x {keys} elements"
        problem.mask = check.vector("packed_custom_mask", packed, problem.q.device, size, meaning, (torch.uint8,))
        problem.mask_bits = True
    elif mask is not None:
        check.tensor("custom_mask", mask, (torch.bool,), problem.q.device)
        check.shape("custom_mask", mask, (queries * keys,) if mask.dim() == 1 else (queries, keys), "queries by keys")
        problem.mask = mask.reshape(1, 1, queries, keys)


def _apply_rope(problem: Problem, theta: float | None, scale: float | None) -> None:
    (_, queries, _, dim), keys, dtype = problem.q.shape, problem.k.shape[1], problem.q.dtype
    if dim % 2:
        raise ValueError(f'pos_encoding_mode="ROPE_LLAMA" needs an even head dim, but that of q is {dim}')
    theta = 1e4 if theta is None else check.number("rope_theta", theta, positive=True)
    scale = 1.0 if scale is None else check.number("rope_scale", scale, positive=True)
    problem.q = _rotary.rotate(problem.q, *_rotary.tables(keys - queries, keys, dim, theta, scale, problem.q.device))
    problem.k = _rotary.rotate(problem.k.to(dtype), *_rotary.tables(0, keys, dim, theta, scale, problem.q.device))
    problem.v = problem.v.to(dtype)


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series over the largest power of two of heads. The other heads fall between its terms."""
    whole = 1
    while 2 * whole <= heads:
        whole *= 2
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))
