"""Turns flash-attn's arguments into attention calls.

The replayed functions take the fields of `Options` one by one, and leave the LSE in the layout that the kernels write.
Replay is safe: wherever a torch op computes an input or a result, a kernel gets memory that is neither an argument nor
returned, and such a call is never repeated.
"""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor

from ... import _attention
from ..._attention import AttentionCall
from ..._attention.call import UNBOUNDED
from ..._attention.layouts import MAX_HEAD_DIM
from ..._runtime import checks as check
from ..._runtime import replay
from .. import _pages, _places
from . import scales
from .options import Options, either

Result = Tensor | tuple[Tensor, Tensor]


@replay.entry
def attend_batched(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> Result:
    options = Options(*fields)
    check.tensor("q", q, check.STORED, dims=(4,))
    check.tensor("k", k, check.STORED, dims=(4,))
    call = _attention.dense(widened(q), k, v, out=options.out)
    descales = set_options(call, q, options)
    return finish(call, q, options, descales)


@replay.entry
def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    page_table: Tensor | None,
    *fields: Any,
) -> Result:
    options = Options(*fields)
    check.tensor("q", q, check.STORED, dims=(3,))
    batch = check.running_sum("cu_seqlens_q", cu_seqlens_q, q.device).shape[0] - 1
    lengths = None
    if seqused_k is not None:
        lengths = check.vector("seqused_k", seqused_k, q.device, batch)
    if seqused_q is not None:
        seqused_q = check.vector("seqused_q", seqused_q, q.device, batch)
        if options.alibi_slopes is not None:
            raise NotImplementedError("seqused_q cannot go with alibi_slopes")

    table = check_table(block_table, page_table, q.device, batch)
    common: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "out": options.out, "names": ("q", "k", "v", "out")}
    if table is None:
        if lengths is None:
            check.tensor("cu_seqlens_k", cu_seqlens_k, check.INDICES)
        call = _attention.dense(widened(q), k, v, cu_seqlens_k=cu_seqlens_k, kv_lens=lengths, **common)
    else:
        check.tensor("k", k, check.STORED, dims=(4,))
        if lengths is None:
            lengths = check.running_sum("cu_seqlens_k", cu_seqlens_k, q.device, batch).diff()
        call = _attention.paged(widened(q), k, v, table, lengths, **common)
    descales = set_options(call, q, options)
    return finish(call, q, options, descales, seqused_q)


def widened(tensor: Tensor) -> Tensor:
    """fp8 becomes bf16, which is exact, and is the dtype of the original's result."""
    return tensor.to(torch.bfloat16) if tensor.dtype in check.FP8 else tensor


def unstack(name: str, stacked: Tensor, dims: int, parts: int) -> tuple[Tensor, ...]:
    """Views of the `parts` that lie along the dimension before the heads."""
    check.tensor(name, stacked, check.STORED, dims=(dims,))
    check.shape(name, stacked, (*stacked.shape[:-3], parts, *stacked.shape[-2:]), f"{parts} parts before the heads")
    return stacked.unbind(-3)


def check_table(
    block_table: Tensor | None, page_table: Tensor | None, device: torch.device, batch: int | None
) -> Tensor | None:
    table = either("block_table", block_table, "page_table", page_table)
    if table is None:
        return None
    name = "block_table" if page_table is None else "page_table"
    check.tensor(name, table, check.INDICES, device, (2,))
    if batch is not None:
        check.shape(name, table, (batch, table.shape[1]), "a row for each sequence")
    return table


def set_options(call: AttentionCall, q: Tensor, options: Options) -> scales.Scales:
    """Makes every check, so that `finish` refuses nothing after a cache has been written."""
    queries = call.queries
    descales = scales.read(call, q, options)
    if options.qv is not None:
        _check_qv(call, q, options.qv, descales)
    if options.scale is not None:
        call.scoring.scale = check.number("softmax_scale", options.scale)
    elif options.qv is not None and options.scale_counts_qv:
        call.scoring.scale = (queries.dim + call.kv.v_dim) ** -0.5
    left = options.left if options.left >= 0 else None
    right = options.right if options.right >= 0 else None
    _attention.set_reach(call, left, right)
    if options.s_aux is not None:
        check.vector("s_aux", options.s_aux, q.device, queries.heads, "one for each query head", check.FLOATS)
    softcap = options.softcap
    if softcap is not None and check.number("softcap", softcap) <= 0:
        softcap = None
    sinks = either("s_aux", options.s_aux, "sinks", options.sinks)
    _attention.set_biases(call, softcap, sinks, options.alibi_slopes)
    call.tuning.num_splits = options.num_splits
    return descales


