"""Finds the modules that a press works on in a transformers model."""

import inspect
import warnings
from typing import Any, NamedTuple

from torch.nn import Module

from .._models import private
from .._models.layer_kinds import Kind, require_kinds, require_single_runs, text_config

ALLOWED_KINDS = {Kind.FULL, Kind.WINDOW, Kind.CHUNKED, Kind.RECURRENT, Kind.STATELESS}
KINDS_FOR_THE_CACHE = {Kind.SHARED, Kind.HYBRID}  # `hf.CompressedCache` also takes these


class Targets(NamedTuple):
    attention: list[Any]  # of the layers that have full attention
    rotary: list[Module | None]  # for each of those
    entries: list[Any]  # the transformers models around them, outermost first. A caller may enter through any
    has_windows: bool


def find_targets(model: Any) -> Targets:
    from transformers import PreTrainedModel

    config = getattr(model, "config", None)
    if not isinstance(model, Module) or config is None:
        raise TypeError(f"a press takes a transformers model, got {type(model).__name__}")
    require_kinds(config, ALLOWED_KINDS | KINDS_FOR_THE_CACHE, "a press", "Run it without one")
    kinds = require_kinds(config, ALLOWED_KINDS, "a press", "hf.CompressedCache can, with any press but KVzipPress")
    require_single_runs(config, "a press", "Run it without one")
    if getattr(config, "alibi", False):
        raise NotImplementedError(
            f"a press cannot serve {config.model_type} with ALiBi, a bias on each pair of positions. Run it without one"
        )
    full = [index for index, kind in enumerate(kinds) if kind is Kind.FULL]

    modules = dict(model.named_modules())
    paths = attention_paths(model, full)
    if sorted(modules[path].layer_idx for path in paths) != full:
        cause = "whose layers do not each make one call to transformers' attention interface"
        if private.has_own_attention(text_config(config)):
            cause = "which does not attend through transformers' attention interface"
        raise NotImplementedError(f"a press cannot serve {config.model_type}, {cause}. Run it without one")
    if not full:
        warnings.warn(f"no layer of {type(model).__name__} has full attention, so the press does nothing", stacklevel=4)
        return Targets([], [], [], has_windows=True)

    rotary = [nearest_rotary(model, path) for path in paths]
    entries = [module for module in _lineage(model, paths[0]) if isinstance(module, PreTrainedModel)]
    has_windows = Kind.WINDOW in kinds or Kind.CHUNKED in kinds
    return Targets([modules[path] for path in paths], rotary, entries, has_windows)


def attention_paths(model: Any, layers: list[int]) -> list[str]:
    """The names of those layers' attention modules."""
    found = [(path, module) for path, module in model.named_modules() if _is_text_attention(path, module, model.config)]
    return [path for path, module in found if module.layer_idx in layers]


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _is_text_attention(path: str, module: Module, config: Any) -> bool:
    if not hasattr(module, "layer_idx") or path.endswith(("encoder_attn", "cross_attn", "crossattention")):
        return False
    own_config = getattr(module, "config", None)
    if own_config is not None and type(own_config) is not type(text_config(config)):
        return False  # a vision or audio tower's
    return private.uses_attention_interface(type(module)) or path.endswith("self_attn")


def _lineage(model: Module, path: str) -> list[Module]:
    """From the model down to the module of that name."""
    names = path.split(".")
    return [model.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]


def nearest_rotary(model: Module, path: str) -> Module | None:
    for module in reversed(_lineage(model, path)):
        for child in module.children():
            if "Rotary" in type(child).__name__:
                return child
    return None
