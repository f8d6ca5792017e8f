"""What the producer and the two consumers of a tile agree on."""

from typing import Any, NamedTuple

from ...._kv.kernels.sequences import split_keys
from ..common import segments
from ..hopper.versions import gl, jit
from ..specs import LATENT_QK_DIM, LATENT_V_DIM

KEYS = gl.constexpr(64)  # in a block
HALF = gl.constexpr(LATENT_V_DIM // 2)  # a consumer's columns
REST = gl.constexpr(LATENT_QK_DIM - LATENT_V_DIM)


class Work(NamedTuple):
    q_outer: Any
    q_start: Any
    first_row: Any  # of the tile, among its sequence's pairs of a token and a head
    end_row: Any  # of the sequence
    prefix: Any  # the position of the sequence's first query
    cached: Any  # the keys from here on are fresh
    low: Any  # between them, the rows see the keys `low .. high - 1`
    high: Any
    split: Any
    splits: Any


class Shared(NamedTuple):
    """The buffers in shared memory. Queries and keys are held as two halves of the values' columns, and the rest."""

    q_halves: Any
    q_rest: Any
    keys: Any  # a ring of halves
    key_rests: Any  # one for each of that ring's stages
    weights: Any  # a ring, from the first consumer to the second
    peak: Any  # these two go with the weights
    total: Any


class Span(NamedTuple):
    """The keys `low .. high - 1`, in `blocks` blocks that start at `origin` and lie `step` apart."""

    low: Any
    high: Any
    origin: Any
    step: Any
    blocks: Any


@jit
def span_count(work: Work, INVARIANT: gl.constexpr) -> gl.tensor:
    """An invariant split has one segment, and the last split all the others."""
    count = gl.to_tensor(1)
    if INVARIANT:
        left_over = segments.count(work.high) - segments.index(work.low) - work.split
        count = gl.where(work.split == work.splits - 1, left_over, 1)
    return count


@jit
def span(work: Work, index: gl.tensor, INVARIANT: gl.constexpr) -> Span:
    """Invariant segments and blocks lie at fixed places, and are taken from the last to the first."""
    if INVARIANT:
        segment = segments.index(work.low) + work.split + span_count(work, True) - 1 - index
        low = gl.maximum(work.low, segments.start(segment))
        high = gl.minimum(work.high, segments.start(segment + 1))
        origin = (high - 1) & -KEYS
        step = gl.to_tensor(-KEYS)
        blocks = gl.where(low < high, origin // KEYS - low // KEYS + 1, 0)
    else:
        low, high = split_keys(work.low, work.high, work.split, work.splits)
        origin = low
        step = gl.to_tensor(KEYS)
        blocks = gl.cdiv(gl.maximum(high - low, 0), KEYS)
    return Span(low, high, origin, step, blocks)
