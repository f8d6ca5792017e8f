"""Recognises and runs an attention block: projections, norms of heads, rotary embedding, attention, projection."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from ... import fused
from ..._engine.stores.base import Destination
from ...kv_cache import write_kv
from .. import interface
from ..attention_call import SCORING_NAMES, scoring_of
from . import leaves, rotation
from .glue import Place, form_of, is_plain, result_of, same, steps_of
from .leaves import Linear
from .rotation import Angles, Rotation
from .trace import Call, tensors_in


@dataclass
class Attention:
    module: weakref.ref[Module]  # it holds this object in turn
    projections: list[Linear]  # of the queries, keys and values
    q_norm: fused.Norm | None
    k_norm: fused.Norm | None
    rotation: Rotation | None
    angles_place: Place | None
    head_dim: int
    mask: Any  # the rest of the call to attention, which is the same in every pass
    arguments: dict[str, Any]
    out: Linear

    def __call__(
        self, x: Tensor, angles: Angles | None, norm: fused.Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        batch, tokens, _ = x.shape
        weights = [each.weight for each in self.projections]
        biases = [each.bias for each in self.projections]
        projected = fused.linears(x, weights, biases, norm=norm)
        q, k, v = (each.view(batch, tokens, -1, self.head_dim) for each in projected)
        mixed = self._attend(q, k, v, angles)
        return fused.linear(mixed.reshape(batch, tokens, -1), self.out.weight, self.out.bias, residual=residual)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, angles: Angles | None) -> Tensor:
        current = interface.current.get()
        module = self.module()
        assert module is not None
        if not isinstance(current, interface.StorePass):
            q, k = self._embed(q, k, v, angles, None)
            q, k, v = (each.transpose(1, 2) for each in (q, k, v))
            return current.attend(module, q, k, v, self.mask, self.arguments)
        q, k = self._embed(q, k, v, angles, current.destination())
        return current.attend_to_written(module, q, k, v, scoring_of(self.arguments))

    def _embed(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Angles | None, destination: Destination | None
    ) -> tuple[Tensor, Tensor]:
        """The queries and keys as attention takes them. The keys and values also go to their destination."""
        if self.rotation is None or angles is None:
            q = normalized(q, self.q_norm)
            k = normalized(k, self.k_norm)
            if destination is not None:
                write_kv(k, v, *destination)
            return q, k

        cos, sin = self.rotation.tables(angles)
        options: dict[str, Any] = {"interleaved": self.rotation.interleaved, "rotary_dim": self.rotation.rotary_dim}
        options |= {"q_norm": self.q_norm, "k_norm": self.k_norm}
        if destination is None:
            return fused.rope(q, k, cos, sin, **options)
        k_cache, v_cache, slots = destination
        return fused.rope_and_write_kv(q, k, v, cos, sin, k_cache, v_cache, slots.view(k.shape[:2]), **options)


def normalized(x: Tensor, norm: fused.Norm | None, residual: Tensor | None = None) -> Tensor:
    if norm is None:
        return x
    return fused.rms_norm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered, residual=residual)


class Heads(NamedTuple):
    """One projection of the block's input, after its norm if it has one."""

    linear: Linear
    norm: fused.Norm | None
    values: Tensor  # [B, T, heads, dim], as traced


def attention(call: Call) -> Attention | None:
    steps = steps_of(call)
    if call.module is None or form_of(call) is None or len(steps) < 3 or call.inputs[0].dim() != 3:
        return None
    *earlier, attended, last = steps
    angles_place, angles = rotation.find_angles(call) or (None, None)
    if attended.module is not None or not is_plain(call, *tensors_in(angles)):
        return None
    out = leaves.linear(last)
    if out is None or not same(last.inputs[0], attended.result.flatten(2)) or not same(last.result, result_of(call)):
        return None

    q, k, v = (each.transpose(1, 2) for each in attended.inputs[:3])
    arguments = _constant_arguments(attended)
    heads = _find_heads(call.inputs[0], earlier, q, k, v)
    if arguments is None or heads is None:
        return None
    for candidate in [*(rotation.candidates(angles, q.shape[3]) if angles else ()), None]:
        queries = next((each for each in heads if rotation.gives(candidate, angles, each.values, q)), None)
        if queries is not None:
            break
    keys = next((each for each in heads if rotation.gives(candidate, angles, each.values, k)), None)
    values = next((each for each in heads if each.norm is None and same(each.values, v)), None)
    if queries is None or keys is None or values is None:
        return None
    return Attention(
        module=weakref.ref(call.module),
        projections=[queries.linear, keys.linear, values.linear],
        q_norm=queries.norm,
        k_norm=keys.norm,
        rotation=candidate,
        angles_place=None if candidate is None else angles_place,
        head_dim=q.shape[3],
        mask=attended.args[3],
        arguments=arguments,
        out=out,
    )


def _constant_arguments(attended: Call) -> dict[str, Any] | None:
    """None if one that attention uses may change from pass to pass."""
    arguments = {}
    for name, value in attended.kwargs.items():
        if type(value) is Parameter or not tensors_in(value):
            arguments[name] = value
        elif name in SCORING_NAMES:
            return None
    return arguments


def _find_heads(x: Tensor, steps: list[Call], q: Tensor, k: Tensor, v: Tensor) -> list[Heads] | None:
    """None unless the steps are three projections of `x`, or one that joins them, and norms of their heads."""
    of_x = [step for step in steps if step.inputs and same(step.inputs[0], x)]
    norm_steps = [step for step in steps if step not in of_x]
    linears = leaves.all_of(leaves.linear, of_x)
    norms = leaves.all_of(leaves.norm, norm_steps)
    dim = q.shape[3]
    if linears is None or norms is None or not dim == k.shape[3] == v.shape[3]:
        return None
    results = [step.result for step in of_x]
    widths = [each.shape[2] * dim for each in (q, k, v)]
    if len(linears) == 1 and results[0].shape[-1] == sum(widths):
        linears = linears[0].split(widths)
        results = results[0].split(widths, dim=-1)
    if sorted(result.shape[-1] for result in results) != sorted(widths):
        return None

    heads = []
    for linear, result in zip(linears, results, strict=True):
        own = Heads(linear, None, result.unflatten(-1, (-1, dim)))
        for step, norm in zip(norm_steps, norms, strict=True):
            if own.norm is None and same(step.inputs[0], own.values):
                own = Heads(linear, norm, step.result)
            elif own.norm is None and same(step.inputs[0], own.values.transpose(1, 2)):
                own = Heads(linear, norm, step.result.transpose(1, 2))
        heads.append(own)
    return heads if sum(each.norm is not None for each in heads) == len(norms) else None
