"""Gives the presses that score by attention the queries, keys and options of a layer's real attention call."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from .._models import private
from .._models.attention_call import Scoring, model_type, plain_weights
from ..attention import attention
from ..scores import attention_mass
from ._observed import KEYWORD, Observed, observe

MAX_KERNEL_DIM = 256  # of `attention_mass`
PLAIN_QUERIES = 256  # at a time, where the mask must be read or the weights are formed


def attention_call(module: Any, hidden_states: Tensor, keys: Tensor, kwargs: dict[str, Any]) -> Observed:
    """The call that a block observed. Where `score` is called from other code, the layer is run again to see it."""
    if KEYWORD in kwargs:
        call = kwargs[KEYWORD]
    elif "query_states" in kwargs:
        call = Observed(kwargs["query_states"], Scoring(getattr(module, "scaling", None)))
    else:
        call = observe(module, hidden_states, _for_last_tokens(kwargs, hidden_states.shape[1]))
        if call.keys is not None and _heads_and_dim(call.keys) == _heads_and_dim(keys):
            call = call._replace(keys=None, values=None)
    if call.keys is not None and call.keys.shape[2] != keys.shape[2]:
        raise NotImplementedError(
            f"{model_type(module)} computes its keys from what it caches, so this press can score only the whole "
            "cache. Use it alone, or first"
        )
    return call


def _heads_and_dim(keys: Tensor) -> tuple[int, int]:
    return keys.shape[1], keys.shape[3]


def recent_weights(call: Observed, keys: Tensor, most: int) -> tuple[Tensor, int]:
    """The mean weight `[B, Hkv, n]` that the last queries of each group give each key, and those queries' count."""
    real_keys = call.attended_keys(keys)
    tokens = call.queries.shape[2]
    count = min(most, tokens, keys.shape[2])
    group = call.queries.shape[1] // real_keys.shape[1]
    step = count if call.mask_rows is None and call.queries.shape[3] <= MAX_KERNEL_DIM else PLAIN_QUERIES
    mass = real_keys.new_zeros(real_keys.shape[:3], dtype=torch.float32)
    for first in range(tokens - count, tokens, step):
        mass += _mass(call, real_keys, first, min(first + step, tokens))
    return for_cached_heads(mass / (group * count), real_keys, keys), count


def causal_bias(queries: int, keys: int, device: torch.device) -> Tensor:
    """`[queries, keys]`, for queries that are the last of the keys."""
    index = torch.arange(keys, device=device)
    return torch.where(index <= index[-queries:, None], 0.0, -torch.inf)


def _mass(call: Observed, keys: Tensor, first: int, end: int) -> Tensor:
    """The weight `[B, Hkv, n]` that each key gets from some of the call's queries."""
    queries = call.queries[:, :, first:end].to(keys.dtype)
    later = call.queries.shape[2] - end
    seen = keys.shape[2] - later
    fits_kernel = queries.shape[3] <= MAX_KERNEL_DIM
    if call.mask_rows is not None or not fits_kernel:
        causal = torch.nn.functional.pad(causal_bias(end - first, seen, keys.device), (0, later), value=-torch.inf)
        bias = causal if call.mask_rows is None else call.mask_rows(torch.arange(first, end, device=keys.device))
        if not fits_kernel or not (bias == causal).all():
            mass_by_head = plain_weights(queries, keys, call.scoring, bias).sum(2)
            return mass_by_head.unflatten(1, (keys.shape[1], -1)).sum(2)
    mass = _causal_mass(queries.transpose(1, 2), keys[:, :, :seen].transpose(1, 2), call.scoring)
    return torch.nn.functional.pad(mass, (0, later))


def for_cached_heads(scores: Tensor, real_keys: Tensor, keys: Tensor) -> Tensor:
    """From scores for each head that attention reads to their mean for each head that the cache holds."""
    if real_keys.shape[1] == keys.shape[1]:
        return scores
    if keys.shape[1] == 1:
        return scores.mean(1, keepdim=True)
    if real_keys.shape[3] == keys.shape[3]:  # the model repeats its heads, in an order of its own
        is_copy = (keys[0, :, None, -1] == real_keys[0, None, :, -1]).all(2).float()
        if is_copy.sum(1).all():
            return is_copy / is_copy.sum(1, keepdim=True) @ scores
    raise NotImplementedError("this press cannot tell which cached head each of the model's attention heads reads")


def future_queries(module: Any, hidden_states: Tensor, kwargs: dict[str, Any], first: int, count: int) -> Tensor:
    """The layer's queries `[B, H, T, D]` for these inputs, under the mean rotation of the next `count` positions.

    Rotation is linear in its cosines and sines, so the layer itself applies the mean one when it is given their means.
    `first` is the next position, unless `kwargs` has `position_ids`.
    """
    tokens = hidden_states.shape[1]
    positions = kwargs.get("position_ids")
    if positions is None:
        last = hidden_states.new_full((1, 1), first - 1, dtype=torch.int64)
    else:
        last = positions[..., -1:]
    future_positions = last + torch.arange(1, count + 1, device=last.device)
    future = _rotation(module, hidden_states, future_positions, kwargs)

    def mean_for_each_token(part: Tensor) -> Tensor:
        mean = part.mean(1, keepdim=True).expand(-1, tokens, -1)
        return mean if mean.is_complex() else mean.to(hidden_states.dtype)

    arguments = _for_last_tokens(kwargs, tokens)
    arguments["position_embeddings"] = private.tree_map(mean_for_each_token, future)
    return observe(module, hidden_states, arguments).queries


def _rotation(module: Any, hidden_states: Tensor, positions: Tensor, kwargs: dict[str, Any]) -> Any:
    """What the layer would get as `position_embeddings` at these positions."""
    rotary = getattr(module, "rotary_emb", None)
    given = kwargs.get("position_embeddings")
    refusal = NotImplementedError(
        f"this press needs rotary embedding on one axis of positions, and finds none for {model_type(module)}. "
        "Use SnapKVPress or KeyDiffPress"
    )
    if rotary is None or given is None or hasattr(rotary, "mrope_section") or positions.dim() != 2:
        raise refusal
    rotary = copy.deepcopy(rotary)  # dynamic kinds remember the furthest position that they were given
    result = rotary(hidden_states[:, :1].float(), positions, **rotary_options(module))
    if _widths(result) != _widths(given):
        raise refusal
    return result


def rotary_options(module: Any) -> dict[str, Any]:
    """Some models have one rotary module for several types of layer."""
    parameters = inspect.signature(module.rotary_emb.forward).parameters
    if "layer_type" in parameters and hasattr(module.config, "layer_types"):
        return {"layer_type": module.config.layer_types[module.layer_idx]}
    return {}


def _widths(rotation: Any) -> list[torch.Size]:
    return [part.shape[2:] for part in private.tree_leaves(rotation)]


def _for_last_tokens(kwargs: dict[str, Any], tokens: int) -> dict[str, Any]:
    kwargs = dict(kwargs)
    if kwargs.get("position_ids") is not None:
        kwargs["position_ids"] = kwargs["position_ids"][..., -tokens:]
    rotation = kwargs.get("position_embeddings")
    if rotation is not None:
        kwargs["position_embeddings"] = private.tree_map(lambda part: part[..., -tokens:, :], rotation)
    return kwargs


def _causal_mass(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    """Stores no attention matrix. The sinks count through the LSE."""
    _, lse = attention(q, k, k, causal=True, return_lse=True, **scoring._asdict())
    return attention_mass(q, k, lse, causal=True, scale=scoring.scale, softcap=scoring.softcap)
