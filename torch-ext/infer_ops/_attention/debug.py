"""Checks of values that live on the device. They sync, so they run only under INFER_OPS_DEBUG=1."""

import torch
from torch import Tensor

from .._runtime.debug import check_range
from .._runtime.sizes import ceil_div
from .call import AttentionCall, Visibility


def check_attention(call: AttentionCall) -> None:
    queries = call.queries
    kv = call.kv
    is_extend = kv.fresh_k is not None  # whose public functions have other names for the arguments

    query_counts = torch.full((queries.batch,), queries.tokens, dtype=torch.int64, device="cpu")
    if queries.cu_seqlens is not None:
        name = "qo_indptr" if is_extend else "cu_seqlens_q"
        query_counts = _check_running_sum(name, queries.cu_seqlens, queries.tokens).diff()

    starts = torch.zeros_like(query_counts)
    ends = torch.full_like(query_counts, kv.capacity)
    if kv.cu_seqlens is not None:
        sums = _check_running_sum("kv_indptr" if is_extend else "cu_seqlens_k", kv.cu_seqlens, kv.capacity)
        starts = sums[:-1]
        ends = sums[1:]
    if kv.starts is not None:
        starts = starts + check_range("kv_starts", kv.starts, 0, ends - starts)
    if kv.lengths is not None:
        ends = starts + check_range("kv_lens", kv.lengths, 0, ends - starts)

    if kv.page_table is not None and not call.visibility.skip_cached:
        _check_pages(call, kv.page_table.cpu(), query_counts, starts, ends)
    if call.visibility.mask is not None:
        key_counts = ends - starts
        if is_extend:
            key_counts += query_counts
        _check_mask(call.visibility, call.visibility.mask, query_counts, key_counts)


def _check_running_sum(name: str, values: Tensor, total: int) -> Tensor:
    values = check_range(name, values, 0, total)
    falls = (values.diff() < 0).nonzero()
    if len(falls):
        at = int(falls[0])
        raise ValueError(f"{name} must not decrease, got {int(values[at])} at {at} and then {int(values[at + 1])}")
    return values


def _check_pages(call: AttentionCall, table: Tensor, query_counts: Tensor, starts: Tensor, ends: Tensor) -> None:
    pool_pages, page_size = call.kv.k.shape[:2]
    is_extend = call.kv.fresh_k is not None
    # Pages that have left every query's window are never read, and may hold any id.
    first_positions = ends if is_extend else ends - query_counts
    first_keys, _ = call.visibility.key_range(first_positions, first_positions)
    first_keys = torch.maximum(starts, first_keys)
    if call.kv.sealed is not None:  # its table is read only for full pages
        pool_pages = len(call.kv.sealed)
        ends = (ends if is_extend else ends - 1) // page_size * page_size
        is_extend = False

    reads_pages = (query_counts > 0) & (first_keys < ends)
    for sequence in reads_pages.nonzero()[:, 0].tolist():
        first_entry = int(first_keys[sequence]) // page_size
        used = table[sequence % len(table), first_entry : ceil_div(int(ends[sequence]), page_size)]
        bad = ((used < 0) | (used >= pool_pages)).nonzero()
        if len(bad):
            at = int(bad[0])
            name = f"kv_indices[{first_entry + at}]" if is_extend else f"page_table[{sequence}, {first_entry + at}]"
            raise ValueError(f"{name} must be between 0 and {pool_pages - 1}, got {int(used[at])}")


def _check_mask(visibility: Visibility, mask: Tensor, query_counts: Tensor, key_counts: Tensor) -> None:
    if mask.dim() == 4:
        for axis, size, counts in ("queries", mask.shape[2], query_counts), ("keys", mask.shape[3], key_counts):
            if size != 1 and bool((counts > size).any()):
                raise ValueError(f"mask covers {size} {axis}, but a sequence has {int(counts.max())}")
        return

    size = visibility.flat_mask_size
    widths = key_counts
    if visibility.mask_offsets is not None:
        widths = widths + check_range("window_kv_offsets", visibility.mask_offsets, 0, size)
    ends = query_counts * widths
    if visibility.mask_starts is not None:
        ends = ends + check_range("mask_indptr", visibility.mask_starts, 0, size)
    if bool((ends > size).any()):
        raise ValueError(f"custom_mask must have at least {int(ends.max())} elements, got {size}")
