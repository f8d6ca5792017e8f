"""Reads one row of logits. Tokens are ordered by the logit before temperature, which changes only their weights."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import layout
from .layout import Logits

LOG2_E = tl.constexpr(1.4426950408889634)
GREEDY_BELOW = tl.constexpr(layout.GREEDY_BELOW)

# The sections of a row's scratch memory. All but the last have one entry for each group.
PEAKS = tl.constexpr(0)
SUMS = tl.constexpr(1)  # each group's weight, relative to its own peak
KEPT = tl.constexpr(2)  # what is left of each group's weight: after the cut, or in a residual
ACTIVE = tl.constexpr(3)  # the numbers of the active groups
CUT = tl.constexpr(4)  # what `store_cut` writes


class Row(NamedTuple):
    """The first five fields are this row's addresses in the tensors of `Logits`."""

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
    """A request's parameter, from a number or from the address of one value for each request."""
    given = request * 0 + value  # the interpreter passes Python numbers, which have no dtype
    if given.dtype.is_ptr():
        result = tl.load(given + request).to(DTYPE)
    else:
        result = given.to(DTYPE)
    return result


@triton.jit
def open_row(source: Logits, index: tl.tensor, steps: tl.tensor, SPEC: tl.constexpr) -> Row:
    """`index` counts rows across requests. It may be a vector, and then so are the fields."""
    request = (index // steps).to(tl.int64)
    step = (index % steps).to(tl.int64)
    origin = request
    if SPEC.indices:
        origin = tl.maximum(tl.load(source.indices + request), 0).to(tl.int64)
        origin = tl.minimum(origin, tl.cast(source.last_index, tl.int64))
    temperature = parameter(source.temperature, request, tl.float32)
    greedy = ~(temperature >= GREEDY_BELOW)  # NaN is greedy too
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
        word_index = group[:, None] * (SPEC.width // 32) + tl.arange(0, SPEC.width // 32)[None, :]
        word = tl.load(words + word_index, word_index < SPEC.words, 0)[:, :, None]
        word = tl.broadcast_to(word, [word_index.shape[0], word_index.shape[1], 32])
        word = tl.reshape(word, token.shape)
    else:
        word = tl.load(words + (token >> 5), token < SPEC.vocab, 0)
    return (((word >> (token & 31)) & 1) != 0) & (token < SPEC.vocab)


@triton.jit
def fetch(row: Row, token: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The first half of `read`, which a loop can start ahead of time."""
    return tl.load(row.logits + token, token < SPEC.vocab, float("-inf"))


@triton.jit
def adjust(row: Row, fetched: tl.tensor, token: tl.tensor, group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The second half of `read`: applies the penalties and the mask to fetched logits."""
    logit = fetched.to(tl.float32)
    if SPEC.penalties:
        logit = tl.load(row.penalised + token, _bits(row.seen, token, group, SPEC), logit)
    IMPOSSIBLE: tl.constexpr = 0.0 if SPEC.probabilities else float("-inf")
    possible = logit > IMPOSSIBLE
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
    EVICTION: tl.constexpr = "evict_first" if STREAMED else ""
    fetched = tl.load(row.logits + token, token < SPEC.vocab, float("-inf"), eviction_policy=EVICTION)
    return token, adjust(row, fetched, token, group, SPEC)


@triton.jit
def weight(logit: tl.tensor, top: tl.tensor, row: Row, SPEC: tl.constexpr) -> tl.tensor:
    """A logit's weight, relative to that of `top`, which may be infinite."""
    if SPEC.probabilities:
        lift = tl.where(top < 1e-30, 1e20, 1.0)  # so that the reciprocal stays finite
        result = tl.where(logit == top, 1.0, tl.maximum(logit, 0.0) * lift * (1 / tl.maximum(top * lift, 1e-37)))
    else:
        gap = logit - top  # NaN if both are infinite
        result = tl.exp2(tl.where(gap < 0, gap, 0.0) * row.gain)
    return result


@triton.jit
def logit_at(log2_weight: tl.tensor, top: tl.tensor, row: Row, SPEC: tl.constexpr) -> tl.tensor:
    """The inverse of `weight`, given the weight's logarithm."""
    if SPEC.probabilities:
        logit = top * tl.exp2(log2_weight)
    else:
        logit = top + log2_weight / row.gain
    return logit


@triton.jit
def keeps(cut: Cut, logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (logit > cut.threshold) | ((logit == cut.threshold) & (token <= cut.last_tie))


@triton.jit
def store_cut(row: Row, cut: Cut, top: tl.tensor, total: tl.tensor, SPEC: tl.constexpr) -> None:
    """With the row's largest logit and the weight that it keeps, which is 0 if no token is possible."""
    stored = section(row, CUT, SPEC)
    tl.store(stored, cut.threshold)
    tl.store(stored + 1, cut.last_tie.to(tl.float32))
    tl.store(stored + 2, top)
    tl.store(stored + 3, total)


@triton.jit
def load_cut(row: Row, SPEC: tl.constexpr) -> tuple[Cut, tl.tensor, tl.tensor]:
    stored = section(row, CUT, SPEC)
    cut = Cut(tl.load(stored), tl.load(stored + 1).to(tl.int32))
    top = tl.load(stored + 2)
    total = tl.load(stored + 3)
    return cut, top, total


@triton.jit
def probability(row: Row, token: tl.tensor, logit: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A token's probability under the stored cut."""
    cut, top, total = load_cut(row, SPEC)
    return tl.where(keeps(cut, logit, token), weight(logit, top, row, SPEC) * (1 / tl.maximum(total, 1e-37)), 0.0)
