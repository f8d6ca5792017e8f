"""Paged attention workloads, with the peers that can run each."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention import check_rows, flops, randn
from .timing import OURS, Call, Workload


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
        return self.qk_dim == 576

    @property
    def nbytes(self) -> int:
        both = self.qk_dim + self.v_dim
        per_key = self.kv_heads * (self.qk_dim if self.is_mla else both)
        return 2 * sum((cached + new) * per_key + new * self.heads * both for cached, new in self.sequences)


CHUNKED, DECODE = Shape([(8192, 2048)] * 4), Shape([(4096, 1)] * 64)
ONE_LONG = [(1024, 1)] * 31 + [(131072, 1)] + [(1024, 1)] * 32
PAGED = {
    "chunked-prefill": CHUNKED,
    "short-turns": Shape([(2048, 128)] * 32),
    "verify": Shape([(4096, 4)] * 64),
    "verify-long": Shape([(65536, 8)]),
    "verify-192": Shape([(256, 4)] * 64, 16, 2, 192, 128),
    "decode": DECODE,
    "decode-long": Shape([(131072, 1)]),
    "decode-small": Shape([(1024, 1)] * 8),
    "mla-decode": Shape([(4096, 1)] * 64, 16, 1, 576, 512),
    "mla-verify": Shape([(2048, 13)] * 4, 16, 1, 576, 512),
}
VARIANTS = {
    "one long among short": Shape(ONE_LONG, page_size=16),
    "prefill among decodes": Shape([(4096, 1)] * 63 + [(4096, 2048)], page_size=16),
    "uneven prefill": Shape([(5003, 1777), (0, 3001), (911, 333), (12345, 701)], page_size=16),
    "uneven decode": Shape([(101 + 131 * index, 1) for index in range(61)], page_size=16),
    "chunked-prefill, pages of 16": CHUNKED._replace(page_size=16),
    "chunked-prefill, pages of 64": CHUNKED._replace(page_size=64),
    "chunked-prefill, pages of 256": CHUNKED._replace(page_size=256),
    "chunked-prefill, groups of 1": CHUNKED._replace(kv_heads=32),
    "chunked-prefill, groups of 8": CHUNKED._replace(kv_heads=4),
    "chunked-prefill, fp16": CHUNKED._replace(dtype=torch.float16),
    "decode, pages of 16": DECODE._replace(page_size=16),
    "decode, pages of 64": DECODE._replace(page_size=64),
    "decode, groups of 1": DECODE._replace(kv_heads=32),
    "decode, groups of 8": DECODE._replace(kv_heads=4),
    "decode, fp16": DECODE._replace(dtype=torch.float16),
    "mla-decode, one long among short": PAGED["mla-decode"]._replace(sequences=ONE_LONG, page_size=16),
    "mla-decode, 128 heads": PAGED["mla-decode"]._replace(heads=128, page_size=64),
}


def _ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _sums(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


class PagedBatch:
    """A cache with its pages in random order. Each method prepares one contender."""

    def __init__(self, shape: Shape) -> None:
        self.shape, size, keys = shape, shape.page_size, [sum(pair) for pair in shape.sequences]
        self.new, counts = [new for _, new in shape.sequences], [-(-length // size) for length in keys]
        self.q = randn(sum(self.new), shape.heads, shape.qk_dim).to(shape.dtype)
        self.k = randn(sum(counts), size, shape.kv_heads, shape.qk_dim).to(shape.dtype)
        self.v = self.k[..., : shape.v_dim] if shape.is_mla else torch.randn_like(self.k[..., : shape.v_dim])
        self.pages = torch.randperm(len(self.k), device="cuda").int()
        self.table = torch.nn.utils.rnn.pad_sequence(list(self.pages.split(counts)), batch_first=True)
        slots = (self.table[..., None] * size + _ints(range(size))).flatten(1)
        self.slots = [own[:length] for own, length in zip(slots, keys, strict=True)]
        self.lengths, self.q_sums, self.page_sums = _ints(keys), _sums(_ints(self.new)), _sums(_ints(counts))
        self.by_slot, self.scale = (self.k.flatten(0, 1), self.v.flatten(0, 1)), shape.qk_dim**-0.5

    def check(self, out: Tensor) -> None:
        check_rows(out, self.q, *self.by_slot, self.slots, self.new)

    def ours(self, ops: Any, **options: Any) -> Call:
        is_even = len(set(self.new)) == 1
        q, sums = (self.q.unflatten(0, (len(self.new), -1)), None) if is_even else (self.q, self.q_sums)
        return lambda: ops.paged_attention(q, self.k, self.v, self.table, self.lengths, cu_seqlens_q=sums, **options)

    def extend(self, function: Any) -> Call:
        parts = (own.split(pair) for own, pair in zip(self.slots, self.shape.sequences, strict=True))
        cached, fresh = map(torch.cat, zip(*parts, strict=True))
        out, k = self.q.new_empty(*self.q.shape[:2], self.shape.v_dim), self.by_slot[0][fresh]
        v = k[..., : self.shape.v_dim] if self.shape.is_mla else self.by_slot[1][fresh]
        arguments = self.q, k, v, out, *self.by_slot, self.q_sums, _sums(self.lengths) - self.q_sums, cached

        def call() -> Tensor:
            function(*arguments, None, True, None, max(self.new), k_scale=1.0, v_scale=1.0)
            return out

        return call

    def sglang_extend(self) -> Call:
        from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

        return self.extend(extend_attention_fwd)

    def sglang_decode(self) -> Call:
        from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

        splits = 64 if int(self.lengths.max()) > 2**16 else 8
        out = self.q.new_empty(*self.q.shape[:2], self.shape.v_dim)
        parts = randn(*self.q.shape[:2], splits, self.shape.v_dim).float(), randn(*self.q.shape[:2], splits).float()
        layout = _sums(self.lengths), torch.cat(self.slots), *parts, torch.full_like(self.lengths, splits), splits

        def call() -> Tensor:
            decode_attention_fwd(self.q, *self.by_slot, out, *layout, self.scale, 1.0, 1.0, has_mla=self.shape.is_mla)
            return out

        return call

    def flashinfer(self, backend: str) -> Call:
        import flashinfer

        shape, last_page = self.shape, (self.lengths - 1) % self.shape.page_size + 1
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
        layout = self.q_sums, self.page_sums, self.pages, last_page, shape.heads, shape.kv_heads, shape.qk_dim
        wrapper.plan(*layout, shape.page_size, head_dim_vo=shape.v_dim, causal=True, q_data_type=shape.dtype)
        return lambda: wrapper.run(self.q, (self.k, self.v))

    def flashinfer_mla(self) -> Call:
        import flashinfer

        shape, widths = self.shape, [self.shape.v_dim, self.shape.qk_dim - self.shape.v_dim]
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace())
        layout = self.q_sums, self.page_sums, self.pages, self.lengths, shape.heads
        wrapper.plan(*layout, *widths, shape.page_size, True, self.scale, shape.dtype, shape.dtype)
        return lambda: wrapper.run(*self.q.split(widths, -1), *self.k[:, :, 0].split(widths, -1))


def _workspace() -> Tensor:
    return torch.zeros(2**29, dtype=torch.uint8, device="cuda")


def _workload(ops: Any, name: str, shape: Shape, with_extend: bool) -> Workload:
    batch = PagedBatch(shape)
    contenders: dict[str, Callable[[], Call]] = {OURS: functools.partial(batch.ours, ops)}
    if with_extend:
        contenders[f"{OURS} extend"] = functools.partial(batch.extend, ops.extend_attention_fwd)
        contenders["SGLang extend"] = batch.sglang_extend
    if max(batch.new) == 1:
        contenders["SGLang decode"] = batch.sglang_decode
    if shape.is_mla:
        contenders["FlashInfer MLA"] = batch.flashinfer_mla
    else:
        for backend in ("fa2", "fa3") if shape.qk_dim == shape.v_dim else ("fa2",):
            contenders[f"FlashInfer {backend}"] = functools.partial(batch.flashinfer, backend)
    if max(batch.new) < 64:
        return Workload(name, contenders, batch.check, nbytes=shape.nbytes)
    work = sum(flops(*pair, shape.heads, shape.qk_dim + shape.v_dim) for pair in shape.sequences)
    return Workload(name, contenders, batch.check, flops=work)


def paged(ops: Any) -> Iterator[Workload]:
    """Paged attention, with a page size of 1 and shuffled pages"""
    for name, shape in PAGED.items():
        yield _workload(ops, name, shape, True)


def paged_variants(ops: Any) -> Iterator[Workload]:
    """Paged attention on ragged batches, and with other pages, groups and dtypes"""
    for name, shape in VARIANTS.items():
        yield _workload(ops, name, shape, False)


def paged_fp8(ops: Any) -> Iterator[Workload]:
    """Decode over fp8 KV, beside our own decode over the same values in bf16"""
    for name in "decode", "decode-long":
        yield _fp8(ops, name)


def _fp8(ops: Any, name: str) -> Workload:
    batch = PagedBatch(PAGED[name])
    k, v = (x.to(torch.float8_e4m3fn) for x in (batch.k, batch.v))
    batch.k[:], batch.v[:] = k, v
    contenders: dict[str, Callable[[], Call]] = {
        OURS: lambda: lambda: ops.paged_attention(batch.q, k, v, batch.table, batch.lengths),
        "bf16": lambda: batch.ours(ops),
    }
    return Workload(name, contenders, batch.check, nbytes=2 * k.nbytes + 2 * batch.q.nbytes)
