"""Checks the arguments of `gated_delta_net`, and builds its call."""

from typing import Any

from torch import Tensor

from .._runtime import checks as check
from . import arguments
from .call import ACTIVATIONS, DeltaNetCall

MOST_HEAD_DIM = 1024  # a program holds whole columns of a head's state
MOST_HISTORY = 32


def delta_net_call(
    q: Any,
    k: Any,
    v: Any,
    z: Any,
    a: Any,
    b: Any,
    conv_weight: Any,
    a_log: Any,
    dt_bias: Any,
    norm_weight: Any,
    conv_cache: Any,
    state_cache: Any,
    state_slots: Any,
    next_slots: Any,
    cu_seqlens: Any,
    conv_bias: Any,
    eps: Any,
    activation: Any,
    gate_activation: Any,
) -> DeltaNetCall:
    queries, keys = _key_heads(q, k, is_packed=cu_seqlens is not None)
    heads, v_dim = _state_cache(state_cache, q)
    channels = 2 * q.shape[-2] * q.shape[-1] + heads * v_dim
    state_slots = check.vector("state_slots", state_slots, q.device, q.shape[0] if cu_seqlens is None else None)
    check.choice("activation", activation, ACTIVATIONS)
    check.choice("gate_activation", gate_activation, ACTIVATIONS)
    out = q.new_empty(len(queries), heads, v_dim)
    return DeltaNetCall(
        queries,
        keys,
        _value_heads("v", v, q, heads, v_dim),
        _value_heads("z", z, q, heads, v_dim),
        _value_heads("a", a, q, heads, None),
        _value_heads("b", b, q, heads, None),
        out,
        _convolution(conv_weight, conv_cache, q, len(state_cache), channels),
        arguments.shaped("conv_bias", conv_bias, q, (channels,), "one for each row of conv_weight"),
        _floats("a_log", a_log, q, heads, "one for each head"),
        _floats("dt_bias", dt_bias, q, heads, "one for each head"),
        _floats("norm_weight", norm_weight, q, v_dim, "v's head dim"),
        arguments.epsilon("eps", eps),
        activation,
        gate_activation,
        conv_cache,
        state_cache,
        state_slots,
        _next_slots(next_slots, q),
        None if cu_seqlens is None else check.running_sum("cu_seqlens", cu_seqlens, q.device, len(state_slots)),
    )


def _key_heads(q: Any, k: Any, is_packed: bool) -> tuple[Tensor, Tensor]:
    """As `[tokens, Hk, 1, Dk]`."""
    check.tensor("q", q, check.FLOATS, dims=(3,) if is_packed else (4,))
    if q.shape[-2] == 0 or not 1 <= q.shape[-1] <= MOST_HEAD_DIM:
        raise ValueError(f"q must have heads, of 1 to {MOST_HEAD_DIM} elements, got shape {list(q.shape)}")
    check.tensor("k", k, (q.dtype,), q.device)
    check.shape("k", k, q.shape, "that of q")
    shape = q.shape[:-2].numel(), q.shape[-2], 1, q.shape[-1]
    return check.unit_stride(q.reshape(shape)), check.unit_stride(k.reshape(shape))


def _value_heads(name: str, x: Any, q: Tensor, heads: int, dim: int | None) -> Tensor:
    """As `[tokens, Hk, H / Hk, dim]`. Without `dim`, it has one number for each head."""
    check.tensor(name, x, (q.dtype,), q.device)
    *tokens, k_heads, _ = q.shape
    last = () if dim is None else (dim,)
    group = heads // k_heads
    if x.shape != (*tokens, k_heads, group, *last):
        check.shape(name, x, (*tokens, heads, *last), "q's tokens and the heads of state_cache, which may be in groups")
    grouped = x.reshape(q.shape[:-2].numel(), k_heads, group, dim or 1)
    return grouped if dim is None else check.unit_stride(grouped)


def _state_cache(cache: Any, q: Tensor) -> tuple[int, int]:
    """Returns the number of value heads, and their size."""
    check.tensor("state_cache", cache, check.FLOATS, q.device, (4,))
    slots, heads, _, v_dim = cache.shape
    check.shape("state_cache", cache, (slots, heads, q.shape[-1], v_dim), "slots, heads, q's head dim, v's head dim")
    if heads == 0 or heads % q.shape[-2] or not 1 <= v_dim <= MOST_HEAD_DIM:
        raise ValueError(
            f"state_cache must have a multiple of q's {q.shape[-2]} heads, and 1 to {MOST_HEAD_DIM} columns, "
            f"got shape {list(cache.shape)}"
        )
    check.writable("state_cache", cache)
    return heads, v_dim


def _convolution(weight: Any, cache: Any, q: Tensor, slots: int, channels: int) -> Tensor:
    """Returns the weight, as a contiguous `[channels, taps]`."""
    check.tensor("conv_weight", weight, check.FLOATS, q.device, (2, 3))
    taps = check.integer("the last dimension of conv_weight", weight.shape[-1], 1, MOST_HISTORY)
    if weight.shape != (channels, 1, taps):
        check.shape("conv_weight", weight, (channels, taps), "a row for each element of q, k and v")
    check.tensor("conv_cache", cache, check.FLOATS, q.device, (3,))
    history = check.integer("the last dimension of conv_cache", cache.shape[2], max(taps - 1, 1), MOST_HISTORY)
    check.shape("conv_cache", cache, (slots, channels, history), "the slots of state_cache, the rows of conv_weight")
    check.writable("conv_cache", cache)
    return weight.reshape(channels, taps).contiguous()


def _floats(name: str, value: Any, q: Tensor, length: int, meaning: str) -> Tensor:
    return check.vector(name, value, q.device, length, meaning, check.FLOATS)


def _next_slots(value: Any, q: Tensor) -> Tensor | None:
    if value is None:
        return None
    check.tensor("next_slots", value, check.INDICES, q.device)
    check.shape("next_slots", value, q.shape[:-2], "one for each token")
    slots: Tensor = value.flatten().contiguous()
    return slots
