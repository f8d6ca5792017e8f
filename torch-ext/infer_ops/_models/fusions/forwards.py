"""Turns what was recognised into a `forward` for the module, and checks it against the module's own."""

import copy
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ... import fused
from .. import interface, private
from ..mixers import Mixer
from . import feed_forward, leaves
from .attention import attention
from .delta_net import delta_net
from .experts import experts
from .glue import Extras, Form, Places, arguments_of, form_of, is_near, pick
from .layer import layer
from .trace import Call, Place, tensors_in

TRIAL_SCALE = 1 / 16  # of the hidden states, so that they do not drown what a layer adds to them


class Fusion(NamedTuple):
    kind: str
    forward: Callable[..., Any]


def recognise(call: Call) -> Fusion | None:
    form = form_of(call)
    if form is None:
        return None
    if linear := leaves.linear(call):
        return Fusion("linear", lambda x: fused.linear(x, linear.weight, linear.bias))
    if norm := leaves.norm(call):
        return Fusion("norm", lambda x: leaves.normalized(x, norm))
    if whole := layer(call):
        return Fusion("layer", _with_extras(whole, form, whole.places))
    if attends := attention(call):
        return Fusion("attention", _with_extras(attends, form, attends.places))
    if recurs := delta_net(call):
        return Fusion("delta_net", _with_extras(recurs, form, {}))
    if mlp := feed_forward.mlp(call):
        return Fusion("mlp", _of_hidden_states(mlp, form))
    if mixture := feed_forward.mixture(call):
        return Fusion("mixture", _of_hidden_states(mixture, form))
    if chosen := experts(call):
        return Fusion("experts", chosen)
    return None


def _of_hidden_states(block: Callable[[Tensor], Tensor], form: Form) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return form.wrap(block(pick(form.place, args, kwargs)))

    return forward


def _with_extras(block: Callable[[Tensor, Extras], Tensor], form: Form, places: Places) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        extras = {name: pick(place, args, kwargs) for name, place in places.items()}
        return form.wrap(block(pick(form.place, args, kwargs), extras))

    return forward


def for_calls_like(call: Call, fusion: Fusion) -> Callable[..., Any]:
    """Leaves other calls to the module's own code. A hook or `inputs_embeds` can change what a module is given."""
    assert call.module is not None
    reference = weakref.ref(call.module)  # it holds the result in turn
    mixer = vars(call.module).get("forward")
    traced = _signature(call.args, call.kwargs)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if _signature(args, kwargs) == traced:
            return fusion.forward(*args, **kwargs)
        if isinstance(mixer, Mixer):
            return mixer(*args, **kwargs)
        module = reference()
        assert module is not None
        return type(module).forward(module, *args, **kwargs)

    return forward


def _signature(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """No fusion reads `position_ids`, which some layers get only after an image."""
    return _traits(args), {name: _traits(value) for name, value in kwargs.items() if name != "position_ids"}


def _traits(value: Any) -> Any:
    """What a fusion takes for granted about an argument."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.dtype, value.dim()
    if isinstance(value, tuple):
        return [_traits(each) for each in value]
    return type(value)


class SumPass(interface.Pass):
    """Attention's stand-in, whose result shows a fault in any of its inputs."""

    def attend(self, module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, arguments: dict[str, Any]) -> Tensor:
        keys_and_values = (k + v).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        return (q + keys_and_values).transpose(1, 2).contiguous()


def agrees(call: Call, fusion: Fusion, batch_shape: torch.Size) -> bool:
    """On a single token, which compiles only the kernels of a decode step.

    Any token of the trace will do, since rounding can change which experts one of them gets.
    """
    assert call.module is not None
    context = interface.current.set(SumPass())
    try:
        for token in range(batch_shape.numel()):
            args, kwargs = _trial_arguments(call, batch_shape, token)
            result = tensors_in(fusion.forward(*args, **kwargs))[0]
            expected = tensors_in(call.module(*args, **kwargs))[0]
            if is_near(result, expected):
                return True
    finally:
        interface.current.reset(context)
    return False


def _trial_arguments(call: Call, batch_shape: torch.Size, token: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def of_one_token(tensor: Tensor) -> Tensor:
        if tensor.shape[:2] == batch_shape:
            return tensor.flatten(0, 1)[None, token : token + 1]
        if tensor.shape[:-1] == (batch_shape.numel(),):
            return tensor[token : token + 1]
        return tensor

    def of_heads_of_one_token(tensor: Tensor) -> Tensor:
        return of_one_token(tensor.transpose(1, 2)).transpose(1, 2) if tensor.dim() == 4 else tensor

    arguments: dict[Place, Any] = {}
    for place, value in arguments_of(call):
        if not arguments:
            value = call.inputs[0] * TRIAL_SCALE
        if isinstance(value, MutableMapping):  # it may hold an earlier layer's keys and values
            value = copy.copy(value)
            value.update(private.tree_map_only(Tensor, of_heads_of_one_token, dict(value)))
        arguments[place] = (
            private.tree_map_only(Tensor, of_one_token, value) if isinstance(value, (Tensor, tuple)) else value
        )
    args = tuple(arguments.pop(place) for place in range(len(call.args)))
    return args, {str(name): value for name, value in arguments.items()}
