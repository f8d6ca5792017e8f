"""The checked arguments of the fused ops. Every tensor's last stride is 1, except where a field says otherwise."""

from dataclasses import dataclass

from torch import Tensor

ACTIVATIONS = "silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid"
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
    scale: Tensor | None = None  # one element, which multiplies the result last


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
    fourth: Projection
    norm: Normalization
    residual: Tensor | None = None
    activation: str = NOT_GATED
    gate: Tensor | None = None  # [rows, 1]. Its sigmoid multiplies the result, before the residual is added

    def projections(self) -> list[tuple[Tensor, Tensor | None]]:
        given = self.first, self.second, self.third, self.fourth
        return [(each.weight, each.bias) for each in given if each.weight is not None]


@dataclass(slots=True)
class RoutingCall:
    """All tensors are contiguous."""

    logits: Tensor  # [tokens, experts]
    weights: Tensor  # [tokens, k]
    indices: Tensor
    renormalize: bool
    scale: float  # of the logits
    expert_scales: Tensor | None  # [experts], which multiply the weights last


@dataclass(slots=True)
class ExpertsCall:
    """All tensors are contiguous, or else for an expert's weights, their transposes are.

    A pair is one token with one of its experts.
    """

    x: Tensor  # [tokens, hidden]
    out: Tensor
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    indices: Tensor  # [tokens, k]
    weights: Tensor
    activation: str
    norm: Normalization
    residual: Tensor | None
    gate_up_bias: Tensor | None  # [experts, 2 * inner]
    down_bias: Tensor | None  # [experts, hidden]
    interleaved: bool
    limit: float  # 0 for none
    up_offset: float


@dataclass(slots=True)
class DeltaNetCall:
    """Without `cu_seqlens`, each row has the same number of tokens. A group is the heads that share a key head."""

    q: Tensor  # [tokens, Hk, 1, Dk]
    k: Tensor
    v: Tensor  # [tokens, Hk, group, Dv]
    z: Tensor
    a: Tensor  # [tokens, Hk, group, 1]
    b: Tensor
    out: Tensor  # [tokens, H, Dv], contiguous like the weights and the slots
    conv_weight: Tensor  # [channels, taps]
    conv_bias: Tensor | None
    a_log: Tensor  # [H]
    dt_bias: Tensor
    norm_weight: Tensor  # [Dv]
    eps: float
    activation: str
    gate_activation: str
    conv_cache: Tensor  # [slots, channels, history], with any strides
    state_cache: Tensor  # [slots, H, Dk, Dv], with any strides
    state_slots: Tensor  # [rows]
    next_slots: Tensor | None  # [tokens]
    cu_seqlens: Tensor | None
