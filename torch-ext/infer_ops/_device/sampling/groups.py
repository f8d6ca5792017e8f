"""The summary of a row, and passes over the groups that it singles out."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import rows
from .layout import Logits
from .rows import ACTIVE, KEPT, PEAKS, SUMS, Cut, Row


class Summary(NamedTuple):
    peaks: Any  # each group's largest logit
    masses: Any  # each group's weight, where the row's largest logit weighs 1
    top: Any
    total: Any


@triton.jit
def own_groups(SPEC: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and the groups of this program, in a launch that spreads each row over the card."""
    CHUNKS: tl.constexpr = (SPEC.groups + TILE - 1) // TILE
    return tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS * TILE + tl.arange(0, TILE)


@triton.jit(do_not_specialize=["steps"])
def survey(source: Logits, steps: tl.tensor, SPEC: tl.constexpr, TILE: tl.constexpr) -> None:
    rows.begin(SPEC, True)
    index, group = own_groups(SPEC, TILE)
    row = rows.open_row(source, index, steps, SPEC)
    logits = rows.read(row, rows.tokens_of(group, SPEC), True, SPEC)
    peaks = tl.max(logits, 1)
    tl.store(rows.section(row, PEAKS, SPEC) + group, peaks, group < SPEC.groups)
    if not SPEC.greedy:
        sums = tl.sum(rows.weight(logits, peaks[:, None], row, SPEC), 1)
        tl.store(rows.section(row, SUMS, SPEC) + group, sums, group < SPEC.groups)


@triton.jit
def load(row: Row, NAME: tl.constexpr, absent: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    group = tl.arange(0, SPEC.lanes)
    return tl.load(rows.section(row, NAME, SPEC) + group, group < SPEC.groups, absent)


@triton.jit
def summarise(row: Row, SPEC: tl.constexpr) -> Summary:
    peaks, sums = load(row, PEAKS, float("-inf"), SPEC), load(row, SUMS, 0.0, SPEC)
    top = tl.max(peaks, 0)
    masses = tl.where(peaks > float("-inf"), sums * rows.weight(peaks, top, row, SPEC), 0.0)
    return Summary(peaks, masses, top, tl.sum(masses, 0))


@triton.jit
def activate(row: Row, chosen: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Lists the chosen groups in order for `read_active`, and counts them."""
    ones = chosen.to(tl.int32)
    tl.debug_barrier()
    tl.store(rows.section(row, ACTIVE, SPEC) + tl.cumsum(ones, 0) - 1, tl.arange(0, SPEC.lanes).to(tl.float32), chosen)
    count = tl.sum(ones, 0)
    tl.debug_barrier()
    return count


@triton.jit
def read_active(row: Row, first: tl.tensor, count: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile of the listed groups: their numbers (past the last for none), tokens and logits."""
    place = first + tl.arange(0, SPEC.tile)
    group = tl.load(rows.section(row, ACTIVE, SPEC) + place, place < count, SPEC.groups).to(tl.int32)
    token = rows.tokens_of(group, SPEC)
    return group, token, rows.read(row, token, True, SPEC)


@triton.jit
def kept_masses(row: Row, summary: Summary, cut: Cut, SPEC: tl.constexpr) -> tl.tensor:
    """Each group's weight under a cut."""
    chosen = (summary.peaks >= cut.threshold) & (summary.peaks > float("-inf"))
    count = activate(row, chosen, SPEC)
    for first in tl.range(0, count, SPEC.tile, num_stages=3):
        group, token, logits = read_active(row, first, count, SPEC)
        weights = tl.where(rows.keeps(cut, logits, token), rows.weight(logits, summary.top, row, SPEC), 0.0)
        tl.store(rows.section(row, KEPT, SPEC) + group, tl.sum(weights, 1), group < SPEC.groups)
    tl.debug_barrier()
    return tl.load(rows.section(row, KEPT, SPEC) + tl.arange(0, SPEC.lanes), chosen, 0.0)
