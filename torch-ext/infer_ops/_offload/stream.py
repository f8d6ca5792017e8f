"""The loop over blocks of queries and chunks of keys. Each launch merges its result into an fp32 carry."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._attention import op as run
from .._attention import parts
from .._attention.call import Problem
from .plan import FIRST_CHUNK_BYTES, TILE, Plan, blocks, growing_spans, spans
from .staging import Chunk, Pair, Stager, is_direct, key_bytes


class Segment(NamedTuple):
    """A run of every sequence's keys and values, as pages `[B, tokens, H, D]`. All but the last are equally long."""

    pages: Sequence[Pair]
    on_host: bool  # if not, it has one page, and the call's scales do not apply to it

    @property
    def tokens(self) -> int:
        return (len(self.pages) - 1) * self.pages[0][0].shape[1] + self.pages[-1][0].shape[1] if self.pages else 0

    def cut(self, rows: slice, span: slice) -> Chunk:
        size, batch = self.pages[0][0].shape[1], self.pages[0][0].shape[0]
        pieces = []
        for index in range(span.start // size, (span.stop - 1) // size + 1):
            (k, v), first, end = self.pages[index], span.start - index * size, span.stop - index * size
            is_whole = first <= 0 and end >= k.shape[1] and rows.stop - rows.start == batch
            pieces.append((k, v) if is_whole else (k[rows, max(first, 0) : end], v[rows, max(first, 0) : end]))
        return pieces


class Step(NamedTuple):
    chunk: Chunk
    on_host: bool
    first_key: int
    end_key: int


def attend(
    whole: Problem, segments: Sequence[Segment], plan: Plan, stager: Stager | None, growth: int | None = None
) -> None:
    """Fills `whole.out` and `whole.lse`. Its own `k` and `v` have no tokens: the keys are those of `segments`.

    `stager` may be None if none of them is on the host. With `growth`, the first block's chunks start small.
    """
    batch, tokens = whole.q.shape[:2]
    keys = sum(segment.tokens for segment in segments)
    is_one_launch = [segment.on_host for segment in segments if segment.tokens] == [False]
    whole.scratch_bytes = plan.scratch_bytes
    cuts = blocks(tokens, tokens if is_one_launch else plan.queries, plan.unit)
    # The blocks share their partial results' memory, since the allocator would keep a tensor of each size.
    size = plan.rows * cuts[0].stop * math.prod(whole.out.shape[2:]) if cuts else 0
    sums = functools.cache(lambda: whole.q.new_empty(size, dtype=torch.float32))
    for first_row in range(0, batch, plan.rows):
        rows = slice(first_row, min(first_row + plan.rows, batch))
        # The last queries see the most keys. They go first, so that the copies get ahead for blocks with less to do.
        for queries in reversed(cuts):
            low = keys - tokens + queries.start - whole.left
            high = keys - tokens + queries.stop + whole.right
            work = list(steps(segments, rows, low, high, plan.keys, growth))
            if growth and stager and work and is_direct(*(x[0] for x in work[0].chunk[0])):
                # The link would otherwise rest while Python starts the first kernels.
                stager.prefetch(step.chunk for step in work[:2] if step.on_host)
            empty = Step([(whole.k[rows], whole.v[rows])], False, 0, 0)
            _attend_block(whole, keys, rows, queries, work or [empty], stager, sums)
            growth = None


def steps(
    segments: Sequence[Segment], rows: slice, low: int, high: int, most: int, growth: int | None = None
) -> Iterator[Step]:
    """The chunks that hold the keys `low .. high - 1`."""
    offset = 0
    for segment in segments:
        first, end = max(low - offset, 0), min(high - offset, segment.tokens)
        if first < end:
            size = segment.pages[0][0].shape[1]
            if growth is not None:
                per_key = (rows.stop - rows.start) * key_bytes(*segment.pages[0])
                cuts = growing_spans(first, end, most, FIRST_CHUNK_BYTES // per_key, growth)
            elif len(segment.pages) > 1 and size <= most:  # a page that is cut takes more copies
                cuts = spans(first, end, most // size * size, unit=size)
            else:
                cuts = spans(first, end, most)
            for span in cuts if segment.on_host else [slice(first, end)]:
                yield Step(segment.cut(rows, span), segment.on_host, offset + span.start, offset + span.stop)
        offset += segment.tokens


def _attend_block(
    whole: Problem,
    keys: int,
    rows: slice,
    queries: slice,
    work: list[Step],
    stager: Stager | None,
    sums: Callable[[], Tensor],
) -> None:
    """A query is carried from the first chunk that it sees, and written to the output with the last."""
    shape = rows.stop - rows.start, queries.stop - queries.start, whole.q.shape[2]
    first_position = keys - whole.q.shape[1] + queries.start
    carry: Pair | None = None
    done = 0
    for index, step in enumerate(work):
        finished = started = shape[1]
        if index < len(work) - 1:
            started = min(max(step.end_key + whole.left - first_position, 0), shape[1])
            finished = min(max(step.end_key - whole.right - first_position, 0), shape[1]) // TILE * TILE
        with stager.staged(step.chunk) if stager and step.on_host else contextlib.nullcontext(step.chunk[0]) as (k, v):
            if carry is None and len(work) > 1:
                levels = whole.q.new_full(shape, -math.inf, dtype=torch.float32)
                carry = sums()[: levels.numel() * whole.out.shape[3]].view(*shape, -1), levels
            for span, is_final in (slice(finished, started), False), (slice(done, finished), True):
                if span.start < span.stop:
                    place = slice(queries.start + span.start, queries.start + span.stop)
                    part = parts.part(whole, keys, rows, place, k, v, step.first_key)
                    if not step.on_host:
                        part.k_factor, part.v_factor, part.k_scale, part.v_scale = 1.0, 1.0, None, None
                    own = carry and (carry[0][:, span], carry[1][:, span])
                    if is_final:
                        part.sinks = whole.sinks
                        _launch(part, own, part.out, None if whole.lse is None else whole.lse[rows, place])
                    else:
                        assert own is not None
                        _launch(part, own, *own)
        done = finished


def _launch(part: Problem, carry: Pair | None, out: Tensor, lse: Tensor | None) -> None:
    part.out = out
    if carry is not None:
        part.carry, part.carry_lse = carry[0], carry[1].contiguous()
    run.attend(part, return_lse=lse is not None)
    if lse is not None and part.lse is not None:
        lse.copy_(part.lse)
