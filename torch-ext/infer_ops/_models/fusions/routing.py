"""Recognises and runs a router: a softmax over a linear map. Its last two results are weights and their indices."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import fused
from . import leaves
from .glue import reads_only, same, steps_of
from .leaves import Linear
from .trace import Call, tensors_in

ROUTED_TOKENS = 32


class Router(NamedTuple):
    linear: Linear
    k: int
    renormalize: bool
    norm: fused.Norm | None = None  # its own
    scale: float = 1.0
    expert_scales: Tensor | None = None

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the indices."""
        return fused.top_k_routing(
            logits, self.k, renormalize=self.renormalize, scale=self.scale, expert_scales=self.expert_scales
        )


def router(call: Call) -> Router | None:
    """One that has no modules within it. It is tried in fp32, on weights of our own."""
    weights = leaves.own_weights(call.module)
    if weights is None or call.children or not _routes(call) or not leaves.can_be_tried(call, *weights.values()):
        return None
    names = {weight.dim(): name for name, weight in weights.items()}
    if len(names) != len(weights) or set(names) not in ({2}, {1, 2}):
        return None
    linear = Linear(weights[names[2]], weights[names[1]] if 1 in names else None)
    experts, hidden = linear.weight.shape
    if any(weight.dtype != call.inputs[0].dtype or len(weight) != experts for weight in weights.values()):
        return None

    x = leaves.randn(ROUTED_TOKENS, hidden)
    # With one entry to a row, no sum is rounded, and so no two near logits change places.
    trial = {2: x.new_zeros(experts, hidden)}
    trial[2][range(experts), [expert % hidden for expert in range(experts)]] = leaves.randn(experts) / 4 + 1
    if 1 in names:
        trial[1] = leaves.randn(experts).flip(0)
    result = tensors_in(leaves.run(call, {names[dims]: each for dims, each in trial.items()}, x))
    if len(result) != 3:
        return None
    renormalize = _renormalizes(F.linear(x, trial[2], trial.get(1)), result[1], result[2])
    return None if renormalize is None else Router(linear, result[2].shape[1], renormalize)


def normalizing_router(call: Call) -> Router | None:
    """A norm without weights, a gain and a factor come before its linear map. It then scales each expert's weight."""
    steps = steps_of(call)
    vectors = list(call.stand_ins.values())
    if len(steps) != 2 or len(vectors) != 2 or not _routes(call) or call.clamps:
        return None
    norm = leaves.norm(steps[0])
    linear = leaves.linear(steps[1])
    if norm is None or linear is None or linear.bias is not None or leaves.own_weights(steps[0].module) != {}:
        return None
    gain, expert_scales = vectors  # in the order of their use
    if not same(steps[0].inputs[0], call.inputs[0]) or not reads_only(call, *call.args, gain.real, expert_scales.real):
        return None
    if gain.real.shape != norm.weight.shape or expert_scales.real.shape != linear.weight.shape[:1]:
        return None

    factors = [1.0, *(value for value in vars(call.module).values() if type(value) is float and value > 0)]
    scale = next((each for each in factors if same(steps[1].inputs[0], steps[0].result * gain.noise * each)), None)
    _, weights, indices = call.result
    renormalize = _renormalizes(steps[1].result, weights, indices, expert_scales.noise)
    if scale is None or renormalize is None:
        return None
    return Router(linear, indices.shape[1], renormalize, norm._replace(weight=gain.real), scale, expert_scales.real)


def _routes(call: Call) -> bool:
    takes_tokens = len(call.args) == len(call.inputs) == 1 and not call.kwargs
    return takes_tokens and type(call.result) is tuple and len(tensors_in(call.result)) == len(call.result) == 3


def _renormalizes(logits: Tensor, weights: Tensor, indices: Tensor, expert_scales: Tensor | None = None) -> bool | None:
    """None unless these are the likeliest experts, with their probabilities or their shares of those."""
    if indices.dtype != torch.int64 or indices.dim() != 2 or weights.shape != indices.shape or logits.dim() != 2:
        return None
    if len(indices) != len(logits) or not 1 <= indices.shape[1] <= logits.shape[1]:
        return None
    probabilities = logits.float().softmax(-1)
    chosen = probabilities.gather(1, indices)
    if not torch.equal(chosen.sort(descending=True).values, probabilities.topk(indices.shape[1]).values):
        return None
    scales = 1 if expert_scales is None else expert_scales[indices]
    if leaves.is_close(weights, chosen * scales):
        return False
    return True if leaves.is_close(weights, chosen / chosen.sum(-1, keepdim=True) * scales) else None
