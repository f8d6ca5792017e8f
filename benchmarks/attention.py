"""Dense attention workloads in bf16, with the peers that can run each."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .timing import OURS, Call, Workload

PREFILL = [(4096, 128), (16384, 128), (32768, 128), (16384, 64), (16384, 256)]  # tokens, head dim


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def flops(cached: int, new: int, heads: int, both_dims: int) -> float:
    return 2 * new * (cached + (new + 1) / 2) * heads * both_dims


def check_rows(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: list[Tensor] | None = None,
    new: list[int] | None = None,
    window: int | None = None,
) -> None:
    """Compares rows spread over the batch with fp32. Sequence b has the keys `slots[b]`, and `new[b]` queries."""
    slots, new = slots or [torch.arange(len(k), device=k.device)], new or [len(q)]
    ends, out = list(itertools.accumulate(new)), out.reshape(len(q), q.shape[1], -1)
    longest = max(range(len(slots)), key=lambda index: len(slots[index]))
    for row in {*torch.linspace(0, len(q) - 1, 8).long().tolist(), ends[longest] - 1}:
        sequence = bisect.bisect_right(ends, row)
        seen = slots[sequence][: len(slots[sequence]) - ends[sequence] + row + 1][-(window or 0) :]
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
    check = functools.partial(check_rows, q=q, k=k, v=v)
    return Workload(f"{tokens // 1024}k, dim {dim}", contenders, check, flops=flops(0, tokens, 32, 2 * dim))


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
