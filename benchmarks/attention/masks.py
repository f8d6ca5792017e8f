"""The masks and head sizes of today's models."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..timing import OURS, Call, Workload
from .common import causal_flops, check_rows, randn, random_qkv
from .paged_batch import PagedBatch, Shape
from .prefill import sdpa_causal

TOKENS = 8192
BLOCK = 256  # every fourth block of so many tokens sees itself whole, as an image does


def prefill_masks(ops: Any) -> Iterator[Workload]:
    """Prefill of 8k tokens with image blocks or ALiBi, with 32 query and 8 KV heads of 128"""
    q, k, v = random_qkv(TOKENS, TOKENS)
    places = torch.arange(TOKENS, device="cuda")
    ends = torch.where(places // BLOCK % 4 == 3, (places // BLOCK + 1) * BLOCK, places + 1)
    mask = places < ends[:, None]
    additive = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    slopes = 2 ** -torch.linspace(0.25, 8, 32, device="cuda")

    def block_bias(row: int) -> Tensor:
        return additive[row].float()

    def alibi_bias(row: int) -> Tensor:
        return (slopes[:, None] * (places - row)).masked_fill(places > row, -torch.inf)

    def workload(name: str, bias: Callable[[int], Tensor], pairs: float, **options: Any) -> Workload:
        def ours(ops: Any) -> Call:
            return lambda: ops.attention(q, k, v, **options)

        check = functools.partial(_check_biased, q=q, k=k, v=v, bias=bias)
        return Workload(name, {OURS: ours}, {}, check, flops=4 * 32 * 128 * pairs)

    pairs = float(ends.sum())
    yield workload("blocks, as ranges", block_bias, pairs, key_ranges=torch.stack([ends * 0, ends], 1).int())
    yield workload("blocks, as a boolean mask", block_bias, pairs, mask=mask)
    yield workload("blocks, as an additive mask", block_bias, pairs, mask=additive)
    yield workload("causal, with ALiBi", alibi_bias, TOKENS * (TOKENS + 1) / 2, causal=True, alibi_slopes=slopes)


def head_dims(ops: Any) -> Iterator[Workload]:
    """Causal prefill of 8k tokens, and decode of 24 × 9,000, at less usual head sizes"""
    yield _prefill(heads=32, kv_heads=32, dim=96)
    yield _prefill(heads=16, kv_heads=2, dim=512)
    shape = Shape([(9000, 1)] * 24, heads=64, kv_heads=8, qk_dim=64, v_dim=64, page_size=16)
    batch = PagedBatch(shape)
    yield Workload("decode, dim 64, 64 heads on 8", {OURS: batch.ours}, {}, batch.check, nbytes=shape.nbytes)


def _prefill(heads: int, kv_heads: int, dim: int) -> Workload:
    q = randn(TOKENS, heads, dim)
    k, v = randn(2, TOKENS, kv_heads, dim)

    def ours(ops: Any) -> Call:
        return lambda: ops.attention(q, k, v, causal=True)

    def cudnn() -> Call:
        return lambda: sdpa_causal(SDPBackend.CUDNN_ATTENTION, q, k, v)

    peers = {"cuDNN": cudnn} if dim <= 256 else {}
    check = functools.partial(check_rows, q=q, k=k, v=v)
    flops = causal_flops(cached=0, new=TOKENS, heads=heads, qk_dim=dim, v_dim=dim)
    return Workload(f"prefill, dim {dim}, {heads} heads on {kv_heads}", {OURS: ours}, dict(peers), check, flops=flops)


def _check_biased(out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Callable[[int], Tensor]) -> None:
    """`bias(row)` is added to that query's logits `[H, keys]`."""
    for row in 0, 3 * BLOCK + 5, 4 * BLOCK, len(q) - BLOCK, len(q) - 1:
        query = q[row].float().unflatten(0, (k.shape[1], -1)) * q.shape[2] ** -0.5
        logits = torch.einsum("hgd,shd->hgs", query, k.float()).flatten(0, 1) + bias(row)
        weights = logits.softmax(1).unflatten(0, query.shape[:2])
        exact = torch.einsum("hgs,shd->hgd", weights, v.float()).flatten(0, 1)
        error = float((out[row] - exact).norm() / exact.norm())
        assert error < 0.01, f"row {row} has a relative error of {error:.3g}"
