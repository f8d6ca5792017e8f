"""The rest of a decoder layer, around attention: norms, rotary embedding, activations, products and experts.
Also Gated DeltaNet, which takes attention's place in some layers.

Each function does in one or two kernels what takes PyTorch several. All take fp16, bf16 or fp32, and compute in fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._fused import arguments
from ._fused.arguments import Norm
from ._fused.call import ACTIVATIONS, ActivationCall, ExpertsCall, NormCall, RoutingCall
from ._fused.delta_net_arguments import delta_net_call
from ._fused.op import ACTIVATION, DELTA_NET, EXPERTS, LINEAR, RMS_NORM, ROPE, ROUTE
from ._runtime import checks as check
from ._runtime.gradients import refuse_gradients

__all__ = [
    "Norm",
    "activation",
    "add_rms_norm",
    "experts",
    "gated_activation",
    "gated_delta_net",
    "gated_linear",
    "linear",
    "linears",
    "rms_norm",
    "rope",
    "rope_and_write_kv",
    "top_k_routing",
]


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last dimension, in x's dtype.

    Args:
        x: `[..., width]`.
        weight: `[width]`, of any float dtype.
        eps: is added to the mean square.
        zero_centered: multiply by `1 + weight`, as Gemma does.
        residual: like `x`. It is added after the norm; `add_rms_norm` adds before it.
        scale: `[1]`, of any float dtype. It multiplies the result, residual included.
    """
    rows = arguments.features("x", x)
    norm = arguments.norm_from("", weight, eps, zero_centered, x)
    out = rows.new_empty(rows.shape)
    scale = arguments.shaped("scale", scale, x, (1,), "one element")
    RMS_NORM(NormCall(rows, out, norm, residual=arguments.residual(residual, x, x.shape[-1]), scale=scale))
    return out.view(x.shape)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm` of `x + residual`, and that sum. Neither input is changed."""
    rows = arguments.features("x", x)
    check.tensor("residual", residual, (x.dtype,))
    norm = arguments.norm_from("", weight, eps, zero_centered, x)
    out = rows.new_empty(rows.shape)
    total = rows.new_empty(rows.shape)
    RMS_NORM(NormCall(rows, out, norm, arguments.residual(residual, x, x.shape[-1]), total))
    return out.view(x.shape), total.view(x.shape)


def activation(x: Tensor, activation: str = "silu") -> Tensor:
    """Applies "silu", "gelu", "gelu_tanh" (GELU's tanh approximation), "quick_gelu" or "sigmoid" to each element."""
    check.tensor("x", x, check.FLOATS)
    check.choice("activation", activation, ACTIVATIONS)
    row = x.contiguous().view(1, x.numel())
    out = row.new_empty(row.shape)
    ACTIVATION(ActivationCall(row, None, out, activation))
    return out.view(x.shape)


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`. The two are `[..., width]`, and may be the halves of one tensor."""
    rows = arguments.features("gate", gate)
    check.tensor("up", up, (gate.dtype,), gate.device)
    check.shape("up", up, gate.shape, "that of gate")
    check.choice("activation", activation, ACTIVATIONS)
    out = rows.new_empty(rows.shape)
    ACTIVATION(ActivationCall(rows, arguments.features("up", up), out, activation))
    return out.view(gate.shape)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotary position embedding. Returns the rotated queries and keys, contiguous.

    Args:
        q: `[T, H, D]` or `[B, T, H, D]`.
        k: the same with `Hkv` heads.
        cos: of each token's angles: `[T, W]`, `[1, T, W]` or `[B, T, W]`, of any float dtype. `W` is half of
            `rotary_dim`, for an angle to each pair, or `rotary_dim`, for one to each element as in transformers.
        sin: like `cos`.
        interleaved: pair neighbouring elements, as GPT-J does. Otherwise the first half pairs with the second.
        rotary_dim: only this many leading elements of each head are rotated. By default, all.
        q_norm: is applied to each query head before the rotation. Its weight is `[D]`.
        k_norm: the same for the keys.
    """
    call = arguments.rope_call(q, k, cos, sin, interleaved, rotary_dim, q_norm, k_norm)
    ROPE(call)
    return call.q_out.view(q.shape), call.k_out.view(k.shape)


