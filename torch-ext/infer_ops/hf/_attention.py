"""The attention function that a transformers model calls in each layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._models import private
from .._models.attention_call import Scoring, read_scoring, wants_weights
from .._runtime import checks as check
from ..attention import attention
from ._masks import describe_mask, refuse_own_attention
from ._packing import with_boundaries
from ._stored import NAME, Stored
from ._visibility import LazyMask, Visibility

ADVICE = 'Use attn_implementation="sdpa" or "eager"'


def register() -> str:
    """Makes `attn_implementation="infer_ops"` available to transformers' attention interface, and returns that name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, describe_mask)
    private.refuse_unloadable_models(NAME, refuse_own_attention)
    return NAME


def attend(
    module: Module,
    query: Tensor,
    key: Tensor | Stored,
    value: Tensor | Stored,
    attention_mask: Visibility | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, heads, tokens, dim]` tensors and returns `[B, tokens, heads, dim]`."""
    arguments |= {"dropout": dropout, "scaling": scaling}
    if wants_weights(module, arguments):
        raise NotImplementedError('output_attentions needs attn_implementation="eager": infer-ops stores no weights')
    scoring = read_scoring(module, query, arguments, "hf.register()", ADVICE)
    visibility = _read_visibility(module, attention_mask, arguments)

    # Under autocast, rotary embedding leaves the queries and keys in fp32, and the values are not.
    dtype = query.dtype
    if not query.is_meta and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
    q = check.as_dtype(query.transpose(1, 2), dtype)
    if isinstance(key, Stored):
        if visibility.key_ranges is not None and isinstance(attention_mask, LazyMask):
            visibility = visibility.without_ranges(attention_mask.shape[3])
        return key.attend(module, q, visibility, scoring, arguments), None
    k = check.as_dtype(key.transpose(1, 2), dtype)
    v = check.as_dtype(value.transpose(1, 2), dtype)
    out = _attend_to_tensors(q, k, v, visibility, scoring, arguments)
    return out.view(*q.shape[:3], v.shape[3]), None


def _read_visibility(module: Module, mask: Visibility | Tensor | None, arguments: dict[str, Any]) -> Visibility:
    if isinstance(mask, LazyMask):
        if mask.drawn is None:
            return mask.visibility
        mask = mask.drawn  # the model may have edited it in place
    if isinstance(mask, Visibility):
        return mask
    if mask is not None:
        return Visibility(mask=check.tensor("attention_mask", mask, (torch.bool, *check.FLOATS), dims=(4,)))
    # Without a mask, eager attention sees every key, whatever `is_causal` says. Many models set that flag wrongly.
    if _has_eager_attention(type(module)):
        return Visibility()
    is_causal = arguments.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    return Visibility(is_causal, arguments.get("sliding_window"))


@torch.compiler.assume_constant_result
def _has_eager_attention(module_class: type[Module]) -> bool:
    return private.eager_attention_of(module_class) is not None


def _attend_to_tensors(
    q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scoring: Scoring, arguments: dict[str, Any]
) -> Tensor:
    batch, tokens = q.shape[:2]
    cu_seqlens_q = arguments.get("cu_seq_lens_q")
    cu_seqlens_k = arguments.get("cu_seq_lens_k")
    if cu_seqlens_q is not None:
        visibility = visibility.without_ranges(k.shape[1])
    if cu_seqlens_q is None:
        cu_seqlens_q = cu_seqlens_k = visibility.cu_seqlens
    elif k.shape[1] == tokens:
        visibility = with_boundaries(visibility, cu_seqlens_q, batch, tokens)
        cu_seqlens_q = cu_seqlens_k = visibility.cu_seqlens
    elif cu_seqlens_k is None or visibility.mask is not None or visibility.kv_lens is not None:
        raise NotImplementedError(
            "with cached keys, cu_seq_lens_q needs cu_seq_lens_k, and goes with neither padding nor a static cache. "
            "Pass use_cache=False, or give each text a row of its own"
        )

    if cu_seqlens_q is not None:
        q = q.flatten(0, 1)
        k = k.flatten(0, 1)
        v = v.flatten(0, 1)
    return attention(
        q,
        k,
        v,
        causal=visibility.causal,
        window=visibility.window,
        mask=visibility.mask,
        key_ranges=visibility.key_ranges,
        kv_starts=visibility.kv_starts,
        kv_lens=visibility.kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        scale=scoring.scale,
        softcap=scoring.softcap,
        sinks=scoring.sinks,
    )
