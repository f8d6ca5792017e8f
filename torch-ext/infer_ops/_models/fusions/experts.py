"""Recognises and runs a module that takes tokens, indices and weights, and has all its experts in a few tensors."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import fused
from ..._fused import eager
from ..._fused.call import ACTIVATIONS, ExpertsCall, Normalization
from . import leaves
from .glue import form_of, reads_only
from .trace import Call

TOLERANCE = 0.03
TRIAL_GATE = 2.0  # activations bend around here. Near 0 they are linear, and a gate cannot be told from an up
TRIAL_HIDDEN = 32
TRIAL_INNER = 24


@dataclass
class Experts:
    gate_up: Tensor
    down: Tensor
    activation: str
    is_transposed: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # more arguments of `fused.experts`

    def __call__(
        self,
        x: Tensor,
        indices: Tensor,
        weights: Tensor,
        norm: fused.Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        gate_up, down = (each.mT if self.is_transposed else each for each in (self.gate_up, self.down))
        return fused.experts(
            x, gate_up, down, indices, weights, activation=self.activation, norm=norm, residual=residual, **self.options
        )


def experts(call: Call) -> Experts | None:
    weights = leaves.own_weights(call.module)
    if weights is None or form_of(call) != (0, None) or len(call.args) != 3 or len(call.inputs) != 3:
        return None
    x, indices, shares = call.inputs
    if x.dim() != 2 or indices.dtype != torch.int64 or indices.dim() != 2 or shares.shape != indices.shape:
        return None
    if any(each.dtype != x.dtype or not each.is_contiguous() for each in weights.values()):
        return None
    ranks = sorted(each.dim() for each in weights.values())
    if ranks == [3, 3]:
        return _plain(call, weights)
    return _with_biases(call, weights) if ranks == [2, 2, 3, 3] else None


def _plain(call: Call, weights: dict[str, Tensor]) -> Experts | None:
    """Its activation is a module."""
    if call.clamps or len({child.module for child in call.children}) != 1:
        return None
    activation = leaves.activation(call.children[0])
    down, gate_up = sorted(weights.values(), key=Tensor.numel)
    count, hidden, inner = down.shape
    if activation is None or gate_up.shape != (count, 2 * inner, hidden) or call.inputs[0].shape[1] != hidden:
        return None
    found = Experts(gate_up, down, activation)
    return found if _agrees_where_gates_bend(call, found) else None


def _agrees_where_gates_bend(call: Call, found: Experts) -> bool:
    assert call.module is not None
    x, indices, weights = (each[:1] for each in call.inputs)
    gates = F.linear(x, found.gate_up[0]).float()
    x = (x * (TRIAL_GATE / gates.square().mean().sqrt())).to(x.dtype)
    weights = torch.linspace(0.25, 1, weights.numel()).view_as(weights).to(weights)
    expected = call.module(x, indices, weights).float()
    return bool((found(x, indices, weights) - expected).norm() < TOLERANCE * expected.norm())


def _with_biases(call: Call, weights: dict[str, Tensor]) -> Experts | None:
    """It computes its activation itself, and may clamp. It is tried in fp32, on small weights of our own."""
    limits = {abs(bound) for bound in call.bounds}
    if call.children or len(limits) != int(call.clamps) or 0 in limits:
        return None
    if not reads_only(call, *call.args, *weights.values()):
        return None
    matrices = [name for name, each in weights.items() if each.dim() == 3]
    down, gate_up = sorted(matrices, key=lambda name: weights[name].numel())
    count = len(weights[down])
    hidden = call.inputs[0].shape[1]
    inner = weights[down].shape[1:].numel() // hidden
    biases = [name for name in weights if name not in matrices]

    for is_transposed, names in itertools.product((False, True), (biases, biases[::-1])):
        roles = [gate_up, down, *names]
        if [weights[name].shape for name in roles] != _shapes(count, hidden, inner, is_transposed):
            continue
        found = _tried(call, roles, count, is_transposed, max(limits, default=0.0))
        if found is not None:
            options = found.options | {"gate_up_bias": weights[names[0]], "down_bias": weights[names[1]]}
            return replace(found, gate_up=weights[gate_up], down=weights[down], options=options)
    return None


def _shapes(count: int, hidden: int, inner: int, is_transposed: bool) -> list[tuple[int, ...]]:
    """Of the two weights, and of their biases."""
    biases: list[tuple[int, ...]] = [(count, 2 * inner), (count, hidden)]
    if is_transposed:
        return [(count, hidden, 2 * inner), (count, inner, hidden), *biases]
    return [(count, 2 * inner, hidden), (count, hidden, inner), *biases]


def _tried(call: Call, roles: list[str], count: int, is_transposed: bool, limit: float) -> Experts | None:
    """The result has the trial's weights. Gates range from where activations bend to far beyond the limit."""
    trial = [leaves.randn(*shape) / 4 for shape in _shapes(count, TRIAL_HIDDEN, TRIAL_INNER, is_transposed)]
    x = leaves.randn(8, TRIAL_HIDDEN).flip(0)
    x[4:] *= 1 + limit
    indices = leaves.randn(len(x), count).topk(call.inputs[1].shape[1]).indices
    shares = leaves.randn(*indices.shape).exp()
    result = leaves.run(call, dict(zip(roles, trial, strict=True)), x, indices, shares)

    gate_up, down = (each.mT if is_transposed else each for each in trial[:2])
    expected = torch.empty_like(x)
    for activation, interleaved, offset in itertools.product(ACTIVATIONS, (False, True), (0.0, 1.0)):
        tensors = x, expected, gate_up, down, indices, shares
        eager.experts(
            ExpertsCall(*tensors, activation, Normalization(), None, trial[2], trial[3], interleaved, limit, offset)
        )
        if leaves.is_close(result, expected):
            options = {"interleaved": interleaved, "limit": limit or None, "up_offset": offset}
            return Experts(trial[0], trial[1], activation, is_transposed, options)
    return None
