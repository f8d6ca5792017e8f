"""Surveys rows of logits, and loads the summary that this leaves."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import rows
from .layout import Logits
from .rows import PEAKS, SUMS, Row


class Summary(NamedTuple):
    peaks: Any  # each group's largest logit
    masses: Any  # each group's weight, where the row's largest logit weighs 1
    top: Any  # the row's largest logit
    total: Any  # the row's weight, which is 0 if no token is possible


@triton.jit
def own_groups(SPEC: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and the groups of this program, in a launch that spreads each row over the card."""
    PROGRAMS_PER_ROW: tl.constexpr = (SPEC.groups + TILE - 1) // TILE
    row_number = tl.program_id(0) // PROGRAMS_PER_ROW
    group = tl.program_id(0) % PROGRAMS_PER_ROW * TILE + tl.arange(0, TILE)
    return row_number, group


@triton.jit
def row_in_span(
    number: tl.tensor, steps: tl.tensor, first: tl.tensor, count: tl.tensor, stops: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor]:
    """A launch covers `count` steps from `first` on. Returns a row's index, and whether its request gets that far."""
    request = number // count
    if stops is None:
        is_reached = number >= 0  # always
    else:
        accepted = tl.load(stops + request) >> 1  # `verify.judge` explains the format
        is_reached = accepted >= first
    return request * steps + first + number % count, is_reached


@triton.jit(do_not_specialize=["steps", "first", "count"])
def survey(
    source: Logits,
    steps: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    stops: tl.tensor | None,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    STREAMED: tl.constexpr,
) -> None:
    """Stores each group's peak, and its weight relative to that peak."""
    rows.begin(SPEC, True)
    number, group = own_groups(SPEC, TILE)
    index, is_reached = row_in_span(number, steps, first, count, stops)
    if ~is_reached:
        return
    row = rows.open_row(source, index, steps, SPEC)
    _, logits = rows.read_groups(row, group, SPEC, STREAMED)
    peaks = tl.max(logits, 1)
    tl.store(rows.section(row, PEAKS, SPEC) + group, peaks, group < SPEC.groups)
    if not SPEC.greedy:
        sums = tl.sum(rows.weight(logits, peaks[:, None], row, SPEC), 1)
        tl.store(rows.section(row, SUMS, SPEC) + group, sums, group < SPEC.groups)


@triton.jit
def load(row: Row, NAME: tl.constexpr, absent: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A section of the row's scratch memory, with `absent` in the lanes past the last group."""
    group = tl.arange(0, SPEC.lanes)
    return tl.load(rows.section(row, NAME, SPEC) + group, group < SPEC.groups, absent)


@triton.jit
def summarise(row: Row, SPEC: tl.constexpr) -> Summary:
    peaks = load(row, PEAKS, float("-inf"), SPEC)
    sums = load(row, SUMS, 0.0, SPEC)
    top = tl.max(peaks, 0)
    masses = tl.where(peaks > float("-inf"), sums * rows.weight(peaks, top, row, SPEC), 0.0)
    return Summary(peaks, masses, top, tl.sum(masses, 0))
