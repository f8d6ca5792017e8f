"""Recognises and runs a Gated DeltaNet block: projections, `fused.gated_delta_net`, projection."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import fused
from ..._fused import eager
from ..._fused.delta_net_arguments import MOST_HEAD_DIM, MOST_HISTORY, delta_net_call
from ..._runtime import dispatch
from .. import interface
from ..mixers import Mixer
from . import leaves
from .glue import TOLERANCES, Extras, form_of, is_near, result_of, same, same_rows, steps_of
from .leaves import Linear
from .trace import Call

SHORT_RUN = 64  # tokens. Up to here, one token after another beats any product of chunks
CHUNKS_IN_PYTORCH = {"cumsum"}  # transformers calls this where it has found no library of kernels


class Layout(NamedTuple):
    """How the results of the projections hold the op's inputs."""

    k_heads: int
    heads: int
    k_dim: int
    v_dim: int
    a_comes_first: bool

    def inputs(self, projected: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """q, k, v, z, a and b. Of two results, the first has q, k, v and z for one key head after another."""
        group = self.heads // self.k_heads
        if len(projected) == 2:
            wide, narrow = (each.unflatten(-1, (self.k_heads, -1)) for each in projected)
            q, k, *values = wide.split([self.k_dim, self.k_dim, group * self.v_dim, group * self.v_dim], dim=-1)
            a, b = narrow.chunk(2, dim=-1)
        else:
            joined, z, a, b = projected
            *keys, v = joined.split([self.k_heads * self.k_dim] * 2 + [self.heads * self.v_dim], dim=-1)
            q, k = (each.unflatten(-1, (-1, self.k_dim)) for each in keys)
            values = [v, z]
        v, z = (each.unflatten(-1, (-1, self.v_dim)) for each in values)
        return (q, k, v, z, a, b) if self.a_comes_first else (q, k, v, z, b, a)


@dataclass
class DeltaNet:
    mixer: Mixer
    index: int  # the mixer's
    projections: list[Linear]
    layout: Layout
    weights: tuple[Tensor, ...]  # those that `fused.gated_delta_net` takes by position
    options: dict[str, Any]
    out: Linear
    has_library: bool  # the module has kernels of its own for long runs of tokens

    def __call__(
        self, x: Tensor, extras: Extras, norm: fused.Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        current = interface.current.get()
        pools = current.state_pools(self.mixer)
        if pools is not None:
            return self.advance(x, pools.tensors, pools.slots, pools.next_slots, norm, residual)
        (result,) = current.mix(self, leaves.normalized(x, norm))
        return result if residual is None else residual + result

    def advance(
        self,
        x: Tensor,
        caches: list[Tensor],
        slots: Tensor,
        next_slots: Tensor | None,
        norm: fused.Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        inputs = self.layout.inputs(leaves.project(x, self.projections, norm))
        tensors = [*inputs, *self.weights, *caches, slots]
        mixed = fused.gated_delta_net(*tensors, next_slots=next_slots, **self.options)
        return fused.linear(mixed.flatten(2), self.out.weight, self.out.bias, residual=residual)

    def examine(self, index: int, x: Tensor) -> None:
        self.mixer.examine(index, x)

    def run(self, x: Tensor, states: list[Tensor] | None, real: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """Takes the mixer's place in a prompt. See `Mix`."""
        rows, tokens, _ = x.shape
        if tokens > SHORT_RUN and (self.has_library or not dispatch.uses_triton(x)):
            return self.mixer.run(x, states, real)
        if real is not None:
            x = x * real[..., None]
        if states is None:
            states = _empty_states(self.mixer, x)
        slots = torch.arange(rows, dtype=torch.int32, device=x.device)
        next_slots = slots[:, None] if tokens == 1 else None  # the kernels of a decode step
        return [self.advance(x, states, slots, next_slots)], states


def delta_net(call: Call) -> DeltaNet | None:
    mixer = None if call.module is None else vars(call.module).get("forward")
    steps = steps_of(call)
    if not isinstance(mixer, Mixer) or form_of(call) is None or len(steps) not in (4, 6) or call.clamps:
        return None
    *projecting, gated, last = steps
    linears = leaves.all_of(leaves.linear, [*projecting, last])
    norm = leaves.gated_norm(gated)
    layout = _layout(mixer)
    if linears is None or norm is None or layout is None or norm.weight.shape != (layout.v_dim,):
        return None
    if not all(same(step.inputs[0], call.inputs[0]) for step in projecting) or not same(last.result, result_of(call)):
        return None
    if not same(last.inputs[0].flatten(), gated.result.flatten()):
        return None

    assert gated.module is not None
    expected = gated.module(*gated.inputs)
    options = {"eps": norm.eps, "activation": "silu", "gate_activation": norm.activation}
    has_library = not CHUNKS_IN_PYTORCH <= call.functions
    template = DeltaNet(mixer, mixer.index, [], layout, (norm.weight,), options, linears[-1], has_library)
    for found, inputs, noise in _candidates(call, template, dict(zip(projecting, linears, strict=False))):
        is_gated_alike = same_rows(inputs[3], gated.inputs[1])
        if is_gated_alike and is_near(_from_empty_states(found, inputs, noise), expected.flatten()):
            return found if _keeps_states_alike(found, call.inputs[0][:1, :1]) else None
    return None


def _layout(mixer: Mixer) -> Layout | None:
    """From the shapes of its states."""
    shapes = [state.shape for state in mixer.spec.states]
    if [len(shape) for shape in shapes] != [2, 3] or any(state.dtype not in TOLERANCES for state in mixer.spec.states):
        return None
    (channels, history), (heads, k_dim, v_dim) = shapes
    k_heads, rest = divmod(channels - heads * v_dim, 2 * k_dim)
    if rest or k_heads < 1 or heads % k_heads or history > MOST_HISTORY or max(k_dim, v_dim) > MOST_HEAD_DIM:
        return None
    return Layout(k_heads, heads, k_dim, v_dim, a_comes_first=False)


def _candidates(
    call: Call, template: DeltaNet, projections: dict[Call, Linear]
) -> Iterator[tuple[DeltaNet, tuple[Tensor, ...], tuple[Tensor, ...]]]:
    """Each way to give the tensors their roles, with the op's inputs and weights as they were in the trace."""
    layout = template.layout
    channels, history = template.mixer.spec.states[0].shape
    values = layout.heads * layout.v_dim
    steps = sorted(projections, key=lambda step: -step.result.shape[-1])
    widths = [step.result.shape[-1] for step in steps]
    if widths not in ([channels, values, layout.heads, layout.heads], [channels + values, 2 * layout.heads]):
        return
    vectors = [each for each in call.stand_ins.values() if each.real.shape == (layout.heads,)]
    filters = [each for each in call.stand_ins.values() if each.real.shape[:-1] == (channels, 1)]
    if len(vectors) != 2 or len(filters) != 1 or filters[0].real.shape[2] > history + 1:
        return
    known = {id(each.real) for each in (*filters, *vectors)}
    if any(isinstance(tensor, torch.nn.Parameter) and id(tensor) not in known for tensor in call.reads):
        return

    for a_comes_first, rates in itertools.product((False, True), (vectors, vectors[::-1])):
        found = replace(
            template,
            projections=[projections[step] for step in steps],
            layout=layout._replace(a_comes_first=a_comes_first),
            weights=(*(each.real for each in (*filters, *rates)), *template.weights),
        )
        inputs = found.layout.inputs(tuple(step.result for step in steps))
        yield found, inputs, (*(each.noise for each in (*filters, *rates)), *template.weights)


def _empty_states(mixer: Mixer, x: Tensor) -> list[Tensor]:
    return [x.new_zeros(len(x), *state.shape, dtype=state.dtype) for state in mixer.spec.states]


def _from_empty_states(found: DeltaNet, inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...]) -> Tensor:
    """With the twin, so that nothing is compiled for a wrong guess."""
    q = inputs[0]
    slots = torch.arange(len(q), device=q.device)
    options = found.options | dict.fromkeys(["next_slots", "cu_seqlens", "conv_bias"])
    tensors = [*inputs, *weights, *_empty_states(found.mixer, q), slots]
    call = delta_net_call(*tensors, **options)
    eager.delta_net(call)
    return call.out.flatten()


def _keeps_states_alike(found: DeltaNet, x: Tensor) -> bool:
    """Whether the op and the module can go on from each other's states. `x` is one token."""
    start = [leaves.randn(*each.shape).to(each) for each in _empty_states(found.mixer, x)]
    ours, theirs = (block.run(x, [each.clone() for each in start], None) for block in (found, found.mixer))
    pairs = zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True)
    return all(is_near(result.to(x.dtype), expected) for result, expected in pairs)
