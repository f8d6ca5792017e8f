"""Paged attention workloads, with the peers that can run each."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..timing import OURS, Call, Workload
from .paged_batch import PagedBatch, Shape

# With fewer queries a sequence, memory limits the speed, so the rate is given in bytes.
COMPUTE_BOUND_QUERIES = 64

CHUNKED = Shape([(8192, 2048)] * 4)
DECODE = Shape([(4096, 1)] * 64)
ONE_LONG = [(1024, 1)] * 31 + [(131072, 1)] + [(1024, 1)] * 32
PAGED = {
    "chunked-prefill": CHUNKED,
    "short-turns": Shape([(2048, 128)] * 32),
    "verify": Shape([(4096, 4)] * 64),
    "verify-long": Shape([(65536, 8)]),
    "verify-192": Shape([(256, 4)] * 64, heads=16, kv_heads=2, qk_dim=192, v_dim=128),
    "decode": DECODE,
    "decode-long": Shape([(131072, 1)]),
    "decode-small": Shape([(1024, 1)] * 8),
    "mla-decode": Shape([(4096, 1)] * 64, heads=16, kv_heads=1, qk_dim=576, v_dim=512),
    "mla-verify": Shape([(2048, 13)] * 4, heads=16, kv_heads=1, qk_dim=576, v_dim=512),
}
RAGGED = {
    "one long among short": Shape(ONE_LONG, page_size=16),
    "prefill among decodes": Shape([(4096, 1)] * 63 + [(4096, 2048)], page_size=16),
    "uneven prefill": Shape([(5003, 1777), (0, 3001), (911, 333), (12345, 701)], page_size=16),
    "uneven decode": Shape([(101 + 131 * index, 1) for index in range(61)], page_size=16),
}
VARIANTS = {
    **RAGGED,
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


def paged(ops: Any) -> Iterator[Workload]:
    """Paged attention, with a page size of 1 and shuffled pages"""
    for name, shape in PAGED.items():
        yield _workload(name, shape, with_extend=True)


def paged_variants(ops: Any) -> Iterator[Workload]:
    """Paged attention on ragged batches, and with other pages, groups and dtypes"""
    for name, shape in VARIANTS.items():
        yield _workload(name, shape, with_extend=False)


def _workload(name: str, shape: Shape, with_extend: bool) -> Workload:
    batch = PagedBatch(shape)
    most_queries = max(batch.query_counts)
    ours: dict[str, Callable[[Any], Call]] = {OURS: batch.ours}
    peers: dict[str, Callable[[], Call]] = {}
    if with_extend:
        ours[f"{OURS} extend"] = batch.our_extend
        peers["SGLang extend"] = batch.sglang_extend
    if most_queries == 1:
        peers["SGLang decode"] = batch.sglang_decode
    if shape.is_mla:
        peers["FlashInfer MLA"] = batch.flashinfer_mla
    else:
        peers["FlashInfer fa2"] = functools.partial(batch.flashinfer, "fa2")
        if shape.qk_dim == shape.v_dim:
            peers["FlashInfer fa3"] = functools.partial(batch.flashinfer, "fa3")
    if most_queries < COMPUTE_BOUND_QUERIES:
        return Workload(name, ours, peers, batch.check, nbytes=shape.nbytes)
    return Workload(name, ours, peers, batch.check, flops=shape.flops)


def paged_fp8(ops: Any) -> Iterator[Workload]:
    """Decode over fp8 KV, beside our own decode over the same values in bf16"""
    for name in "decode", "decode-long":
        yield _fp8_workload(name)


def _fp8_workload(name: str) -> Workload:
    batch = PagedBatch(PAGED[name])
    k = batch.k.to(torch.float8_e4m3fn)
    v = batch.v.to(torch.float8_e4m3fn)
    batch.k.copy_(k)
    batch.v.copy_(v)

    def fp8(ops: Any) -> Call:
        return lambda: ops.paged_attention(batch.q, k, v, batch.page_table, batch.kv_lens)

    nbytes = 2 * k.nbytes + 2 * batch.q.nbytes
    return Workload(name, {OURS: fp8, "bf16": batch.ours}, {}, batch.check, nbytes=nbytes)
