"""All that the back end asks of infer-ops. It takes vLLM's tensors, but does not import vLLM.

A layer's cache is `[pages, KV heads, page size, key dim + value dim]`, in any order in memory. With fp8 it holds bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import infer_ops as ops

MAX_HEAD_DIM = 576


@dataclass
class Step:
    """The requests of one forward pass, under vLLM's names. vLLM subclasses this and adds attributes to it.

    The tensors are views of vLLM's own buffers, which it refills in place. So a CUDA graph needs nothing else.
    """

    query_start_loc: Tensor  # [requests + 1]. A request that only pads the batch has no queries
    seq_lens: Tensor  # [requests]
    block_table: Tensor  # [requests, pages]
    causal: bool = True
    has_bidirectional_spans: bool = False


class Scales(NamedTuple):
    """What fp8 keys and values are multiplied by. Each has one entry, or one for each KV head."""

    k: Tensor | None = None
    v: Tensor | None = None


UNSCALED = Scales()


def used_columns(block_table: Tensor, page_size: int, most_queries: int, most_keys: int) -> Tensor:
    """The start of the table, as a view.

    vLLM's table is as wide as the model's longest sequence, and a prefill sizes its work by that width. Widths are
    powers of two so that calls repeat. A decode keeps the whole table, because a drafter runs several steps on it.
    """
    if most_queries <= 1:
        return block_table
    pages = (most_keys + page_size - 1) // page_size
    width = 1 << (pages - 1).bit_length()
    return block_table[:, :width]


@dataclass(eq=False)
class Layer:
    """One attention layer's share of one rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # the model's own parameter, which is filled after the layer is made
    alibi_slopes: Sequence[float] | Tensor | None = None
    fp8: torch.dtype | None = None  # what the cache's bytes mean
    batch_invariant: bool = False

    _slopes: Tensor | None = field(default=None, init=False, repr=False)

    def write(self, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, scales: Scales = UNSCALED) -> None:
        """Padding has the slot -1, or comes after the last slot."""
        tokens = slots.shape[0]
        k_cache, v_cache = self._keys_and_values(cache)
        ops.write_kv(k[:tokens], v[:tokens], k_cache, v_cache, slots, k_scale=scales.k, v_scale=scales.v)

    def attend(self, q: Tensor, cache: Tensor, step: Step, out: Tensor, scales: Scales = UNSCALED) -> None:
        """Rows after the last request's are padding, and come out as zeros."""
        k_cache, v_cache = self._keys_and_values(cache)
        ops.paged_attention(
            q,
            k_cache,
            v_cache,
            step.block_table,
            step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            causal=step.causal,
            scale=self.scale,
            out=out,
            **self._options(q.device, scales),
        )

    def warm_up(
        self, v_head_dim: int, page_size: int, dtype: torch.dtype, device: torch.device, scales: Scales = UNSCALED
    ) -> None:
        """Compiles the kernels that `attend` needs at any batch size and length."""
        ops.warmup(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            v_head_dim=v_head_dim,
            page_size=page_size,
            dtype=dtype,
            kv_dtype=self.fp8,
            device=device,
            **self._options(device, scales),
        )

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers with the same kind of cache launch the same kernels if this is equal."""
        return self.heads, self.window, self.softcap, self.sinks is None, self.alibi_slopes is None

    def _keys_and_values(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        if self.fp8 is not None:
            cache = cache.view(self.fp8)
        cache = cache.transpose(1, 2)
        return cache[..., : self.head_dim], cache[..., self.head_dim :]

    def _options(self, device: torch.device, scales: Scales) -> dict[str, Any]:
        # Made at the first call, which comes before any capture. A model may be built on the meta device.
        if self.alibi_slopes is not None and self._slopes is None:
            self._slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=device)
        return {
            "window": self.window,
            "softcap": self.softcap,
            "sinks": self.sinks,
            "alibi_slopes": self._slopes,
            "k_scale": scales.k,
            "v_scale": scales.v,
            "batch_invariant": self.batch_invariant,
        }
