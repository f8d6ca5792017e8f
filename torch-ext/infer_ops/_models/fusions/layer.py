"""Recognises and runs a decoder layer: attention and then a feed-forward block, each added to the hidden states.

A norm before a block and the addition after it join the block's first and last product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ... import fused
from . import feed_forward, leaves, rotation
from .attention import Attention, attention, normalized
from .feed_forward import Mixture, Mlp
from .glue import Place, form_of, is_plain, pick, result_of, same, steps_of
from .rotation import Angles
from .trace import Call


class Norms(NamedTuple):
    """Around a block."""

    before: fused.Norm | None
    after: fused.Norm | None

    def add(self, x: Tensor, block: Callable[[fused.Norm | None, Tensor | None], Tensor]) -> Tensor:
        """`x + after(block(before(x)))`, where `block` takes a norm and a residual."""
        if self.after is None:
            return block(self.before, x)
        return normalized(block(self.before, None), self.after, residual=x)


@dataclass
class Layer:
    attention: Attention
    attention_norms: Norms
    feed_forward: Mlp | Mixture
    feed_forward_norms: Norms
    angles_place: Place | None

    def __call__(self, x: Tensor, angles: Angles | None) -> Tensor:
        attended = self.attention_norms.add(x, lambda norm, residual: self.attention(x, angles, norm, residual))
        return self.feed_forward_norms.add(attended, lambda norm, residual: self.feed_forward(attended, norm, residual))


class Branch(NamedTuple):
    block: Call
    norms: Norms
    total: Tensor  # the hidden states after it, as traced


def layer(call: Call) -> Layer | None:
    steps = steps_of(call)
    if form_of(call) is None or not 2 <= len(steps) <= 6 or not is_plain(call) or not all(map(form_of, steps)):
        return None
    first = _take_branch(steps, call.inputs[0])
    second = None if first is None else _take_branch(steps, first.total)
    if first is None or second is None or steps or not same(result_of(call), second.total):
        return None
    attends = attention(first.block)
    feeds = feed_forward.mlp(second.block) or feed_forward.mixture(second.block)
    if attends is None or feeds is None:
        return None

    angles_place = None
    if attends.angles_place is not None:
        angles_place, angles = rotation.find_angles(call) or (None, None)
        if angles is not pick(attends.angles_place, first.block.args, first.block.kwargs):
            return None
    return Layer(attends, first.norms, feeds, second.norms, angles_place)


def _take_branch(steps: list[Call], x: Tensor) -> Branch | None:
    """Removes a block and its norms from the start of `steps`."""
    before, block_input = _take_norm(steps, x)
    if not steps or not same(steps[0].inputs[0], block_input):
        return None
    block = steps.pop(0)
    after, result = _take_norm(steps, result_of(block))
    if result.shape != x.shape:
        return None
    return Branch(block, Norms(before, after), x + result)


def _take_norm(steps: list[Call], x: Tensor) -> tuple[fused.Norm | None, Tensor]:
    """Removes the first step if it is a norm of `x`. Also returns what has become of `x`."""
    norm = leaves.norm(steps[0]) if steps and same(steps[0].inputs[0], x) else None
    if norm is None:
        return None, x
    return norm, steps.pop(0).result
