"""Declares the ops of compression, and the checks of their values under INFER_OPS_DEBUG=1."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import debug
from .._runtime.op import Op
from . import eager, launch
from .call import Compaction, KeyScoring, Selection


def _check_scoring(call: KeyScoring) -> None:
    keys = call.keys
    _check_spans(keys.capacity, keys.kv_starts, keys.kv_lens)
    _check_pages(keys.k, keys.page_table, keys.kv_lens)


def _check_selection(call: Selection) -> None:
    _check_spans(call.scores.shape[2], call.kv_starts, call.kv_lens)
    if call.counts is not None:
        debug.check_range("flattened counts", call.counts.flatten(), 0, call.positions.shape[2])


def _check_compaction(call: Compaction) -> None:
    if call.positions.numel():
        _check_pages(call.k, call.page_table, call.positions.amax((1, 2)) + 1)


def _check_spans(width: int, kv_starts: Tensor | None, kv_lens: Tensor | None) -> None:
    starts = 0 if kv_starts is None else debug.check_range("kv_starts", kv_starts, 0, width)
    if kv_lens is not None:
        debug.check_range("kv_lens", kv_lens, 0, width - starts)


def _check_pages(k: Tensor, page_table: Tensor | None, ends: Tensor | None) -> None:
    if page_table is not None and ends is not None:
        used = torch.arange(page_table.shape[1], device=k.device) * k.shape[1] < ends[:, None]
        debug.check_range("flattened page_table", (page_table * used).flatten(), 0, len(k) - 1)


def _unless_no_keys(call: KeyScoring, back_end: Callable[[KeyScoring], None]) -> None:
    if call.out.numel():
        back_end(call)


def _unless_none_kept(call: Compaction, back_end: Callable[[Compaction], None]) -> None:
    if call.positions.numel():
        back_end(call)


SCORE = Op(
    "score_keys",
    KeyScoring,
    writes=("out",),
    launch=launch.score,
    eager=eager.score,
    check_values=_check_scoring,
    around=_unless_no_keys,
)
SELECT = Op(
    "select_keys",
    Selection,
    writes=("positions", "lengths"),
    launch=launch.select,
    eager=eager.select,
    check_values=_check_selection,
)
GATHER = Op(
    "gather_keys",
    Compaction,
    writes=("kept_k", "kept_v"),
    launch=launch.compact,
    eager=eager.compact,
    check_values=_check_compaction,
    around=_unless_none_kept,
)
SCATTER = Op("scatter_keys", Compaction, writes=("k", "v"), launch=launch.compact, eager=eager.compact)
