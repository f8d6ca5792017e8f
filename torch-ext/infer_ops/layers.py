"""Layers for `kernels.kernelize`, which puts their `forward` on a module that has the same signature.

They have no state: `self` is that module, and the annotated attributes are those that it must have.
"""

from torch import Tensor, nn

from .attention import attention, paged_attention
from .kv_cache import write_kv
from .sampling import sample

__all__ = ["CausalAttention", "PagedAttention", "Sampler"]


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
