"""`Plan`: what a wrapper's `plan` leaves for its `run`, and the one attention call that `run` makes of it."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _attention
from ..._attention import AttentionCall
from ..._runtime import checks as check
from ..._runtime import private, replay
from .. import _pages
from . import _request

Result = Tensor | tuple[Tensor, Tensor]
Scale = float | Tensor | None
Dtype = str | torch.dtype | None
Cache = Tensor | tuple[Tensor, Tensor]


class Plan(NamedTuple):
    """Only tensors and checked plain values, so that `replayed` can compare it with earlier plans."""

    heads: int
    kv_heads: int
    dim: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    o_dtype: torch.dtype | None
    bounds: Tensor  # the running sum of the requests' keys, or of their pages' slots
    lengths: Tensor | None = None
    indices: Tensor | None = None  # all requests' pages
    page_size: int = 0
    qo_indptr: Tensor | None = None
    queries_each: int = 1  # without `qo_indptr`
    longest_queries: int = 0  # with it, if the host knows
    v_dim: int | None = None
    mask: Tensor | None = None  # flat: bool, or uint8 with eight elements a byte
    mask_starts: Tensor | None = None  # in elements
    causal: bool = False
    window_left: int = -1
    window_right: int = 0  # if causal
    logits_soft_cap: float | None = None
    sm_scale: float | None = None
    pos_encoding_mode: str = "NONE"
    rope_scale: float | None = None
    rope_theta: float | None = None
    has_sinks: bool | None = None
    batch_invariant: bool = False
    is_for_graphs: bool = False


_TENSORS = ("bounds", "lengths", "indices", "qo_indptr", "mask", "mask_starts")
_tensors_of = operator.attrgetter(*_TENSORS)
_options_of = operator.attrgetter(*(name for name in Plan._fields if name not in _TENSORS))


def replayed(function: Callable[..., Result], plan: Plan, *arguments: Any) -> Result:
    """`function(plan, *arguments)`, as by `replay.entry`. The options are compared as one value, which is quicker."""
    if torch.compiler.is_compiling() or private.active_dispatch_modes():
        return function(plan, *arguments)
    return replay.run((function, _options_of(plan)), arguments + _tensors_of(plan), lambda: function(plan, *arguments))


def dtype(name: str, value: Any) -> torch.dtype:
    """From a dtype or its name."""
    found = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(found, torch.dtype) or found not in check.STORED:
        raise TypeError(f"{name} must be an fp8, fp16, bf16 or fp32 dtype, or the name of one; got {value!r}")
    return found


def split_cache(cache: Any, kv_layout: str) -> tuple[Tensor, Tensor]:
    """Views of the keys and the values as `[pages, page size, Hkv, D]`, from any form of a `paged_kv_cache`."""
    if isinstance(cache, (tuple, list)) and len(cache) == 2:
        k = check.tensor("paged_kv_cache", cache[0], check.STORED, dims=(3, 4))
        v = check.tensor("paged_kv_cache", cache[1], check.STORED, dims=(k.dim(),))
    else:
        check.tensor("paged_kv_cache", cache, check.STORED, dims=(4, 5))
        if cache.shape[1] != 2:
            raise ValueError(f"paged_kv_cache must have keys and values along dimension 1, got {list(cache.shape)}")
        k, v = cache.unbind(1)
    if k.dim() == 3:
        return k[:, None], v[:, None]
    if kv_layout == "HND":
        return k.transpose(1, 2), v.transpose(1, 2)
    return k, v


def run(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    head_scales: tuple[Any, ...] = (),
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    lse_layout: str = "NH",
) -> Result:
    """`k` and `v` have tokens before heads. A given `lse` is filled even if it is not returned."""
    return_lse = check.flag("return_lse", return_lse)
    check.choice("lse_base", lse_base, ("log2", "ln"))
    check.choice("lse_layout", lse_layout, ("NH", "HN"))
    if len(head_scales) not in (0, 3):
        raise NotImplementedError("args (of a custom kernel) is not supported, except for the scales of q, k and v")
    if lse is not None:
        rows = check.tensor("q", q, check.STORED, dims=(3,)).shape[:2]
        check.tensor("lse", lse, (torch.float32,), q.device)
        check.shape("lse", lse, rows if lse_layout == "NH" else rows[::-1], f"q's tokens and heads, as {lse_layout}")
        check.writable("lse", lse)

    needs_lse = return_lse or lse is not None
    result = replayed(_attend, plan, q, k, v, q_scale, k_scale, v_scale, sinks, out, needs_lse, *head_scales)
    if isinstance(result, Tensor):
        return result
    out, found = result
    if lse_layout == "HN":
        found = found.T.contiguous()
    if lse_base == "log2":
        found = found * math.log2(math.e)
    if lse is not None:
        found = lse.copy_(found)
    return (out, found) if return_lse else out


def _attend(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Scale,
    k_scale: Scale,
    v_scale: Scale,
    sinks: Tensor | None,
    out: Tensor | None,
    return_lse: bool,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
) -> Result:
    """With a natural LSE. `_request` says why it may be replayed."""
    _check_tensors(plan, q, k, v)
    if plan.has_sinks is not None and plan.has_sinks != (sinks is not None):
        raise ValueError(f"sinks must be {'given' if plan.has_sinks else 'None'}, since the plan says so")
    o_dtype = plan.o_dtype or q.dtype
    if out is not None:
        o_dtype = check.tensor("out", out, check.STORED if plan.o_dtype is None else (o_dtype,), q.device).dtype
        check.shape("out", out, (*q.shape[:2], v.shape[-1]), "q's shape, with the values' head dim")

    target = None if o_dtype in check.FP8 else out
    call = _call(plan, _request.widened(q, k, o_dtype), k, v, target, _request.computed_dtype(o_dtype))
    _request.set_scales(call, q_scale, k_scale, v_scale)
    _request.set_head_scales(call, scale_q, scale_k, scale_v)
    _attention.set_biases(call, sinks=sinks)
    if plan.mask is not None:
        call.visibility.mask = plan.mask
        call.visibility.mask_starts = plan.mask_starts
        call.visibility.mask_bits = plan.mask.dtype == torch.uint8
    has_right_limit = plan.causal and plan.window_right >= 0
    _request.set_logits(call, plan.window_left, plan.window_right if has_right_limit else None, plan.logits_soft_cap)
    _request.set_positions(call, plan.pos_encoding_mode, plan.rope_theta, plan.rope_scale)
    call.tuning.batch_invariant = plan.batch_invariant
    call.tuning.longest_queries = plan.longest_queries
    if plan.is_for_graphs:
        call.tuning.expand_bytes = 0  # that loop on the host would cover the whole buffer of pages, used or not
    found, lse = _request.run(call, o_dtype, return_lse)

    if out is None:
        out = found.flatten(0, 1)
    elif target is None:
        out.copy_(found.flatten(0, 1))
    if lse is None:
        return out
    return out, lse.flatten(0, 1)


def _check_tensors(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> None:
    check.tensor("q", q, check.STORED, plan.bounds.device, (3,))
    check.tensor("k", k, check.STORED, q.device, (3 if plan.indices is None else 4,))
    check.tensor("v", v, check.STORED, q.device, (k.dim(),))
    for name, option, given, planned in ("q", "q", q.dtype, plan.q_dtype), ("the cache", "kv", k.dtype, plan.kv_dtype):
        if given != planned:
            raise ValueError(
                f"{name} must have the dtype that was planned as {option}_data_type, {planned}; got {given}"
            )
    tokens = q.shape[0]
    if plan.qo_indptr is None:
        tokens = (plan.bounds.shape[0] - 1) * plan.queries_each
    check.shape("q", q, (tokens, plan.heads, plan.dim), "the plan's tokens, heads and head dim")
    outer = k.shape[:1] if plan.indices is None else (k.shape[0], plan.page_size)
    meaning = "the plan's, with tokens before heads"
    check.shape("the keys", k, (*outer, plan.kv_heads, plan.dim), meaning)
    check.shape("the values", v, (*outer, plan.kv_heads, plan.v_dim or v.shape[-1]), meaning)


def _call(plan: Plan, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, o_dtype: torch.dtype) -> AttentionCall:
    if plan.qo_indptr is None:
        rows = (plan.bounds.shape[0] - 1, plan.queries_each)
        q = q.unflatten(0, rows)
        out = None if out is None else out.unflatten(0, rows)
    common: dict[str, Any] = {"cu_seqlens_q": plan.qo_indptr, "out": out, "out_dtype": o_dtype}
    if plan.sm_scale is not None:
        common["scale"] = check.number("sm_scale", plan.sm_scale)
    if plan.indices is None:
        return _attention.dense(q, k, v, cu_seqlens_k=plan.bounds, kv_lens=plan.lengths, **common)
    names = ("q", "the keys", "the values", "out")
    return _pages.listed(q, k, v, plan.indices, plan.bounds, plan.lengths, names=names, **common)
