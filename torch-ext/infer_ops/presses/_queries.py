"""Recomputes a layer's queries from its input, for the presses that score by attention."""

import sys
from typing import Any

from torch import Tensor

from ..attention import attention
from ..scores import attention_mass


def project(module: Any, hidden_states: Tensor) -> Tensor:
    """`[B, H, T, D]`, before rotary embedding."""
    width = module.config.num_attention_heads * module.head_dim
    if hasattr(module, "qkv_proj"):
        q = module.qkv_proj(hidden_states)[..., :width]
    elif getattr(getattr(module, "q_proj", None), "out_features", None) == width:
        q = module.q_proj(hidden_states)
    else:
        raise NotImplementedError(f"this press cannot recompute the queries of {type(module).__name__}")
    norm = getattr(module, "q_norm", None)
    across_heads = getattr(getattr(norm, "weight", None), "shape", None) == (width,)
    q = (norm(q) if norm is not None and across_heads else q).unflatten(-1, (-1, module.head_dim))
    return (q if norm is None or across_heads else norm(q)).transpose(1, 2)


def rotate(module: Any, q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """With the model's own function, since models pair the dimensions in different ways."""
    apply = getattr(sys.modules[type(module).__module__], "apply_rotary_pos_emb", None)
    if apply is None:
        raise NotImplementedError(f"this press needs rotary embedding, and finds none for {type(module).__name__}")
    return apply(q, q[:, :1], cos, sin)[0] if getattr(module, "use_rope", True) else q


def scale(module: Any, keys: Tensor) -> float:
    return getattr(module, "scaling", None) or keys.shape[3] ** -0.5


def recent_weights(module: Any, hidden_states: Tensor, keys: Tensor, kwargs: Any, most: int) -> tuple[Tensor, int]:
    """The mean weight `[B, Hkv, n]` that the last queries of each group give each key, and those queries' count."""
    most = min(most, keys.shape[2])
    if (q := kwargs.get("query_states")) is None:
        q = project(module, hidden_states[:, -most:])
        if kwargs.get("position_embeddings") is None:
            raise NotImplementedError(f"this press needs rotary embedding, and {type(module).__name__} is given none")
        q = rotate(module, q, *(x[:, -q.shape[2] :] for x in kwargs["position_embeddings"]))
    q, k = q[:, :, -most:].transpose(1, 2).to(keys.dtype), keys.transpose(1, 2)
    options: Any = {
        "causal": True,
        "scale": scale(module, keys),
        "softcap": getattr(module, "attn_logit_softcapping", None),
    }
    _, lse = attention(q, k, k, return_lse=True, **options)
    return attention_mass(q, k, lse, **options) * (k.shape[2] / (q.shape[1] * q.shape[2])), q.shape[1]
