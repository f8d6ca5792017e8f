"""Plans a call of `offloaded_attention`, and streams its keys through buffers of its own."""

import dataclasses

import torch
from torch import Tensor

from .._attention import AttentionCall, shares_memory
from .._runtime import checks as check
from .._runtime import dispatch, driver
from . import plan, stream
from .call import OffloadCall
from .staging import Stager, is_direct, key_bytes


@torch.no_grad()
def attend(call: OffloadCall) -> None:
    whole = call.attention
    q = whole.queries.q
    k = _batched(call.k)
    v = _batched(call.v)
    sizes = _plan(call, k, v)
    if dispatch.is_capturing(q):
        raise RuntimeError("offloaded_attention waits for its copies on the host, so a CUDA graph cannot capture it")
    out = whole.outputs.out
    if out.numel() == 0:
        return

    segments = [stream.Segment([(k, v)], on_host=True)]
    if call.k_tail is not None and call.v_tail is not None:
        k_tail = check.unit_stride(_batched(call.k_tail))
        v_tail = check.unit_stride(_batched(call.v_tail))
        segments.append(stream.Segment([(k_tail, v_tail)], on_host=False, is_scaled=False))

    # Blocks are written while later ones still read the inputs.
    inputs = (q, k, v, call.k_tail, call.v_tail)
    overlaps = not whole.outputs.own_out and any(shares_memory(out, tensor) for tensor in inputs)
    if overlaps:
        whole = dataclasses.replace(whole, outputs=dataclasses.replace(whole.outputs, out=torch.empty_like(out)))

    growth = _growth(whole, sizes, k, v)
    stager = Stager(q.device, sizes.rows * sizes.keys * key_bytes(k, v))
    try:
        stream.attend(whole, segments, sizes, stager, growth)
    finally:
        stager.finish()
    if overlaps:
        out.copy_(whole.outputs.out)


def _batched(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor[None]


def _plan(call: OffloadCall, k: Tensor, v: Tensor) -> plan.Plan:
    queries = call.attention.queries
    cores = driver.card(queries.q.device).cores if queries.q.is_cuda else 1
    return plan.choose(
        "budget",
        call.budget,
        rows=queries.batch,
        queries=min(queries.tokens, call.most_queries),
        keys=min(k.shape[1], call.most_keys),
        per_query=plan.query_bytes(queries.heads, v.shape[3]),
        per_key=key_bytes(k, v),
        wave=plan.wave_queries(cores, queries.heads),
    )


def _growth(whole: AttentionCall, sizes: plan.Plan, k: Tensor, v: Tensor) -> int | None:
    # Under a window, a key meets only the queries that are near it.
    low, high = whole.visibility.key_range(0, 0)
    readers = min(sizes.queries, high - low)
    flops_per_byte = 2 * whole.queries.heads // (k.shape[2] * k.element_size())
    return plan.growth(readers, flops_per_byte, is_direct(k[0], v[0]))
