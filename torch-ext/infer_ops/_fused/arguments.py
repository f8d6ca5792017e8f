"""Checks the arguments of the fused ops, and builds their calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._kv.call import check_pair
from .._runtime import checks as check
from .call import NOT_GATED, CacheWrite, LinearCall, Normalization, Projection, RopeCall

MOST_WEIGHTS = 4
MOST_NORM_WIDTH = 65_536  # a program holds a whole row


class Norm(NamedTuple):
    """An RMSNorm that another op applies to its input. The fields are arguments of `rms_norm`."""

    weight: Tensor
    eps: float = 1e-6
    zero_centered: bool = False


def features(name: str, x: Any) -> Tensor:
    """`[..., width]`, as `[rows, width]` with a last stride of 1."""
    check.tensor(name, x, check.FLOATS)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got none")
    return check.unit_stride(x.reshape(x.shape[:-1].numel(), x.shape[-1]))


def residual(value: Any, x: Tensor, width: int) -> Tensor | None:
    """As a contiguous `[rows, width]`, for a result with the rows of `x`."""
    if value is None:
        return None
    check.tensor("residual", value, (x.dtype,), x.device)
    check.shape("residual", value, (*x.shape[:-1], width), "that of the result")
    return value.reshape(x.shape[:-1].numel(), width).contiguous()


def row_gate(value: Any, x: Tensor) -> Tensor | None:
    """As `[rows, 1]`."""
    if value is None:
        return None
    check.tensor("gate", value, (x.dtype,), x.device)
    check.shape("gate", value, (*x.shape[:-1], 1), "one for each row")
    return value.reshape(x.shape[:-1].numel(), 1)


def shaped(name: str, value: Any, x: Tensor, shape: tuple[int, ...], meaning: str) -> Tensor | None:
    """An optional tensor of any float dtype, as a contiguous one."""
    if value is None:
        return None
    check.tensor(name, value, check.FLOATS, x.device)
    check.shape(name, value, shape, meaning)
    return value.contiguous()


def expert_weights(weight: Tensor) -> Tensor:
    """Copied unless it or its transpose is contiguous."""
    return weight if weight.mT.is_contiguous() else weight.contiguous()


def normalization(name: str, norm: Any, x: Tensor) -> Normalization:
    if norm is None:
        return Normalization()
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} must be a fused.Norm or None, got {type(norm).__name__}")
    return norm_from(f"{name}.", norm.weight, norm.eps, norm.zero_centered, x)


def norm_from(prefix: str, weight: Any, eps: Any, zero_centered: Any, x: Tensor) -> Normalization:
    check.tensor(f"{prefix}weight", weight, check.FLOATS, x.device)
    check.shape(f"{prefix}weight", weight, x.shape[-1:], "the last dimension of what it normalises")
    if x.shape[-1] > MOST_NORM_WIDTH:
        raise ValueError(f"{prefix}weight may have at most {MOST_NORM_WIDTH} entries, got {x.shape[-1]}")
    eps = epsilon(f"{prefix}eps", eps)
    return Normalization(weight.contiguous(), eps, check.flag(f"{prefix}zero_centered", zero_centered))


def epsilon(name: str, value: Any) -> float:
    eps = check.number(name, value)
    if eps < 0:
        raise ValueError(f"{name} must not be negative, got {eps}")
    return eps


def projection(weight_name: str, weight: Any, bias_name: str, bias: Any, x: Tensor) -> Projection:
    check.tensor(weight_name, weight, (x.dtype,), x.device, (2,))
    check.shape(weight_name, weight, (weight.shape[0], x.shape[-1]), "outputs, and x's last dimension")
    if bias is None:
        return Projection(weight)
    check.tensor(bias_name, bias, (x.dtype,), x.device)
    check.shape(bias_name, bias, weight.shape[:1], "one for each output")
    return Projection(weight, bias.contiguous())


def projections(weights: Any, biases: Any, x: Tensor) -> list[Projection]:
    if not isinstance(weights, (list, tuple)):
        raise TypeError(f"weights must be a list or tuple of tensors, got {type(weights).__name__}")
    if not 1 <= len(weights) <= MOST_WEIGHTS:
        raise ValueError(f"weights must have 1 to {MOST_WEIGHTS} entries, got {len(weights)}")
    if biases is None:
        biases = [None] * len(weights)
    if not isinstance(biases, (list, tuple)):
        raise TypeError(f"biases must be a list or tuple, got {type(biases).__name__}")
    if len(biases) != len(weights):
        raise ValueError(
            f"biases must have {len(weights)} entries (a tensor or None for each weight), got {len(biases)}"
        )
    return [
        projection(f"weights[{index}]", weight, f"biases[{index}]", bias, x)
        for index, (weight, bias) in enumerate(zip(weights, biases, strict=True))
    ]


def linear_call(
    rows: Tensor, given: Sequence[Projection], width: int, norm: Any, activation: str = NOT_GATED
) -> LinearCall:
    first, second, third, fourth = [*given, Projection(), Projection(), Projection()][:MOST_WEIGHTS]
    out = rows.new_empty(rows.shape[0], width)
    return LinearCall(rows, out, first, second, third, fourth, normalization("norm", norm, rows), None, activation)


def rope_call(
    q: Any, k: Any, cos: Any, sin: Any, interleaved: Any, rotary_dim: Any, q_norm: Any, k_norm: Any
) -> RopeCall:
    check.tensor("q", q, check.FLOATS, dims=(3, 4))
    check.tensor("k", k, (q.dtype,), q.device, (q.dim(),))
    check.shape("k", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]), "q's tokens and head dim")
    dim = q.shape[-1]
    rotary_dim = dim if rotary_dim is None else check.integer("rotary_dim", rotary_dim, 2, dim)
    if rotary_dim % 2 or rotary_dim == 0:
        raise ValueError(f"rotary_dim, which is q's head dim unless given, must be even and positive, got {rotary_dim}")

    q = _batched(q)
    k = _batched(k)
    check.tensor("cos", cos, check.FLOATS, q.device, (2, 3))
    check.tensor("sin", sin, (cos.dtype,), q.device)
    batch = cos.shape[0] if cos.dim() == 3 else 1
    if batch not in (1, q.shape[0]) or cos.shape[-2] != q.shape[1]:
        raise ValueError(f"cos must have a row for each of q's {list(q.shape[:2])} tokens, got {list(cos.shape)}")
    if cos.shape[-1] not in (rotary_dim, rotary_dim // 2):
        raise ValueError(f"cos must be rotary_dim ({rotary_dim}) wide, or half of that, got shape {list(cos.shape)}")
    check.shape("sin", sin, cos.shape, "that of cos")
    return RopeCall(
        q,
        k,
        q.new_empty(q.shape),
        k.new_empty(k.shape),
        _batched(cos.unsqueeze(-2)),
        _batched(sin.unsqueeze(-2)),
        rotary_dim,
        check.flag("interleaved", interleaved),
        normalization("q_norm", q_norm, q),
        normalization("k_norm", k_norm, k),
        CacheWrite(),
    )


def cache_write(k: Tensor, v: Any, k_cache: Any, v_cache: Any, slots: Any, k_scale: Any, v_scale: Any) -> CacheWrite:
    check.tensor("v", v, (k.dtype,), k.device)
    check.shape("v", v, k.shape, "that of k")
    check_pair("k", k, k_cache)
    check.tensor("v_cache", v_cache, (k_cache.dtype,), k.device)
    check.shape("v_cache", v_cache, k_cache.shape, "that of k_cache")
    check.writable("v_cache", v_cache)
    check.tensor("slots", slots, check.INDICES, k.device)
    check.shape("slots", slots, k.shape[:-2], "one for each token")
    if k_cache.dim() == 3:
        k_cache = k_cache[:, None]
        v_cache = v_cache[:, None]
    k_factor = 1.0 if k_scale is None else check.number("k_scale", k_scale, positive=True)
    v_factor = 1.0 if v_scale is None else check.number("v_scale", v_scale, positive=True)
    return CacheWrite(_batched(v), k_cache, v_cache, slots.flatten().contiguous(), k_factor, v_factor)


def _batched(x: Tensor) -> Tensor:
    return check.unit_stride(x if x.dim() == 4 else x[None])
