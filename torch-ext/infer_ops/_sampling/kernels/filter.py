"""Finds each surveyed row's cut, and writes rows as the cut leaves them."""

import triton
import triton.language as tl

from . import groups, passes, rows, search
from .layout import Logits
from .rows import Cut


@triton.jit(do_not_specialize=["steps", "first", "count"])
def cut_rows(
    source: Logits,
    steps: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    stops: tl.tensor | None,
    SPEC: tl.constexpr,
    WEIGH: tl.constexpr,
) -> None:
    """One program for each row. Without `WEIGH`, the stored total only tells whether any token is possible."""
    rows.begin(SPEC, True)
    index, is_reached = groups.row_in_span(tl.program_id(0), steps, first, count, stops)
    if ~is_reached:
        return
    row = rows.open_row(source, index, steps, SPEC)
    summary = groups.summarise(row, SPEC)
    cut = Cut(tl.full([], float("-inf"), tl.float32), tl.full([], -1, tl.int32))
    total = summary.total
    if SPEC.filters:
        top_k, top_p, min_logit = search.filters_of(source, row, summary, SPEC)
        if (total > 0) & ((top_k > 0) | (top_p < 1) | (min_logit > float("-inf"))):
            cut, active = search.find_cut(row, summary, top_k, top_p, min_logit, SPEC)
            if WEIGH:
                total = passes.weigh(row, summary.top, active, cut, SPEC)
    rows.store_cut(row, cut, summary.top, total, SPEC)


@triton.jit(do_not_specialize=["steps"])
def write_rows(
    source: Logits, steps: tl.tensor, out: tl.tensor, SPEC: tl.constexpr, TILE: tl.constexpr, NORMALISE: tl.constexpr
) -> None:
    """Probabilities, or logits over the temperature with -inf for what is removed."""
    rows.begin(SPEC, False)
    index, group = groups.own_groups(SPEC, TILE)
    row = rows.open_row(source, index, steps, SPEC)
    token, result = rows.read_groups(row, group, SPEC)
    if NORMALISE:
        result = rows.probability(row, token, result, SPEC)
    else:
        if SPEC.filters:
            cut, _, _ = rows.load_cut(row, SPEC)
            result = tl.where(rows.keeps(cut, result, token), result, float("-inf"))
        result = tl.div_rn(result, row.temperature)
    tl.store(out + index.to(tl.int64) * SPEC.vocab + token, result, token < SPEC.vocab)
