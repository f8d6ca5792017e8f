"""Recognises and runs a layer's feed-forward block: a gated MLP, or a mixture of experts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import fused
from . import leaves
from .glue import form_of, is_plain, result_of, same, same_rows, steps_of
from .leaves import Linear, Router
from .trace import Call

EXPERTS_TOLERANCE = 0.03
TRIAL_GATE = 2.0  # activations bend around here. Near 0 they are linear, and a gate cannot be told from an up


@dataclass
class Mlp:
    gate: Linear
    up: Linear
    down: Linear
    activation: str

    def __call__(self, x: Tensor, norm: fused.Norm | None = None, residual: Tensor | None = None) -> Tensor:
        parameters = self.gate.weight, self.up.weight, self.gate.bias, self.up.bias
        inner = fused.gated_linear(x, *parameters, activation=self.activation, norm=norm)
        return fused.linear(inner, self.down.weight, self.down.bias, residual=residual)


@dataclass
class Experts:
    gate_up: Tensor
    down: Tensor
    activation: str

    def __call__(
        self,
        x: Tensor,
        indices: Tensor,
        weights: Tensor,
        norm: fused.Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return fused.experts(
            x, self.gate_up, self.down, indices, weights, activation=self.activation, norm=norm, residual=residual
        )


@dataclass
class Mixture:
    router: Router
    experts: Experts

    def __call__(self, x: Tensor, norm: fused.Norm | None = None, residual: Tensor | None = None) -> Tensor:
        logits = fused.linear(x, self.router.weight, norm=norm)
        weights, indices = fused.top_k_routing(logits, self.router.k, renormalize=self.router.renormalize)
        return self.experts(x, indices, weights, norm, residual)


def mlp(call: Call) -> Mlp | None:
    """`down(activation(gate(x)) * up(x))`, where gate and up may be the halves of one linear map."""
    steps = steps_of(call)
    if (
        form_of(call) is None
        or len(steps) not in (3, 4)
        or not is_plain(call)
        or not all(step.inputs for step in steps)
    ):
        return None
    *earlier, last = steps
    of_x = [step for step in earlier if same(step.inputs[0], call.inputs[0])]
    others = [step for step in earlier if step not in of_x]
    linears = leaves.all_of(leaves.linear, [*of_x, last])
    if linears is None or len(others) != 1 or not same(last.result, result_of(call)):
        return None
    activation = leaves.activation(others[0])
    if activation is None:
        return None

    *halves, down = linears
    results = [step.result for step in of_x]
    if len(halves) == 1:
        results = results[0].chunk(2, dim=-1)
        halves = halves[0].split([result.shape[-1] for result in results])
    if len(results) != 2 or results[0].shape != results[1].shape:
        return None
    for gate, up in (0, 1), (1, 0):
        if same(others[0].inputs[0], results[gate]) and same(last.inputs[0], others[0].result * results[up]):
            return Mlp(halves[gate], halves[up], down, activation)
    return None


def experts(call: Call) -> Experts | None:
    """A module that takes tokens, indices and weights, and has all its experts in two tensors."""
    weights = leaves.own_weights(call.module)
    if (
        weights is None
        or len(weights) != 2
        or any(each.dim() != 3 or not each.is_contiguous() for each in weights.values())
    ):
        return None
    if form_of(call) != (0, None) or len(call.args) != 3 or len(call.inputs) != 3 or call.clamps:
        return None
    if len({child.module for child in call.children}) != 1:
        return None
    activation = leaves.activation(call.children[0])
    down, gate_up = sorted(weights.values(), key=Tensor.numel)
    count, hidden, inner = down.shape
    x = call.inputs[0]
    if activation is None or gate_up.shape != (count, 2 * inner, hidden) or x.shape[1:] != (hidden,):
        return None
    found = Experts(gate_up, down, activation)
    return found if x.dtype == gate_up.dtype == down.dtype and _agrees_where_gates_bend(call, found) else None


def _agrees_where_gates_bend(call: Call, found: Experts) -> bool:
    assert call.module is not None
    x, indices, weights = (each[:1] for each in call.inputs)
    if indices.dtype != torch.int64 or indices.dim() != 2 or weights.shape != indices.shape:
        return False
    gates = F.linear(x, found.gate_up[0]).float()
    x = (x * (TRIAL_GATE / gates.square().mean().sqrt())).to(x.dtype)
    weights = torch.linspace(0.25, 1, weights.numel()).view_as(weights).to(weights)
    expected = call.module(x, indices, weights).float()
    return bool((found(x, indices, weights) - expected).norm() < EXPERTS_TOLERANCE * expected.norm())


def mixture(call: Call) -> Mixture | None:
    steps = steps_of(call)
    if form_of(call) is None or len(steps) != 2 or not is_plain(call):
        return None
    router = leaves.router(steps[0])
    chosen = experts(steps[1])
    if router is None or chosen is None:
        return None
    _, weights, indices = steps[0].result
    x, given_indices, given_weights = steps[1].inputs
    is_routed = same(given_indices, indices) and same(given_weights, weights.to(given_weights.dtype))
    reads_x = same_rows(steps[0].inputs[0], call.inputs[0]) and same_rows(x, call.inputs[0])
    returns_sum = result_of(call).shape == call.inputs[0].shape and same_rows(steps[1].result, result_of(call))
    return Mixture(router, chosen) if is_routed and reads_x and returns_sum else None
