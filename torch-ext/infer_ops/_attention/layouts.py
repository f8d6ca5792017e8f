"""Checks where a call keeps its queries, keys and values, and turns each layout into an `AttentionCall`."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from .call import KV, UNBOUNDED, AttentionCall, Outputs, Queries, Scoring, Tuning, Visibility

MAX_HEAD_DIM = 576
MAX_SCALE = 2e38

Names = tuple[str, str, str, str]  # what the public function calls q, k, v and out


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    names: Names = ("q", "k", "v", "out"),
) -> AttentionCall:
    """Each of the queries and the keys is batched `[B, T, H, D]`, packed `[T, H, D]`, or one sequence `[T, H, D]`."""
    call = _start(q, k, v, cu_seqlens_q, scale, out, out_dtype, names)
    batch = call.queries.batch
    if cu_seqlens_k is not None:
        if k.dim() != 3:
            raise ValueError(f"with cu_seqlens_k, {names[1]} must be [tokens, heads, dim], got {list(k.shape)}")
        call.kv.cu_seqlens = check.running_sum("cu_seqlens_k", cu_seqlens_k, q.device, batch)
    elif call.kv.k.shape[0] != batch:
        raise ValueError(
            f"{names[0]} holds {batch} sequences, so {names[1]} must be [{batch}, tokens, heads, dim], "
            f"or packed with cu_seqlens_k; got {list(k.shape)}"
        )
    if kv_starts is not None:
        call.kv.starts = check.vector("kv_starts", kv_starts, q.device, batch)
    if kv_lens is not None:
        call.kv.lengths = check.vector("kv_lens", kv_lens, q.device, batch)
    check_length(call, call.kv.capacity)
    return call


def paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    names: Names = ("q", "k_cache", "v_cache", "out"),
) -> AttentionCall:
    """The caches are `[pages, page size, H, D]`, or `[slots, H, D]`. `[B, H, D]` queries alone are one a sequence."""
    call = _start(q, k_cache, v_cache, cu_seqlens_q, scale, out, out_dtype, names)
    if q.dim() == 3 and cu_seqlens_q is None:
        call.queries.q = call.queries.q.transpose(0, 1)
        call.outputs.out = call.outputs.out.transpose(0, 1)
        call.queries.batch = q.shape[0]
    if k_cache.dim() == 3:
        _use_slots_as_pages(call.kv)
    check.tensor("page_table", page_table, check.INDICES, q.device, (2,))
    if page_table.shape[0] != call.queries.batch:
        raise ValueError(
            f"page_table must have {call.queries.batch} rows (one for each sequence of {names[0]}), "
            f"got shape {list(page_table.shape)}"
        )
    call.kv.page_table = check.unit_stride(page_table)
    call.kv.lengths = check.vector("kv_lens", kv_lens, q.device, call.queries.batch)
    check_length(call, call.kv.capacity)
    return call


def extend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor | None,
    scale: float | None,
    max_len_extend: object = None,
) -> AttentionCall:
    """Packed queries on a cached prefix, then on their own keys. Without `kv_indices` the buffers are packed."""
    check.tensor("q_extend", q, check.FLOATS, dims=(3,))
    check.tensor("k_buffer", k_buffer, check.STORED, dims=(3,))
    check.tensor("o_extend", out, check.FLOATS)
    qo_indptr = check.running_sum("qo_indptr", qo_indptr, q.device)
    if scale is not None:
        scale = check.number("sm_scale", scale)
    names = ("q_extend", "k_buffer", "v_buffer", "o_extend")
    call = _start(q, k_buffer, v_buffer, qo_indptr, scale, out, None, names)
    for name, fresh, cached in ("k_extend", k, k_buffer), ("v_extend", v, v_buffer):
        check.tensor(name, fresh, (q.dtype,), q.device)
        check.shape(name, fresh, (q.shape[0], *cached.shape[1:]), "q_extend's tokens, the buffer's heads and dim")
    call.kv.fresh_k = _rows(k)
    call.kv.fresh_v = _rows(v)
    call.kv.cu_seqlens = check.running_sum("kv_indptr", kv_indptr, q.device, call.queries.batch)
    call.outputs.clear_padding = False
    if isinstance(max_len_extend, int) and 0 < max_len_extend <= q.shape[0]:
        call.tuning.longest_queries = max_len_extend
    if kv_indices is not None:
        _use_slots_as_pages(call.kv)
        call.kv.page_table = check.vector("kv_indices", kv_indices, q.device)[None]
    check_length(call, call.kv.capacity)
    return call


def detached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_device: torch.device,
    *,
    scale: float | None = None,
    kv_starts: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> AttentionCall:
    """A batched call whose keys come later, in parts. Its own `k` and `v` have their shapes, but no tokens."""
    check.tensor("q", q, check.FLOATS, dims=(3, 4))
    for name, tensor in ("k", k), ("v", v):
        check.tensor(name, tensor, check.STORED, dims=(q.dim(),))
        if tensor.device != kv_device:
            raise ValueError(f"{name} must be on {kv_device}, got {tensor.device}")
    _check_heads(q, k, v, ("q", "k", "v", "out"), kv_device)
    check.shape("k", k, (*q.shape[:-3], *k.shape[-3:]), "one row for each of q's sequences")
    no_k = q.new_empty((*k.shape[:-3], 0, *k.shape[-2:]), dtype=k.dtype)
    no_v = q.new_empty((*v.shape[:-3], 0, *v.shape[-2:]), dtype=v.dtype)
    return dense(q, no_k, no_v, scale=scale, kv_starts=kv_starts, out=out, out_dtype=out_dtype)


def check_length(call: AttentionCall, keys: int) -> None:
    tokens = keys + call.queries.q.shape[1]
    if tokens >= UNBOUNDED:
        raise ValueError(f"a sequence can address fewer than {UNBOUNDED} tokens, got {tokens}")


def result(call: AttentionCall, q: Tensor, out: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    """What a public function returns, in the layout of its `q`."""
    outputs = call.outputs
    if out is None:
        out = outputs.out if q.dim() == 4 else outputs.out.flatten(0, 1)
    if outputs.lse is None:
        return out
    return out, outputs.lse.view(q.shape[:-1])


def _start(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    scale: Any,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    names: Names,
) -> AttentionCall:
    _check_heads(q, k, v, names)
    rows = math.prod(q.shape[:-1])
    if rows >= UNBOUNDED:
        raise ValueError(f"a call takes fewer than {UNBOUNDED} queries times heads, got {rows}")
    own_out = out is None
    out = _output(q, v, out, out_dtype, names[3])
    batch = q.shape[0] if q.dim() == 4 else 1
    if cu_seqlens_q is not None:
        if q.dim() != 3:
            raise ValueError(f"with cu_seqlens_q, {names[0]} must be [tokens, heads, dim], got {list(q.shape)}")
        cu_seqlens_q = check.running_sum("cu_seqlens_q", cu_seqlens_q, q.device)
        batch = cu_seqlens_q.shape[0] - 1
    scale = q.shape[-1] ** -0.5 if scale is None else check.number("scale", scale)
    if abs(scale) > MAX_SCALE:
        raise ValueError(f"the scale must lie between -{MAX_SCALE} and {MAX_SCALE}, since logits are fp32; got {scale}")
    if out.dim() == 3:
        out = out[None]
    queries = Queries(_rows(q), batch, cu_seqlens_q)
    kv = KV(_rows(k), _rows(v))
    return AttentionCall(queries, kv, Visibility(), Scoring(scale), Outputs(out, own_out), Tuning())


def _check_heads(q: Tensor, k: Tensor, v: Tensor, names: Names, kv_device: torch.device | None = None) -> None:
    q_name, k_name, v_name, _ = names
    check.tensor(q_name, q, check.FLOATS, dims=(3, 4))
    check.tensor(k_name, k, (q.dtype, *check.FP8), kv_device or q.device, (3, 4))
    check.tensor(v_name, v, (k.dtype,), k.device, (k.dim(),))
    heads, dim = q.shape[-2:]
    kv_heads, k_dim = k.shape[-2:]
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"{k_name} and {v_name} may differ only in head dim, got {list(k.shape)} and {list(v.shape)}")
    if k_dim != dim:
        raise ValueError(f"{k_name} must have {q_name}'s head dim, {dim}; got shape {list(k.shape)}")
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"{q_name}'s {heads} heads must be a positive multiple of {k_name}'s {kv_heads}. "
            f"Heads are the last dimension but one; got shapes {list(q.shape)} and {list(k.shape)}"
        )
    for name, size in (q_name, dim), (v_name, v.shape[-1]):
        if not 1 <= size <= MAX_HEAD_DIM:
            raise ValueError(f"{name}'s head dim must be between 1 and {MAX_HEAD_DIM}, got {size}")


def _output(q: Tensor, v: Tensor, out: Tensor | None, dtype: torch.dtype | None, name: str) -> Tensor:
    check.output_dtype(dtype)
    shape = (*q.shape[:-1], v.shape[-1])
    if out is None:
        return q.new_empty(shape, dtype=dtype)
    check.tensor(name, out, check.FLOATS if dtype is None else (dtype,), q.device)
    check.shape(name, out, shape, "the queries' shape, with the values' head dim")
    check.writable(name, out)
    return out


def _rows(tensor: Tensor) -> Tensor:
    """With four dimensions, of which the last is dense."""
    tensor = check.unit_stride(tensor)
    return tensor if tensor.dim() == 4 else tensor[None]


def _use_slots_as_pages(kv: KV) -> None:
    """Turns `[1, slots, H, D]` into pages of one token."""
    kv.k = kv.k.transpose(0, 1)
    kv.v = kv.v.transpose(0, 1)
