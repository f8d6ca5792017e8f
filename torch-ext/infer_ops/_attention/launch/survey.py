"""Launches the kernels that list, for each tile, the blocks of keys that a mask does not hide."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.sizes import ceil_div
from ..call import AttentionCall
from ..kernels.specs import LIST_HEADER, SurveySpec
from . import arguments

PROGRAMS_PER_CORE = 16

_make_spec: Callable[..., SurveySpec] = functools.cache(SurveySpec)


class Grid(NamedTuple):
    """How an attention kernel cuts up a call."""

    slots: int  # as `find_queries` counts them
    group: int  # the heads in a tile
    rows: int
    keys: int
    has_bits: bool  # the kernel reads those, and not the mask


class Survey(NamedTuple):
    lists: Tensor  # [slots * lanes, LIST_HEADER + width]
    bits: Tensor | None
    width: int


def lanes(call: AttentionCall, group: int) -> int:
    """How many lists a slot has: one for all heads, unless the mask differs between them."""
    mask = call.visibility.mask
    return call.queries.heads // group if mask is not None and mask.dim() == 4 and mask.shape[1] > 1 else 1


def fits(call: AttentionCall, grid: Grid) -> bool:
    block_bytes = 5 + (_words(grid) * 4 if grid.has_bits else 0)
    return 0 < grid.slots * lanes(call, grid.group) * _width(call, grid) * block_bytes <= call.tuning.expand_bytes


def run(call: AttentionCall, card: Card, grid: Grid, least_queries: int = 0) -> Survey:
    """Sequences with fewer than `least_queries` get empty lists."""
    from ..kernels.survey import classify, make_lists

    q = call.queries.q
    visibility = call.visibility
    spec = _make_spec(
        rows=grid.rows,
        keys=grid.keys,
        group=grid.group,
        lanes=lanes(call, grid.group),
        fresh=call.kv.fresh_k is not None,
        tree=visibility.tree_mask is not None,
        flat_mask=visibility.mask is not None and visibility.mask.dim() == 1,
        mask_bits=visibility.mask_bits,
        mask_cached=visibility.mask_cached,
    )
    tiles = grid.slots * spec.lanes
    width = _width(call, grid)
    kinds = driver.scratch(q, (tiles, width), torch.int8)
    spans = driver.scratch(q, (tiles, 2), torch.int32)
    lists = driver.scratch(q, (tiles, LIST_HEADER + width), torch.int32)
    bits = driver.scratch(q, (tiles, width, _words(grid)), torch.int32) if grid.has_bits else None
    splits = min(ceil_div(PROGRAMS_PER_CORE * card.cores, tiles), width)
    driver.launch(
        classify,
        tiles * splits,
        q.device,
        kinds=kinds,
        spans=spans,
        bits=bits,
        width=width,
        splits=splits,
        **arguments.lengths(call),
        **arguments.visibility(visibility),
        least_queries=least_queries,
        SPEC=spec,
        num_warps=8,
    )
    driver.launch(make_lists, tiles, q.device, lists=lists, kinds=kinds, spans=spans, width=width, num_warps=1)
    return Survey(lists, bits, width)


def _width(call: AttentionCall, grid: Grid) -> int:
    fresh = 0 if call.kv.fresh_k is None else call.queries.tokens
    return ceil_div(call.kv.capacity + fresh, grid.keys)


def _words(grid: Grid) -> int:
    return (grid.rows + 1) * grid.keys // 32
