"""Recognises and runs a layer's feed-forward block: a gated MLP, a mixture of experts, or both side by side."""

from dataclasses import dataclass

from torch import Tensor

from ... import fused
from . import leaves, routing
from .experts import Experts, experts
from .glue import first_tensor, form_of, is_plain, result_of, same, same_rows, steps_of
from .leaves import Linear, normalized
from .routing import Router
from .trace import Call


@dataclass
class Mlp:
    gate: Linear
    up: Linear
    down: Linear
    activation: str

    def __call__(
        self, x: Tensor, norm: fused.Norm | None = None, residual: Tensor | None = None, row_gate: Tensor | None = None
    ) -> Tensor:
        parameters = self.gate.weight, self.up.weight, self.gate.bias, self.up.bias
        inner = fused.gated_linear(x, *parameters, activation=self.activation, norm=norm)
        return fused.linear(inner, self.down.weight, self.down.bias, residual=residual, gate=row_gate)


@dataclass
class Mixture:
    router: Router
    experts: Experts
    shared: Mlp | None  # an expert that every token takes
    shared_gate: Linear | None  # with one output, whose sigmoid multiplies that expert's result

    def __call__(self, x: Tensor, norm: fused.Norm | None = None, residual: Tensor | None = None) -> Tensor:
        row_gate = None
        if self.shared_gate is None:
            logits = fused.linear(x, self.router.linear.weight, self.router.linear.bias, norm=norm)
        else:
            logits, row_gate = leaves.project(x, [self.router.linear, self.shared_gate], norm)
        weights, indices = self.router.choose(logits)
        if self.shared is not None:
            residual = self.shared(x, norm, residual, row_gate)
        return self.experts(x, indices, weights, norm, residual)


@dataclass
class MlpBesideExperts:
    """Each of the two has a norm after it. The layer's norm is the MLP's alone: the router and experts have theirs."""

    mlp: Mlp
    after_mlp: fused.Norm
    router: Router
    before_experts: fused.Norm
    experts: Experts
    after_experts: fused.Norm

    def __call__(self, x: Tensor, norm: fused.Norm | None = None, residual: Tensor | None = None) -> Tensor:
        dense = normalized(self.mlp(x, norm), self.after_mlp, residual)
        weights, indices = self.router.choose(fused.linear(x, self.router.linear.weight, norm=self.router.norm))
        return normalized(self.experts(x, indices, weights, self.before_experts), self.after_experts, dense)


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


def mixture(call: Call) -> Mixture | None:
    """It may also return its routing, which the fusion does not."""
    steps = steps_of(call)
    result = first_tensor(call)
    if result is None or not 2 <= len(steps) <= 4 or not is_plain(call) or result.shape != call.inputs[0].shape:
        return None
    if not all(step.inputs and same_rows(step.inputs[0], call.inputs[0]) for step in steps):
        return None
    routes, router = leaves.take(routing.router, steps)
    chooses, chosen = leaves.take(experts, steps)
    shares, shared = leaves.take(mlp, steps)
    gates, shared_gate = leaves.take(leaves.linear, steps)
    if steps or routes is None or chooses is None or not _is_routed(routes, chooses):
        return None

    total = chooses.result
    if shares is not None and gates is not None and gates.result.shape[-1] == 1:
        total = total + (gates.result.sigmoid() * result_of(shares)).reshape(total.shape)
    elif gates is not None:
        return None
    elif shares is not None:
        total = total + result_of(shares).reshape(total.shape)
    return Mixture(router, chosen, shared, shared_gate) if same_rows(total, result) else None


def beside_experts(
    dense: Mlp, dense_result: Tensor, x: Tensor, steps: list[Call]
) -> tuple[MlpBesideExperts, Tensor] | None:
    """Of the five steps that follow an MLP in a layer whose hidden states are `x`. Also returns the traced sum."""
    if len(steps) != 5:
        return None
    after_mlp, routes, before, chooses, after = steps
    norms = leaves.all_of(leaves.norm, [after_mlp, before, after])
    router = routing.normalizing_router(routes)
    chosen = None if router is None else experts(chooses)
    if norms is None or router is None or chosen is None or not _is_routed(routes, chooses):
        return None
    sources = dense_result, x, x, before.result, chooses.result
    if not all(same_rows(step.inputs[0], source) for step, source in zip(steps, sources, strict=True)):
        return None
    block = MlpBesideExperts(dense, norms[0], router, norms[1], chosen, norms[2])
    return block, after_mlp.result.reshape(x.shape) + after.result.reshape(x.shape)


def _is_routed(routes: Call, chooses: Call) -> bool:
    _, weights, indices = routes.result
    _, given_indices, given_weights = chooses.inputs
    return same(given_indices, indices) and same(given_weights, weights.to(given_weights.dtype))
