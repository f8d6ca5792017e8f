"""Recognises the innermost modules: linear maps, norms, activations and routers.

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
ROUTED_TOKENS = 32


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


class Router(NamedTuple):
    weight: Tensor
    k: int
    renormalize: bool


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
    found = _only_weight(call, dims=1)
    if found is None or not _maps_one_tensor(call):
        return None
    name, weight = found
    if call.inputs[0].shape[-1:] != weight.shape or len(weight) > MOST_NORM_WIDTH:
        return None

    # The smallest rows show the epsilon. The input keeps its rank, since a norm may be over another dimension.
    x = _rows_of_rising_size(len(weight), smallest_power=-5)
    x = x.view(*[1] * (call.inputs[0].dim() - 2), *x.shape)
    gain = _randn(len(weight)).flip(0)
    result = _run(call, {name: gain}, x)
    for eps in (value for value in vars(call.module).values() if type(value) is float and 0 <= value < 1):
        for zero_centered in False, True:
            if _is_close(result, eager.normalize(x, Normalization(gain, eps, zero_centered))):
                return fused.Norm(weight, eps, zero_centered)
    return None


def activation(call: Call) -> str | None:
    if own_weights(call.module) != {} or call.children or not _maps_one_tensor(call) or not _can_be_tried(call):
        return None
    x = _rows_of_rising_size(64, smallest_power=-1)
    result = _run(call, {}, x)
    return next((name for name in ACTIVATIONS if _is_close(result, eager.activate(x, name))), None)


def router(call: Call) -> Router | None:
    """A softmax over a linear map, of which it returns the logits, then the largest weights, then their indices."""
    found = _only_weight(call, dims=2)
    if found is None or len(call.args) != 1 or call.kwargs or type(call.result) is not tuple or len(call.result) != 3:
        return None
    name, weight = found
    experts, hidden = weight.shape
    x = _randn(ROUTED_TOKENS, hidden)
    # With one entry to a row, no sum is rounded, and so no two near logits change places.
    trial_weight = x.new_zeros(experts, hidden)
    trial_weight[range(experts), [expert % hidden for expert in range(experts)]] = _randn(experts) / 4 + 1
    result = tensors_in(_run(call, {name: trial_weight}, x))
    if len(result) != 3 or result[2].dim() != 2 or not 1 <= result[2].shape[1] <= experts:
        return None

    _, weights, indices = result
    if indices.dtype != torch.int64 or weights.shape != indices.shape or weight.dtype != call.inputs[0].dtype:
        return None
    weights, order = weights.sort(descending=True)
    k = indices.shape[1]
    largest, expected_indices = (x @ trial_weight.T).softmax(-1).topk(k)
    if not torch.equal(indices.gather(1, order), expected_indices):
        return None
    if _is_close(weights, largest):
        return Router(weight, k, renormalize=False)
    if _is_close(weights, largest / largest.sum(-1, keepdim=True)):
        return Router(weight, k, renormalize=True)
    return None


def all_of(recognise: Callable[[Call], Any], calls: list[Call]) -> list[Any] | None:
    found = [recognise(call) for call in calls]
    return None if any(each is None for each in found) else found


def _maps_one_tensor(call: Call) -> bool:
    form = form_of(call)
    is_one_to_one = form is not None and form.nones is None and len(call.args) == 1 and not call.kwargs
    return is_one_to_one and call.inputs[0].dtype in FLOATS


def _only_weight(call: Call, dims: int) -> tuple[str, Tensor] | None:
    weights = own_weights(call.module)
    if weights is None or len(weights) != 1 or call.children:
        return None
    name, weight = weights.popitem()
    if weight.dim() != dims or not _can_be_tried(call, weight):
        return None
    return name, weight


def _can_be_tried(call: Call, *weights: Tensor) -> bool:
    """Whether a trial shows all that it does: it has no clamp, and reads only its arguments and these weights."""
    return not call.clamps and reads_only(call, *call.args, *weights)


def _run(call: Call, weights: dict[str, Tensor], x: Tensor) -> Any:
    """None if the module does not take these."""
    assert call.module is not None
    try:
        return torch.func.functional_call(call.module, weights, (x.clone(),))
    except Exception:
        return None


def _randn(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _rows_of_rising_size(width: int, smallest_power: int) -> Tensor:
    """From about 10 to that power, to about 100."""
    sizes = torch.logspace(smallest_power, 2, 8, dtype=torch.float32, device="cpu")
    return _randn(8, width) * sizes[:, None]


def _is_close(result: Any, expected: Tensor) -> bool:
    """Row by row, since rows differ in scale."""
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        return False
    return bool(((result - expected).abs() <= TOLERANCE * expected.abs().amax(-1, keepdim=True)).all())
