"""Turns the arguments of FlashInfer's single-request functions into an attention call."""

from typing import Any

import torch
from torch import Tensor

from ... import _attention
from ..._attention import AttentionCall
from ..._runtime import checks as check
from ..._runtime import replay
from .. import _rotary


@replay.entry
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_layout: str,
    o_dtype: torch.dtype | None,
    sm_scale: float | None,
    scale_q: Tensor | None,
    scale_k: Tensor | None,
    scale_v: Tensor | None,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    causal: bool,
    window_left: int,
    custom_mask: Tensor | None,
    packed_custom_mask: Tensor | None,
    pos_encoding_mode: str,
    rope_theta: float | None,
    rope_scale: float | None,
    logits_soft_cap: float | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """`single_prefill_with_kv_cache`, with a natural LSE.

    Replay is safe: wherever a torch op computes an input or a result, a kernel gets memory that is neither an argument
    nor returned, and such a call is never repeated.
    """
    check.choice("kv_layout", kv_layout, ("NHD", "HND"))
    check.choice("pos_encoding_mode", pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
    for name, tensor in ("q", q), ("k", k), ("v", v):
        check.tensor(name, tensor, check.STORED, dims=(3,))
    if o_dtype is None:
        o_dtype = q.dtype
    if not isinstance(o_dtype, torch.dtype) or o_dtype not in check.STORED:
        raise TypeError(f"o_dtype must be an fp8, fp16, bf16 or fp32 dtype, got {o_dtype}")
    if q.dtype in check.FP8:
        check.tensor("k", k, check.FP8)
        q = q.to(torch.bfloat16 if o_dtype == torch.bfloat16 else torch.float16)  # exact in either
    if kv_layout == "HND":
        k = k.transpose(0, 1)
        v = v.transpose(0, 1)
    if sm_scale is not None:
        sm_scale = check.number("sm_scale", sm_scale)

    call = _attention.dense(q, k, v, scale=sm_scale, out_dtype=torch.float32 if o_dtype in check.FP8 else o_dtype)
    scoring = call.scoring
    _set_scales(call, scale_q, scale_k, scale_v, k_scale, v_scale)
    _set_mask(call, custom_mask, packed_custom_mask)
    left = check.integer("window_left", window_left)
    causal = causal and call.visibility.mask is None
    _attention.set_reach(call, left if left >= 0 else None, 0 if causal else None)
    if logits_soft_cap is not None and (cap := check.number("logits_soft_cap", logits_soft_cap)) > 0:
        scoring.softcap = min(max(cap, 1e-30), 1e30)  # further out it has no other effect, but leaves fp32's range
    if pos_encoding_mode == "ROPE_LLAMA":
        _apply_rope(call, rope_theta, rope_scale)
    elif pos_encoding_mode == "ALIBI":
        scoring.alibi_slopes = _alibi_slopes(q.shape[1], q.device)[None]
        scoring.alibi_signed = True
    _attention.attend(call, return_lse)

    out = call.outputs.out[0]
    if o_dtype in check.FP8:
        largest = torch.finfo(o_dtype).max
        out = out.clamp(-largest, largest).to(o_dtype)
    if call.outputs.lse is None:
        return out
    lse = call.outputs.lse[0]
    if scoring.alibi_slopes is not None and not scoring.softcap:
        # FlashInfer measures distances from a query's index, not its position, which shifts a whole row of logits.
        lse = lse + scoring.alibi_slopes * (k.shape[0] - q.shape[0])
    return out, lse


def _set_scales(call: AttentionCall, scale_q: Any, scale_k: Any, scale_v: Any, k_scale: Any, v_scale: Any) -> None:
    _attention.set_kv_scales(call, k_scale, v_scale)
    kv = call.kv
    call.scoring.scale *= kv.k_factor  # the Hopper kernel takes only `scale`
    kv.k_factor = 1.0
    if scale_q is not None:
        kv.k_scale = _times(call, kv.k_scale, "scale_q", scale_q, call.queries.heads)
    if scale_k is not None:
        kv.k_scale = _times(call, kv.k_scale, "scale_k", scale_k, kv.heads)
    if scale_v is not None:
        kv.v_scale = _times(call, kv.v_scale, "scale_v", scale_v, kv.heads)


def _times(call: AttentionCall, scales: Tensor | None, name: str, value: Any, count: int) -> Tensor:
    """The product of `scales` and the `count` entries of `value`, with one entry for each query head."""
    heads = call.queries.heads
    factors = check.vector(name, value, call.queries.q.device, count, "one for each head", check.FLOATS)
    factors = factors.float().repeat_interleave(heads // count)
    if scales is None:
        return factors
    return factors * scales.repeat_interleave(heads // scales.shape[0])


def _set_mask(call: AttentionCall, mask: Tensor | None, packed: Tensor | None) -> None:
    queries = call.queries.q.shape[1]
    keys = call.kv.k.shape[1]
    if packed is not None:
        size = (queries * keys + 7) // 8
        meaning = f"a bit for each of {queries} x {keys} elements"
        call.visibility.mask = check.vector(
            "packed_custom_mask", packed, call.queries.q.device, size, meaning, (torch.uint8,)
        )
        call.visibility.mask_bits = True
    elif mask is not None:
        check.tensor("custom_mask", mask, (torch.bool,), call.queries.q.device)
        check.shape("custom_mask", mask, (queries * keys,) if mask.dim() == 1 else (queries, keys), "queries by keys")
        call.visibility.mask = mask.reshape(1, 1, queries, keys)


def _apply_rope(call: AttentionCall, theta: float | None, scale: float | None) -> None:
    _, queries, _, dim = call.queries.q.shape
    keys = call.kv.k.shape[1]
    dtype = call.queries.q.dtype
    if dim % 2:
        raise ValueError(f'pos_encoding_mode="ROPE_LLAMA" needs an even head dim, but that of q is {dim}')
    theta = 1e4 if theta is None else check.number("rope_theta", theta, positive=True)
    scale = 1.0 if scale is None else check.number("rope_scale", scale, positive=True)
    device = call.queries.q.device
    call.queries.q = _rotary.rotate(call.queries.q, *_rotary.tables(keys - queries, keys, dim, theta, scale, device))
    call.kv.k = _rotary.rotate(call.kv.k.to(dtype), *_rotary.tables(0, keys, dim, theta, scale, device))
    call.kv.v = call.kv.v.to(dtype)


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series over the largest power of two of heads. The other heads fall between its terms."""
    whole = 1
    while 2 * whole <= heads:
        whole *= 2
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))
