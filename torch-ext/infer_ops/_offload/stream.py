"""The loop over blocks of queries and chunks of keys. Each launch merges its result into an fp32 carry."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._attention import AttentionCall
from .._attention import op as attention
from .._runtime import driver
from .._runtime.sizes import ceil_div
from . import sealed
from .plan import FIRST_CHUNK_BYTES, TILE, Plan, blocks, fill_round, growing_spans, spans
from .staging import Chunk, Pair, Stager, is_direct, key_bytes


class Segment(NamedTuple):
    """A run of every sequence's keys and values, in pieces `[B, tokens, H, D]`.

    Values without columns stand for the first columns of their keys.
    """

    pieces: Sequence[Pair]
    on_host: bool  # if not, it has one piece
    is_scaled: bool = True  # whether the call's scales apply to it
    sealed: Tensor | None = None  # the 4-bit pages that it really holds: see `sealed`

    @property
    def tokens(self) -> int:
        return sum(k.shape[1] for k, _ in self.pieces)

    def cut(self, rows: slice, span: slice) -> Chunk:
        chunk = []
        offset = 0
        for k, v in self.pieces:
            own = slice(max(span.start - offset, 0), min(span.stop - offset, k.shape[1]))
            if own.start < own.stop:
                chunk.append((k[rows, own], v[rows, own]))
            offset += k.shape[1]
        return chunk


class Step(NamedTuple):
    """A chunk, which holds the keys `first_key .. end_key - 1`."""

    chunk: Chunk
    on_host: bool
    first_key: int
    end_key: int
    is_scaled: bool = True
    sealed: Tensor | None = None


def attend(
    whole: AttentionCall,
    segments: Sequence[Segment],
    plan: Plan,
    stager: Stager | None,
    growth: int | None = None,
) -> None:
    """Fills `whole.outputs`. Its own `k` and `v` have no tokens: the keys are those of `segments`.

    `stager` may be None if none of them is on the host. With `growth`, the first block's chunks start small.
    """
    q = whole.queries.q
    batch, tokens, heads, _ = q.shape
    keys = sum(segment.tokens for segment in segments)
    prefix = keys - tokens
    whole.tuning.scratch_bytes = plan.scratch_bytes
    whole.tuning.expand_bytes = plan.expand_bytes

    filled = [segment for segment in segments if segment.tokens]
    is_one_launch = len(filled) == 1 and not filled[0].on_host
    query_blocks = blocks(tokens, tokens if is_one_launch else plan.queries, plan.unit)
    longest_block = query_blocks[0].stop if query_blocks else 0
    # The blocks share their partial results' memory, since the allocator would keep a tensor of each size.
    carry_size = plan.rows * longest_block * heads * whole.kv.v_dim
    carry_memory = functools.cache(lambda: q.new_empty(carry_size, dtype=torch.float32))

    # The last queries see the most keys. They go first, so that the copies get ahead for blocks with less to do.
    query_blocks.reverse()

    for first_row in range(0, batch, plan.rows):
        rows = slice(first_row, min(first_row + plan.rows, batch))
        for queries in query_blocks:
            low, high = whole.visibility.key_range(prefix + queries.start, prefix + queries.stop - 1)
            work = list(steps(segments, rows, low, high, plan.keys, growth))
            if not work:
                work = [Step([(whole.kv.k[rows], whole.kv.v[rows])], on_host=False, first_key=0, end_key=0)]
            elif growth and stager and _starts_direct(work[0].chunk):
                # The link would otherwise rest while Python starts the first kernels.
                stager.prefetch(step.chunk for step in work[:2] if step.on_host)
            _attend_block(whole, keys, rows, queries, work, stager, carry_memory)
            growth = None


def steps(
    segments: Sequence[Segment], rows: slice, low: int, high: int, most: int, growth: int | None = None
) -> Iterator[Step]:
    """The chunks that hold the keys `low .. high - 1`. Those on the host have at most `most` keys."""
    offset = 0
    for segment in segments:
        first = max(low - offset, 0)
        end = min(high - offset, segment.tokens)
        if first < end:
            for span in _chunk_spans(segment, rows, first, end, most, growth):
                keys = offset + span.start, offset + span.stop
                yield Step(segment.cut(rows, span), segment.on_host, *keys, segment.is_scaled, segment.sealed)
        offset += segment.tokens


def _chunk_spans(segment: Segment, rows: slice, first: int, end: int, most: int, growth: int | None) -> Iterable[slice]:
    if segment.sealed is not None:
        return [slice(0, segment.tokens)]
    if not segment.on_host:
        return [slice(first, end)]
    if growth is not None:
        per_key = (rows.stop - rows.start) * key_bytes(*segment.pieces[0])
        return growing_spans(first, end, most, FIRST_CHUNK_BYTES // per_key, growth)
    return spans(first, end, most)


def _starts_direct(chunk: Chunk) -> bool:
    k, v = chunk[0]
    return is_direct(k[0], v[0])


def _attend_block(
    whole: AttentionCall,
    keys: int,
    rows: slice,
    queries: slice,
    work: list[Step],
    stager: Stager | None,
    carry_memory: Callable[[], Tensor],
) -> None:
    """A query is carried from the first chunk that it sees, and written to the output with the last."""
    count = queries.stop - queries.start
    shape = (rows.stop - rows.start, count, whole.queries.heads)
    first_position = keys - whole.queries.tokens + queries.start
    low, high = whole.visibility.key_range(first_position, first_position)  # each later query's is one further on
    carry: Pair | None = None
    written = 0
    cores = driver.card(whole.queries.q.device).cores if whole.queries.q.is_cuda else 1
    for step in work:
        # Once this chunk is done, so many of the block's queries have met their first key, and their last.
        started = count
        finished = count
        if step is not work[-1]:
            started = min(max(step.end_key - low, 0), count)
            finished = min(max(step.end_key - high + 1, 0), count) // TILE * TILE
            # Some that are finished are carried all the same, on the cores that the others' last round leaves idle.
            carried = fill_round(started - finished, shape[0] * shape[2], cores)
            finished = max(min(ceil_div(started - carried, TILE) * TILE, finished), written)

        with _on_device(step, stager) as (k, v):
            if carry is None and len(work) > 1:
                carry_lse = whole.queries.q.new_full(shape, -math.inf, dtype=torch.float32)
                carry_out = carry_memory()[: carry_lse.numel() * whole.kv.v_dim].view(*shape, -1)
                carry = (carry_out, carry_lse)
            for span, is_final in (slice(finished, started), False), (slice(written, finished), True):
                if span.start >= span.stop:
                    continue
                tokens = slice(queries.start + span.start, queries.start + span.stop)
                part = whole.part(keys, rows, tokens, k, v if v.shape[3] else k[..., : whole.kv.v_dim], step.first_key)
                if not step.is_scaled:
                    part.kv.drop_scales()
                if step.sealed is not None:
                    sealed.read_from(part, step.sealed)
                own_carry = None if carry is None else (carry[0][:, span], carry[1][:, span])
                if is_final:
                    part.scoring.sinks = whole.scoring.sinks
                    lse = None if whole.outputs.lse is None else whole.outputs.lse[rows, tokens]
                    _launch(part, own_carry, part.outputs.out, lse)
                else:
                    assert own_carry is not None
                    _launch(part, own_carry, *own_carry)
        written = finished


def _on_device(step: Step, stager: Stager | None) -> contextlib.AbstractContextManager[Pair]:
    if stager and step.on_host:
        return stager.staged(step.chunk)
    return contextlib.nullcontext(step.chunk[0])


def _launch(part: AttentionCall, carry: Pair | None, out: Tensor, lse: Tensor | None) -> None:
    outputs = part.outputs
    outputs.out = out
    if carry is not None:
        outputs.carry = carry[0]
        outputs.carry_lse = carry[1].contiguous()
    attention.attend(part, return_lse=lse is not None)
    if lse is not None and outputs.lse is not None:
        lse.copy_(outputs.lse)
