"""Replaces modules of a model's view by fused ops, on the same weights.

A module is recognised by what it did in a traced pass, never by its name. The outermost one that is recognised, and
whose fusion then gives the module's own result, is replaced. All others run as they are.
"""

import collections
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from ..._engine.step import Step
from .. import private
from ..interface import Pass
from ..mixers import Mixer
from . import forwards, sharing
from .trace import Call, Tracer

PACKAGE = __name__.removesuffix("._models.fusions")


def fuse(root: Module, hooked: set[Module], step: Step, forward: Callable[[Step, Pass], Any]) -> dict[str, str]:
    """Returns the kind of each fusion, by its module's name. `forward` runs the model on the step."""
    names = {module: name for name, module in root.named_modules()}
    try:
        trace = Tracer().run(names, lambda current: forward(step, current))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model has run on real values, so it is the noise that it cannot take
        return {}

    counts = collections.Counter(call.module for call in trace.walk())
    kinds = {}
    waiting = [trace]
    while waiting:
        call = waiting.pop()
        if call.module is None or private.is_adapter_layer(call.module):
            continue
        fusion = None
        if counts[call.module] == 1 and _may_be_skipped(call, hooked):
            fusion = _checked_fusion(call, step.tokens.shape)
        if fusion is not None:
            call.module.forward = forwards.for_calls_like(call, fusion)
            kinds[names[call.module]] = fusion.kind
        else:
            waiting += reversed(call.children)
    return kinds


def _checked_fusion(call: Call, batch_shape: torch.Size) -> forwards.Fusion | None:
    try:
        fusion = forwards.recognise(call)
        return fusion if fusion is not None and forwards.agrees(call, fusion, batch_shape) else None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the module itself has run, so the call need not fail
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"infer-ops runs {type(call.module).__name__} as it is, since fusing it raised {cause}", stacklevel=1
        )
        return None


def _may_be_skipped(call: Call, hooked: set[Module]) -> bool:
    """Whether nobody would miss it, or a call within it."""
    return not any(_leaks(each) or each.module in hooked or _is_patched(each.module) for each in call.walk())


def _leaks(call: Call) -> bool:
    """Whether a tensor that it did not return was used later, other than keys and values that a fusion hands on too."""
    return not set(map(id, call.leaks)) <= set(map(id, sharing.handed_on(call)))


def _is_patched(module: Module | None) -> bool:
    """Whether it has a `forward` of its own, other than one of our layers that `kernelize` has put there."""
    forward = None if module is None else vars(module).get("forward")
    if isinstance(forward, Mixer):
        return forward.is_patched
    return forward is not None and getattr(forward, "__module__", None) != f"{PACKAGE}.layers"
