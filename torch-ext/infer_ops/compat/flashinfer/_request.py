"""FlashInfer's options of attention, which its single-request functions and its batch wrappers share.

Calls that come here may be replayed: wherever a torch op computes an input or a result, a kernel gets memory that is
neither an argument nor returned, and such a call is never repeated.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _attention
from ..._attention import AttentionCall
from ..._runtime import checks as check
from ..._runtime import replay
from .. import _pages, _places, _rotary
from .utils import get_alibi_slopes

LAYOUTS = ("NHD", "HND")
POSITION_MODES = ("NONE", "ROPE_LLAMA", "ALIBI")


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
    """`single_prefill_with_kv_cache`, with a natural LSE."""
    check.choice("kv_layout", kv_layout, LAYOUTS)
    for name, tensor in ("q", q), ("k", k), ("v", v):
        check.tensor(name, tensor, check.STORED, dims=(3,))
    if o_dtype is None:
        o_dtype = q.dtype
    if not isinstance(o_dtype, torch.dtype) or o_dtype not in check.STORED:
        raise TypeError(f"o_dtype must be an fp8, fp16, bf16 or fp32 dtype, got {o_dtype}")
    if kv_layout == "HND":
        k = k.transpose(0, 1)
        v = v.transpose(0, 1)
    if sm_scale is not None:
        sm_scale = check.number("sm_scale", sm_scale)

    call = _attention.dense(widened(q, k, o_dtype), k, v, scale=sm_scale, out_dtype=computed_dtype(o_dtype))
    set_scales(call, None, k_scale, v_scale)
    set_head_scales(call, scale_q, scale_k, scale_v)
    _set_mask(call, custom_mask, packed_custom_mask)
    set_logits(call, window_left, 0 if causal else None, logits_soft_cap)
    set_positions(call, pos_encoding_mode, rope_theta, rope_scale)
    out, lse = run(call, o_dtype, return_lse)
    if lse is None:
        return out[0]
    return out[0], lse[0]


def widened(q: Tensor, k: Tensor, o_dtype: torch.dtype) -> Tensor:
    """fp8 queries in 16 bits, which is exact in either dtype."""
    if q.dtype not in check.FP8:
        return q
    check.tensor("k", k, check.FP8)
    return q.to(torch.bfloat16 if o_dtype == torch.bfloat16 else torch.float16)


def computed_dtype(o_dtype: torch.dtype) -> torch.dtype:
    """What the kernels write, for a result in `o_dtype`."""
    return torch.float32 if o_dtype in check.FP8 else o_dtype


def set_scales(call: AttentionCall, q_scale: Any, k_scale: Any, v_scale: Any) -> None:
    """Each is None, a number, or a tensor with one entry or one for each head."""
    _attention.set_kv_scales(call, k_scale, v_scale)
    kv = call.kv
    q_factor, q_scales = check.head_scale("q_scale", q_scale, kv.k.device, call.queries.heads)
    call.scoring.scale *= q_factor * kv.k_factor  # the Hopper kernel takes only `scale`
    kv.k_factor = 1.0
    if q_scales is not None:
        kv.k_scale = _times(call, kv.k_scale, "q_scale", q_scales, q_scales.shape[0])


def set_head_scales(call: AttentionCall, scale_q: Any, scale_k: Any, scale_v: Any) -> None:
    kv = call.kv
    if scale_q is not None:
        kv.k_scale = _times(call, kv.k_scale, "scale_q", scale_q, call.queries.heads)
    if scale_k is not None:
        kv.k_scale = _times(call, kv.k_scale, "scale_k", scale_k, kv.heads)
    if scale_v is not None:
        kv.v_scale = _times(call, kv.v_scale, "scale_v", scale_v, kv.heads)


def set_logits(call: AttentionCall, window_left: int, right: int | None, logits_soft_cap: float | None) -> None:
    """Comes after the mask, which replaces the limit on the right."""
    left = check.integer("window_left", window_left)
    _attention.set_reach(call, left if left >= 0 else None, right if call.visibility.mask is None else None)
    if logits_soft_cap is not None and (cap := check.number("logits_soft_cap", logits_soft_cap)) > 0:
        call.scoring.softcap = min(max(cap, 1e-30), 1e30)  # further out it has no other effect, but leaves fp32's range


def set_positions(call: AttentionCall, mode: str, theta: float | None, scale: float | None) -> None:
    check.choice("pos_encoding_mode", mode, POSITION_MODES)
    if call.queries.batch == 0:
        return
    if mode == "ROPE_LLAMA":
        _apply_rope(call, theta, scale)
    elif mode == "ALIBI":
        call.scoring.alibi_slopes = get_alibi_slopes(call.queries.heads, call.queries.q.device)[None]
        call.scoring.alibi_signed = True


def run(call: AttentionCall, o_dtype: torch.dtype, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The result and its natural LSE, shaped like the call's queries."""
    _attention.attend(call, return_lse)
    out = call.outputs.out
    lse = call.outputs.lse
    if o_dtype in check.FP8:
        largest = torch.finfo(o_dtype).max
        out = out.clamp(-largest, largest).to(o_dtype)
    scoring = call.scoring
    if lse is not None and scoring.alibi_slopes is not None and not scoring.softcap:
        # FlashInfer measures distances from a query's index, not its position, which shifts a whole row of logits.
        shift = _places.first_positions(call)[_places.of_queries(call).sequence]
        lse = lse + scoring.alibi_slopes * shift[..., None]
    return out, lse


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
    """On copies. A page may sit at two positions in two sequences, so the listed pages are first packed."""
    queries = call.queries
    kv = call.kv
    if queries.dim % 2:
        raise ValueError(f'pos_encoding_mode="ROPE_LLAMA" needs an even head dim, but that of q is {queries.dim}')
    theta = 1e4 if theta is None else check.number("rope_theta", theta, positive=True)
    scale = 1.0 if scale is None else check.number("rope_scale", scale, positive=True)
    frequencies = _rotary.Frequencies(queries.dim, theta, scale)
    if kv.page_table is not None:
        kv.k = _pages.gather(kv.k, kv.page_table[0]).flatten(0, 1)[None]
        kv.v = _pages.gather(kv.v, kv.page_table[0]).flatten(0, 1)[None]
        kv.page_table = None

    sequence, offset = _places.of_queries(call)
    query_positions = _places.first_positions(call)[sequence] + offset
    if kv.cu_seqlens is None:
        key_positions = torch.arange(kv.capacity, device=kv.k.device)
    else:
        key_positions = _places.packed(kv.cu_seqlens, kv.capacity).offset
    queries.q = _rotary.rotate(queries.q, *_rotary.tables(query_positions, frequencies))
    kv.k = _rotary.rotate(kv.k.to(queries.q.dtype), *_rotary.tables(key_positions, frequencies))
    kv.v = kv.v.to(queries.q.dtype)
