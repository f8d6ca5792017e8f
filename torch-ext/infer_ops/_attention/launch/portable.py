"""Chooses an attention kernel for a `Problem`, and launches the portable one."""

import math
from typing import Any

import torch

from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import stride, view
from ..._runtime.kernels.specs import Fp8
from ..._runtime.sizes import ceil_div
from ..call import UNBOUNDED, Problem, is_prefix
from ..kernels.specs import Features, Part, Tiles
from . import hopper, latent, splits, tuning

SHORT_ROWS = 32  # queries times the heads in a group


def attend(problem: Problem) -> None:
    card = driver.card(problem.q.device)
    driver.mark_written(problem.out)
    if problem.batch == 0:
        _clear(problem)
    elif latent.serves(problem, card):
        latent.attend(problem, card)
    elif not hopper.serves(problem, card):
        _attend_within_limits(problem, card)
    elif problem.cu_seqlens_q is None or not splits.can_plan(problem):
        hopper.attend(problem, card)
    else:
        # Decode and verification among the prefills would each take a whole tile for every head.
        few = max(SHORT_ROWS * problem.k.shape[2] // problem.q.shape[2], 1)
        hopper.attend(problem, card, few + 1)
        _attend_within_limits(problem, card, few)


def _attend_within_limits(problem: Problem, card: Card, most_queries: int = UNBOUNDED) -> None:
    """Shared memory is estimated. If this compiler needs more for this mix of options, smaller tiles are tried."""
    from triton import OutOfResources

    try:
        _attend_portable(problem, card, _choose_tiles(problem, card, most_queries, False), most_queries)
    except OutOfResources:
        _attend_portable(problem, card, _choose_tiles(problem, card, most_queries, True), most_queries)


def _choose_tiles(problem: Problem, card: Card, most_queries: int, frugal: bool) -> Tiles:
    p = problem
    (outer, tokens, heads, qk_dim), (_, _, kv_heads, v_dim) = p.q.shape, p.v.shape
    group = heads // kv_heads
    rows = tuning.tile_rows(ceil_div(outer * tokens * group, p.batch) if most_queries == UNBOUNDED else group)
    fp8, masked = p.k.element_size() == 1, p.mask is not None
    kind = tuning.Heads(qk_dim, v_dim, p.q.element_size(), fp8, masked, p.values_in_keys)
    if p.batch_invariant:
        return tuning.invariant_tiles(card, 16 if frugal else rows, kind)
    return tuning.attention_tiles(card._replace(shared_bytes=card.shared_bytes // 2) if frugal else card, rows, kind)


def _clear(problem: Problem) -> None:
    if problem.clear_padding:
        problem.out.detach().zero_()
        if problem.lse is not None:
            problem.lse.detach().fill_(-math.inf)


def _attend_portable(problem: Problem, card: Card, tiles: Tiles, most_queries: int) -> None:
    from ..kernels.portable.kernel import attend as kernel

    p = problem
    tokens, (pages, page_size, kv_heads, v_dim) = p.q.shape[1], p.v.shape
    masked, has_fresh, is_bf16 = p.mask is not None, p.fresh_k is not None, p.q.dtype == torch.bfloat16
    parts = splits.prepare(p, card, tiles, most_queries)

    fp8 = _fp8_as_bytes(p.k.dtype, card)
    k, v = (p.k, p.v) if fp8 is None else (p.k.view(torch.uint8), p.v.view(torch.uint8))
    reusable = tiles.qk_main == tiles.v_block == v_dim
    cached = Part(
        tiles.keys, 0 if p.page_table is None else page_size, fp8, is_bf16 and k.element_size() == 1,
        reusable and is_prefix(p.v, p.k), masked and p.mask_cached,
    )  # fmt: skip
    fresh = None
    if has_fresh and not p.skip_fresh:
        fresh = Part(tuning.fresh_keys(tiles), 0, None, False, reusable and is_prefix(p.fresh_v, p.fresh_k), masked)
    features = _features(p, card.interpreted and is_bf16, card)
    driver.launch(
        kernel, parts.slots * parts.per_slot * kv_heads * ceil_div(v_dim, tiles.v_block), p.q.device,
        view(p.q), view(p.out), view(k), view(v),
        *(x if x is None else view(x) for x in (p.fresh_k, p.fresh_v, p.carry)), p.carry_lse,
        p.lse, parts.out, parts.lse, parts.per_slot, parts.plan, p.batch, tokens, p.capacity,
        p.cu_seqlens_q, p.cu_seqlens_k, p.kv_starts, p.kv_lens, p.page_table, stride(p.page_table, 0),
        pages, p.left, p.right, p.scale, p.k_factor, p.v_factor, p.k_scale, p.v_scale, p.softcap, p.xai_length,
        p.sinks, p.alibi_slopes, stride(p.alibi_slopes, 0), p.boundaries, p.tree_mask, *_mask_arguments(p),
        None if p.skip_cached else cached, fresh, has_fresh, tiles, features,
        num_warps=tiles.warps, enable_fp_fusion=not p.batch_invariant, **parts.options,
        **({"maxnreg": tiles.registers} if tiles.registers else {}),
    )  # fmt: skip
    splits.finish(p, parts, features.dependent_launch)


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
        invariant=problem.batch_invariant,
        dependent_launch=card.dependent_launch,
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


def _fp8_as_bytes(dtype: torch.dtype, card: Card) -> Fp8 | None:
    """The format, if the kernel has to decode it: only NVIDIA's cards from sm_89 on convert their two natively."""
    if card.arch >= 89 and dtype != torch.float8_e4m3fnuz:
        return None
    return driver.FP8_FORMATS.get(dtype)
