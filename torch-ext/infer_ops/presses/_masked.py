"""Attends for a layer of a `DynamicCache` whose length, or whose heads' lengths, the model's own mask does not know."""

import torch
from torch import Tensor
from torch.nn import Module

from .._models.attention_call import model_type
from ..attention import attention
from ._observed import Observed


def attend(module: Module, call: Observed, real: Tensor) -> Tensor:
    """`real` is `[B, keys]` or `[B, Hkv, keys]`, and False for padding."""
    assert call.keys is not None and call.values is not None
    heads = call.queries.shape[1]
    if real.dim() == 2:
        mask = real[:, None, None]
    else:
        mask = real.repeat_interleave(heads // real.shape[1], 1)[:, :, None]
    has_other_heads = real.dim() == 3 and real.shape[1] != call.keys.shape[1]
    if has_other_heads or real.shape[-1] != call.keys.shape[2] or _has_own_mask(call):
        raise NotImplementedError(
            f"a press with uneven budgets needs causal attention to the cached heads, which {model_type(module)} does "
            "not have in this call. Use a press that keeps equally many tokens everywhere"
        )
    q, k, v = (each.transpose(1, 2).to(call.values.dtype) for each in (call.queries, call.keys, call.values))
    out: Tensor = attention(q, k, v, causal=True, mask=mask, **call.scoring._asdict())
    return out


def _has_own_mask(call: Observed) -> bool:
    """Whether the new tokens' mask adds to their logits, or lets one see a later one."""
    if call.mask_rows is None:
        return False
    tokens = call.queries.shape[2]
    bias = call.mask_rows(torch.arange(tokens, device=call.queries.device))[..., -tokens:]
    is_visible = bias > -torch.inf
    return bool(is_visible.triu(1).any() or bias.where(is_visible, 0).any())
