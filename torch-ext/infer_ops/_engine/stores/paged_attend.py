"""The three ways in which a step attends to GPU pages. Tensors are `[B, T, heads, dim]`."""

from typing import Any

import torch
from torch import Tensor

from ... import _attention
from ...attention import paged_attention
from ...merge import merge_attention
from .base import Scoring

Tensors = dict[str, Tensor]


def over_pages(
    q: Tensor, pages: list[Tensor], table: Tensor, step: Tensors, window: int | None, scoring: Scoring
) -> Tensor:
    """The pages hold the step's own tokens too."""
    k_cache, v_cache = pages
    cu_seqlens = step.get("cu_seqlens")
    queries = q if cu_seqlens is None else q[0]
    call = _attention.paged(
        queries, k_cache, v_cache, table, step["kv_lens"], scale=scoring.scale, cu_seqlens_q=cu_seqlens
    )
    call.tuning.even_lengths = "even_lens" in step
    return _attend(call, window, scoring)


def over_window_and_chunk(
    q: Tensor, k: Tensor, v: Tensor, pages: list[Tensor], table: Tensor, step: Tensors, window: int, scoring: Scoring
) -> Tensor:
    """A chunk is read where it is, since most of it has left the window by its end and never gets a page."""
    k_cache, v_cache = pages
    call = _attention.paged(
        q[0], k_cache, v_cache, table, step["cached_lens"], scale=scoring.scale, cu_seqlens_q=step["cu_seqlens"]
    )
    call.kv.fresh_k = k if k.stride(3) == 1 else k.contiguous()
    call.kv.fresh_v = v if v.stride(3) == 1 else v.contiguous()
    return _attend(call, window, scoring)


def _attend(call: _attention.AttentionCall, window: int | None, scoring: Scoring) -> Tensor:
    _attention.set_window(call, True, window)
    _attention.set_biases(call, scoring.softcap, scoring.sinks)
    _attention.attend(call)
    return call.outputs.out


def over_shared_prefixes(q: Tensor, pages: list[Tensor], step: Tensors, scoring: Scoring) -> Tensor:
    """The rows of a run attend to its prefix as one sequence, and each to its own tokens. See `tables`."""
    k_cache, v_cache = pages
    options: dict[str, Any] = {"scale": scoring.scale, "softcap": scoring.softcap, "out_dtype": torch.float32}
    packed = q.flatten(0, 1)
    prefix, prefix_lse = paged_attention(
        packed,
        k_cache,
        v_cache,
        step["run_table"],
        step["run_lens"],
        causal=False,
        cu_seqlens_q=step["run_boundaries"],
        return_lse=True,
        **options,
    )
    own, own_lse = paged_attention(
        q, k_cache, v_cache, step["own_table"], step["own_lens"], sinks=scoring.sinks, return_lse=True, **options
    )
    out, _ = merge_attention([own, prefix.view_as(own)], [own_lse, prefix_lse.view_as(own_lse)], out_dtype=q.dtype)
    return out
