"""Attention over a layer's stored tokens, which come before all the queries, and then over the latest ones."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _attention
from ..._attention.call import AttentionCall
from ..._kv.formats import Scales
from ...kv_cache import write_kv
from ...merge import merge_attention
from .base import Scoring
from .visibility import Visibility

Result = tuple[Tensor, Tensor]  # fp32 `[B, T, H, Dv]`, and its LSE


class Part(NamedTuple):
    """Some stored tokens, in one place and one format."""

    pools: list[Tensor]  # keys and values, and then sealed pages if those are open ones
    # Small tensors on the queries' device: fields of `KV`, a `mask` of keys, or each sequence's one range as `ranges`.
    tables: dict[str, Tensor]
    scales: Scales = Scales()
    by_head: bool = False  # each KV head of each row is a sequence
    is_even: bool = True  # the sequences are about equally long


def values_of(k: Tensor, v: Tensor, v_dim: int) -> Tensor:
    """Latents are stored with values that have no columns."""
    return v if v.shape[-1] else k[..., :v_dim]


def write(k: Tensor, v: Tensor, pools: list[Tensor], slots: Tensor, scales: Scales) -> None:
    """As `write_kv`. The values are skipped if their pool has no columns."""
    k_pool, v_pool = pools
    if v_pool.shape[-1]:
        write_kv(k, v, k_pool, v_pool, slots, k_scale=scales.k, v_scale=scales.v)
    else:
        write_kv(k, None, k_pool, None, slots, k_scale=scales.k)


def to_heads(states: Tensor, kv_heads: int) -> Tensor:
    """From `[B, T, H, D]` to `[B * Hkv, T, H / Hkv, D]`."""
    rows, tokens, heads, dim = states.shape
    if tokens == 1:  # this is one op, for a step that waits for the host
        return states.reshape(rows * kv_heads, 1, heads // kv_heads, dim)
    return states.unflatten(2, (kv_heads, heads // kv_heads)).transpose(1, 2).flatten(0, 1)


def from_heads(states: Tensor, kv_heads: int) -> Tensor:
    """The inverse of `to_heads`. It also takes an LSE, which has no `D`."""
    sequences, tokens, group, *dim = states.shape
    if tokens == 1:
        return states.reshape(sequences // kv_heads, 1, kv_heads * group, *dim)
    return states.unflatten(0, (-1, kv_heads)).transpose(1, 2).flatten(2, 3)


def over_parts(q: Tensor, v_dim: int, parts: list[Part], scoring: Scoring) -> Result | None:
    """Without sinks. None if there are no parts."""
    merged = None
    for part in parts:
        out, lse = _over_part(q, v_dim, part, scoring)
        merged = (out, lse) if merged is None else merge_attention([merged[0], out], [merged[1], lse])
    return merged


def over_latest(
    q: Tensor, k: Tensor, v: Tensor, seen: Visibility, scoring: Scoring, earlier: Result | None, scales: Scales
) -> Tensor:
    """Attention over `k` and `v`, which are `[B, tokens, Hkv, D]`, and over what gave the `earlier` result."""
    call = _attention.dense(q, k, v, scale=scoring.scale, kv_starts=seen.kv_starts, kv_lens=seen.kv_lens)
    call.kv.k_factor, call.kv.v_factor = scales
    set_options(call, seen, scoring, k.shape[1])
    if earlier is not None:
        call.outputs.carry, call.outputs.carry_lse = earlier
    _attention.attend(call)
    return call.outputs.out


def set_options(call: AttentionCall, seen: Visibility, scoring: Scoring, keys: int) -> None:
    _attention.set_window(call, seen.causal, seen.window)
    _attention.set_biases(call, scoring.softcap, scoring.sinks)
    _attention.set_mask(call, seen.mask, keys=keys)
    _attention.set_key_ranges(call, seen.key_ranges, call.queries.q)


def _over_part(q: Tensor, v_dim: int, part: Part, scoring: Scoring) -> Result:
    tables = part.tables
    kv_heads = len(tables["lengths"]) // len(q)
    if part.by_head:
        q = to_heads(q, kv_heads)
    k, v, *sealed = (pool.to(q.device) for pool in part.pools)
    v = values_of(k, v, v_dim)

    if "page_table" in tables:
        layout = functools.partial(_attention.paged, q, k, v, tables["page_table"], tables["lengths"])
    else:
        layout = functools.partial(_attention.dense, q, k, v, kv_starts=tables.get("starts"), kv_lens=tables["lengths"])
    call = layout(scale=scoring.scale, out_dtype=torch.float32)
    call.kv.k_factor, call.kv.v_factor = part.scales
    if sealed:
        call.kv.sealed = sealed[0]
        call.kv.open_table = tables["open_table"]
    if "ranges" in tables:
        call.visibility.key_ranges = tables["ranges"][:, None].expand(*q.shape[:2], 2).contiguous()
    call.visibility.mask = tables.get("mask")
    call.tuning.even_lengths = part.is_even
    _attention.set_biases(call, scoring.softcap)
    _attention.attend(call, return_lse=True)

    out = call.outputs.out
    lse = call.outputs.lse
    assert lse is not None
    if part.by_head:
        return from_heads(out, kv_heads), from_heads(lse, kv_heads).contiguous()
    return out, lse
