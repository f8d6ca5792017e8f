"""Exact attention over keys and values that stay in host memory."""

from typing import Literal, overload

import torch
from torch import Tensor

from . import _attention
from ._offload import plan
from ._offload.call import OffloadCall, check_chunk_size, check_tail
from ._offload.op import OFFLOADED_ATTENTION
from ._runtime import checks as check

_CHUNKS_IN_A_BLOCK = 4


@overload
def offloaded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    k_tail: Tensor | None = ...,
    v_tail: Tensor | None = ...,
    kv_starts: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    budget: int = ...,
    q_chunk_size: int | None = ...,
    kv_chunk_size: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def offloaded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    k_tail: Tensor | None = ...,
    v_tail: Tensor | None = ...,
    kv_starts: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    budget: int = ...,
    q_chunk_size: int | None = ...,
    kv_chunk_size: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def offloaded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    k_tail: Tensor | None = ...,
    v_tail: Tensor | None = ...,
    kv_starts: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    budget: int = ...,
    q_chunk_size: int | None = ...,
    kv_chunk_size: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def offloaded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    k_tail: Tensor | None = None,
    v_tail: Tensor | None = None,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    budget: int = plan.DEFAULT_BUDGET,
    q_chunk_size: int | None = None,
    kv_chunk_size: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` with `k` and `v` in host memory: pinned, pageable or memory-mapped, with any strides.

    It returns once `k` and `v` have been read, so they may be changed at once. The GPU may then still be at work.

    Args:
        q: `[B, T, H, D]`, or `[T, H, D]` for one sequence. Every tensor but `k` and `v` is on its device.
        k: `[B, S, Hkv, D]` or `[S, Hkv, D]` on the CPU; q's dtype, or fp8.
        v: like `k`, with a head dim of its own.
        k_tail: keys on q's device that follow `k`, such as the queries' own. In q's dtype, and not scaled.
        v_tail: their values.
        budget: the most GPU memory to use beyond the arguments and the results, in bytes. Chunk sizes follow from it.
        q_chunk_size: a further limit on the queries of a sequence that are attended at once.
        kv_chunk_size: a further limit on the keys of a sequence that are copied at once.

    The other arguments and the result are those of `attention`.
    """
    call = _attention.detached(
        q, k, v, torch.device("cpu"), scale=scale, kv_starts=kv_starts, out=out, out_dtype=out_dtype
    )
    _attention.set_window(call, causal, window)
    _attention.set_biases(call, softcap, sinks)
    _attention.set_kv_scales(call, k_scale, v_scale)
    check_tail(q, k, v, k_tail, v_tail)
    tail_tokens = 0 if k_tail is None else k_tail.shape[-3]
    _attention.check_length(call, k.shape[-3] + tail_tokens)
    offloaded = OffloadCall(
        attention=call,
        k=k,
        v=v,
        k_tail=k_tail,
        v_tail=v_tail,
        most_queries=check_chunk_size("q_chunk_size", q_chunk_size),
        most_keys=check_chunk_size("kv_chunk_size", kv_chunk_size),
        budget=check.integer("budget", budget),
    )
    if check.flag("return_lse", return_lse):
        call.outputs.lse = q.new_empty(call.queries.q.shape[:3], dtype=torch.float32)
    OFFLOADED_ATTENTION(offloaded)
    return _attention.result(call, q, out)


def chunked_prefill_causal(q: Tensor, k_cpu: Tensor, v_cpu: Tensor, q_chunk_size: int, kv_chunk_size: int) -> Tensor:
    """Causal `offloaded_attention`, in chunks of these sizes. Fewer queries than keys are the last ones.

    Four chunks of queries share each copy of a chunk of keys, so that attention hides the copies.
    """
    for name, tensor in ("k_cpu", k_cpu), ("v_cpu", v_cpu):
        check.tensor(name, tensor, check.STORED)
    block = _CHUNKS_IN_A_BLOCK * check_chunk_size("q_chunk_size", q_chunk_size)
    return offloaded_attention(q, k_cpu, v_cpu, causal=True, q_chunk_size=block, kv_chunk_size=kv_chunk_size)
