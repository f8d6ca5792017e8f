"""Exact attention over keys and values that are spread over the ranks of a process group."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from . import _attention
from ._attention import AttentionCall
from ._runtime import checks as check
from ._runtime.gradients import refuse_gradients

_FACTS = 8  # that the ranks exchange: a key count, five sizes, and the two sides of the reach


@overload
def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    group: Any = ...,
    shard_lens: Sequence[int] | None = ...,
    kv_starts: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    group: Any = ...,
    shard_lens: Sequence[int] | None = ...,
    kv_starts: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    group: Any = ...,
    shard_lens: Sequence[int] | None = ...,
    kv_starts: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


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
    is_outsider = isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER
    if not (group is None or is_outsider or isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group must be a torch.distributed process group or None, got {type(group).__name__}")
    rank = dist.get_rank(group)
    ranks = dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group must include the calling process")
    try:
        check.tensor("q", q, check.FLOATS)
        check.output_dtype(out_dtype)
        call = _attention.detached(q, k, v, q.device, scale=scale, kv_starts=kv_starts, out_dtype=torch.float32)
        return_lse = check.flag("return_lse", return_lse)
        _attention.set_window(call, check.flag("causal", causal), window)
        _attention.set_biases(call, softcap, sinks)
        _attention.set_kv_scales(call, k_scale, v_scale)
    except (TypeError, ValueError):
        if shard_lens is None:
            _tell_of_refusal(q, ranks, group)
        raise
    own_keys = k.shape[-3]
    if shard_lens is None:
        lengths = _agree(call, own_keys, ranks, group)
    else:
        lengths = _check_lengths(shard_lens, own_keys, rank, ranks)
    _attention.check_length(call, sum(lengths))

    outputs = call.outputs
    with torch.no_grad():
        lse = _attend_and_merge(call, k, v, lengths, rank, group)
    # `outputs.out` was made outside `no_grad`. A view that was made inside could not be tied to the inputs.
    outputs.out = outputs.out.to(out_dtype or q.dtype)
    if return_lse:
        outputs.lse = lse
    refuse_gradients((outputs.out, outputs.lse), (q, k, v, sinks, call.kv.k_scale, call.kv.v_scale))
    return _attention.result(call, q, None)


def _attend_and_merge(call: AttentionCall, k: Tensor, v: Tensor, lengths: list[int], rank: int, group: Any) -> Tensor:
    """Fills the call's fp32 output, and returns the LSE."""
    if k.dim() == 3:
        k = k[None]
        v = v[None]
    rows = slice(0, call.queries.batch)
    tokens = slice(0, call.queries.tokens)
    first_key = sum(lengths[:rank])
    part = call.part(sum(lengths), rows, tokens, check.unit_stride(k), check.unit_stride(v), first_key)
    if rank == 0:
        part.scoring.sinks = call.scoring.sinks
    _attention.attend(part, return_lse=True)
    own_lse = part.outputs.lse
    assert own_lse is not None

    # Each rank weighs its own result by its share of the softmax, so that what is left is a sum.
    lse = _exchange(own_lse, len(lengths), group).logsumexp(0)
    share = (own_lse - lse.clamp_min(torch.finfo(torch.float32).min)).exp()
    out = part.outputs.out.mul_(share[..., None])
    if out.numel():
        dist.all_reduce(out, group=group)
    return lse


def _tell_of_refusal(q: Any, ranks: int, group: Any) -> None:
    """Takes this rank's turn in `_agree`, so that the others raise too and do not wait for it."""
    if isinstance(q, Tensor):
        device = q.device
    else:
        device = torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")
    _exchange(torch.full((_FACTS,), -1, device=device), ranks, group)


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


def _agree(call: AttentionCall, keys: int, ranks: int, group: Any) -> list[int]:
    """Each rank's key count, once all ranks are known to make the same call."""
    facts = [keys, *call.queries.q.shape, call.outputs.out.shape[3], call.visibility.left, call.visibility.right]
    table = _exchange(torch.tensor(facts, dtype=torch.int64, device=call.queries.q.device), ranks, group).tolist()
    for rank, row in enumerate(table):
        if row[0] < 0:
            raise ValueError(f"rank {rank} refused its arguments to sharded_attention")
    sizes = [row[1:6] for row in table]
    reaches = [row[6:] for row in table]
    for rank in range(1, ranks):
        if sizes[rank] != sizes[0]:
            raise ValueError(
                f"every rank needs the same [B, T, H, D, Dv], but rank 0 has {sizes[0]} and rank {rank} {sizes[rank]}"
            )
        if reaches[rank] != reaches[0]:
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
