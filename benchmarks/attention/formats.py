"""Attention over 4-bit and fp8 KV, beside our own over the same numbers in bf16."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..timing import OURS, Call, Workload
from .common import causal_flops, check_rows, randn

PAGE = 128


class Shape(NamedTuple):
    rows: int
    cached: int  # a multiple of the page
    new: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128


DECODE = {
    "decode": Shape(64, 4096, 1),
    "decode-long": Shape(1, 131072, 1),
    "verify 4 drafts": Shape(64, 4096, 5),
    "decode, dim 64": Shape(64, 4096, 1, dim=64),
    "decode, dim 256": Shape(64, 4096, 1, heads=16, kv_heads=4, dim=256),
}
PREFILL = {
    "chunked-prefill": Shape(4, 8192, 2048),
    "8k on 128k": Shape(1, 131072, 8192),
    "short-turns": Shape(32, 2048, 128),
}


class Pages:
    """Shuffled pages in 4 bits, and in bf16 the numbers that those stand for."""

    def __init__(self, ops: Any, shape: Shape) -> None:
        rows, cached, new, heads, kv_heads, dim = shape
        self.shape = shape
        width = -(-(cached + new) // PAGE)
        self.table = torch.randperm(rows * width, dtype=torch.int32, device="cuda").view(rows, width)
        self.open_table = torch.arange(2 * rows, dtype=torch.int32, device="cuda").view(rows, 2)
        self.lengths = torch.full((rows,), cached + new, dtype=torch.int32, device="cuda")
        self.cache = ops.int4.allocate(rows * width, 2 * rows, kv_heads, dim, device="cuda")
        earlier = randn(2, rows, cached, kv_heads, dim)
        ops.int4.write(*earlier, self.cache, self.table, self.open_table, self.lengths - new)

        self.q = randn(rows, new, heads, dim)
        self.new_k, self.new_v = randn(2, rows, new, kv_heads, dim)
        every_page = torch.arange(rows * width, device="cuda")
        self.k, self.v = (each.bfloat16().contiguous() for each in ops.int4.read(self.cache, every_page))
        tokens = torch.arange(cached + new, device="cuda")
        self.slots = self.table[:, tokens // PAGE] * PAGE + tokens % PAGE
        ops.write_kv(self.new_k, self.new_v, self.k, self.v, self.slots[:, cached:])

    def check(self, out: torch.Tensor) -> None:
        q, k, v = (each.flatten(0, 1) for each in (self.q, self.k, self.v))
        check_rows(out, q, k, v, slots=list(self.slots), query_counts=[self.shape.new] * self.shape.rows)

    def plain(self, ops: Any, dtype: torch.dtype = torch.bfloat16) -> Call:
        k = self.k.to(dtype)
        v = self.v.to(dtype)
        return lambda: ops.paged_attention(self.q, k, v, self.table, self.lengths)

    def int4_decode(self, ops: Any) -> Call:
        arguments = self.cache, self.table, self.open_table, self.lengths
        ops.int4.write(self.new_k, self.new_v, *arguments)
        return lambda: ops.int4.attention(self.q, *arguments)

    def int4_prefill(self, ops: Any) -> Call:
        arguments = self.cache, self.table, self.open_table, self.lengths
        return lambda: ops.int4.attention(self.q, *arguments, k=self.new_k, v=self.new_v)


def paged_int4(ops: Any) -> Iterator[Workload]:
    """Decode over 4-bit KV, beside our own decode over the same numbers in bf16"""
    for name, shape in DECODE.items():
        pages = Pages(ops, shape)
        nbytes = pages.cache.sealed[0].nbytes * shape.rows * shape.cached // PAGE + 2 * pages.q.nbytes
        peers = {"bf16": functools.partial(pages.plain, ops)}
        yield Workload(name, {OURS: pages.int4_decode}, dict(peers), pages.check, nbytes=nbytes)


def prefill_formats(ops: Any) -> Iterator[Workload]:
    """Prefill over 4-bit and fp8 KV, beside our own over the same numbers in bf16"""
    for name, shape in PREFILL.items():
        flops = shape.rows * causal_flops(shape.cached, shape.new, shape.heads, shape.dim, shape.dim)
        pages = Pages(ops, shape)
        peers = {"bf16": functools.partial(pages.plain, ops)}
        yield Workload(f"{name}, 4 bits", {OURS: pages.int4_prefill}, dict(peers), pages.check, flops=flops)

        for pool in pages.k, pages.v:
            pool.copy_(pool.to(torch.float8_e4m3fn))
        ours = functools.partial(pages.plain, dtype=torch.float8_e4m3fn)
        yield Workload(f"{name}, fp8", {OURS: ours}, dict(peers), pages.check, flops=flops)