def rope_and_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`rope`, then `write_kv` of the rotated keys and of `v`, which has k's shape. Returns what `rope` does."""
    call = arguments.rope_call(q, k, cos, sin, interleaved, rotary_dim, q_norm, k_norm)
    call.write = arguments.cache_write(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    with torch.no_grad():  # or the op would copy both caches whole, to tie them to its inputs
        ROPE(call)
    refuse_gradients([call.q_out, call.k_out], [q, k, cos, sin, call.q_norm.weight, call.k_norm.weight])
    return call.q_out.view(q.shape), call.k_out.view(k.shape)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`norm(x) @ weight.T + bias + residual`. Few rows take our kernel, and many take PyTorch's product.

    Args:
        x: `[..., inputs]`.
        weight: `[outputs, inputs]`, as `nn.Linear` keeps it, in x's dtype.
        bias: `[outputs]`.
        norm: is applied to `x` first.
        residual: `[..., outputs]`.
        gate: `[..., 1]`. Its sigmoid multiplies a row's result before the residual is added, as for a shared expert.
    """
    rows = arguments.features("x", x)
    projection = arguments.projection("weight", weight, "bias", bias, x)
    call = arguments.linear_call(rows, [projection], weight.shape[0], norm)
    call.residual = arguments.residual(residual, x, weight.shape[0])
    call.gate = arguments.row_gate(gate, x)
    LINEAR(call)
    return call.out.view(*x.shape[:-1], weight.shape[0])


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None, *, norm: Norm | None = None
) -> tuple[Tensor, ...]:
    """`linear` with each of up to four weights, such as those of the queries, keys and values, in one launch.

    The results are slices of one tensor, in which they stand side by side.
    """
    rows = arguments.features("x", x)
    projections = arguments.projections(weights, biases, x)
    widths = [weight.shape[0] for weight in weights]
    call = arguments.linear_call(rows, projections, sum(widths), norm)
    LINEAR(call)
    return tuple(call.out.view(*x.shape[:-1], sum(widths)).split_with_sizes(widths, dim=-1))


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str = "silu",
    norm: Norm | None = None,
) -> Tensor:
    """The first half of a gated MLP: `gated_activation` of two `linear`s of `norm(x)`, whose weights have one shape."""
    rows = arguments.features("x", x)
    gate = arguments.projection("gate_weight", gate_weight, "gate_bias", gate_bias, x)
    up = arguments.projection("up_weight", up_weight, "up_bias", up_bias, x)
    check.shape("up_weight", up_weight, gate_weight.shape, "that of gate_weight")
    check.choice("activation", activation, ACTIVATIONS)
    call = arguments.linear_call(rows, [gate, up], gate_weight.shape[0], norm, activation)
    LINEAR(call)
    return call.out.view(*x.shape[:-1], gate_weight.shape[0])


def top_k_routing(
    logits: Tensor, k: int, *, renormalize: bool = True, scale: float = 1.0, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Chooses each token's `k` likeliest experts. Returns their fp32 weights and int64 indices, as `[..., k]`.

    Args:
        logits: `[..., experts]`. Their softmax gives the weights.
        k: the likeliest comes first, and of two that are equal, the one with the lower index.
        renormalize: scale a token's `k` weights so that they add up to 1.
        scale: multiplies the logits. It must be positive.
        expert_scales: `[experts]`, of any float dtype. Each multiplies its expert's weight, last of all.
    """
    rows = arguments.features("logits", logits).contiguous()
    k = check.integer("k", k, 1, rows.shape[1])
    weights = rows.new_empty((rows.shape[0], k), dtype=torch.float32)
    indices = rows.new_empty((rows.shape[0], k), dtype=torch.int64)
    scale = check.number("scale", scale, positive=True)
    expert_scales = arguments.shaped("expert_scales", expert_scales, rows, rows.shape[1:], "one for each expert")
    ROUTE(RoutingCall(rows, weights, indices, check.flag("renormalize", renormalize), scale, expert_scales))
    return weights.view(*logits.shape[:-1], k), indices.view(*logits.shape[:-1], k)


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    indices: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    norm: Norm | None = None,
    residual: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs. It reads no other expert, and does not sync.

    Args:
        x: `[..., hidden]`.
        gate_up: `[experts, 2 * inner, hidden]`: each expert's gate weight above its up weight, as in transformers.
        down: `[experts, hidden, inner]`. Either is copied unless it, or its transpose `.mT`, is contiguous.
        indices: `[..., k]`, each token's experts. One that is negative or past the last adds nothing.
        weights: `[..., k]`, of any float dtype.
        activation: as for `activation`.
        norm: is applied to `x` first.
        residual: like `x`, and is added to the result.
        gate_up_bias: `[experts, 2 * inner]`, of any float dtype.
        down_bias: `[experts, hidden]`.
        interleaved: the rows of `gate_up` alternate between gates and ups.
        limit: gates are lowered to at most this, and ups are clamped to plus or minus this.
        up_offset: is then added to the ups. gpt-oss has 1, a limit of 7 and "quick_gelu".
    """
    rows = arguments.features("x", x).contiguous()
    tokens, hidden = rows.shape
    check.tensor("down", down, (x.dtype,), x.device, (3,))
    count, _, inner = down.shape
    check.shape("down", down, (count, hidden, inner), "experts, x's last dimension, inner")
    if down.numel() == 0:
        raise ValueError(f"down must not be empty, got shape {list(down.shape)}")
    check.tensor("gate_up", gate_up, (x.dtype,), x.device)
    check.shape("gate_up", gate_up, (count, 2 * inner, hidden), "experts, twice down's inner, x's last dimension")
    check.tensor("indices", indices, check.INDICES, x.device, (x.dim(),))
    k = check.integer("the last dimension of indices", indices.shape[-1], 1)
    check.shape("indices", indices, (*x.shape[:-1], k), "k for each token")
    check.tensor("weights", weights, check.FLOATS, x.device)
    check.shape("weights", weights, indices.shape, "that of indices")
    check.choice("activation", activation, ACTIVATIONS)
    call = ExpertsCall(
        rows,
        rows.new_empty(rows.shape),
        arguments.expert_weights(gate_up),
        arguments.expert_weights(down),
        indices.reshape(tokens, k).contiguous(),
        weights.reshape(tokens, k).contiguous(),
        activation,
        arguments.normalization("norm", norm, x),
        arguments.residual(residual, x, hidden),
        arguments.shaped("gate_up_bias", gate_up_bias, x, (count, 2 * inner), "one for each row of gate_up"),
        arguments.shaped("down_bias", down_bias, x, (count, hidden), "one for each row of down"),
        check.flag("interleaved", interleaved),
        0.0 if limit is None else check.number("limit", limit, positive=True),
        check.number("up_offset", up_offset),
    )
    EXPERTS(call)
    return call.out.view(x.shape)


def gated_delta_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_cache: Tensor,
    state_cache: Tensor,
    state_slots: Tensor,
    *,
    next_slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    conv_bias: Tensor | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    gate_activation: str = "silu",
) -> Tensor:
    """A Gated DeltaNet block between its input and output projections, on states that it updates in place.

    `q`, `k` and `v` pass through a causal convolution and `activation`. Queries and keys are scaled to length 1, and
    queries then by `Dk ** -0.5`. For each token in turn, a head's state `S` is multiplied by
    `exp(-exp(a_log) * softplus(a + dt_bias))`, and gains the outer product of `k` and `sigmoid(b) * (v - k @ S)`.
    Returns `rms_norm(q @ S) * gate_activation(z)`, as `[B, T, H, Dv]`.

    Args:
        q: `[B, T, Hk, Dk]`. With `cu_seqlens`, this and the other tensors of tokens have `[T]` for `[B, T]`.
        k: like `q`.
        v: `[B, T, H, Dv]`, or `[B, T, Hk, H / Hk, Dv]`. Neighbouring heads share a key head.
        z: in either form of `v`.
        a: in either form of `v`, without `Dv`.
        b: like `a`.
        conv_weight: `[channels, taps]` or `[channels, 1, taps]`: the elements of `q`, then `k`, then `v`.
        a_log: `[H]`. Weights and states may have any float dtype.
        dt_bias: `[H]`.
        norm_weight: `[Dv]`.
        conv_cache: `[slots, channels, W]`: the convolution's last `W` inputs, newest last. `W` is `taps - 1` or more.
        state_cache: `[slots, H, Dk, Dv]`. A new sequence starts from zeros in both caches.
        state_slots: `[B]`: where each row's states are. A row with a negative slot touches none, and returns zeros.
        next_slots: `[B, T]`: where to keep the states after each token, or negative for nowhere. By default, the last
            token's replace those that were read. No row may write a slot that another reads or writes.
        cu_seqlens: `[B + 1]`, the bounds of packed rows. Tokens outside them return zeros.
        conv_bias: `[channels]`.
        eps: of the norm.
        activation: as for `activation`.
        gate_activation: likewise.
    """
    tokens = q, k, v, z, a, b
    weights = conv_weight, a_log, dt_bias, norm_weight
    states = conv_cache, state_cache, state_slots, next_slots, cu_seqlens
    call = delta_net_call(*tokens, *weights, *states, conv_bias, eps, activation, gate_activation)
    with torch.no_grad():  # or the op would copy both caches whole, to tie them to its inputs
        DELTA_NET(call)
    refuse_gradients([call.out], [*tokens, *weights, conv_bias])
    return call.out.view(*q.shape[:-2], *call.out.shape[1:])
