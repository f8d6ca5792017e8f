"""Finds the modules that a press works on in a transformers model."""

import warnings
from typing import Any, NamedTuple

from torch.nn import Module

from .._models import private
from .._models.layer_kinds import Kind, require_kinds, require_single_runs, text_config

ALLOWED_KINDS = {Kind.FULL, Kind.WINDOW, Kind.CHUNKED, Kind.RECURRENT, Kind.STATELESS}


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
    kinds = require_kinds(config, ALLOWED_KINDS, "a press", "Run it without one")
    require_single_runs(config, "a press", "Run it without one")
    if getattr(config, "alibi", False):
        raise NotImplementedError(
            f"a press cannot serve {config.model_type} with ALiBi, a bias on each pair of positions. Run it without one"
        )
    full = [index for index, kind in enumerate(kinds) if kind is Kind.FULL]

    modules = dict(model.named_modules())
    paths = [path for path, module in modules.items() if _is_text_attention(path, module, config)]
    paths = [path for path in paths if modules[path].layer_idx in full]
    if sorted(modules[path].layer_idx for path in paths) != full:
        cause = "whose layers do not each make one call to transformers' attention interface"
        if private.has_own_attention(text_config(config)):
            cause = "which does not attend through transformers' attention interface"
        raise NotImplementedError(f"a press cannot serve {config.model_type}, {cause}. Run it without one")
    if not full:
        warnings.warn(f"no layer of {type(model).__name__} has full attention, so the press does nothing", stacklevel=4)
        return Targets([], [], [], has_windows=True)

    ancestors = [module for path, module in modules.items() if not path or paths[0].startswith(f"{path}.")]
    rotary = [_nearest_rotary([*ancestors, modules[path]]) for path in paths]
    entries = [module for module in ancestors if isinstance(module, PreTrainedModel)]
    has_windows = Kind.WINDOW in kinds or Kind.CHUNKED in kinds
    return Targets([modules[path] for path in paths], rotary, entries, has_windows)


def _is_text_attention(path: str, module: Module, config: Any) -> bool:
    if not hasattr(module, "layer_idx") or path.endswith(("encoder_attn", "cross_attn", "crossattention")):
        return False
    own_config = getattr(module, "config", None)
    if own_config is not None and type(own_config) is not type(text_config(config)):
        return False  # a vision or audio tower's
    return private.uses_attention_interface(type(module)) or path.endswith("self_attn")


def _nearest_rotary(outermost_first: list[Module]) -> Module | None:
    for module in reversed(outermost_first):
        for child in module.children():
            if "Rotary" in type(child).__name__:
                return child
    return None
