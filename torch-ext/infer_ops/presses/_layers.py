"""Replaces a cache layer's keys and values with fewer, and remembers on the layer what that did to its positions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._models import private
from ._observed import KEYWORD, Observed

Compress = Callable[..., tuple[Tensor, Tensor]]


class Record(NamedTuple):
    removed: int = 0  # the tokens that the layer has seen, less those that it holds
    kept: int = 0  # how many it held after its last compression
    real: Tensor | None = None  # [B, kept], False for padding


class Memory(NamedTuple):
    """What `DecodingPress` has seen of a layer since its last cut."""

    block: int
    calls: int
    inputs: dict[str, Any]  # tensors [B, tokens, ...], and tuples of them


class Inputs(NamedTuple):
    """What a layer's attention was given for its latest T tokens."""

    hidden_states: Tensor
    attentions: Tensor | None
    kwargs: dict[str, Any]
    real: Tensor | None  # [B, tokens in the cache layer], False for padding; None if there is none
    real_inputs: Tensor | None  # [B, T]


def record(layer: Any) -> Record:
    return getattr(layer, "record", Record())


def with_call(kwargs: dict[str, Any], call: Observed) -> dict[str, Any]:
    """A user's `score` finds the queries as `query_states`."""
    return kwargs | {KEYWORD: call, "query_states": call.queries}


def adopt(layer: Any) -> None:
    """Changes the layer's class in place, since the cache and its user may both hold it."""
    from ._pressed import PressedLayer

    layer.__class__ = PressedLayer


def compress_layer(compress: Compress, module: Module, layer: Any, inputs: Inputs) -> None:
    """A padded batch is compressed row by row, without its padding, and is then padded on the left."""
    real = None
    if inputs.real is None:
        keys, values = compress(
            module, inputs.hidden_states, layer.keys, layer.values, inputs.attentions, inputs.kwargs
        )
    else:
        rows = [_compress_row(compress, module, layer, inputs, row) for row in range(len(layer.keys))]
        lengths = [row_keys.shape[2] for row_keys, _ in rows]
        width = max(lengths)
        keys = torch.cat([_pad_left(row_keys, width) for row_keys, _ in rows])
        values = torch.cat([_pad_left(row_values, width) for _, row_values in rows])
        from_end = torch.arange(width, 0, -1, device=keys.device)
        real = torch.tensor(lengths, device=keys.device)[:, None] >= from_end

    removed = layer.keys.shape[2] - keys.shape[2]
    layer.keys = keys
    layer.values = values
    if removed or real is not None:
        adopt(layer)
        layer.record = Record(layer.record.removed + removed, keys.shape[2], real)


def _pad_left(states: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(states, (0, 0, width - states.shape[2], 0))


def _compress_row(compress: Compress, module: Module, layer: Any, inputs: Inputs, row: int) -> tuple[Tensor, Tensor]:
    assert inputs.real is not None and inputs.real_inputs is not None
    real_keys = inputs.real[row].to(layer.keys.device).nonzero()[:, 0]
    real_inputs = inputs.real_inputs[row].to(layer.keys.device).nonzero()[:, 0]

    def own_tokens(tensor: Tensor) -> Tensor:
        """Of `[B or 1, T, ...]`."""
        return tensor[row % len(tensor), real_inputs][None]

    def own_keys(tensor: Tensor) -> Tensor:
        return tensor[row, :, real_keys][None]

    keys = own_keys(layer.keys)
    values = own_keys(layer.values)
    if keys.shape[2] == 0:
        return keys, values

    hidden_states = own_tokens(inputs.hidden_states)
    kwargs: dict[str, Any] = inputs.kwargs | {"hidden_states": hidden_states, "attention_mask": None}
    for name in "position_ids", "position_embeddings":
        if name in kwargs:
            kwargs[name] = per_token(own_tokens, kwargs[name], inputs.hidden_states)
    if KEYWORD in kwargs:
        kwargs = with_call(kwargs, _call_of_row(kwargs[KEYWORD], row, real_inputs, real_keys))
    attentions = None
    if inputs.attentions is not None:
        attentions = inputs.attentions[row][:, real_inputs][..., real_keys][None]
    return compress(module, hidden_states, keys, values, attentions, kwargs)


def per_token(change: Callable[[Tensor], Tensor], value: Any, hidden_states: Tensor) -> Any:
    """Changes each tensor in `value`, if all are `[B or 1, T, ...]`. Otherwise None, as for positions on three axes."""
    batch, tokens = hidden_states.shape[:2]
    for part in private.tree_leaves(value):
        if not isinstance(part, Tensor) or part.shape[:2] not in ((batch, tokens), (1, tokens)):
            return None
    return private.tree_map(change, value)


def _call_of_row(call: Observed, row: int, real_inputs: Tensor, real_keys: Tensor) -> Observed:
    own = Observed(call.queries[row, :, real_inputs][None], call.scoring)
    if call.keys is not None and call.values is not None:
        own = own._replace(keys=call.keys[row, :, real_keys][None], values=call.values[row, :, real_keys][None])
    all_rows = call.mask_rows
    if all_rows is None:
        return own

    def mask_rows(queries: Tensor) -> Tensor:
        rows = all_rows(real_inputs[queries])
        return rows[row % len(rows)][None, ..., real_keys]

    return own._replace(mask_rows=mask_rows)
