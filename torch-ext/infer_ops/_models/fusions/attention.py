"""Recognises and runs an attention block: projections, norms of heads, rotation, attention, gate and projection."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from ... import fused
from ..._engine.stores.base import Destination
from ..._fused.arguments import MOST_WEIGHTS
from ...kv_cache import write_kv
from .. import interface
from ..attention_call import SCORING_NAMES, scoring_of
from . import heads, leaves, rotation, sharing
from .glue import Extras, Places, form_of, is_plain, result_of, same, steps_of
from .heads import Heads, Traced
from .leaves import Linear, normalized
from .rotation import Angles, Rotation
from .sharing import Sharing
from .trace import Call, tensors_in


@dataclass
class Attention:
    module: weakref.ref[Module]  # it holds this object in turn
    projections: list[Linear]
    queries: Heads
    keys_and_values: tuple[Heads, Heads] | None  # None if it reads those of an earlier block
    gates: Heads | None  # their sigmoid multiplies attention's result
    rotation: Rotation | None
    sharing: Sharing | None
    places: Places
    mask: Any  # the rest of the call to attention, which is the same in every pass
    arguments: dict[str, Any]
    out: Linear

    def __call__(
        self, x: Tensor, extras: Extras, norm: fused.Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        projected = leaves.project(x, self.projections, norm)
        mixed = self._attend(projected, extras)
        if self.gates is not None:
            gates = self.gates.of(projected)
            mixed = fused.gated_activation(gates, mixed.reshape(gates.shape), "sigmoid")
        return fused.linear(mixed.reshape(*x.shape[:2], -1), self.out.weight, self.out.bias, residual=residual)

    def _attend(self, projected: tuple[Tensor, ...], extras: Extras) -> Tensor:
        current = interface.current.get()
        module = self.module()
        assert module is not None
        q = self.queries.of(projected)
        if self.keys_and_values is None:
            assert self.sharing is not None
            no_keys = q[:, :, :0]
            q, _ = self._embed(q, no_keys, no_keys, None, extras.get("angles"), None)
            k, v = extras["shared"][self.sharing.key]
            return current.attend(module, q.transpose(1, 2), k, v, self.mask, self.arguments)

        keys, values = self.keys_and_values
        v = normalized(values.of(projected), values.norm)
        destination = current.destination() if isinstance(current, interface.StorePass) else None
        q, k = self._embed(q, keys.of(projected), v, keys.norm, extras.get("angles"), destination)
        pair = k.transpose(1, 2), v.transpose(1, 2)
        if self.sharing is not None:
            extras["shared"][self.sharing.key] = pair
        if isinstance(current, interface.StorePass):
            return current.attend_to_written(module, q, k, v, scoring_of(self.arguments))
        return current.attend(module, q.transpose(1, 2), *pair, self.mask, self.arguments)

    def _embed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_norm: fused.Norm | None,
        angles: Angles | None,
        destination: Destination | None,
    ) -> tuple[Tensor, Tensor]:
        """The queries and keys as attention takes them. The keys and values also go to their destination."""
        if self.rotation is None or angles is None:
            q = normalized(q, self.queries.norm)
            k = normalized(k, k_norm)
            if destination is not None:
                write_kv(k, v, *destination)
            return q, k

        cos, sin = self.rotation.tables(angles)
        options: dict[str, Any] = {"interleaved": self.rotation.interleaved, "rotary_dim": self.rotation.rotary_dim}
        options |= {"q_norm": self.queries.norm, "k_norm": k_norm}
        if destination is None:
            return fused.rope(q, k, cos, sin, **options)
        k_cache, v_cache, slots = destination
        return fused.rope_and_write_kv(q, k, v, cos, sin, k_cache, v_cache, slots.view(k.shape[:2]), **options)


def attention(call: Call) -> Attention | None:
    steps = steps_of(call)
    if call.module is None or form_of(call) is None or len(steps) < 3 or call.inputs[0].dim() != 3:
        return None
    *earlier, attended, last = steps
    angles_place, angles = rotation.find_angles(call) or (None, None)
    shares = sharing.find(call)
    is_reader = shares is not None and shares.is_reader
    borrowed = attended.args[1:3] if is_reader else ()
    if attended.module is not None or not is_plain(call, *tensors_in(angles), *borrowed):
        return None
    out = leaves.linear(last)
    arguments = _constant_arguments(attended)
    if out is None or arguments is None or not same(last.result, result_of(call)):
        return None

    q, k, v = (each.transpose(1, 2) for each in attended.inputs[:3])
    widths = [each.shape[2:].numel() for each in ((q,) if is_reader else (q, k, v))]
    projections = heads.find(call.inputs[0], earlier, widths, q.shape[3])
    if projections is None or len(projections.linears) > MOST_WEIGHTS or not q.shape[3] == k.shape[3] == v.shape[3]:
        return None
    for candidate in [*(rotation.candidates(angles, q.shape[3]) if angles else ()), None]:
        queries = _source(projections.offers, q, candidate, angles)
        if queries is not None:
            break
    keys = _source(projections.offers, k, candidate, angles)
    values = _source(projections.offers, v, None, None)
    keys_and_values = None if keys is None or values is None else (keys, values)
    gates = _gates(projections.offers, attended.result, last.inputs[0])
    if queries is None or (keys_and_values is None) != is_reader:
        return None
    if gates is None and not same(last.inputs[0], attended.result.flatten(2)):
        return None
    if not projections.are_all_used([each for each in (queries, keys, values, gates) if each is not None]):
        return None

    places: Places = {}
    if candidate is not None and angles_place is not None:
        places["angles"] = angles_place
    if shares is not None:
        places["shared"] = shares.place
    return Attention(
        module=weakref.ref(call.module),
        projections=projections.linears,
        queries=queries,
        keys_and_values=keys_and_values,
        gates=gates,
        rotation=candidate,
        sharing=shares,
        places=places,
        mask=attended.args[3],
        arguments=arguments,
        out=out,
    )


def _source(offers: list[Traced], wanted: Tensor, turn: Rotation | None, angles: Angles | None) -> Heads | None:
    return next((each.heads for each in offers if rotation.gives(turn, angles, each.values, wanted)), None)


def _gates(offers: list[Traced], mixed: Tensor, gated: Tensor) -> Heads | None:
    for each in offers:
        may_gate = each.heads.norm is None and each.values.shape == mixed.shape
        if may_gate and same(gated, mixed.flatten(2) * each.values.flatten(2).sigmoid()):
            return each.heads
    return None


def _constant_arguments(attended: Call) -> dict[str, Any] | None:
    """None if one that attention uses may change from pass to pass."""
    arguments = {}
    for name, value in attended.kwargs.items():
        if type(value) is Parameter or not tensors_in(value):
            arguments[name] = value
        elif name in SCORING_NAMES:
            return None
    return arguments
