"""The fused ops in plain PyTorch. The twin of the products is `unfused.linear`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kv import eager as kv
from .._kv.call import WriteCall
from .call import ActivationCall, DeltaNetCall, ExpertsCall, Normalization, NormCall, RopeCall, RoutingCall
from .kernels.specs import L2_EPS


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
    if activation == "sigmoid":
        return torch.sigmoid(x)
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
    if call.scale is not None:
        result *= call.scale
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
    if call.interleaved:
        first = slice(0, call.rotary_dim, 2)
        second = slice(1, call.rotary_dim, 2)
    else:
        first = slice(0, half)
        second = slice(half, call.rotary_dim)
    first_angles = first
    second_angles = second
    if call.cos.shape[-1] == half:
        first_angles = second_angles = slice(None)

    cos = call.cos.float()
    sin = call.sin.float()
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos[..., first_angles] - x[..., second] * sin[..., first_angles]
    rotated[..., second] = x[..., second] * cos[..., second_angles] + x[..., first] * sin[..., second_angles]
    return rotated


def route(call: RoutingCall) -> None:
    probabilities = (call.logits.float() * call.scale).softmax(-1)
    ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
    k = call.indices.shape[1]
    weights = ranked[:, :k]
    if call.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if call.expert_scales is not None:
        weights = weights * call.expert_scales[order[:, :k]]
    call.weights.copy_(weights)
    call.indices.copy_(order[:, :k])


def experts(call: ExpertsCall) -> None:
    x = normalize(call.x, call.norm).to(call.x.dtype)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in call.indices.unique().tolist():
        if not 0 <= expert < len(call.down):
            continue
        tokens, choices = torch.where(call.indices == expert)
        both = _product(x[tokens], call.gate_up[expert]).float()
        if call.gate_up_bias is not None:
            both += call.gate_up_bias[expert]
        result = _product(_gated(both, call).to(x.dtype), call.down[expert]).float()
        if call.down_bias is not None:
            result += call.down_bias[expert]
        total.index_add_(0, tokens, result * call.weights[tokens, choices, None])
    if call.residual is not None:
        total += call.residual
    call.out.copy_(total)


def _gated(both: Tensor, call: ExpertsCall) -> Tensor:
    gate, up = both.unflatten(-1, (-1, 2)).unbind(-1) if call.interleaved else both.chunk(2, dim=-1)
    if call.limit:
        gate = gate.clamp_max(call.limit)
        up = up.clamp(-call.limit, call.limit)
    return activate(gate, call.activation) * (up + call.up_offset)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """With `out`, so that autocast leaves it alone, as it does the kernels."""
    return torch.mm(x, weight.t(), out=x.new_empty(x.shape[0], weight.shape[0]))


def delta_net(call: DeltaNetCall) -> None:
    tokens = len(call.q)
    rows = len(call.state_slots)
    bounds = [tokens * row // max(rows, 1) for row in range(rows + 1)]
    if call.cu_seqlens is not None:
        bounds = call.cu_seqlens.clamp(0, tokens).tolist()
    call.out.zero_()
    for row, slot in enumerate(call.state_slots.tolist()):
        if 0 <= slot < len(call.state_cache) and bounds[row] < bounds[row + 1]:
            _delta_net_row(call, slice(bounds[row], bounds[row + 1]), slot)


def _delta_net_row(call: DeltaNetCall, span: slice, slot: int) -> None:
    count = span.stop - span.start
    history = call.conv_cache.shape[2]
    new_inputs = torch.cat([each[span].flatten(1) for each in (call.q, call.k, call.v)], dim=1)
    inputs = torch.cat([call.conv_cache[slot].float(), new_inputs.T.float()], dim=1)
    q, k, v = _convolved(call, inputs, count)
    rates = call.a_log.float().exp() * F.softplus(call.a[span].flatten(1).float() + call.dt_bias)
    decays = torch.exp(-rates)[..., None, None]
    strengths = call.b[span].flatten(1).float().sigmoid()[..., None]
    targets = [-1] * (count - 1) + [slot] if call.next_slots is None else call.next_slots[span].tolist()

    state = call.state_cache[slot].float()
    mixed = torch.empty_like(v)
    for step, target in enumerate(targets):
        state = state * decays[step]
        change = (v[step] - (state * k[step, :, :, None]).sum(1)) * strengths[step]
        state = state + k[step, :, :, None] * change[:, None]
        mixed[step] = (state * q[step, :, :, None]).sum(1)
        if 0 <= target < len(call.state_cache):
            call.state_cache[target] = state
            call.conv_cache[target] = inputs[:, step + 1 : step + 1 + history]
    gates = activate(call.z[span].flatten(1, 2), call.gate_activation)
    call.out[span] = normalize(mixed, Normalization(call.norm_weight, call.eps)) * gates


def _convolved(call: DeltaNetCall, inputs: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of the last `count` of `inputs [channels, tokens]`, as `[count, H, dim]`."""
    _, k_heads, group, v_dim = call.v.shape
    k_dim = call.q.shape[3]
    windows = inputs.unfold(1, call.conv_weight.shape[1], 1)[:, -count:]
    total = (windows * call.conv_weight[:, None]).sum(2).T
    if call.conv_bias is not None:
        total = total + call.conv_bias
    q_and_k, v = activate(total, call.activation).tensor_split([2 * k_heads * k_dim], dim=1)
    q_and_k = q_and_k.unflatten(1, (2, k_heads, k_dim))
    q_and_k = q_and_k * torch.rsqrt(q_and_k.square().sum(-1, keepdim=True) + L2_EPS)
    q, k = q_and_k.repeat_interleave(group, dim=2).unbind(1)
    return q * k_dim**-0.5, k, v.unflatten(1, (-1, v_dim))
