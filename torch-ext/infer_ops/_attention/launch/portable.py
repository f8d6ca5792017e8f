"""Launches the portable attention kernel.

A new field of `Scoring` reaches the kernel with no edit here. Whether it is set is `FEATURES.scoring.<name>`. A float
is `numbers.<name>`. An integer or a tensor is an argument of its own under its name, which the kernel must then take:
inside a tuple, Triton would compile a variant for an integer's value, and replay would keep a tensor's old address.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._kv import pages
from ..._kv.formats import fp8
from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import optional_view, stride, view
from ..._runtime.kernels.specs import Constant
from ..._runtime.sizes import ceil_div
from ..call import UNBOUNDED, AttentionCall, Scoring, is_prefix
from ..kernels.specs import Features, Part, Tiles
from . import arguments, splits, survey, tuning

LEAST_SURVEYED_KEYS = 512  # with fewer, two more launches cost more than they save

_OPTIONS = [field for field in dataclasses.fields(Scoring) if field.default is not dataclasses.MISSING]
_NUMBER_NAMES = [field.name for field in _OPTIONS if field.type is float]
_ARGUMENT_NAMES = [field.name for field in _OPTIONS if field.type not in (float, bool)]

ScoringNumbers: Any = collections.namedtuple("ScoringNumbers", _NUMBER_NAMES)  # type: ignore[misc]
ScoringFlags = dataclasses.make_dataclass(
    "ScoringFlags", [(field.name, bool) for field in _OPTIONS], bases=(Constant,), frozen=True
)

# Looking a frozen record up takes less host time than making it.
_make_flags = functools.cache(ScoringFlags)
_make_features: Callable[..., Features] = functools.cache(Features)
_make_part: Callable[..., Part] = functools.cache(Part)


def attend(call: AttentionCall, card: Card, most_queries: int = UNBOUNDED) -> None:
    """Sequences with more than `most_queries` are left out."""
    from triton import OutOfResources

    try:
        _launch(call, card, _choose_tiles(call, card, most_queries, frugal=False), most_queries)
    except OutOfResources:
        # Shared memory is only estimated, and this compiler needs more for this mix of options.
        _launch(call, card, _choose_tiles(call, card, most_queries, frugal=True), most_queries)


def _choose_tiles(call: AttentionCall, card: Card, most_queries: int, frugal: bool) -> Tiles:
    queries = call.queries
    kv = call.kv
    if most_queries == UNBOUNDED:
        rows = tuning.tile_rows(ceil_div(queries.total_tokens * call.group, queries.batch))
    else:
        rows = tuning.tile_rows(call.group)
    heads = tuning.Heads(
        qk_dim=queries.dim,
        v_dim=kv.v_dim,
        itemsize=queries.q.element_size(),
        fp8=kv.k.element_size() == 1,
        masked=call.visibility.mask is not None,
        v_in_k=kv.values_in_keys,
    )
    if call.tuning.batch_invariant:
        return tuning.invariant_tiles(card, 16 if frugal else rows, heads)
    if frugal:
        card = card._replace(shared_bytes=card.shared_bytes // 2)
    return tuning.attention_tiles(card, rows, heads)


def _launch(call: AttentionCall, card: Card, tiles: Tiles, most_queries: int) -> None:
    from ..kernels.portable.kernel import attend as kernel

    q = call.queries.q
    kv = call.kv
    outputs = call.outputs
    split = splits.prepare(call, card, tiles, most_queries)
    listed = _survey(call, card, tiles, split)

    byte_format = fp8.format_to_decode(kv.k.dtype, card)
    k = kv.k
    v = kv.v
    if byte_format is not None:
        k = k.view(torch.uint8)
        v = v.view(torch.uint8)
    options = {}
    if tiles.registers:
        options["maxnreg"] = tiles.registers

    programs_per_split = kv.heads * ceil_div(kv.v_dim, tiles.v_block)
    driver.launch(
        kernel,
        split.slots * split.per_slot * programs_per_split,
        q.device,
        q=view(q),
        out=view(outputs.out),
        k=view(k),
        v=view(v),
        fresh_k=optional_view(kv.fresh_k),
        fresh_v=optional_view(kv.fresh_v),
        carry=optional_view(outputs.carry),
        carry_lse=outputs.carry_lse,
        lse=outputs.lse,
        **split.arguments(card, always_waits=True),
        **arguments.lengths(call),
        **arguments.pages(call),
        **arguments.visibility(call.visibility),
        lists=None if listed is None else listed.lists,
        list_width=0 if listed is None else listed.width,
        k_factor=kv.k_factor,
        v_factor=kv.v_factor,
        k_scale=kv.k_scale,
        v_scale=kv.v_scale,
        **_scoring_arguments(call.scoring),
        CACHED=_cached_part(call, tiles, byte_format, is_listed=listed is not None),
        FRESH=_fresh_part(call, tiles),
        HAS_FRESH=kv.fresh_k is not None,
        TILES=tiles,
        FEATURES=_features(call, card),
        num_warps=tiles.warps,
        enable_fp_fusion=not call.tuning.batch_invariant,
        **options,
    )
    splits.finish(call, split, card.dependent_launch)


def _survey(call: AttentionCall, card: Card, tiles: Tiles, split: splits.Splits) -> survey.Survey | None:
    """For a long prefill under a mask."""
    is_prefill = tiles.interior and split.plan is None and split.per_slot == 1 and call.kv.fresh_k is None
    if call.visibility.mask is None or not is_prefill or call.kv.capacity < LEAST_SURVEYED_KEYS:
        return None
    grid = survey.Grid(split.slots, call.group, tiles.rows, tiles.keys, has_bits=False)
    return survey.run(call, card, grid) if survey.fits(call, grid) else None


def _cached_part(call: AttentionCall, tiles: Tiles, byte_format: fp8.Fp8 | None, is_listed: bool) -> Part | None:
    if call.visibility.skip_cached:
        return None
    kv = call.kv
    return _make_part(
        keys=tiles.keys,
        page_size=pages.page_size(kv.k, kv.page_table),
        fp8=byte_format,
        narrow=call.queries.q.dtype == torch.bfloat16 and kv.k.element_size() == 1,
        v_in_k=tiles.qk_main == tiles.v_block == kv.v_dim and is_prefix(kv.v, kv.k),
        masked=call.visibility.mask is not None and call.visibility.mask_cached,
        list_lanes=survey.lanes(call, call.group) if is_listed else 0,
    )


def _fresh_part(call: AttentionCall, tiles: Tiles) -> Part | None:
    kv = call.kv
    if kv.fresh_k is None or call.visibility.skip_fresh:
        return None
    return _make_part(
        keys=tuning.fresh_keys(tiles),
        page_size=0,
        fp8=None,
        narrow=False,
        v_in_k=tiles.qk_main == tiles.v_block == kv.v_dim and is_prefix(kv.fresh_v, kv.fresh_k),
        masked=call.visibility.mask is not None,
    )


def _features(call: AttentionCall, card: Card) -> Features:
    heads = call.queries.heads
    kv = call.kv
    visibility = call.visibility
    return _make_features(
        heads=heads,
        group=call.group,
        qk_dim=call.queries.dim,
        v_dim=kv.v_dim,
        upcast=card.interpreted and call.queries.q.dtype == torch.bfloat16,
        k_scale_run=1 if kv.k_scale is None else heads // len(kv.k_scale),
        v_scale_run=1 if kv.v_scale is None else heads // len(kv.v_scale),
        scoring=_scoring_flags(call.scoring),
        tree=visibility.tree_mask is not None,
        flat_mask=visibility.mask is not None and visibility.mask.dim() == 1,
        mask_bits=visibility.mask_bits,
        clear_padding=call.outputs.clear_padding,
        carry=call.outputs.carry is not None,
        invariant=call.tuning.batch_invariant,
        dependent_launch=card.dependent_launch,
    )


def _scoring_flags(scoring: Scoring) -> Constant:
    flags = []
    for field in _OPTIONS:
        value = getattr(scoring, field.name)
        flags.append(value is not None if field.default is None else value != field.default)
    return _make_flags(*flags)


def _scoring_arguments(scoring: Scoring) -> dict[str, Any]:
    found = {name: getattr(scoring, name) for name in _ARGUMENT_NAMES}
    found["numbers"] = ScoringNumbers(*[float(getattr(scoring, name)) for name in _NUMBER_NAMES])
    found["scale"] = scoring.scale
    found["slopes_stride"] = stride(scoring.alibi_slopes, 0)
    return found
