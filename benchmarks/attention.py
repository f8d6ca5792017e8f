"""Attention workloads in bf16, with the peers that can run each."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .timing import OURS, Call, Workload


class Shape(NamedTuple):
    batch: int
    cached: int
    new: int
    heads: int = 32
    kv_heads: int = 8
    qk_dim: int = 128
    v_dim: int = 128

    @property
    def is_mla(self) -> bool:
        return self.qk_dim == 576

    @property
    def flops(self) -> float:
        pairs = self.batch * self.new * (self.cached + (self.new + 1) / 2)
        return 2 * pairs * self.heads * (self.qk_dim + self.v_dim)

    @property
    def nbytes(self) -> int:
        both = self.qk_dim + self.v_dim
        kv = (self.cached + self.new) * self.kv_heads * (self.qk_dim if self.is_mla else both)
        return 2 * self.batch * (kv + self.new * self.heads * both)


PREFILL = [(4096, 128), (16384, 128), (32768, 128), (16384, 64), (16384, 256)]  # tokens, head dim
PAGED = {
    "chunked-prefill": Shape(4, 8192, 2048),
    "short-turns": Shape(32, 2048, 128),
    "verify": Shape(64, 4096, 4),
    "verify-long": Shape(1, 65536, 8),
    "verify-192": Shape(64, 256, 4, 16, 2, 192, 128),
    "decode": Shape(64, 4096, 1),
    "decode-long": Shape(1, 131072, 1),
    "decode-small": Shape(8, 1024, 1),
    "mla-decode": Shape(64, 4096, 1, 16, 1, 576, 512),
    "mla-verify": Shape(4, 2048, 13, 16, 1, 576, 512),
}


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def multiples(count: int, step: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cuda") * step


def check_rows(out: Tensor, q: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Compares rows spread over the batch with fp32. `slots[b]` lists sequence b's keys."""
    new, out = len(q) // len(slots), out.reshape(len(q), q.shape[1], -1)
    for row in torch.linspace(0, len(q) - 1, 8).long().unique().tolist():
        seen = slots[row // new, : slots.shape[1] - new + row % new + 1]
        query = q[row].float().unflatten(0, (k.shape[1], -1)) * q.shape[2] ** -0.5
        weights = torch.einsum("hgd,shd->hgs", query, k[seen].float()).softmax(-1)
        exact = torch.einsum("hgs,shd->hgd", weights, v[seen].float()).flatten(0, 1)
        error = float((out[row] - exact).norm() / exact.norm())
        assert error < 0.01, f"row {row} has a relative error of {error:.3g}"


def prefill(ops: Any) -> Iterator[Workload]:
    """Causal prefill of one sequence, with 32 query and 8 KV heads"""
    for tokens, dim in PREFILL:
        yield _prefill(ops, tokens, dim)


def _prefill(ops: Any, tokens: int, dim: int) -> Workload:
    q, k, v = randn(tokens, 32, dim), randn(tokens, 8, dim), randn(tokens, 8, dim)

    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            query, key, value = (x.transpose(0, 1)[None] for x in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out[0].transpose(0, 1)

    def flashinfer_fa3() -> Call:
        import flashinfer

        return lambda: flashinfer.single_prefill_with_kv_cache(q, k, v, causal=True, backend="fa3")

    contenders = {
        OURS: lambda: lambda: ops.attention(q, k, v, causal=True),
        "cuDNN": lambda: lambda: sdpa(SDPBackend.CUDNN_ATTENTION),
        "SDPA flash": lambda: lambda: sdpa(SDPBackend.FLASH_ATTENTION),
    }
    if dim == 128:
        contenders["FlashInfer fa3"] = flashinfer_fa3
    check = functools.partial(check_rows, q=q, k=k, v=v, slots=multiples(tokens, 1)[None])
    return Workload(
        f"{tokens // 1024}k, dim {dim}", contenders, check, flops=Shape(1, 0, tokens, 32, 8, dim, dim).flops
    )


class PagedBatch:
    """A cache with a page size of 1, its pages in random order. Each method prepares one contender."""

    def __init__(self, shape: Shape) -> None:
        self.shape, keys = shape, shape.cached + shape.new
        self.q = randn(shape.batch * shape.new, shape.heads, shape.qk_dim)
        self.k = randn(shape.batch * keys, shape.kv_heads, shape.qk_dim)
        self.v = self.k[..., : shape.v_dim] if shape.is_mla else randn(*self.k.shape[:2], shape.v_dim)
        self.table = torch.randperm(len(self.k), device="cuda").int().view(shape.batch, keys)
        self.ones = multiples(shape.batch, 0) + 1
        self.lengths = self.ones * keys
        self.q_sums, self.kv_sums = multiples(shape.batch + 1, shape.new), multiples(shape.batch + 1, keys)
        self.scale = shape.qk_dim**-0.5

    def check(self, out: Tensor) -> None:
        check_rows(out, self.q, self.k, self.v, self.table)

    def ours(self, ops: Any) -> Call:
        q = self.q.unflatten(0, (self.shape.batch, -1))
        return lambda: ops.paged_attention(q, self.k, self.v, self.table, self.lengths)

    def extend(self, function: Any) -> Call:
        cached, fresh = (part.flatten() for part in self.table.split([self.shape.cached, self.shape.new], 1))
        out = randn(*self.q.shape[:2], self.shape.v_dim)
        k = self.k[fresh]
        v = k[..., : self.shape.v_dim] if self.shape.is_mla else self.v[fresh]
        arguments = self.q, k, v, out, self.k, self.v, self.q_sums, self.kv_sums - self.q_sums, cached

        def call() -> Tensor:
            function(*arguments, None, True, None, self.shape.new, k_scale=1.0, v_scale=1.0)
            return out

        return call

    def sglang_extend(self) -> Call:
        from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

        return self.extend(extend_attention_fwd)

    def sglang_decode(self) -> Call:
        from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

        splits = 64 if self.shape.batch == 1 else 8
        out = randn(*self.q.shape[:2], self.shape.v_dim)
        parts = randn(*self.q.shape[:2], splits, self.shape.v_dim).float(), randn(*self.q.shape[:2], splits).float()
        arguments = self.q, self.k, self.v, out, self.kv_sums, self.table.flatten(), *parts, self.ones * splits, splits

        def call() -> Tensor:
            decode_attention_fwd(*arguments, self.scale, 1.0, 1.0, has_mla=self.shape.is_mla)
            return out

        return call

    def flashinfer(self, backend: str) -> Call:
        import flashinfer

        shape = self.shape
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
        layout = self.q_sums, self.kv_sums, self.table.flatten(), self.ones, shape.heads, shape.kv_heads, shape.qk_dim
        wrapper.plan(*layout, 1, head_dim_vo=shape.v_dim, causal=True, q_data_type=torch.bfloat16)
        return lambda: wrapper.run(self.q, (self.k[:, None], self.v[:, None]))

    def flashinfer_mla(self) -> Call:
        import flashinfer

        widths = [self.shape.v_dim, self.shape.qk_dim - self.shape.v_dim]
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace())
        layout = self.q_sums, self.kv_sums, self.table.flatten(), self.lengths, self.shape.heads
        wrapper.plan(*layout, *widths, 1, True, self.scale, torch.bfloat16, torch.bfloat16)
        return lambda: wrapper.run(*self.q.split(widths, -1), *self.k.split(widths, -1))


def _workspace() -> Tensor:
    return torch.zeros(2**29, dtype=torch.uint8, device="cuda")


def paged(ops: Any) -> Iterator[Workload]:
    """Paged attention, with a page size of 1 and shuffled pages"""
    for name, shape in PAGED.items():
        batch = PagedBatch(shape)
        contenders: dict[str, Callable[[], Call]] = {
            OURS: functools.partial(batch.ours, ops),
            f"{OURS} extend": functools.partial(batch.extend, ops.extend_attention_fwd),
            "SGLang extend": batch.sglang_extend,
        }
        if shape.new == 1:
            contenders["SGLang decode"] = batch.sglang_decode
        if shape.is_mla:
            contenders["FlashInfer MLA"] = batch.flashinfer_mla
        else:
            for backend in ("fa2", "fa3") if shape.qk_dim == shape.v_dim else ("fa2",):
                contenders[f"FlashInfer {backend}"] = functools.partial(batch.flashinfer, backend)
        is_prefill = shape.new >= 64
        yield Workload(name, contenders, batch.check, shape.flops * is_prefill, shape.nbytes * (not is_prefill))


def merge(ops: Any) -> Iterator[Workload]:
    """Merging two states of 32 heads of 128"""
    a, b = randn(16384, 32, 128), randn(16384, 32, 128)
    a_lse, b_lse = torch.randn(2, 16384, 32, device="cuda")

    def check(result: tuple[Tensor, Tensor]) -> None:
        lse = torch.logaddexp2(a_lse, b_lse)
        share = (a_lse - lse).exp2()[..., None]
        torch.testing.assert_close(result[0].float(), share * a + (1 - share) * b, rtol=1e-2, atol=1e-3)
        torch.testing.assert_close(result[1], lse, rtol=1e-4, atol=1e-4)

    def theirs() -> Call:
        import flashinfer

        return lambda: flashinfer.merge_state(a, a_lse, b, b_lse)

    contenders = {OURS: lambda: lambda: ops.compat.flashinfer.merge_state(a, a_lse, b, b_lse), "FlashInfer": theirs}
    yield Workload("16k tokens", contenders, check, nbytes=3 * (a.nbytes + a_lse.nbytes))
