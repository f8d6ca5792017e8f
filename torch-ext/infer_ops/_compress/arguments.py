"""Checks where keys are kept for scoring or compression, and runs those calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention.layouts import MAX_HEAD_DIM
from .._runtime import checks as check
from .._runtime import debug, dispatch
from . import eager
from . import launch as kernels
from .call import Compaction, Scoring, Selection

MAX_KEYS = 2**24


class Keys(NamedTuple):
    k: Tensor  # with four dimensions
    page_table: Tensor | None
    kv_starts: Tensor | None
    kv_lens: Tensor | None
    batch: int
    capacity: int


def keys(k: Any, page_table: Any, kv_starts: Any, kv_lens: Any) -> Keys:
    k = cache("k", k, page_table is not None)
    batch, capacity = k.shape[:2]
    if page_table is not None:
        page_table = check.unit_stride(check.tensor("page_table", page_table, check.INDICES, k.device, (2,)))
        batch, capacity = page_table.shape[0], page_table.shape[1] * k.shape[1]
        if kv_lens is None or kv_starts is not None:
            raise ValueError("page_table needs kv_lens, and does not go with kv_starts")
    if capacity > MAX_KEYS:
        raise ValueError(f"a sequence may have at most {MAX_KEYS} keys, got room for {capacity}")
    kv_starts = None if kv_starts is None else check.vector("kv_starts", kv_starts, k.device, batch)
    kv_lens = None if kv_lens is None else check.vector("kv_lens", kv_lens, k.device, batch)
    return Keys(k, page_table, kv_starts, kv_lens, batch, capacity)


def cache(name: str, value: Any, paged: bool) -> Tensor:
    """`[B, S, H, D]`, `[pages, page size, H, D]` or `[slots, H, D]`, with four dimensions."""
    result = check.tensor(name, value, check.STORED, dims=(3, 4) if paged else (4,)).detach()
    if result.shape[-2] == 0 or not 1 <= result.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name} must end in heads and a head dim of 1 to {MAX_HEAD_DIM}, got {list(result.shape)}")
    if paged and result.stride(-1) != 1:
        raise ValueError(f"a paged {name} must have a last stride of 1, got strides {result.stride()}")
    return check.unit_stride(result if result.dim() == 4 else result[:, None])


def selection(scores: Tensor, keep: int, **options: Any) -> Selection:
    """With room for the `keep` best of each row of `scores [B, H, S]`."""
    positions, lengths = (scores.new_empty(*scores.shape[:2], *rest, dtype=torch.int32) for rest in ((keep,), ()))
    return Selection(positions, lengths, scores, **options)


def _back_end(tensor: Tensor) -> Any:
    return kernels if dispatch.uses_triton(tensor) else eager


def _check_spans(width: int, kv_starts: Tensor | None, kv_lens: Tensor | None) -> None:
    starts = 0 if kv_starts is None else debug.check_range("kv_starts", kv_starts, 0, width)
    if kv_lens is not None:
        debug.check_range("kv_lens", kv_lens, 0, width - starts)


def _check_pages(k: Tensor, page_table: Tensor | None, ends: Tensor | None) -> None:
    if page_table is not None and ends is not None:
        used = torch.arange(page_table.shape[1], device=k.device) * k.shape[1] < ends[:, None]
        debug.check_range("flattened page_table", (page_table * used).flatten(), 0, len(k) - 1)


@dispatch.operator("score_keys", Scoring, ("out",))
def score(call: Scoring) -> None:
    if dispatch.is_debugging(call.k):
        _check_spans(call.out.shape[2], call.kv_starts, call.kv_lens)
        _check_pages(call.k, call.page_table, call.kv_lens)
    if call.out.numel():
        _back_end(call.k).score(call)


@dispatch.operator("select_keys", Selection, ("positions", "lengths"))
def select(call: Selection) -> None:
    if dispatch.is_debugging(call.scores):
        _check_spans(call.scores.shape[2], call.kv_starts, call.kv_lens)
        if call.counts is not None:
            debug.check_range("flattened counts", call.counts.flatten(), 0, call.positions.shape[2])
    _back_end(call.scores).select(call)


@dispatch.operator("gather_keys", Compaction, ("kept_k", "kept_v"))
def gather(call: Compaction) -> None:
    if call.positions.numel():
        if dispatch.is_debugging(call.k):
            _check_pages(call.k, call.page_table, call.positions.amax((1, 2)) + 1)
        _back_end(call.k).compact(call)


@dispatch.operator("scatter_keys", Compaction, ("k", "v"))
def scatter(call: Compaction) -> None:
    _back_end(call.k).compact(call)
