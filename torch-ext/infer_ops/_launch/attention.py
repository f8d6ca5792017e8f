"""Chooses an attention kernel for a `Problem`, and launches the portable one."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _tuning
from .._device.specs import Features, Fp8, Part, Tiles
from .._problem import UNBOUNDED, Problem
from .._tuning import Card, ceil_div
from . import hopper, merge, runtime
from .runtime import stride, view

X: Any = {"pf": True, "dep": 2}


def attend(problem: Problem) -> None:
    card = runtime.card(problem.q.device)
    runtime.mark_written(problem.out)
    if problem.batch == 0:
        _clear(problem)
    elif hopper.serves(problem, card):
        hopper.attend(problem, card)
    else:
        _attend_within_limits(problem, card)


def _attend_within_limits(problem: Problem, card: Card) -> None:
    """Shared memory is estimated. If this compiler needs more for this mix of options, smaller tiles are tried."""
    from triton import OutOfResources

    try:
        _attend_portable(problem, card)
    except OutOfResources:
        _attend_portable(problem, card._replace(shared_bytes=card.shared_bytes // 2))


def _clear(problem: Problem) -> None:
    if problem.clear_padding:
        problem.out.detach().zero_()
        if problem.lse is not None:
            problem.lse.detach().fill_(-math.inf)


def _attend_portable(problem: Problem, card: Card) -> None:
    from .._device.attention.kernel import attend as kernel

    p = problem
    outer, tokens, heads, qk_dim = p.q.shape
    pages, page_size, kv_heads, v_dim = p.v.shape
    group, paged, masked = heads // kv_heads, p.page_table is not None, p.mask is not None
    upcast = card.interpreted and p.q.dtype == torch.bfloat16
    has_fresh = p.fresh_k is not None and p.fresh_v is not None
    cached_shares, fresh_shares = _v_in_k(p.k, p.v), _v_in_k(p.fresh_k, p.fresh_v)

    rows_per_sequence = ceil_div(outer * tokens * group, p.batch)
    tiles = _tuning.attention_tiles(
        card, _tuning.tile_rows(rows_per_sequence), qk_dim, v_dim, p.q.element_size(), masked,
        cached_shares and (fresh_shares or not has_fresh),
    )  # fmt: skip
    per_tile = kv_heads * ceil_div(v_dim, tiles.v_block)
    busy = p.batch * ceil_div(rows_per_sequence, tiles.rows)
    slots = busy if p.cu_seqlens_q is None else tokens * group // tiles.rows + p.batch + 2
    splits = p.num_splits or _splits(p, card, tiles, busy * per_tile)
    split_out = p.q.new_empty((outer * tokens, heads, splits, v_dim) if splits > 1 else 0, dtype=torch.float32)
    split_lse = split_out.new_empty(split_out.shape[:3]) if splits > 1 else split_out

    fp8 = _fp8_as_bytes(p.k.dtype, card)
    k, v = (p.k, p.v) if fp8 is None else (p.k.view(torch.uint8), p.v.view(torch.uint8))
    reusable = tiles.qk_main == tiles.v_block == v_dim
    cached = Part(tiles.keys, page_size if paged else 0, fp8, reusable and cached_shares, masked and p.mask_cached)
    fresh = (
        Part(_tuning.fresh_keys(tiles), 0, None, reusable and fresh_shares, masked)
        if has_fresh and not p.skip_fresh
        else None
    )
    features = _features(p, upcast, card)
    runtime.launch(
        kernel, slots * splits * per_tile, p.q.device,
        view(p.q), view(p.out), view(k), view(v),
        *(x if x is None else view(x) for x in (p.fresh_k, p.fresh_v, p.carry)), p.carry_lse,
        p.lse, split_out, split_lse, splits, p.batch, tokens, p.capacity,
        p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, p.page_table, stride(p.page_table, 0),
        0 if p.page_table is None else p.page_table.shape[1] - 1, pages,
        p.left, p.right, p.scale, p.k_factor, p.v_factor, p.k_scale, p.v_scale, p.softcap, p.xai_length,
        p.sinks, p.alibi_slopes, stride(p.alibi_slopes, 0), p.boundaries, p.tree_mask, *_mask_arguments(p),
        None if p.skip_cached else cached, fresh, has_fresh, tiles, features,
        num_warps=tiles.warps, **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip
    if splits > 1:
        span = None if p.clear_padding else p.cu_seqlens_q
        states = split_out.permute(2, 0, 1, 3), split_lse.permute(2, 0, 1)
        merge.merge_stack(p.out, p.lse, *states, False, span, features.dependent_launch * X["dep"])


def _splits(problem: Problem, card: Card, tiles: Tiles, programs: int) -> int:
    keys = problem.capacity if problem.cu_seqlens_k is None else problem.capacity // problem.batch
    keys = min(keys, problem.left + problem.right + tiles.rows)
    split_bytes = 4 * (problem.out.numel() + problem.out.shape[:3].numel())
    return _tuning.key_splits(card, tiles, programs, keys, problem.scratch_bytes // split_bytes)


def _features(problem: Problem, upcast: bool, card: Card) -> Features:
    heads, alibi = problem.q.shape[2], problem.alibi_slopes is not None
    return Features(
        heads=heads,
        group=heads // problem.k.shape[2],
        qk_dim=problem.q.shape[3],
        v_dim=problem.v.shape[3],
        upcast=upcast,
        k_scale_run=1 if problem.k_scale is None else heads // len(problem.k_scale),
        v_scale_run=1 if problem.v_scale is None else heads // len(problem.v_scale),
        softcap=problem.softcap > 0,
        xai=problem.xai_length > 0,
        alibi=alibi,
        alibi_signed=alibi and problem.alibi_signed,
        tree=problem.tree_mask is not None,
        flat_mask=problem.mask is not None and problem.mask.dim() == 1,
        mask_bits=problem.mask_bits,
        clear_padding=problem.clear_padding,
        carry=problem.carry is not None,
        prefetch=X["pf"] and card.arch > 0 and problem.capacity > 0,
        dependent_launch=card.arch >= 90,
    )


def _mask_arguments(problem: Problem) -> tuple[Any, ...]:
    mask = problem.mask
    if mask is None:
        return None, None, None, 0, 0, 0, 0, 0, 0
    data = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    if mask.dim() == 1:
        size = len(mask) * (8 if problem.mask_bits else 1)
        return data, problem.mask_starts, problem.mask_offsets, 0, 0, 0, 1, 0, size
    extent = (UNBOUNDED if size == 1 else size for size in mask.shape[2:])
    return data, None, None, *(stride(mask, dim) for dim in range(4)), *extent


def _v_in_k(k: Tensor | None, v: Tensor | None) -> bool:
    if k is None or v is None:
        return False
    return k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and v.shape[3] <= k.shape[3]


def _fp8_as_bytes(dtype: torch.dtype, card: Card) -> Fp8 | None:
    """The format, if the kernel has to decode it: only NVIDIA's cards from sm_89 on convert their two natively."""
    if card.arch >= 89 and dtype != torch.float8_e4m3fnuz:
        return None
    return runtime.FP8_FORMATS.get(dtype)
