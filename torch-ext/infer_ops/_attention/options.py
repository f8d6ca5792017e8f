"""Checks the options of an attention call and sets them on its `Problem`."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from .call import UNBOUNDED, Problem
from .kernels.specs import MAX_TREE_TOKENS


def set_reach(problem: Problem, left: int | None, right: int | None) -> None:
    """How many keys before and after its own position a query sees. None is all."""
    problem.left = UNBOUNDED if left is None else min(left, UNBOUNDED)
    problem.right = UNBOUNDED if right is None else min(right, UNBOUNDED)


def set_window(problem: Problem, causal: Any, window: Any) -> None:
    reach = None if window is None else check.integer("window", window, minimum=1) - 1
    set_reach(problem, reach, 0 if check.flag("causal", causal) else reach)


def set_kv_scales(problem: Problem, k_scale: Any, v_scale: Any) -> None:
    device, kv_heads = problem.q.device, problem.k.shape[2]
    problem.k_factor, problem.k_scale = check.head_scale("k_scale", k_scale, device, kv_heads)
    problem.v_factor, problem.v_scale = check.head_scale("v_scale", v_scale, device, kv_heads)


def set_biases(
    problem: Problem, softcap: float | None = None, sinks: Tensor | None = None, alibi_slopes: Tensor | None = None
) -> None:
    device, heads = problem.q.device, problem.q.shape[2]
    if softcap is not None:
        problem.softcap = check.number("softcap", softcap, positive=True)
        if not 1e-30 <= problem.softcap <= 1e30:
            raise ValueError(f"the soft cap must be between 1e-30 and 1e30, got {softcap}")
    if sinks is not None:
        dtypes = (*check.FLOATS, torch.float64)
        problem.sinks = check.vector("sinks", sinks, device, heads, "one for each query head", dtypes)
    if alibi_slopes is not None:
        check.tensor("alibi_slopes", alibi_slopes, check.FLOATS, device, (1, 2))
        slopes = alibi_slopes if alibi_slopes.dim() == 2 else alibi_slopes[None]
        if slopes.shape[1] != heads or (slopes.shape[0] != 1 and slopes.shape[0] != problem.batch):
            raise ValueError(
                f"alibi_slopes must have shape [{heads}] or [{problem.batch}, {heads}], got {list(alibi_slopes.shape)}"
            )
        problem.alibi_slopes = slopes.contiguous()


def set_mask(problem: Problem, mask: Tensor | None, name: str = "mask", keys: int | None = None) -> None:
    """A bool or additive mask that broadcasts to `[sequences, heads, queries, keys]`. `keys` serves `detached`."""
    if mask is None:
        return
    check.tensor(name, mask, (torch.bool, *check.FLOATS), problem.q.device, (2, 4))
    full = mask if mask.dim() == 4 else mask[None, None]
    # Where lengths live on the device, the mask only has to cover the longest: what it does not cover is hidden.
    ragged_keys = problem.cu_seqlens_k is not None or problem.kv_lens is not None or problem.kv_starts is not None
    needed = (
        problem.batch,
        problem.q.shape[2],
        problem.q.shape[1] if problem.cu_seqlens_q is None else None,
        None if ragged_keys else keys or problem.capacity,
    )
    for axis, size, need in zip(("sequences", "heads", "queries", "keys"), full.shape, needed, strict=True):
        if need is not None and size != 1 and size != need:
            raise ValueError(
                f"{name} must broadcast to [sequences, heads, queries, keys], with {need} {axis}; "
                f"got shape {list(mask.shape)}"
            )
    problem.mask = full


def set_tree_mask(problem: Problem, tree_mask: Tensor | None, q: Tensor) -> None:
    if tree_mask is None:
        return
    check.tensor("tree_mask", tree_mask, (torch.int64,), q.device)
    check.shape("tree_mask", tree_mask, q.shape[:-2], "one word for each query")
    if problem.cu_seqlens_q is None and problem.q.shape[1] > MAX_TREE_TOKENS:
        raise ValueError(f"tree_mask covers at most {MAX_TREE_TOKENS} queries a sequence, got {problem.q.shape[1]}")
    problem.tree_mask = tree_mask.reshape(problem.q.shape[:2]).contiguous()


def set_flat_mask(problem: Problem, mask: Tensor | None, starts: Tensor | None, offsets: Tensor | None) -> None:
    """The mask of extend attention: every sequence's rows, one after another."""
    if mask is None:
        return
    device = problem.q.device
    check.tensor("custom_mask", mask, (torch.bool, torch.uint8, torch.int8), device)
    if starts is None:
        raise ValueError("custom_mask needs mask_indptr, the index at which each request's mask starts")
    starts = check.vector("mask_indptr", starts, device)
    if starts.shape[0] < problem.batch:
        raise ValueError(f"mask_indptr must have an entry for each of {problem.batch} requests, got {starts.shape[0]}")
    problem.mask, problem.mask_starts = mask.reshape(-1).contiguous(), starts[: problem.batch]
    if offsets is not None:
        problem.mask_offsets = check.vector("window_kv_offsets", offsets, device, problem.batch)


def set_extend_options(problem: Problem, cap: Any, window: Any, sinks: Tensor | None, xai_length: Any) -> int | None:
    """Sets the options that extend attention turns off with None, 0 or less. Returns the window, or None."""
    cap = 0.0 if cap is None else check.number("logit_cap", cap)
    set_biases(problem, cap if cap > 0 else None, sinks)
    xai_length = 0 if xai_length is None else check.integer("xai_temperature_len", xai_length, maximum=UNBOUNDED)
    if xai_length == 1:
        raise ValueError("xai_temperature_len must be at least 2, since logits are divided by its logarithm; got 1")
    problem.xai_length = max(xai_length, 0)
    window = 0 if window is None else check.integer("sliding_window_size", window)
    return window if window > 0 else None
