"""Exact attention over keys and values that are spread over the ranks of a process group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _attention
from ._attention import parts
from ._attention.call import Problem
from ._runtime import checks as check
from ._runtime.gradients import refuse_gradients


def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    group: Any = None,
    shard_lens: Sequence[int] | None = None,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over the ranks' keys and values, joined in rank order. Every rank calls it and gets the whole result.

    Args:
        q: `[B, T, H, D]`, or `[T, H, D]` for one sequence; the same on every rank, like all options but the scales.
        k: this rank's keys, `[B, S, Hkv, D]` or `[S, Hkv, D]`. S may differ between ranks, and may be 0.
        v: its values.
        group: a `torch.distributed` process group. Default: all ranks.
        shard_lens: each rank's S. Without it the ranks exchange their shapes, which syncs, and a bad argument on one
            rank raises on all of them.
        kv_starts: `[B]` keys to skip at the start of each joined sequence (left padding).

    The other arguments and the result are those of `attention`.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("sharded_attention needs a process group: call torch.distributed.init_process_group first")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group must include the calling process")
    try:
        check.tensor("q", q, check.FLOATS)
        check.output_dtype(out_dtype)
        whole = _attention.detached(q, k, v, q.device, scale=scale, kv_starts=kv_starts, out_dtype=torch.float32)
        return_lse = check.flag("return_lse", return_lse)
        _attention.set_window(whole, check.flag("causal", causal), window)
        _attention.set_biases(whole, softcap, sinks)
        _attention.set_kv_scales(whole, k_scale, v_scale)
    except (TypeError, ValueError):
        if shard_lens is None:
            fallback = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
            _exchange(torch.full((8,), -1, device=q.device if isinstance(q, Tensor) else fallback), ranks, group)
        raise
    own = k.shape[-3]
    lengths = _agree(whole, own, ranks, group) if shard_lens is None else _check_lengths(shard_lens, own, rank, ranks)
    _attention.check_length(whole, sum(lengths))

    with torch.no_grad():
        k_rows, v_rows = (check.unit_stride(x if x.dim() == 4 else x[None]) for x in (k, v))
        everything = slice(0, whole.batch), slice(0, whole.q.shape[1])
        part = parts.part(whole, sum(lengths), *everything, k_rows, v_rows, sum(lengths[:rank]))
        part.sinks = whole.sinks if rank == 0 else None
        _attention.attend(part, return_lse=True)
        assert part.lse is not None
        # Each rank weighs its own result by its share of the softmax, so that what is left is a sum.
        lse = _exchange(part.lse, ranks, group).logsumexp(0)
        share = (part.lse - lse.clamp_min(torch.finfo(torch.float32).min)).exp()
        merged = part.out.mul_(share[..., None])
        if merged.numel():
            dist.all_reduce(merged, group=group)
    whole.out, whole.lse = merged.to(out_dtype or q.dtype), lse if return_lse else None
    refuse_gradients((whole.out, whole.lse), (q, k, v, sinks, whole.k_scale, whole.v_scale))
    return _attention.result(whole, q, None)


def _exchange(own: Tensor, ranks: int, group: Any) -> Tensor:
    """Every rank's tensor, stacked."""
    if own.numel() and torch.compiler.is_compiling():
        # Compiled, a gather becomes the coalesced kind, on which gloo crashes with GPU tensors. A sum does the same.
        everyone = own.new_zeros(ranks * own.numel())
        everyone.view(ranks, -1)[dist.get_rank(group)] = own.flatten()
        dist.all_reduce(everyone, group=group)
    else:
        everyone = own.new_empty(ranks * own.numel())
        if own.numel():
            dist.all_gather_into_tensor(everyone, own.flatten(), group=group)
    return everyone.view(ranks, *own.shape)


def _agree(whole: Problem, keys: int, ranks: int, group: Any) -> list[int]:
    """Each rank's key count, once all ranks are known to make the same call."""
    facts = [keys, *whole.q.shape, whole.out.shape[3], whole.left, whole.right]
    table = _exchange(torch.tensor(facts, dtype=torch.int64, device=whole.q.device), ranks, group).tolist()
    if bad := [rank for rank, row in enumerate(table) if row[0] < 0]:
        raise ValueError(f"rank {bad[0]} refused its arguments to sharded_attention")
    for rank, row in enumerate(table):
        if row[1:6] != table[0][1:6]:
            raise ValueError(
                f"every rank needs the same [B, T, H, D, Dv], but rank 0 has {table[0][1:6]} and rank {rank} {row[1:6]}"
            )
        if row[6:] != table[0][6:]:
            raise ValueError(f"every rank needs the same causal and window, but ranks 0 and {rank} differ")
    return [row[0] for row in table]


def _check_lengths(shard_lens: Any, keys: int, rank: int, ranks: int) -> list[int]:
    if not isinstance(shard_lens, (list, tuple)):
        raise TypeError(f"shard_lens must be a list of integers, got {type(shard_lens).__name__}")
    if len(shard_lens) != ranks:
        raise ValueError(f"shard_lens must have {ranks} entries (one for each rank), got {len(shard_lens)}")
    lengths = [check.integer(f"shard_lens[{index}]", shard_lens[index], minimum=0) for index in range(ranks)]
    if lengths[rank] != keys:
        raise ValueError(f"shard_lens[{rank}] is {lengths[rank]}, but this rank's k has {keys} tokens")
    return lengths
