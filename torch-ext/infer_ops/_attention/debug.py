"""Checks of values that live on the device. They sync, so they run only under INFER_OPS_DEBUG=1."""

import torch
from torch import Tensor

from .._runtime.debug import check_range
from .call import Problem


def check_attention(problem: Problem) -> None:
    extend = problem.fresh_k is not None
    queries = torch.full((problem.batch,), problem.q.shape[1], dtype=torch.int64, device="cpu")
    start, end = torch.zeros_like(queries), torch.full_like(queries, problem.capacity)
    if problem.cu_seqlens_q is not None:
        queries = _running_sum(
            "qo_indptr" if extend else "cu_seqlens_q", problem.cu_seqlens_q, problem.q.shape[1]
        ).diff()
    if problem.cu_seqlens_k is not None:
        sums = _running_sum("kv_indptr" if extend else "cu_seqlens_k", problem.cu_seqlens_k, problem.capacity)
        start, end = sums[:-1], sums[1:]
    if problem.kv_starts is not None:
        start = start + check_range("kv_starts", problem.kv_starts, 0, end - start)
    if problem.kv_lens is not None:
        end = start + check_range("kv_lens", problem.kv_lens, 0, end - start)
    if problem.page_table is not None and not problem.skip_cached:
        _check_pages(problem, problem.page_table.cpu(), queries, start, end)
    if problem.mask is not None:
        _check_mask(problem, problem.mask, queries, end - start + queries * extend)


def _running_sum(name: str, values: Tensor, total: int) -> Tensor:
    values = check_range(name, values, 0, total)
    falls = (values.diff() < 0).nonzero()
    if len(falls):
        at = int(falls[0])
        raise ValueError(f"{name} must not decrease, got {int(values[at])} at {at} and then {int(values[at + 1])}")
    return values


def _check_pages(problem: Problem, table: Tensor, queries: Tensor, start: Tensor, end: Tensor) -> None:
    pages, page_size = problem.k.shape[:2]
    extend = problem.fresh_k is not None
    # Pages that have left every query's window are never read, and may hold any id.
    first = torch.maximum(start, end - (0 if extend else queries) - problem.left)
    for index in ((queries > 0) & (first < end)).nonzero()[:, 0].tolist():
        low = int(first[index]) // page_size
        used = table[index % len(table), low : -(-int(end[index]) // page_size)]
        bad = ((used < 0) | (used >= pages)).nonzero()
        if len(bad):
            at = int(bad[0])
            name = f"kv_indices[{low + at}]" if extend else f"page_table[{index}, {low + at}]"
            raise ValueError(f"{name} must be between 0 and {pages - 1}, got {int(used[at])}")


def _check_mask(problem: Problem, mask: Tensor, queries: Tensor, keys: Tensor) -> None:
    if mask.dim() == 4:
        for axis, size, lengths in ("queries", mask.shape[2], queries), ("keys", mask.shape[3], keys):
            if size != 1 and bool((lengths > size).any()):
                raise ValueError(f"mask covers {size} {axis}, but a sequence has {int(lengths.max())}")
        return
    size = len(mask) * (8 if problem.mask_bits else 1)
    if problem.mask_offsets is not None:
        keys = keys + check_range("window_kv_offsets", problem.mask_offsets, 0, size)
    ends = queries * keys
    if problem.mask_starts is not None:
        ends = ends + check_range("mask_indptr", problem.mask_starts, 0, size)
    if bool((ends > size).any()):
        raise ValueError(f"custom_mask must have at least {int(ends.max())} elements, got {size}")
