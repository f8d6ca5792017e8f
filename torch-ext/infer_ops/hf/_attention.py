"""The attention function that a transformers model calls in each layer."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from ..attention import attention
from ._masks import Visibility, describe_mask
from ._stored import NAME, Stored

# Keywords by which some models change what attention computes. All others are a model's own, passing through.
UNSUPPORTED = ("position_bias", "indices", "block_indices", "sinks", "head_mask")


def register() -> str:
    """Makes `attn_implementation="infer_ops"` available to transformers' attention interface, and returns that name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, describe_mask)
    return NAME


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Stored,
    value: Tensor | Stored,
    attention_mask: Visibility | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, heads, tokens, dim]` tensors and returns `[B, tokens, heads, dim]`. A mask alone says what is seen."""
    _refuse_unsupported(dropout, kwargs)
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        seen = Visibility(causal, sliding_window)
    elif isinstance(attention_mask, Visibility):
        seen = attention_mask
    else:
        seen = Visibility(mask=check.tensor("attention_mask", attention_mask, (torch.bool, *check.FLOATS), dims=(4,)))

    device = query.device.type
    # Under autocast, rotary embedding leaves the queries and keys in fp32, and the values are not.
    autocast = not query.is_meta and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else query.dtype
    q = query.transpose(1, 2).to(dtype)
    if isinstance(key, Stored):
        seen = seen if cu_seq_lens_q is None else seen._replace(cu_seqlens=cu_seq_lens_q)
        return key.attend(module, q, seen, scale=scaling, softcap=softcap or None, sinks=s_aux), None
    k, v = (x.transpose(1, 2).to(dtype) for x in (key, value))

    if seen.cu_seqlens is not None and cu_seq_lens_q is None:
        cu_seq_lens_q = cu_seq_lens_k = seen.cu_seqlens
    elif seen.mask is not None or seen.kv_lens is not None:
        cu_seq_lens_q = cu_seq_lens_k = None
    if cu_seq_lens_q is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = attention(
        q, k, v, causal=seen.causal, window=seen.window, mask=seen.mask, kv_starts=seen.kv_starts, kv_lens=seen.kv_lens,
        cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k, scale=scaling, softcap=softcap or None, sinks=s_aux,
    )  # fmt: skip
    assert isinstance(out, Tensor)
    return out.view(query.shape[0], query.shape[2], *out.shape[-2:]), None


def _refuse_unsupported(dropout: float, kwargs: dict[str, Any]) -> None:
    if dropout:
        raise NotImplementedError(f"dropout must be 0, since infer-ops is for inference; got {dropout}. Call eval()")
    if kwargs.get("output_attentions"):
        raise NotImplementedError('output_attentions needs attn_implementation="eager": infer-ops stores no weights')
    for name in UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"this model passes {name} to its attention, which infer-ops does not support")
