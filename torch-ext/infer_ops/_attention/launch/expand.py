"""Prefill over fp8 or 4-bit KV: the keys are expanded into scratch pages, and another kernel attends to those.

The scratch is bounded. It takes as many whole sequences as fit, or else one sequence in pieces, each of which is merged
into a carry. The host does not know the lengths, so it counts on the most that the call can address.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kv import pages
from ..._kv.formats import fp8, int4
from ..._kv.formats.int4 import PAGE
from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import optional_view, stride, view
from ..._runtime.sizes import ceil_div
from ..call import KV, AttentionCall, Outputs
from ..kernels.specs import ExpandSpec
from . import arguments, hopper
from .int4 import open_pages
from .tuning import HOPPER_DIMS

LEAST_QUERIES = 128  # of a sequence, on average. With fewer, reading fp8 directly is quicker
LEAST_QUERIES_AT_ONCE = 512  # fewer leave much of the card idle
RANGES_BLOCK = 1024

_make_spec: Callable[..., ExpandSpec] = functools.cache(ExpandSpec)


class Pieces(NamedTuple):
    width: int  # pages that a sequence may have
    sequences: int  # in a piece
    columns: int  # pages of each


def fits(call: AttentionCall, card: Card) -> bool:
    """4-bit KV has no other way. fp8 gains only where the Hopper kernel then takes the call."""
    queries = call.queries
    kv = call.kv
    if kv.sealed is not None:
        return kv.fresh_k is not None or call.visibility.right > 0
    if card.arch != 90 or kv.k.element_size() != 1 or queries.q.element_size() != 2 or call.visibility.mask is not None:
        return False
    scales = [scale for scale in (kv.k_scale, kv.v_scale) if scale is not None]
    pieces = _cut(call)
    return (
        (queries.dim, kv.v_dim) in HOPPER_DIMS
        and all(len(scale) in (1, kv.heads) for scale in scales)
        and kv.capacity > 0
        and queries.total_tokens >= LEAST_QUERIES * queries.batch
        and queries.total_tokens * pieces.sequences >= LEAST_QUERIES_AT_ONCE * queries.batch
        and call.tuning.expand_bytes > 0
        and hopper.is_available()
    )


def attend(call: AttentionCall, card: Card, attend_to_plain: Callable[[AttentionCall], None]) -> None:
    q = call.queries.q
    kv = call.kv
    pieces = _cut(call)
    shape = (pieces.sequences * pieces.columns, PAGE, kv.heads)
    k = driver.scratch(q, (*shape, call.queries.dim), q.dtype)
    v = driver.scratch(q, (*shape, kv.v_dim), q.dtype)
    table = driver.scratch(q, (pieces.sequences, pieces.width), torch.int32)
    lengths = driver.scratch(q, (pieces.sequences,), torch.int32)

    # A replayed call holds the scratch memory of all its launches at once, so their splits share one allowance.
    launches = ceil_div(call.queries.batch, pieces.sequences) * ceil_div(pieces.width, pieces.columns)
    tuning = dataclasses.replace(call.tuning, scratch_bytes=call.tuning.scratch_bytes // launches)
    call = dataclasses.replace(call, tuning=tuning)
    for first in range(0, call.queries.batch, pieces.sequences):
        count = min(pieces.sequences, call.queries.batch - first)
        group = call.sequences(first, first + count)
        scratch = KV(k, v, lengths=lengths[:count], page_table=table[:count])
        if pieces.columns == pieces.width:
            _expand(group, card, scratch, 0, pieces.width)
            attend_to_plain(dataclasses.replace(group, kv=scratch))
        else:
            _attend_in_pieces(group, card, scratch, pieces, attend_to_plain)


def _cut(call: AttentionCall) -> Pieces:
    queries = call.queries
    kv = call.kv
    keys = kv.capacity
    if kv.fresh_k is not None and kv.sealed is None:  # a 4-bit cache's table has room for the fresh keys
        keys += queries.tokens
    width = max(ceil_div(keys, PAGE), 1)
    page_bytes = PAGE * kv.heads * (queries.dim + kv.v_dim) * queries.q.element_size()
    room = max(call.tuning.expand_bytes // page_bytes, 1)
    if width > room:
        return Pieces(width, 1, ceil_div(width, ceil_div(width, room)))
    groups = ceil_div(queries.batch, room // width)
    return Pieces(width, ceil_div(queries.batch, groups), width)


def _attend_in_pieces(
    call: AttentionCall, card: Card, scratch: KV, pieces: Pieces, attend_to_plain: Callable[[AttentionCall], None]
) -> None:
    q = call.queries.q
    sums = driver.scratch(q, (*q.shape[:3], call.kv.v_dim), torch.float32)
    lses = [driver.scratch(q, q.shape[:3], torch.float32) for _ in range(2)]  # a launch reads one, and writes the other
    ranges = driver.scratch(q, (*q.shape[:2], 2), torch.int32)
    visibility = dataclasses.replace(call.visibility, key_ranges=ranges)
    earlier = call.outputs.carry, call.outputs.carry_lse
    for number, first in enumerate(range(0, pieces.width, pieces.columns)):
        end = min(first + pieces.columns, pieces.width)
        _expand(call, card, scratch, first, end)
        _narrow_ranges(ranges, call.visibility.key_ranges, first * PAGE, end * PAGE)
        scoring = call.scoring
        outputs = dataclasses.replace(call.outputs)
        if end < pieces.width:
            scoring = dataclasses.replace(scoring, sinks=None)
            outputs = Outputs(sums, lse=lses[number % 2], clear_padding=outputs.clear_padding)
        outputs.carry, outputs.carry_lse = earlier
        attend_to_plain(AttentionCall(call.queries, scratch, visibility, scoring, outputs, call.tuning))
        earlier = sums, outputs.lse


def _expand(call: AttentionCall, card: Card, scratch: KV, first_column: int, end_column: int) -> None:
    from ..kernels.expand import expand

    kv = call.kv
    assert scratch.page_table is not None
    byte_format = fp8.format_to_decode(kv.k.dtype, card)
    k = kv.k
    v = kv.v
    if byte_format is not None:
        k = k.view(torch.uint8)
        v = v.view(torch.uint8)
    spec = _make_spec(
        kv_heads=kv.heads,
        k_dim=call.queries.dim,
        v_dim=kv.v_dim,
        page_size=pages.page_size(kv.k, kv.page_table),
        fp8=byte_format,
        layout=int4.layout(call.queries.dim, kv.v_dim),
        k_scale_step=stride(kv.k_scale, 0),
        v_scale_step=stride(kv.v_scale, 0),
    )
    lengths = arguments.lengths(call)
    batch = lengths.pop("batch")
    driver.launch(
        expand,
        batch * (end_column - first_column) * kv.heads,
        call.queries.q.device,
        scratch_k=view(scratch.k),
        scratch_v=view(scratch.v),
        scratch_table=scratch.page_table,
        scratch_lens=scratch.lengths,
        scratch_width=scratch.page_table.shape[1],
        first_column=first_column,
        columns=end_column - first_column,
        k=view(k),
        v=view(v),
        sealed=kv.sealed,
        fresh_k=optional_view(kv.fresh_k),
        fresh_v=optional_view(kv.fresh_v),
        **lengths,
        **arguments.pages(call),
        sealed_pages=0 if kv.sealed is None else len(kv.sealed),
        **open_pages(call),
        left=call.visibility.left,
        k_factor=kv.k_factor,
        v_factor=kv.v_factor,
        k_scale=kv.k_scale,
        v_scale=kv.v_scale,
        SPEC=spec,
        num_warps=8,
    )


def _narrow_ranges(narrowed: Tensor, key_ranges: Tensor | None, first_key: int, end_key: int) -> None:
    from ..kernels.expand import narrow_ranges

    queries = narrowed.numel() // 2
    driver.launch(
        narrow_ranges,
        ceil_div(queries, RANGES_BLOCK),
        narrowed.device,
        narrowed=narrowed,
        key_ranges=key_ranges,
        queries=queries,
        first_key=first_key,
        end_key=end_key,
        BLOCK=RANGES_BLOCK,
    )
