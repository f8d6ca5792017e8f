"""FlashInfer's `page` module: appends to a paged cache."""

import torch
from torch import Tensor

from ..._runtime import checks as check
from ...kv_cache import write_kv
from .. import _places
from . import _plan, _request
from ._plan import Cache
from .jit.core import spec_generator

__all__ = ["append_paged_kv_cache", "append_paged_mla_kv_cache", "get_batch_indices_positions", "get_seq_lens"]

gen_page_module = spec_generator("page")


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's tokens, from the running sum of the requests' pages and the length of each one's last."""
    device = check.tensor("kv_indptr", kv_indptr, check.INDICES).device
    pages = check.running_sum("kv_indptr", kv_indptr, device).diff()
    last = check.vector("kv_last_page_len", kv_last_page_len, device, pages.shape[0])
    return (pages - 1).clamp_min(0) * check.integer("page_size", page_size, minimum=1) + last


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The request and the position of each of `nnz` new tokens, in int32. One outside every request gets -1 and 0.

    Args:
        append_indptr: `[B + 1]` running sum of the new tokens.
        seq_lens: `[B]` tokens of each request, the new ones included.
        batch_indices: `[nnz]`, where to write the first result. `positions` is the same for the second.
    """
    device = check.tensor("append_indptr", append_indptr, check.INDICES).device
    bounds = check.running_sum("append_indptr", append_indptr, device)
    seq_lens = check.vector("seq_lens", seq_lens, device, bounds.shape[0] - 1)
    nnz = check.integer("nnz", nnz, minimum=0)
    batch_indices = _result("batch_indices", batch_indices, bounds, nnz)
    positions = _result("positions", positions, bounds, nnz)
    if seq_lens.shape[0] == 0:
        return batch_indices.fill_(-1), positions.zero_()

    request, offset = _places.packed(bounds, nnz)
    counts = bounds.diff()
    is_outside = (offset < 0) | (offset >= counts[request])
    position = (seq_lens - counts)[request] + offset
    batch_indices.copy_(request.masked_fill(is_outside, -1))
    positions.copy_(position.masked_fill(is_outside, 0))
    return batch_indices, positions


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Cache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Stores `append_key [T, Hkv, D]` and `append_value`. A token with no place among its request's pages is skipped.

    Args:
        batch_indices: `[T]`, each token's request. `positions` is its place there: see `get_batch_indices_positions`.
        paged_kv_cache: as for the wrappers' `run`.
        kv_indices: all requests' pages, and `kv_indptr` their running sum. `kv_last_page_len` is not read.
    """
    check.choice("kv_layout", kv_layout, _request.LAYOUTS)
    k_cache, v_cache = _plan.split_cache(paged_kv_cache, kv_layout)
    k = _new_rows("append_key", append_key, k_cache, k_cache.shape[2:])
    v = _new_rows("append_value", append_value, v_cache, v_cache.shape[2:])
    write_kv(k, v, k_cache, v_cache, _slots(k, batch_indices, positions, kv_indices, kv_indptr, k_cache.shape[1]))


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`append_paged_kv_cache` for latents `[T, ckv]` and rotary parts `[T, kpe]`.

    Each cache is `[pages, page size, its width]`.
    """
    check.tensor("ckv_cache", ckv_cache, check.STORED, dims=(3,))
    check.tensor("kpe_cache", kpe_cache, (ckv_cache.dtype,), ckv_cache.device, (3,))
    ckv = _new_rows("append_ckv", append_ckv, ckv_cache, ckv_cache.shape[2:])
    kpe = _new_rows("append_kpe", append_kpe, kpe_cache, kpe_cache.shape[2:])
    slots = _slots(ckv, batch_indices, positions, kv_indices, kv_indptr, ckv_cache.shape[1])
    write_kv(ckv[:, None], kpe[:, None], ckv_cache[:, :, None], kpe_cache[:, :, None], slots)


def _result(name: str, given: Tensor | None, like: Tensor, count: int) -> Tensor:
    if given is None:
        return like.new_empty(count, dtype=torch.int32)
    check.tensor(name, given, check.INDICES, like.device)
    check.shape(name, given, (count,), "nnz entries")
    return given


def _new_rows(name: str, new: Tensor, cache: Tensor, row: tuple[int, ...]) -> Tensor:
    """fp8 passes through bf16 unchanged."""
    check.tensor(name, new, check.STORED if cache.dtype in check.FP8 else (cache.dtype,), cache.device)
    check.shape(name, new, (*new.shape[:1], *row), "tokens, and then the cache's last dimensions")
    return new.to(torch.bfloat16) if new.dtype in check.FP8 else new


def _slots(new: Tensor, requests: Tensor, positions: Tensor, indices: Tensor, indptr: Tensor, page_size: int) -> Tensor:
    requests = check.vector("batch_indices", requests, new.device, new.shape[0], "one for each token")
    positions = check.vector("positions", positions, new.device, new.shape[0], "one for each token")
    indices = check.vector("kv_indices", indices, new.device)
    indptr = check.running_sum("kv_indptr", indptr, new.device)
    if indices.shape[0] == 0 or indptr.shape[0] == 1 or page_size == 0:
        return torch.full_like(positions, -1)
    request = requests.clamp(0, indptr.shape[0] - 2)
    entry = indptr[request] + positions // page_size
    listed = entry.clamp(0, indices.shape[0] - 1)
    has_place = (request == requests) & (positions >= 0) & (entry < indptr[1:][request]) & (listed == entry)
    return torch.where(has_place, indices[listed].long() * page_size + positions % page_size, -1)
