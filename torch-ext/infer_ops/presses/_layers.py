"""Replaces a cache layer's keys and values with fewer, and remembers on the layer what that did to its positions."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

open_blocks: weakref.WeakSet[Module] = weakref.WeakSet()  # the decoders that are inside one


class Record(NamedTuple):
    removed: int = 0  # the tokens that the layer has seen, less those that it holds
    kept: int = 0  # how many it held after its last compression
    real: Tensor | None = None  # [B, kept], False for padding


class Memory(NamedTuple):
    """What `DecodingPress` has seen of a layer since its last cut."""

    block: int
    calls: int
    inputs: list[Tensor]  # each [B, tokens, ...]


class Inputs(NamedTuple):
    """What a layer's attention was given for its latest T tokens."""

    hidden_states: Tensor
    attentions: Tensor | None
    kwargs: dict[str, Any]
    real: Tensor | None  # [B, tokens in the cache layer], False for padding; None if there is none
    real_inputs: Tensor | None  # [B, T]


def record(layer: Any) -> Record:
    return getattr(layer, "record", Record())


def adopt(layer: Any) -> Any:
    """Changes the layer's class in place, since the cache and its user may both hold it."""
    from ._pressed import PressedLayer

    layer.__class__ = PressedLayer
    return layer


def compress_layer(compress: Callable[..., Any], module: Module, layer: Any, inputs: Inputs) -> None:
    """A padded batch is compressed row by row, without its padding, and is then padded on the left."""
    before, real = layer.keys.shape[2], None
    if inputs.real is None:
        keys, values = compress(
            module, inputs.hidden_states, layer.keys, layer.values, inputs.attentions, inputs.kwargs
        )
    else:
        rows = [_compress_row(compress, module, layer, inputs, row) for row in range(len(layer.keys))]
        lengths = [keys.shape[2] for keys, _ in rows]
        keys, values = (
            torch.cat([torch.nn.functional.pad(x, (0, 0, max(lengths) - x.shape[2], 0)) for x in part])
            for part in zip(*rows, strict=True)
        )
        from_end = torch.arange(max(lengths), 0, -1, device=keys.device)
        real = torch.tensor(lengths, device=keys.device)[:, None] >= from_end
    layer.keys, layer.values = keys, values
    if keys.shape[2] != before or real is not None:
        adopt(layer).record = Record(record(layer).removed + before - keys.shape[2], keys.shape[2], real)


def _compress_row(compress: Callable[..., Any], module: Module, layer: Any, inputs: Inputs, row: int) -> Any:
    assert inputs.real is not None
    real, real_inputs = inputs.real[row].to(layer.keys.device), inputs.real_inputs
    chosen = slice(None) if real_inputs is None else real_inputs[row].to(layer.keys.device)

    def own(tensor: Tensor) -> Tensor:
        return tensor[row % len(tensor), chosen][None]

    keys, values = layer.keys[row, :, real][None], layer.values[row, :, real][None]
    if keys.shape[2] == 0:
        return keys, values
    kwargs: Any = dict(inputs.kwargs, hidden_states=own(inputs.hidden_states), attention_mask=None)
    if kwargs.get("position_ids") is not None:
        kwargs["position_ids"] = own(kwargs["position_ids"])
    if kwargs.get("position_embeddings") is not None:
        kwargs["position_embeddings"] = tuple(map(own, kwargs["position_embeddings"]))
    attentions = None if inputs.attentions is None else inputs.attentions[row][:, chosen][..., real][None]
    return compress(module, kwargs["hidden_states"], keys, values, attentions, kwargs)
