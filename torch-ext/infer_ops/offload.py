"""Exact attention over keys and values that stay in host memory."""

import dataclasses

import torch
from torch import Tensor

from . import _attention
from ._attention.call import Problem
from ._offload import plan, stream
from ._offload.staging import Stager, is_direct, key_bytes
from ._ops import add_op_namespace_prefix
from ._runtime import checks as check
from ._runtime import debug, dispatch, driver, records
from ._runtime.gradients import refuse_gradients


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
    whole = _attention.detached(
        q, k, v, torch.device("cpu"), scale=scale, kv_starts=kv_starts, out=out, out_dtype=out_dtype
    )
    _attention.set_window(whole, causal, window)
    _attention.set_biases(whole, softcap, sinks)
    _attention.set_kv_scales(whole, k_scale, v_scale)
    _check_tail(q, k, v, k_tail, v_tail)
    _attention.check_length(whole, k.shape[-3] + (0 if k_tail is None else k_tail.shape[-3]))
    limits = [
        2**30 if size is None else check.integer(name, size, minimum=1)
        for name, size in (("q_chunk_size", q_chunk_size), ("kv_chunk_size", kv_chunk_size))
    ]
    limits.append(check.integer("budget", budget))

    if check.flag("return_lse", return_lse):
        whole.lse = whole.q.new_empty(whole.q.shape[:3], dtype=torch.float32)
    tensors = [x if x is None or x.dim() == 4 else x[None] for x in (k, v, k_tail, v_tail)]
    with torch.no_grad():
        if dispatch.is_traced(q):
            _run_op(tensors, limits, *[getattr(whole, name) for name in type(whole).__slots__])
        else:
            _run(tensors, limits, whole)
    refuse_gradients((whole.out, whole.lse), (q, k_tail, v_tail, k, v, sinks, whole.k_scale, whole.v_scale))
    return _attention.result(whole, q, out)


def chunked_prefill_causal(q: Tensor, k_cpu: Tensor, v_cpu: Tensor, q_chunk_size: int, kv_chunk_size: int) -> Tensor:
    """Causal `offloaded_attention`, in chunks of at most these sizes. Fewer queries than keys are the last ones."""
    for name, tensor in ("k_cpu", k_cpu), ("v_cpu", v_cpu):
        check.tensor(name, tensor, check.STORED)
    out = offloaded_attention(q, k_cpu, v_cpu, causal=True, q_chunk_size=q_chunk_size, kv_chunk_size=kv_chunk_size)
    assert isinstance(out, Tensor)
    return out


def _check_tail(q: Tensor, k: Tensor, v: Tensor, k_tail: Tensor | None, v_tail: Tensor | None) -> None:
    if (k_tail is None) != (v_tail is None):
        raise ValueError(f"k_tail and v_tail go together, but {'k_tail' if k_tail is None else 'v_tail'} is None")
    if k_tail is not None and v_tail is not None:
        for name, tail, like in ("k", k_tail, k), ("v", v_tail, v):
            check.tensor(f"{name}_tail", tail, (q.dtype,), q.device, (like.dim(),))
            shape = *like.shape[:-3], k_tail.shape[-3], *like.shape[-2:]
            check.shape(f"{name}_tail", tail, shape, f"that of {name}, with k_tail's tokens")


def _plan(whole: Problem, k: Tensor, v: Tensor, most_queries: int, most_keys: int, budget: int) -> plan.Plan:
    _, tokens, heads, v_dim = whole.out.shape
    counts = whole.batch, min(tokens, most_queries), min(k.shape[1], most_keys)
    wave = plan.wave_queries(driver.card(whole.q.device).cores if whole.q.is_cuda else 1, heads)
    return plan.choose("budget", budget, *counts, plan.query_bytes(heads, v_dim), key_bytes(k, v), wave)


def _run(tensors: list[Tensor | None], limits: list[int], whole: Problem) -> None:
    k, v, k_tail, v_tail = tensors
    assert k is not None and v is not None
    sizes = _plan(whole, k, v, *limits)
    if whole.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("offloaded_attention waits for its copies on the host, so a CUDA graph cannot capture it")
    segments = [stream.Segment([(k, v)], on_host=True)]
    if k_tail is not None and v_tail is not None:
        segments.append(stream.Segment([(check.unit_stride(k_tail), check.unit_stride(v_tail))], on_host=False))
    if whole.kv_starts is not None and dispatch.is_debugging(whole.q):
        debug.check_range("kv_starts", whole.kv_starts, 0, sum(segment.tokens for segment in segments))
    if whole.out.numel() == 0:
        return
    # Blocks are written while later ones still read the inputs.
    out = whole.out
    overlaps = not whole.own_out and any(_attention.shares_memory(out, x) for x in (whole.q, *tensors))
    work = dataclasses.replace(whole, out=torch.empty_like(out)) if overlaps else whole
    # Under a window, a key meets only the queries that are near it.
    readers = min(sizes.queries, whole.left + whole.right + 1)
    flops_per_byte = 2 * whole.q.shape[2] // (k.shape[2] * k.element_size())
    growth = plan.growth(readers, flops_per_byte, is_direct(k[0], v[0]))
    stager = Stager(whole.q.device, sizes.rows * sizes.keys * key_bytes(k, v))
    try:
        stream.attend(work, segments, sizes, stager, growth)
    finally:
        stager.finish()
    if overlaps:
        out.copy_(work.out)


_run_op = torch.library.custom_op(
    add_op_namespace_prefix("offloaded_attention"),
    lambda tensors, limits, *fields: _run(tensors, limits, Problem(*fields)),
    mutates_args=("out", "lse"),
    schema="(Tensor?[] tensors, SymInt[] limits, " + records.schema(Problem, ("out", "lse"))[1:],
)
_run_op.register_fake(lambda *arguments: None)
