"""Checks the options of an attention call and sets them on its `AttentionCall`."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from .._runtime.sizes import MAX_TREE_TOKENS
from .call import UNBOUNDED, AttentionCall


def set_reach(call: AttentionCall, left: int | None, right: int | None) -> None:
    """How many keys before and after its own position a query sees. None is all."""
    call.visibility.left = UNBOUNDED if left is None else min(left, UNBOUNDED)
    call.visibility.right = UNBOUNDED if right is None else min(right, UNBOUNDED)


def set_window(call: AttentionCall, causal: Any, window: Any) -> None:
    reach = None
    if window is not None:
        reach = check.integer("window", window, minimum=1) - 1
    if check.flag("causal", causal):
        set_reach(call, reach, 0)
    else:
        set_reach(call, reach, reach)


def set_kv_scales(call: AttentionCall, k_scale: Any, v_scale: Any) -> None:
    kv = call.kv
    if k_scale is not None:
        kv.k_factor, kv.k_scale = check.head_scale("k_scale", k_scale, call.queries.q.device, kv.heads)
    if v_scale is not None:
        kv.v_factor, kv.v_scale = check.head_scale("v_scale", v_scale, call.queries.q.device, kv.heads)


def set_biases(
    call: AttentionCall, softcap: float | None = None, sinks: Tensor | None = None, alibi_slopes: Tensor | None = None
) -> None:
    if softcap is not None:
        call.scoring.set_softcap(softcap)
    if sinks is not None:
        call.scoring.set_sinks(sinks, call.queries)
    if alibi_slopes is not None:
        call.scoring.set_alibi_slopes(alibi_slopes, call.queries)


def set_mask(call: AttentionCall, mask: Tensor | None, name: str = "mask", keys: int | None = None) -> None:
    """A bool or additive mask that broadcasts to `[sequences, heads, queries, keys]`. `keys` serves `detached`."""
    if mask is None:
        return
    queries = call.queries
    check.tensor(name, mask, (torch.bool, *check.FLOATS), queries.q.device, (2, 4))
    full = mask if mask.dim() == 4 else mask[None, None]

    # Where lengths live on the device, the mask only has to cover the longest: what it does not cover is hidden.
    needed = [("sequences", full.shape[0], queries.batch), ("heads", full.shape[1], queries.heads)]
    if not queries.is_packed:
        needed.append(("queries", full.shape[2], queries.tokens))
    if not call.kv.is_ragged:
        needed.append(("keys", full.shape[3], keys or call.kv.capacity))
    for axis, size, need in needed:
        if size != 1 and size != need:
            raise ValueError(
                f"{name} must broadcast to [sequences, heads, queries, keys], with {need} {axis}; "
                f"got shape {list(mask.shape)}"
            )
    call.visibility.mask = full


def set_key_ranges(call: AttentionCall, key_ranges: Tensor | None, q: Tensor) -> None:
    if key_ranges is None:
        return
    check.tensor("key_ranges", key_ranges, check.INDICES, q.device)
    check.shape("key_ranges", key_ranges, (*q.shape[:-2], 2), "a first key and an end for each query")
    call.visibility.key_ranges = key_ranges.reshape(*call.queries.q.shape[:2], 2).contiguous()


def set_tree_mask(call: AttentionCall, tree_mask: Tensor | None, q: Tensor) -> None:
    if tree_mask is None:
        return
    queries = call.queries
    check.tensor("tree_mask", tree_mask, (torch.int64,), q.device)
    check.shape("tree_mask", tree_mask, q.shape[:-2], "one word for each query")
    if not queries.is_packed and queries.tokens > MAX_TREE_TOKENS:
        raise ValueError(f"tree_mask covers at most {MAX_TREE_TOKENS} queries a sequence, got {queries.tokens}")
    call.visibility.tree_mask = tree_mask.reshape(queries.q.shape[:2]).contiguous()


def set_flat_mask(
    call: AttentionCall, mask: Tensor | None, starts: Tensor | None, offsets: Tensor | None, skip_prefix: Any
) -> None:
    """The mask of extend attention: every sequence's rows, one after another."""
    skip_prefix = check.flag("skip_prefix_custom_mask", skip_prefix)
    if mask is None:
        return
    device = call.queries.q.device
    batch = call.queries.batch
    check.tensor("custom_mask", mask, (torch.bool, torch.uint8, torch.int8), device)
    if starts is None:
        raise ValueError("custom_mask needs mask_indptr, the index at which each request's mask starts")
    starts = check.vector("mask_indptr", starts, device)
    if starts.shape[0] < batch:
        raise ValueError(f"mask_indptr must have an entry for each of {batch} requests, got {starts.shape[0]}")

    visibility = call.visibility
    visibility.mask = mask.reshape(-1).contiguous()
    visibility.mask_starts = starts[:batch]
    visibility.mask_cached = not skip_prefix
    if offsets is not None:
        visibility.mask_offsets = check.vector("window_kv_offsets", offsets, device, batch)


def set_extend_options(call: AttentionCall, cap: Any, window: Any, sinks: Tensor | None, xai_length: Any) -> int | None:
    """Sets the options that extend attention turns off with None, 0 or less. Returns the window, or None."""
    if cap is not None and check.number("logit_cap", cap) > 0:
        call.scoring.set_softcap(cap)
    if sinks is not None:
        call.scoring.set_sinks(sinks, call.queries)
    if xai_length is not None:
        call.scoring.set_xai_length(xai_length)
    if window is None:
        return None
    window = check.integer("sliding_window_size", window)
    return window if window > 0 else None
