"""Copies a model's tree of modules. The copy shares the weights, and has configs of its own and no hooks."""

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from . import private


def copy_tree(model: Module) -> dict[Module, Module]:
    """From each module to its copy."""
    from transformers import PreTrainedConfig

    copies = {module: _blank_copy(module) for module in model.modules()}
    configs: dict[int, Any] = {}  # shared, so that a sub-config stays part of its parent
    for module, twin in copies.items():
        if twin is module:
            continue
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(twin)[name] = copy.deepcopy(value, configs)
            else:
                vars(twin)[name] = _rebound(value, copies)
        private.detach_copy(twin)
    return copies


def own_forward(module: Module) -> Callable[..., Any]:
    """Its present `forward`, for one that replaces it. It does not hold the module, which would make a cycle."""
    forward = module.forward
    if not isinstance(forward, types.MethodType) or forward.__self__ is not module:
        return forward
    function = forward.__func__
    reference = weakref.ref(module)
    return lambda *args, **kwargs: function(reference(), *args, **kwargs)


def _blank_copy(module: Module) -> Module:
    if isinstance(module, torch.jit.ScriptModule):
        return module
    return object.__new__(type(module))


def _rebound(value: Any, copies: dict[Module, Module]) -> Any:
    """The value, with each module that it is or calls replaced by its copy."""
    if isinstance(value, Module):
        return copies.get(value, value)
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        rebound = copy.copy(value)
        rebound.update({key: _rebound(each, copies) for key, each in value.items()})
        return rebound
    if isinstance(value, types.FunctionType):
        inner = private.unwrapped(value)
        return value if inner is value else _rebound(inner, copies)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _rebound(value.__self__, copies))
    if isinstance(value, functools.partial) and any(isinstance(each, Module) for each in value.args):
        partial = functools.partial(value.func, *(_rebound(each, copies) for each in value.args), **value.keywords)
        return functools.update_wrapper(partial, _rebound(getattr(value, "__wrapped__", value.func), copies))
    return value
