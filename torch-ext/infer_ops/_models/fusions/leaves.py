"""Recognises the innermost modules: linear maps, norms and activations.

All but the first are run on the CPU in fp32 with weights of our own, so that small differences show.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Module

from ... import fused
from ..._fused import eager
from ..._fused.arguments import MOST_NORM_WIDTH
from ..._fused.call import ACTIVATIONS, Normalization
from ..._runtime.checks import FLOATS
from .glue import form_of, reads_only
from .trace import Call, tensors_in

TOLERANCE = 2e-5


class Linear(NamedTuple):
    """A linear map, or some of its outputs. It keeps no view, which would pin a weight's memory after `model.to`."""

    whole_weight: Tensor
    whole_bias: Tensor | None
    outputs: slice | None = None

    @property
    def weight(self) -> Tensor:
        return self.whole_weight if self.outputs is None else self.whole_weight[self.outputs]

    @property
    def bias(self) -> Tensor | None:
        return self.whole_bias if self.outputs is None or self.whole_bias is None else self.whole_bias[self.outputs]

    def split(self, widths: list[int]) -> list["Linear"]:
        """Into consecutive outputs."""
        bounds = itertools.accumulate(widths, initial=0)
        return [self._replace(outputs=slice(start, end)) for start, end in itertools.pairwise(bounds)]


class GatedNorm(NamedTuple):
    weight: Tensor
    eps: float
    activation: str


def project(x: Tensor, linears: list[Linear], norm: fused.Norm | None) -> tuple[Tensor, ...]:
    return fused.linears(x, [each.weight for each in linears], [each.bias for each in linears], norm=norm)


def normalized(
    x: Tensor, norm: fused.Norm | None, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    if norm is None:
        return x
    return fused.rms_norm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered, residual=residual, scale=scale)


def own_weights(module: Module | None) -> dict[str, Tensor] | None:
    """None if it has buffers, or a weight that is quantised or otherwise no plain float tensor."""
    if module is None or list(module.buffers(recurse=False)):
        return None
    weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    if any(type(weight) is not nn.Parameter or weight.dtype not in FLOATS for weight in weights.values()):
        return None
    return weights


def linear(call: Call) -> Linear | None:
    weights = own_weights(call.module)
    if weights is None or type(call.module).forward is not nn.Linear.forward or not _maps_one_tensor(call):  # type: ignore[union-attr]
        return None
    if "weight" not in weights or call.children or weights["weight"].dtype != call.inputs[0].dtype:
        return None
    found = Linear(weights["weight"], weights.get("bias"))
    # `nn.Linear.forward` itself may have been patched, so the trace must show one product and nothing else.
    operands = tensors_in([call.args[0], found.weight, found.bias])
    if call.functions != {"linear"} or list(map(id, call.reads)) != list(map(id, operands)):
        return None
    return found if found.bias is None or found.bias.shape == found.weight.shape[:1] else None


def norm(call: Call) -> fused.Norm | None:
    """One that has no weight gets ones."""
    weights = own_weights(call.module)
    if weights is None or len(weights) > 1 or call.children or not _maps_one_tensor(call):
        return None
    traced = call.inputs[0]
    epsilons = _epsilons(call)
    if not epsilons or not can_be_tried(call, *weights.values()) or not traced.dim():
        return None
    width = traced.shape[-1]
    if width > MOST_NORM_WIDTH or any(weight.shape != (width,) for weight in weights.values()):
        return None

    # The smallest rows show the epsilon. The input keeps its rank, since a norm may be over another dimension.
    x = _rows_of_rising_size(width, smallest_power=-5)
    x = x.view(*[1] * (traced.dim() - 2), *x.shape)
    gain = randn(width).flip(0) if weights else x.new_ones(width)
    result = run(call, dict.fromkeys(weights, gain), x)
    for eps, zero_centered in itertools.product(epsilons, (False, True)):
        if is_close(result, eager.normalize(x, Normalization(gain, eps, zero_centered))):
            return fused.Norm(weights.popitem()[1] if weights else traced.new_ones(width), eps, zero_centered)
    return None


def gated_norm(call: Call) -> GatedNorm | None:
    """The norm of its first argument, times an activation of its second."""
    weights = own_weights(call.module)
    if weights is None or len(weights) != 1 or call.children or form_of(call) != (0, None):
        return None
    name, weight = weights.popitem()
    if len(call.args) != 2 or len(call.inputs) != 2 or call.kwargs or not can_be_tried(call, weight):
        return None
    if any(each.dim() < 2 or each.shape[-1:] != weight.shape for each in call.inputs):
        return None

    x = _rows_of_rising_size(len(weight), smallest_power=-5)
    gates = 2 * randn(*x.shape).flip(0)
    gain = randn(len(weight)).flip(0)
    result = run(call, {name: gain}, x, gates)
    for eps, name in itertools.product(_epsilons(call), ACTIVATIONS):
        if is_close(result, eager.normalize(x, Normalization(gain, eps)) * eager.activate(gates, name)):
            return GatedNorm(weight, eps, name)
    return None


def activation(call: Call) -> str | None:
    if own_weights(call.module) != {} or call.children or not _maps_one_tensor(call) or not can_be_tried(call):
        return None
    x = _rows_of_rising_size(64, smallest_power=-1)
    result = run(call, {}, x)
    return next((name for name in ACTIVATIONS if is_close(result, eager.activate(x, name))), None)


def all_of(recognise: Callable[[Call], Any], calls: list[Call]) -> list[Any] | None:
    found = [recognise(call) for call in calls]
    return None if any(each is None for each in found) else found


def take(recognise: Callable[[Call], Any], calls: list[Call]) -> tuple[Call | None, Any]:
    """Removes the first call that is recognised. Returns it, and what it was recognised as."""
    for call in calls:
        found = recognise(call)
        if found is not None:
            calls.remove(call)
            return call, found
    return None, None


def _epsilons(call: Call) -> list[float]:
    return [value for value in vars(call.module).values() if type(value) is float and 0 <= value < 1]


def _maps_one_tensor(call: Call) -> bool:
    form = form_of(call)
    is_one_to_one = form is not None and form.nones is None and len(call.args) == 1 and not call.kwargs
    return is_one_to_one and call.inputs[0].dtype in FLOATS


def can_be_tried(call: Call, *weights: Tensor) -> bool:
    """Whether a trial shows all that it does: it has no clamp, and reads only its arguments and these weights."""
    return not call.clamps and reads_only(call, *call.args, *weights)


def run(call: Call, weights: dict[str, Tensor], *inputs: Tensor) -> Any:
    """None if the module does not take these."""
    assert call.module is not None
    try:
        return torch.func.functional_call(call.module, weights, tuple(each.clone() for each in inputs))
    except Exception:
        return None


def randn(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _rows_of_rising_size(width: int, smallest_power: int) -> Tensor:
    """From about 10 to that power, to about 100."""
    sizes = torch.logspace(smallest_power, 2, 8, dtype=torch.float32, device="cpu")
    return randn(8, width) * sizes[:, None]


def is_close(result: Any, expected: Tensor) -> bool:
    """Row by row, since rows differ in scale."""
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        return False
    return bool(((result - expected).abs() <= TOLERANCE * expected.abs().amax(-1, keepdim=True)).all())
