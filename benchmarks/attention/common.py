"""What the attention benchmarks share: random inputs, a count of FLOPs and a check of results."""

import bisect
import itertools

import torch
from torch import Tensor


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def random_qkv(queries: int, keys: int, dim: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence with Llama-3-8B's 32 query heads and 8 KV heads."""
    return randn(queries, 32, dim), randn(keys, 8, dim), randn(keys, 8, dim)


def causal_flops(cached: int, new: int, heads: int, qk_dim: int, v_dim: int) -> float:
    mean_keys = cached + (new + 1) / 2
    return 2 * new * mean_keys * heads * (qk_dim + v_dim)


def check_rows(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: list[Tensor] | None = None,
    query_counts: list[int] | None = None,
    window: int | None = None,
) -> None:
    """Compares rows spread over the batch with causal attention in fp32.

    Sequence b has the keys `slots[b]`, and `query_counts[b]` queries. By default there is one sequence.
    """
    slots = slots or [torch.arange(len(k), device=k.device)]
    query_ends = list(itertools.accumulate(query_counts or [len(q)]))
    queries, heads, dim = q.shape
    kv_heads = k.shape[1]
    out = out.reshape(queries, heads, -1)

    longest = max(range(len(slots)), key=lambda sequence: len(slots[sequence]))
    rows = set(torch.linspace(0, queries - 1, 8).long().tolist())
    rows.add(query_ends[longest] - 1)
    for row in rows:
        sequence = bisect.bisect_right(query_ends, row)
        later_queries = query_ends[sequence] - row - 1
        seen = slots[sequence][: len(slots[sequence]) - later_queries]
        if window:
            seen = seen[-window:]
        query = q[row].float().unflatten(0, (kv_heads, -1)) * dim**-0.5
        weights = torch.einsum("hgd,shd->hgs", query, k[seen].float()).softmax(-1)
        exact = torch.einsum("hgs,shd->hgd", weights, v[seen].float()).flatten(0, 1)
        error = float((out[row] - exact).norm() / exact.norm())
        assert error < 0.01, f"row {row} has a relative error of {error:.3g}"