def finish(
    call: AttentionCall, q: Tensor, options: Options, descales: scales.Scales, seqused_q: Tensor | None = None
) -> Result:
    if options.qv is not None:
        _add_qv(call, options.qv)
    factors = None
    if call.queries.batch > 0:
        factors = scales.apply(call, descales)
        if options.chunk or seqused_q is not None:
            _set_key_ranges(call, options.chunk, seqused_q)
    if factors is None:
        _attention.attend(call, options.return_lse)
    else:
        _attend_and_scale(call, options.return_lse, factors)
    return _attention.result(call, q, options.out)


def heads_first(result: Result) -> Result:
    """The result, with its LSE in the original's layout."""
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, lse.transpose(-2, -1).contiguous()


def _check_qv(call: AttentionCall, q: Tensor, qv: Tensor, descales: scales.Scales) -> None:
    check.tensor("qv", qv, (q.dtype,), q.device)
    check.shape("qv", qv, (*q.shape[:-1], call.kv.v_dim), "q's shape, with the values' head dim")
    if call.queries.dim + call.kv.v_dim > MAX_HEAD_DIM:
        raise ValueError(f"the head dims of q and qv must add up to at most {MAX_HEAD_DIM}, got {qv.shape[-1]} for qv")
    if descales.logits is not None or descales.values is not None:
        raise NotImplementedError("qv cannot go with q_descale, k_descale or v_descale")


def _add_qv(call: AttentionCall, qv: Tensor) -> None:
    """`q . k + qv . v` is one product of longer rows, whose first columns are the values."""
    queries = call.queries
    kv = call.kv
    qv = widened(qv).reshape(*queries.q.shape[:3], kv.v_dim)
    queries.q = torch.cat([qv, queries.q], 3)  # always a copy, since a replay could not tell whether `v` is beside `k`
    kv.k, kv.page_table = _pages.join_caches(kv.v, kv.k, kv.page_table)
    kv.v = kv.k[..., : qv.shape[3]]


def _set_key_ranges(call: AttentionCall, chunk: int, seqused_q: Tensor | None) -> None:
    sequence, offset = _places.of_queries(call)
    position = _places.first_positions(call, seqused_q)[sequence] + offset
    first, end = call.visibility.key_range(position, position)
    if chunk:
        chunk_start = position - position % chunk
        first = first.maximum(chunk_start)
        end = end.minimum(chunk_start + chunk)
    if seqused_q is not None:
        end = end.masked_fill(offset >= seqused_q[sequence], 0)
        _attention.set_reach(call, None, None)  # the kernels would count positions from the last of all queries
    call.visibility.key_ranges = torch.stack([first, end], 2).clamp(0, UNBOUNDED)


def _attend_and_scale(call: AttentionCall, return_lse: bool, factors: Tensor) -> None:
    out = call.outputs.out
    unscaled = dataclasses.replace(call.outputs, out=out.new_empty(out.shape, dtype=torch.float32), own_out=True)
    _attention.attend(dataclasses.replace(call, outputs=unscaled), return_lse)
    out.copy_(unscaled.out * factors)
    call.outputs.lse = unscaled.lse


def warn_of_a_static_cache(k: Tensor) -> None:
    """transformers marks its static caches for torch.compile, and hands over a transposed view of the whole."""
    cache = getattr(k, "_base", None)
    if (
        cache is not None
        and hasattr(cache, "_dynamo_static_input_type")
        and cache.numel() == k.numel()
        and k.stride(2) > k.stride(1)
    ):
        warnings.warn(
            "flash_attn_func got a whole static cache with no length: unless the cache is full, the result is wrong. "
            "With transformers, use attn_implementation=ops.hf.register()",
            stacklevel=3,
        )
