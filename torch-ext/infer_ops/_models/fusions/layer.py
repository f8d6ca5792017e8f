"""Recognises and runs a decoder layer: a block that mixes tokens, and then a feed-forward block.

Each is added to the hidden states. A norm before a block and the addition after it join the block's first and last
product. Gemma 4 adds a third block, for an input that each layer has to itself, and scales the sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ... import fused
from . import feed_forward, leaves
from .attention import attention
from .delta_net import delta_net
from .glue import (
    Extras,
    Places,
    arguments_of,
    first_tensor,
    form_of,
    is_plain,
    pick,
    result_of,
    same,
    steps_of,
)
from .leaves import Linear, normalized
from .trace import Call

MOST_STEPS = 15

# Takes the hidden states, the layer's other arguments, a norm to apply first and a residual to add last.
Block = Callable[[Tensor, Extras, fused.Norm | None, Tensor | None], Tensor]


class Branch(NamedTuple):
    before: fused.Norm | None
    block: Block
    after: fused.Norm | None

    def add_to(self, x: Tensor, extras: Extras, scale: Tensor | None = None) -> Tensor:
        """`(x + after(block(before(x)))) * scale`. Only one with a norm after it takes a scale."""
        if self.after is None:
            return self.block(x, extras, self.before, x)
        return normalized(self.block(x, extras, self.before, None), self.after, x, scale)


@dataclass
class Layer:
    branches: list[Branch]
    scale: Tensor | None
    places: Places

    def __call__(self, x: Tensor, extras: Extras) -> Tensor:
        for branch in self.branches[:-1]:
            x = branch.add_to(x, extras)
        return self.branches[-1].add_to(x, extras, self.scale)


@dataclass
class LayerInput:
    """The hidden states gate the layer's own input."""

    gate: Linear
    activation: str
    out: Linear

    def __call__(self, x: Tensor, extras: Extras, norm: fused.Norm | None, residual: Tensor | None) -> Tensor:
        gates = fused.linear(x, self.gate.weight, self.gate.bias, norm=norm)
        inner = fused.gated_activation(gates, extras["layer_input"], self.activation)
        return fused.linear(inner, self.out.weight, self.out.bias, residual=residual)


class Found(NamedTuple):
    block: Block
    result: Tensor  # as traced
    extras: Extras  # those that it needs, as traced


# Removes a block's steps from the start of the list. It also takes the layer's call and hidden states.
Taker = Callable[[list[Call], Call, Tensor], Found | None]


def layer(call: Call) -> Layer | None:
    steps = steps_of(call)
    if form_of(call) is None or not 2 <= len(steps) <= MOST_STEPS or not all(step.inputs for step in steps):
        return None
    total = call.inputs[0]
    branches = []
    extras: Extras = {}
    for take in _take_mixing, _take_feed_forward, _take_layer_input:
        if take is _take_layer_input and not steps:
            break
        taken = _take_branch(take, steps, call, total)
        if taken is None:
            return None
        branches.append(taken[0])
        total = total + taken[1].result
        extras |= taken[1].extras

    scale = None
    if len(call.stand_ins) == 1 and branches[-1].after is not None:
        (scale, noise), *_ = call.stand_ins.values()
        if scale.shape != (1,):
            return None
        total.mul_(noise)
    may_read = [each for each in (scale, extras.get("layer_input")) if each is not None]
    places = {name: place for name, extra in extras.items() for place, value in arguments_of(call) if value is extra}
    if steps or len(places) != len(extras) or not is_plain(call, *may_read) or not same(result_of(call), total):
        return None
    return Layer(branches, scale, places)


def _take_branch(take: Taker, steps: list[Call], call: Call, x: Tensor) -> tuple[Branch, Found] | None:
    """Removes a block and its norms from the start of `steps`. The traced result is that of the last of them."""
    before, block_input = _take_norm(steps, x)
    found = take(steps, call, x) if steps and same(steps[0].inputs[0], block_input) else None
    if found is None:
        return None
    after, result = _take_norm(steps, found.result)
    if result.shape != x.shape:
        return None
    return Branch(before, found.block, after), found._replace(result=result)


def _take_norm(steps: list[Call], x: Tensor) -> tuple[fused.Norm | None, Tensor]:
    """Removes the first step if it is a norm of `x`. Also returns what has become of `x`."""
    norm = leaves.norm(steps[0]) if steps and same(steps[0].inputs[0], x) else None
    if norm is None:
        return None, x
    return norm, steps.pop(0).result


def _take_mixing(steps: list[Call], call: Call, x: Tensor) -> Found | None:
    step = steps.pop(0)
    if recurs := delta_net(step):
        return Found(recurs, result_of(step), {})
    block = attention(step)
    if block is None:
        return None
    extras = {name: pick(place, step.args, step.kwargs) for name, place in block.places.items()}
    return Found(block, result_of(step), extras)


def _take_feed_forward(steps: list[Call], call: Call, x: Tensor) -> Found | None:
    step = steps.pop(0)
    block: Callable[..., Tensor] | None = feed_forward.mlp(step) or feed_forward.mixture(step)
    result = first_tensor(step)
    if block is None or result is None:
        return None
    if isinstance(block, feed_forward.Mlp) and (both := feed_forward.beside_experts(block, result, x, steps[:5])):
        block, result = both
        del steps[:5]
    return Found(lambda x, _, norm, residual: block(x, norm, residual), result, {})


def _take_layer_input(steps: list[Call], call: Call, x: Tensor) -> Found | None:
    if len(steps) < 3:
        return None
    gates, activates, projects = steps[:3]
    del steps[:3]
    linears = leaves.all_of(leaves.linear, [gates, projects])
    activation = leaves.activation(activates)
    if linears is None or activation is None or not same(activates.inputs[0], gates.result):
        return None
    for _, value in arguments_of(call)[1:]:
        is_alike = isinstance(value, Tensor) and value.shape == gates.result.shape and value.dtype == x.dtype
        if is_alike and same(projects.inputs[0], activates.result * value):
            return Found(LayerInput(linears[0], activation, linears[1]), projects.result, {"layer_input": value})
    return None
