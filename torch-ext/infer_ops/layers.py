"""Layers for `kernels.kernelize`, which puts their `forward` on a module that has the same signature.

They have no state: `self` is that module, and the annotated attributes are those that it must have. From `RMSNorm`
on, they have the names and the signatures that transformers marks its own modules with.
"""

import torch
from torch import Tensor, nn

from . import fused
from ._models import marks, private
from .attention import attention, paged_attention
from .kv_cache import write_kv
from .sampling import sample

__all__ = [
    "CausalAttention",
    "FastGELU",
    "GeLU",
    "GeluTanh",
    "NewGELU",
    "PagedAttention",
    "QuickGELU",
    "RMSNorm",
    "RMSNormZeroCentered",
    "Sampler",
    "SiLU",
    "rotary_pos_emb",
]


class CausalAttention(nn.Module):
    """`attention` with `causal=True`, from queries `[B, T, H, D]` and keys and values `[B, S, Hkv, D]`."""

    has_backward = False
    can_torch_compile = True
    scale: float | None
    window: int | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, causal=True, scale=self.scale, window=self.window)


class PagedAttention(nn.Module):
    """`write_kv` of the new keys and values into the module's cache, then `paged_attention` over it."""

    has_backward = False
    can_torch_compile = True
    scale: float | None
    window: int | None
    k_cache: Tensor
    v_cache: Tensor

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Tensor, page_table: Tensor, kv_lens: Tensor) -> Tensor:
        write_kv(k, v, self.k_cache, self.v_cache, slots)
        return paged_attention(q, self.k_cache, self.v_cache, page_table, kv_lens, scale=self.scale, window=self.window)


class Sampler(nn.Module):
    """`sample` from logits `[B, V]`, with torch's generator. Each option is a number or a `[B]` tensor."""

    has_backward = False
    can_torch_compile = True

    def forward(
        self, logits: Tensor, temperature: float | Tensor = 1.0, top_k: int | Tensor = 0, top_p: float | Tensor = 1.0
    ) -> Tensor:
        return sample(logits, temperature, top_k, top_p)


class RMSNorm(nn.Module):
    """`fused.rms_norm`, as in Llama. As there, a weight of a wider dtype gives a result of that dtype."""

    has_backward = False
    can_torch_compile = True
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        return fused.rms_norm(hidden_states.to(dtype), self.weight, self.variance_epsilon)


class RMSNormZeroCentered(nn.Module):
    """`fused.rms_norm` with `zero_centered=True`, as in Gemma and Qwen3.5."""

    has_backward = False
    can_torch_compile = True
    weight: Tensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return fused.rms_norm(x, self.weight, self.eps, zero_centered=True)


class rotary_pos_emb(nn.Module):
    """`fused.rope` in place of `apply_rotary_pos_emb`. `unsqueeze_dim` is where `cos` lacks the heads.

    A function that has this mark but pairs or turns the elements in another way keeps its own code. So does a call
    whose shapes or dtypes `fused.rope` does not take.
    """

    has_backward = False
    can_torch_compile = True

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        heads = marks.heads_dim(cos, unsqueeze_dim)
        is_usual = marks.is_usual_rotation(type(self), q, cos)
        if not is_usual or not marks.fits_rope(q, k, cos, sin, heads):
            function = private.marked_function(type(self))
            if function is not None:
                q, k = function(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)
                return q, k
        q, k = fused.rope(q.movedim(heads, -2), k.movedim(heads, -2), cos, sin)
        return q.movedim(-2, heads), k.movedim(-2, heads)


class SiLU(nn.Module):
    """`fused.activation` with "silu"."""

    has_backward = False
    can_torch_compile = True

    def forward(self, input: Tensor) -> Tensor:
        return fused.activation(input, "silu")


class GeLU(nn.Module):
    """`fused.activation` with "gelu"."""

    has_backward = False
    can_torch_compile = True

    def forward(self, input: Tensor) -> Tensor:
        return fused.activation(input, "gelu")


class GeluTanh(nn.Module):
    """`fused.activation` with "gelu_tanh"."""

    has_backward = False
    can_torch_compile = True

    def forward(self, input: Tensor) -> Tensor:
        return fused.activation(input, "gelu_tanh")


class NewGELU(nn.Module):
    """`fused.activation` with "gelu_tanh"."""

    has_backward = False
    can_torch_compile = True

    def forward(self, input: Tensor) -> Tensor:
        return fused.activation(input, "gelu_tanh")


class FastGELU(nn.Module):
    """`fused.activation` with "gelu_tanh"."""

    has_backward = False
    can_torch_compile = True

    def forward(self, input: Tensor) -> Tensor:
        return fused.activation(input, "gelu_tanh")


class QuickGELU(nn.Module):
    """`fused.activation` with "quick_gelu"."""

    has_backward = False
    can_torch_compile = True

    def forward(self, input: Tensor) -> Tensor:
        return fused.activation(input, "quick_gelu")
