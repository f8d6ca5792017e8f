"""Reads one row of logits. Tokens are ordered by the logit before temperature, which changes only their weights."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import layout
from .layout import Logits

LOG2_E = tl.constexpr(1.4426950408889634)
GREEDY_BELOW = tl.constexpr(layout.GREEDY_BELOW)
# A row's scratch: four sections of one entry for each group, 16 entries for its cut, then what `passes.py` lists.
PEAKS, SUMS, KEPT, ACTIVE, CUT = (tl.constexpr(section) for section in range(5))


class Row(NamedTuple):
    logits: Any
    allowed: Any
    seen: Any
    penalised: Any
    scratch: Any
    request: Any
    step: Any
    greedy: Any
    temperature: Any  # 1 if greedy
    gain: Any  # log2(e) / temperature


class Cut(NamedTuple):
    """Keeps the logits above `threshold`, and those equal to it up to token `last_tie`."""

    threshold: Any
    last_tie: Any


@triton.jit
def begin(SPEC: tl.constexpr, HAS_SUCCESSOR: tl.constexpr) -> None:
    """Comes before a kernel's first access: it may have been started while its predecessor was still running."""
    if SPEC.dependent_launch:
        if HAS_SUCCESSOR:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def parameter(value: tl.tensor, request: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    given = request * 0 + value
    if given.dtype.is_ptr():
        result = tl.load(given + request).to(DTYPE)
    else:
        result = given.to(DTYPE)
    return result


@triton.jit
def open_row(source: Logits, index: tl.tensor, steps: tl.tensor, SPEC: tl.constexpr) -> Row:
    """`index` counts rows across requests. It may be a vector, and then so are the fields."""
    request, step = (index // steps).to(tl.int64), (index % steps).to(tl.int64)
    origin = request
    if SPEC.indices:
        origin = tl.minimum(
            tl.maximum(tl.load(source.indices + request), 0).to(tl.int64), tl.cast(source.last_index, tl.int64)
        )
    temperature = parameter(source.temperature, request, tl.float32)
    greedy = ~(temperature >= GREEDY_BELOW)
    temperature = tl.where(greedy, 1.0, tl.minimum(temperature, 1e30))
    flat = index.to(tl.int64)
    return Row(
        source.base + origin * source.request_stride + step * source.step_stride,
        source.allowed + request * source.allowed_request_stride + step * source.allowed_step_stride,
        source.seen + flat * SPEC.words,
        source.penalised + flat * SPEC.vocab,
        source.scratch + flat * SPEC.scratch_size,
        request,
        step,
        greedy,
        temperature,
        LOG2_E / temperature,
    )


@triton.jit
def section(row: Row, NAME: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return row.scratch + NAME * SPEC.lanes


@triton.jit
def tokens_of(group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return group[:, None] * SPEC.width + tl.arange(0, SPEC.width)[None, :]


@triton.jit
def _bits(words: tl.tensor, token: tl.tensor, group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Each token's bit. For a tile of whole groups, a word is loaded once."""
    if len(token.shape) == 2:
        at = group[:, None] * (SPEC.width // 32) + tl.arange(0, SPEC.width // 32)[None, :]
        word = tl.load(words + at, at < SPEC.words, 0)[:, :, None]
        word = tl.reshape(tl.broadcast_to(word, [at.shape[0], at.shape[1], 32]), token.shape)
    else:
        word = tl.load(words + (token >> 5), token < SPEC.vocab, 0)
    return (((word >> (token & 31)) & 1) != 0) & (token < SPEC.vocab)


@triton.jit
def fetch(row: Row, token: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The first half of `read`, which a loop can start ahead of time."""
    return tl.load(row.logits + token, token < SPEC.vocab, float("-inf"))


@triton.jit
def adjust(row: Row, fetched: tl.tensor, token: tl.tensor, group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    logit = fetched.to(tl.float32)
    if SPEC.penalties:
        logit = tl.load(row.penalised + token, _bits(row.seen, token, group, SPEC), logit)
    possible = logit > (0.0 if SPEC.probabilities else float("-inf"))
    if SPEC.allowed:
        possible &= _bits(row.allowed, token, group, SPEC)
    return tl.where(possible, logit, float("-inf"))


@triton.jit
def read(row: Row, token: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Penalised logits of a vector of tokens, with -inf for those that are disallowed, NaN or past the vocabulary."""
    return adjust(row, fetch(row, token, SPEC), token, token, SPEC)


@triton.jit
def read_groups(
    row: Row, group: tl.tensor, SPEC: tl.constexpr, STREAMED: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """As `read`, for a tile of groups. Returns its tokens too. `STREAMED` logits are the first to leave L2."""
    token = tokens_of(group, SPEC)
    fetched = tl.load(
        row.logits + token, token < SPEC.vocab, float("-inf"), eviction_policy="evict_first" if STREAMED else ""
    )
    return token, adjust(row, fetched, token, group, SPEC)


@triton.jit
def weight(logit: tl.tensor, top: tl.tensor, row: Row, SPEC: tl.constexpr) -> tl.tensor:
    """Relative to that of `top`, which may be infinite."""
    if SPEC.probabilities:
        lift = tl.where(top < 1e-30, 1e20, 1.0)  # so that the reciprocal stays finite
        result = tl.where(logit == top, 1.0, tl.maximum(logit, 0.0) * lift * (1 / tl.maximum(top * lift, 1e-37)))
    else:
        result = tl.exp2(tl.where(logit == top, 0.0, logit - top) * row.gain)
    return result


@triton.jit
def logit_at(log2_weight: tl.tensor, top: tl.tensor, row: Row, SPEC: tl.constexpr) -> tl.tensor:
    return top * tl.exp2(log2_weight) if SPEC.probabilities else top + log2_weight / row.gain


@triton.jit
def keeps(cut: Cut, logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (logit > cut.threshold) | ((logit == cut.threshold) & (token <= cut.last_tie))


@triton.jit
def store_cut(row: Row, cut: Cut, top: tl.tensor, total: tl.tensor, SPEC: tl.constexpr) -> None:
    """With the row's largest logit and the weight that it keeps, which is 0 if no token is possible."""
    at = section(row, CUT, SPEC)
    tl.store(at, cut.threshold)
    tl.store(at + 1, cut.last_tie.to(tl.float32))
    tl.store(at + 2, top)
    tl.store(at + 3, total)


@triton.jit
def load_cut(row: Row, SPEC: tl.constexpr) -> tuple[Cut, tl.tensor, tl.tensor]:
    at = section(row, CUT, SPEC)
    return Cut(tl.load(at), tl.load(at + 1).to(tl.int32)), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def probability(row: Row, token: tl.tensor, logit: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Under the stored cut."""
    cut, top, total = load_cut(row, SPEC)
    return tl.where(keeps(cut, logit, token), weight(logit, top, row, SPEC) * (1 / tl.maximum(total, 1e-37)), 0.0)
