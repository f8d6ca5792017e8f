"""Rotary embedding whose frequencies depend on the length of the text: LongRoPE and dynamic NTK scaling.

transformers takes that length from the furthest position in each forward pass, so chunks, drafts and other rows would
change it. Here each step names the length that it means, as its variant's `rope_length`.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._engine.request import RopeRule
from . import private
from .errors import refuse


def rope_rule(model: Any, config: Any) -> RopeRule:
    parameters = getattr(config, "rope_parameters", None) or {}
    rules = set()
    for each in [parameters] if "rope_type" in parameters else parameters.values():
        kind = each.get("rope_type", "") if isinstance(each, dict) else ""
        if kind == "longrope":
            restarts = hasattr(config, "original_max_position_embeddings") and private.overrides_preparation(model)
            rules.add(RopeRule(each["original_max_position_embeddings"], restarts=restarts))
        elif "dynamic" in kind:
            rules.add(RopeRule(config.max_position_embeddings, is_gradual=True))
    if len(rules) > 1:
        refuse(f"layers whose rotary embedding changes at different lengths ({config.model_type})")
    return rules.pop() if rules else RopeRule()


def is_rotary(module: Module) -> bool:
    return "Rotary" in type(module).__name__ and "position_ids" in inspect.signature(module.forward).parameters


class RotaryForLength:
    """Takes the place of a rotary module's `forward`. The user's module is never run, since running changes it."""

    def __init__(self, module: Module, rule: RopeRule, rope_length: Callable[[], int]) -> None:
        self._module = copy.deepcopy(module)
        self._rule = rule
        self._rope_length = rope_length
        self._adapted: dict[Any, Module] = {}  # graphs read their frequencies

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        length = self._rope_length()
        key = length, args, tuple(kwargs.items())
        module = self._adapted.get(key)
        if module is None:
            module = copy.deepcopy(self._module)
            for furthest in 0, max(length - 1, 0):  # the first undoes what earlier calls have left
                module.forward(x, torch.full_like(position_ids[..., :1], furthest), *args, **kwargs)
            if length == 0 or not self._rule.is_gradual:
                self._adapted[key] = module

        # Some modules look at the furthest position themselves, so it stands in one more column.
        positions = torch.nn.functional.pad(position_ids, (0, 1), value=max(length - 1, 0))
        if length == 0:
            positions = positions.clamp_max(self._rule.original_length - 1)
        result = inspect.unwrap(type(module).forward)(module, x, positions, *args, **kwargs)
        return private.tree_map(lambda part: part[..., :-1, :], result)
