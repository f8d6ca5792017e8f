"""The three ways in which a step attends to GPU pages. Tensors are `[B, T, heads, dim]`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _attention
from ..._kv.formats import Scales
from ..._kv.seal import SEAL, SealCall
from ..._runtime import checks as check
from ...attention import paged_attention
from ...merge import merge_attention
from .base import Scoring

Tensors = dict[str, Tensor]


class Pages(NamedTuple):
    """One layer's pools, in any format, and a step's tables for them. See `AttentionCall.kv`."""

    k: Tensor
    v: Tensor
    table: Tensor
    scales: Scales
    sealed: Tensor | None = None
    open_table: Tensor | None = None

    def call(self, q: Tensor, kv_lens: Tensor, cu_seqlens: Tensor | None, scoring: Scoring) -> _attention.AttentionCall:
        """Causal attention, to which the caller may add options."""
        queries = q if cu_seqlens is None else q[0]
        call = _attention.paged(
            queries, self.k, self.v, self.table, kv_lens, scale=scoring.scale, cu_seqlens_q=cu_seqlens
        )
        call.kv.k_factor, call.kv.v_factor = self.scales
        call.kv.sealed = self.sealed
        call.kv.open_table = self.open_table
        _attention.set_window(call, True, None)
        _attention.set_biases(call, scoring.softcap, scoring.sinks)
        return call


def seal(k: Tensor, v: Tensor, pages: Pages, step: Tensors) -> None:
    """The pages that the step's tokens fill."""
    assert pages.sealed is not None and pages.open_table is not None
    call = SealCall(
        k=check.unit_stride(k),
        v=check.unit_stride(v),
        sealed=pages.sealed,
        open_k=pages.k,
        open_v=pages.v,
        page_table=pages.table,
        open_table=pages.open_table,
        kv_lens=step["kv_lens"],
        cu_seqlens=step.get("cu_seqlens"),
        keeps_open=False,
    )
    SEAL(call)


def over_pages(q: Tensor, pages: Pages, step: Tensors, window: int | None, scoring: Scoring) -> Tensor:
    """The pages hold the step's own tokens too."""
    call = pages.call(q, step["kv_lens"], step.get("cu_seqlens"), scoring)
    call.tuning.even_lengths = "even_lens" in step
    return _attend(call, window, step)


def over_pages_and_chunk(
    q: Tensor, k: Tensor, v: Tensor, pages: Pages, step: Tensors, window: int | None, scoring: Scoring
) -> Tensor:
    """A chunk is read where it is. By its end, most of it has left the window or been sealed, and has no exact page."""
    call = pages.call(q, step["cached_lens"], step["cu_seqlens"], scoring)
    call.kv.fresh_k = check.unit_stride(k)
    call.kv.fresh_v = check.unit_stride(v)
    return _attend(call, window, step)


def _attend(call: _attention.AttentionCall, window: int | None, step: Tensors) -> Tensor:
    """See `ranges` for the step's ranges of keys."""
    key_ranges = step.get(f"block_ranges{window}")
    if key_ranges is None:
        _attention.set_window(call, True, window)
        key_ranges = step.get(f"chunk_ranges{window}")
    else:
        _attention.set_window(call, False, None)
    if key_ranges is not None:
        call.visibility.key_ranges = key_ranges.view(*call.queries.q.shape[:2], 2)
    _attention.attend(call)
    return call.outputs.out


def over_shared_prefixes(q: Tensor, pages: Pages, step: Tensors, scoring: Scoring) -> Tensor:
    """The rows of a run attend to its prefix as one sequence, and each to its own tokens. See `tables`."""
    options: dict[str, Any] = {"scale": scoring.scale, "softcap": scoring.softcap, "out_dtype": torch.float32}
    options |= {"k_scale": pages.scales.k, "v_scale": pages.scales.v}
    packed = q.flatten(0, 1)
    prefix, prefix_lse = paged_attention(
        packed,
        pages.k,
        pages.v,
        step["run_table"],
        step["run_lens"],
        causal=False,
        cu_seqlens_q=step["run_boundaries"],
        return_lse=True,
        **options,
    )
    own, own_lse = paged_attention(
        q, pages.k, pages.v, step["own_table"], step["own_lens"], sinks=scoring.sinks, return_lse=True, **options
    )
    out, _ = merge_attention([own, prefix.view_as(own)], [own_lse, prefix_lse.view_as(own_lse)], out_dtype=q.dtype)
    return out
