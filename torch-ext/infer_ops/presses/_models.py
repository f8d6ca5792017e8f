"""Finds the attention modules that a press can work on in a transformers model."""

import warnings
from typing import Any

from torch.nn import Module


def find_attention(model: Any) -> tuple[Any, list[Any]]:
    """The decoder, and the attention of each of its layers that has no window."""
    from transformers import DynamicCache
    from transformers.cache_utils import DynamicLayer

    config = getattr(model, "config", None)
    if not isinstance(model, Module) or config is None:
        raise TypeError(f"a press takes a transformers model, got {type(model).__name__}")
    decoder = model
    while not hasattr(decoder, "layers") and (inner := _inner(decoder)) is not None:
        decoder = inner
    modules: list[Any] = [getattr(layer, "self_attn", None) for layer in getattr(decoder, "layers", [None])]
    if config.is_encoder_decoder or not all(hasattr(module, "layer_idx") for module in modules):
        raise NotImplementedError(
            f"a press needs a decoder whose layers each have a `self_attn`, and {type(model).__name__} has none"
        )
    if any(getattr(module, "is_kv_shared_layer", False) for module in modules):
        raise NotImplementedError(f"{type(model).__name__} shares keys between layers, which a press cannot follow")
    kinds = DynamicCache(config=config).layers
    full = [module for module in modules if type(kinds[module.layer_idx]) is DynamicLayer]
    if not full:
        warnings.warn(f"no layer of {type(model).__name__} has full attention, so the press does nothing", stacklevel=4)
    return decoder, full


def _inner(module: Module) -> Module | None:
    return next(
        (getattr(module, name) for name in ("model", "language_model", "decoder") if hasattr(module, name)), None
    )
