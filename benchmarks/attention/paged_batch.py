"""A random batch over a paged cache, and the arguments that each contender needs for it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..timing import Call
from .common import causal_flops, check_rows, randn


class Shape(NamedTuple):
    sequences: list[tuple[int, int]]  # cached and new tokens
    heads: int = 32
    kv_heads: int = 8
    qk_dim: int = 128
    v_dim: int = 128
    page_size: int = 1
    dtype: torch.dtype = torch.bfloat16

    @property
    def is_mla(self) -> bool:
        """In multi-head latent attention, the values are the first columns of the keys."""
        return self.qk_dim == 576

    @property
    def flops(self) -> float:
        return sum(causal_flops(cached, new, self.heads, self.qk_dim, self.v_dim) for cached, new in self.sequences)

    @property
    def nbytes(self) -> int:
        """Of the keys, values, queries and output, once each."""
        per_query = self.heads * (self.qk_dim + self.v_dim)
        per_key = self.kv_heads * self.qk_dim
        if not self.is_mla:
            per_key += self.kv_heads * self.v_dim
        elements = sum((cached + new) * per_key + new * per_query for cached, new in self.sequences)
        return elements * self.dtype.itemsize


class PagedBatch:
    """A cache with its pages in random order. Each method that returns a `Call` prepares one contender."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.scale = shape.qk_dim**-0.5
        self.query_counts = [new for _, new in shape.sequences]
        key_counts = [cached + new for cached, new in shape.sequences]
        page_counts = [math.ceil(count / shape.page_size) for count in key_counts]

        self.q = randn(sum(self.query_counts), shape.heads, shape.qk_dim).to(shape.dtype)
        self.k = randn(sum(page_counts), shape.page_size, shape.kv_heads, shape.qk_dim).to(shape.dtype)
        self.v = self.k[..., : shape.v_dim]
        if not shape.is_mla:
            self.v = torch.randn_like(self.v)
        self.k_by_slot = self.k.flatten(0, 1)
        self.v_by_slot = self.v.flatten(0, 1)

        self.pages = torch.randperm(len(self.k), device="cuda").int()
        self.page_table = torch.nn.utils.rnn.pad_sequence(list(self.pages.split(page_counts)), batch_first=True)
        padded_slots = (self.page_table[..., None] * shape.page_size + _ints(range(shape.page_size))).flatten(1)
        self.slots = [row[:count] for row, count in zip(padded_slots, key_counts, strict=True)]

        self.kv_lens = _ints(key_counts)
        self.cu_seqlens_q = _running_sum(_ints(self.query_counts))
        self.cu_seqlens_k = _running_sum(self.kv_lens)
        self.cu_pages = _running_sum(_ints(page_counts))

    def check(self, out: Tensor) -> None:
        check_rows(out, self.q, self.k_by_slot, self.v_by_slot, self.slots, self.query_counts)

    def ours(self, ops: Any, **options: Any) -> Call:
        """The queries are batched if all sequences have equally many, and else packed."""
        q = self.q
        cu_seqlens_q: Tensor | None = self.cu_seqlens_q
        if len(set(self.query_counts)) == 1:
            q = q.unflatten(0, (len(self.query_counts), -1))
            cu_seqlens_q = None
        return lambda: ops.paged_attention(
            q, self.k, self.v, self.page_table, self.kv_lens, cu_seqlens_q=cu_seqlens_q, **options
        )

    def our_extend(self, ops: Any) -> Call:
        return self._extend(ops.extend_attention_fwd)

    def sglang_extend(self) -> Call:
        from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

        return self._extend(extend_attention_fwd)

    def _extend(self, extend_attention_fwd: Any) -> Call:
        """Extend attention reads cached tokens by their slots, and takes the new tokens as tensors of their own."""
        parts = [slots.split(counts) for slots, counts in zip(self.slots, self.shape.sequences, strict=True)]
        cached_slots = torch.cat([cached for cached, _ in parts])
        new_slots = torch.cat([new for _, new in parts])
        cu_cached = self.cu_seqlens_k - self.cu_seqlens_q
        out = self._empty_out()
        k = self.k_by_slot[new_slots]
        if self.shape.is_mla:
            v = k[..., : self.shape.v_dim]
        else:
            v = self.v_by_slot[new_slots]

        def call() -> Tensor:
            extend_attention_fwd(
                self.q,
                k,
                v,
                out,
                self.k_by_slot,
                self.v_by_slot,
                self.cu_seqlens_q,
                cu_cached,
                cached_slots,
                None,  # custom_mask
                True,  # is_causal
                None,  # mask_indptr
                max(self.query_counts),
                k_scale=1.0,
                v_scale=1.0,
            )
            return out

        return call

    def sglang_decode(self) -> Call:
        from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

        splits = 64 if int(self.kv_lens.max()) > 2**16 else 8
        splits_by_sequence = torch.full_like(self.kv_lens, splits)
        out = self._empty_out()
        split_outs = randn(len(self.q), self.shape.heads, splits, self.shape.v_dim).float()
        split_lses = randn(len(self.q), self.shape.heads, splits).float()
        slots = torch.cat(self.slots)

        def call() -> Tensor:
            decode_attention_fwd(
                self.q,
                self.k_by_slot,
                self.v_by_slot,
                out,
                self.cu_seqlens_k,
                slots,
                split_outs,
                split_lses,
                splits_by_sequence,
                splits,
                self.scale,
                1.0,  # k_scale
                1.0,  # v_scale
                has_mla=self.shape.is_mla,
            )
            return out

        return call

    def flashinfer(self, backend: str) -> Call:
        import flashinfer

        shape = self.shape
        last_page_lens = (self.kv_lens - 1) % shape.page_size + 1
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
        wrapper.plan(
            self.cu_seqlens_q,
            self.cu_pages,
            self.pages,
            last_page_lens,
            shape.heads,
            shape.kv_heads,
            shape.qk_dim,
            shape.page_size,
            head_dim_vo=shape.v_dim,
            causal=True,
            q_data_type=shape.dtype,
        )
        return lambda: wrapper.run(self.q, (self.k, self.v))

    def flashinfer_mla(self) -> Call:
        import flashinfer

        shape = self.shape
        rope_dim = shape.qk_dim - shape.v_dim
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace())
        wrapper.plan(
            self.cu_seqlens_q,
            self.cu_pages,
            self.pages,
            self.kv_lens,
            shape.heads,
            shape.v_dim,
            rope_dim,
            shape.page_size,
            True,  # causal
            self.scale,
            shape.dtype,  # of the queries
            shape.dtype,  # of the cache
        )
        q_latent, q_rope = self.q.split([shape.v_dim, rope_dim], -1)
        k_latent, k_rope = self.k[:, :, 0].split([shape.v_dim, rope_dim], -1)
        return lambda: wrapper.run(q_latent, q_rope, k_latent, k_rope)

    def _empty_out(self) -> Tensor:
        return self.q.new_empty(len(self.q), self.shape.heads, self.shape.v_dim)


def _ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _running_sum(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _workspace() -> Tensor:
    return torch.zeros(2**29, dtype=torch.uint8, device="cuda")
