"""Replaces a cache layer's keys and values with fewer, and remembers on the layer what that did to its positions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ._scene import Index, Kept, Scene

Apply = Callable[[Scene], Kept]


class Record(NamedTuple):
    removed: int = 0  # the tokens that the layer has seen, less those that it holds
    kept: int = 0  # how many it held after its last compression
    real: Tensor | None = None  # [B, kept], or [B, Hkv, kept] where heads differ. False for padding
    is_uneven: bool = False  # the one mask that the model makes for all layers may not fit this one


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
    real: Tensor | None  # like a record's, for all the tokens in the cache layer. None if there is no padding
    real_inputs: Tensor | None  # [B, T]


def record(layer: Any) -> Record:
    return getattr(layer, "record", Record())


def adopt(layer: Any) -> None:
    """Changes the layer's class in place, since the cache and its user may both hold it."""
    from ._pressed import PressedLayer

    layer.__class__ = PressedLayer


def compress_layer(apply: Apply, module: Module, layer: Any, inputs: Inputs, is_uneven: bool) -> None:
    """A padded or uneven batch is compressed row by row, without its padding, and is then padded on the left."""
    scene = Scene(module, inputs.hidden_states, layer.keys, layer.values, inputs.attentions, inputs.kwargs)
    if inputs.real is None and not is_uneven:
        kept = apply(scene).aligned_right()
    else:
        kept = _stacked([_compress_row(apply, scene, inputs, row) for row in range(len(layer.keys))])
    real = kept.mask
    if real is not None and (real == real[:, :1]).all():
        real = real[:, 0]

    removed = scene.tokens - kept.keys.shape[2]
    layer.keys = kept.keys
    layer.values = kept.values
    if removed or real is not None or is_uneven:
        adopt(layer)
        is_uneven = is_uneven or layer.record.is_uneven
        layer.record = Record(layer.record.removed + removed, kept.keys.shape[2], real, is_uneven)


def _compress_row(apply: Apply, scene: Scene, inputs: Inputs, row: int) -> Kept:
    def real_of(real: Tensor | None) -> Index:
        return slice(None) if real is None else real[row].to(scene.keys.device).nonzero()[:, 0]

    own = scene.of_row(row, real_of(inputs.real), real_of(inputs.real_inputs))
    return apply(own).aligned_right() if own.tokens else Kept.of(own)


def _stacked(rows: list[Kept]) -> Kept:
    width = max(row.keys.shape[2] for row in rows)
    keys = torch.cat([_pad_left(row.keys, width) for row in rows])
    values = torch.cat([_pad_left(row.values, width) for row in rows])
    real = keys.new_zeros(keys.shape[:3], dtype=torch.bool)
    for number, row in enumerate(rows):
        real[number, :, width - row.keys.shape[2] :] = True if row.mask is None else row.mask[0]
    return Kept(keys, values, None, None if real.all() else real)


def _pad_left(states: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(states, (0, 0, width - states.shape[2], 0))
