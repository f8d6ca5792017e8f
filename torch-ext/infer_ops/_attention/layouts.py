"""Checks where a call keeps its queries, keys and values, and turns each layout into a `Problem`."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from .call import UNBOUNDED, Problem

MAX_HEAD_DIM = 576
MAX_SCALE = 2e38

Names = tuple[str, str, str, str]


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
) -> Problem:
    """Each of the queries and the keys is batched `[B, T, H, D]`, packed `[T, H, D]`, or one sequence `[T, H, D]`."""
    problem = _start(q, k, v, cu_seqlens_q, scale, out, out_dtype, names)
    if cu_seqlens_k is not None:
        if k.dim() != 3:
            raise ValueError(f"with cu_seqlens_k, {names[1]} must be [tokens, heads, dim], got {list(k.shape)}")
        problem.cu_seqlens_k = check.running_sum("cu_seqlens_k", cu_seqlens_k, q.device, problem.batch)
    elif problem.k.shape[0] != problem.batch:
        raise ValueError(
            f"{names[0]} holds {problem.batch} sequences, so {names[1]} must be [{problem.batch}, tokens, heads, dim], "
            f"or packed with cu_seqlens_k; got {list(k.shape)}"
        )
    if kv_starts is not None:
        problem.kv_starts = check.vector("kv_starts", kv_starts, q.device, problem.batch)
    if kv_lens is not None:
        problem.kv_lens = check.vector("kv_lens", kv_lens, q.device, problem.batch)
    return _within_limits(problem)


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
) -> Problem:
    """The caches are `[pages, page size, H, D]`, or `[slots, H, D]`. `[B, H, D]` queries alone are one a sequence."""
    problem = _start(q, k_cache, v_cache, cu_seqlens_q, scale, out, out_dtype, names)
    if q.dim() == 3 and cu_seqlens_q is None:
        problem.q, problem.out, problem.batch = problem.q.transpose(0, 1), problem.out.transpose(0, 1), q.shape[0]
    if k_cache.dim() == 3:
        problem.k, problem.v = problem.k.transpose(0, 1), problem.v.transpose(0, 1)
    check.tensor("page_table", page_table, check.INDICES, q.device, (2,))
    if page_table.shape[0] != problem.batch:
        raise ValueError(
            f"page_table must have {problem.batch} rows (one for each sequence of {names[0]}), "
            f"got shape {list(page_table.shape)}"
        )
    problem.page_table = check.unit_stride(page_table)
    problem.kv_lens = check.vector("kv_lens", kv_lens, q.device, problem.batch)
    return _within_limits(problem)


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
) -> Problem:
    """Packed queries on a cached prefix, then on their own keys. Without `kv_indices` the buffers are packed."""
    check.tensor("q_extend", q, check.FLOATS, dims=(3,))
    check.tensor("k_buffer", k_buffer, check.STORED, dims=(3,))
    check.tensor("o_extend", out, check.FLOATS)
    qo_indptr = check.running_sum("qo_indptr", qo_indptr, q.device)
    scale = None if scale is None else check.number("sm_scale", scale)
    problem = _start(
        q, k_buffer, v_buffer, qo_indptr, scale, out, None, ("q_extend", "k_buffer", "v_buffer", "o_extend")
    )
    for name, fresh, cached in ("k_extend", k, k_buffer), ("v_extend", v, v_buffer):
        check.tensor(name, fresh, (q.dtype,), q.device)
        check.shape(name, fresh, (q.shape[0], *cached.shape[1:]), "q_extend's tokens, the buffer's heads and dim")
    problem.fresh_k, problem.fresh_v = _rows(k), _rows(v)
    problem.cu_seqlens_k = check.running_sum("kv_indptr", kv_indptr, q.device, problem.batch)
    problem.clear_padding = False
    if kv_indices is not None:
        problem.k, problem.v = problem.k.transpose(0, 1), problem.v.transpose(0, 1)
        problem.page_table = check.vector("kv_indices", kv_indices, q.device)[None]
    return _within_limits(problem)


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
) -> Problem:
    """A batched call whose keys come later, in `parts`. Its own `k` and `v` have their shapes, but no tokens."""
    check.tensor("q", q, check.FLOATS, dims=(3, 4))
    for name, tensor in ("k", k), ("v", v):
        check.tensor(name, tensor, check.STORED, dims=(q.dim(),))
        if tensor.device != kv_device:
            raise ValueError(f"{name} must be on {kv_device}, got {tensor.device}")
    _check_heads(q, k, v, ("q", "k", "v", "out"), kv_device)
    check.shape("k", k, (*q.shape[:-3], *k.shape[-3:]), "one row for each of q's sequences")
    k, v = (q.new_empty((*x.shape[:-3], 0, *x.shape[-2:]), dtype=x.dtype) for x in (k, v))
    return dense(q, k, v, scale=scale, kv_starts=kv_starts, out=out, out_dtype=out_dtype)


def check_length(problem: Problem, keys: int) -> None:
    if keys + problem.q.shape[1] >= UNBOUNDED:
        raise ValueError(f"a sequence can address fewer than {UNBOUNDED} tokens, got {keys + problem.q.shape[1]}")


def result(problem: Problem, q: Tensor, out: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    """What a public function returns, in the layout of its `q`."""
    if out is None:
        out = problem.out if q.dim() == 4 else problem.out.flatten(0, 1)
    return out if problem.lse is None else (out, problem.lse.view(q.shape[:-1]))


def _start(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    scale: Any,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    names: Names,
) -> Problem:
    _check_heads(q, k, v, names)
    if (rows := math.prod(q.shape[:-1])) >= UNBOUNDED:
        raise ValueError(f"a call takes fewer than {UNBOUNDED} queries times heads, got {rows}")
    own_out, out = out is None, _output(q, v, out, out_dtype, names[3])
    batch = q.shape[0] if q.dim() == 4 else 1
    if cu_seqlens_q is not None:
        if q.dim() != 3:
            raise ValueError(f"with cu_seqlens_q, {names[0]} must be [tokens, heads, dim], got {list(q.shape)}")
        cu_seqlens_q = check.running_sum("cu_seqlens_q", cu_seqlens_q, q.device)
        batch = cu_seqlens_q.shape[0] - 1
    scale = q.shape[-1] ** -0.5 if scale is None else check.number("scale", scale)
    if abs(scale) > MAX_SCALE:
        raise ValueError(f"the scale must lie between -{MAX_SCALE} and {MAX_SCALE}, since logits are fp32; got {scale}")
    out = out if out.dim() == 4 else out[None]
    return Problem(_rows(q), out, _rows(k), _rows(v), batch, scale, own_out, cu_seqlens_q=cu_seqlens_q)


def _check_heads(q: Tensor, k: Tensor, v: Tensor, names: Names, kv_device: torch.device | None = None) -> None:
    q_name, k_name, v_name, _ = names
    check.tensor(q_name, q, check.FLOATS, dims=(3, 4))
    check.tensor(k_name, k, (q.dtype, *check.FP8), kv_device or q.device, (3, 4))
    check.tensor(v_name, v, (k.dtype,), k.device, (k.dim(),))
    (heads, dim), (kv_heads, k_dim) = q.shape[-2:], k.shape[-2:]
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
    tensor = check.unit_stride(tensor)
    return tensor if tensor.dim() == 4 else tensor[None]


def _within_limits(problem: Problem) -> Problem:
    check_length(problem, problem.capacity)
    return problem
