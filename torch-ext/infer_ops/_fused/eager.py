"""The fused ops in plain PyTorch. The twin of the products is `unfused.linear`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kv import eager as kv
from .._kv.call import WriteCall
from .call import ActivationCall, ExpertsCall, Normalization, NormCall, RopeCall, RoutingCall


def normalize(x: Tensor, norm: Normalization) -> Tensor:
    """In fp32."""
    x = x.float()
    if norm.weight is None:
        return x
    gain = norm.weight.float()
    if norm.zero_centered:
        gain = gain + 1
    mean_square = x.square().mean(-1, keepdim=True)
    return x * torch.rsqrt(mean_square + norm.eps) * gain


def activate(x: Tensor, activation: str) -> Tensor:
    """In fp32."""
    x = x.float()
    if activation == "silu":
        return F.silu(x)
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def rms_norm(call: NormCall) -> None:
    x = call.x
    if call.addend is not None and call.total is not None:
        x = call.total.copy_(x + call.addend)
    result = normalize(x, call.norm)
    if call.residual is not None:
        result += call.residual
    call.out.copy_(result)


def activation(call: ActivationCall) -> None:
    result = activate(call.x, call.activation)
    if call.up is not None:
        result *= call.up
    call.out.copy_(result)


def rope(call: RopeCall) -> None:
    call.q_out.copy_(_rotate(normalize(call.q, call.q_norm), call))
    call.k_out.copy_(_rotate(normalize(call.k, call.k_norm), call))
    write = call.write
    if write.k_cache is not None and write.slots is not None:
        caches = write.k_cache, write.v_cache
        kv.write(WriteCall(call.k_out, write.v, *caches, write.slots, write.k_factor, write.v_factor, None, None))


def _rotate(x: Tensor, call: RopeCall) -> Tensor:
    half = call.rotary_dim // 2
    first, second = slice(0, half), slice(half, call.rotary_dim)
    if call.interleaved:
        first, second = slice(0, call.rotary_dim, 2), slice(1, call.rotary_dim, 2)
    first_angles, second_angles = first, second
    if call.cos.shape[-1] == half:
        first_angles = second_angles = slice(None)

    cos = call.cos.float()
    sin = call.sin.float()
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos[..., first_angles] - x[..., second] * sin[..., first_angles]
    rotated[..., second] = x[..., second] * cos[..., second_angles] + x[..., first] * sin[..., second_angles]
    return rotated


def route(call: RoutingCall) -> None:
    probabilities = call.logits.float().softmax(-1)
    ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
    k = call.indices.shape[1]
    weights = ranked[:, :k]
    if call.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    call.weights.copy_(weights)
    call.indices.copy_(order[:, :k])


def experts(call: ExpertsCall) -> None:
    x = normalize(call.x, call.norm).to(call.x.dtype)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in call.indices.unique().tolist():
        if not 0 <= expert < len(call.down):
            continue
        tokens, choices = torch.where(call.indices == expert)
        gate, up = _product(x[tokens], call.gate_up[expert]).chunk(2, dim=-1)
        inner = (activate(gate, call.activation) * up).to(x.dtype)
        result = _product(inner, call.down[expert]).float()
        total.index_add_(0, tokens, result * call.weights[tokens, choices, None])
    if call.residual is not None:
        total += call.residual
    call.out.copy_(total)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """With `out`, so that autocast leaves it alone, as it does the kernels."""
    return torch.mm(x, weight.t(), out=x.new_empty(x.shape[0], weight.shape[0]))
