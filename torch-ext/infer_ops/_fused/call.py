"""The checked arguments of the fused ops. Every tensor's last stride is 1, except where a field says otherwise."""

from dataclasses import dataclass

from torch import Tensor

ACTIVATIONS = "silu", "gelu", "gelu_tanh", "quick_gelu"
NOT_GATED = ""


@dataclass(slots=True)
class Normalization:
    weight: Tensor | None = None  # None if there is no norm
    eps: float = 0.0
    zero_centered: bool = False


@dataclass(slots=True)
class NormCall:
    x: Tensor  # [rows, width], like the other tensors but the weight
    out: Tensor
    norm: Normalization
    addend: Tensor | None = None  # is added to x before the norm, and that sum is stored in `total`
    total: Tensor | None = None
    residual: Tensor | None = None  # is added after the norm


@dataclass(slots=True)
class ActivationCall:
    x: Tensor  # [rows, width], like the other tensors
    up: Tensor | None  # multiplies the activation
    out: Tensor
    activation: str


@dataclass(slots=True)
class CacheWrite:
    """Either all tensors are given or none."""

    v: Tensor | None = None  # like the keys
    k_cache: Tensor | None = None  # [pages, page size, Hkv, D], with any strides
    v_cache: Tensor | None = None
    slots: Tensor | None = None  # [B * T]
    k_factor: float = 1.0
    v_factor: float = 1.0


@dataclass(slots=True)
class RopeCall:
    q: Tensor  # [B, T, H, D]
    k: Tensor  # [B, T, Hkv, D]
    q_out: Tensor
    k_out: Tensor
    cos: Tensor  # [B or 1, T, 1, rotary_dim or half of it]
    sin: Tensor
    rotary_dim: int
    interleaved: bool
    q_norm: Normalization
    k_norm: Normalization
    write: CacheWrite


@dataclass(slots=True)
class Projection:
    weight: Tensor | None = None  # [outputs, inputs], with any strides. None if there is no such projection
    bias: Tensor | None = None


@dataclass(slots=True)
class LinearCall:
    """The projections' results stand side by side in `out`, unless the first gates the second."""

    x: Tensor  # [rows, inputs]
    out: Tensor  # contiguous, like `residual`
    first: Projection
    second: Projection
    third: Projection
    norm: Normalization
    residual: Tensor | None = None
    activation: str = NOT_GATED

    def projections(self) -> list[tuple[Tensor, Tensor | None]]:
        given = self.first, self.second, self.third
        return [(each.weight, each.bias) for each in given if each.weight is not None]


@dataclass(slots=True)
class RoutingCall:
    """All tensors are contiguous."""

    logits: Tensor  # [tokens, experts]
    weights: Tensor  # [tokens, k]
    indices: Tensor
    renormalize: bool


@dataclass(slots=True)
class ExpertsCall:
    """All tensors are contiguous. A pair is one token with one of its experts."""

    x: Tensor  # [tokens, hidden]
    out: Tensor
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    indices: Tensor  # [tokens, k]
    weights: Tensor
    activation: str
    norm: Normalization
    residual: Tensor | None
