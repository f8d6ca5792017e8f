"""Finds each surveyed row's cut, and writes rows as the cut leaves them."""

import triton
import triton.language as tl

from . import groups, rows, search
from .layout import Logits
from .rows import Cut


@triton.jit(do_not_specialize=["steps"])
def cut_rows(logits: Logits, steps: tl.tensor, SPEC: tl.constexpr, WEIGH: tl.constexpr) -> None:
    """Without `WEIGH` the stored total only tells whether any token is possible."""
    rows.begin(SPEC, True)
    row = rows.open_row(logits, tl.program_id(0), steps, SPEC)
    summary = groups.summarise(row, SPEC)
    cut, total = Cut(tl.full([], float("-inf"), tl.float32), tl.full([], -1, tl.int32)), summary.total
    if SPEC.filters:
        k, p, least = search.filters_of(logits, row, summary, SPEC)
        if (total > 0) & ((k > 0) | (p < 1) | (least > float("-inf"))):
            cut = search.find_cut(row, summary, k, p, least, SPEC)
            if WEIGH:
                total = tl.sum(groups.kept_masses(row, summary, cut, SPEC), 0)
    rows.store_cut(row, cut, summary.top, total, SPEC)


@triton.jit(do_not_specialize=["steps"])
def write_rows(
    logits: Logits, steps: tl.tensor, out: tl.tensor, SPEC: tl.constexpr, TILE: tl.constexpr, NORMALISE: tl.constexpr
) -> None:
    """Probabilities, or logits over the temperature with -inf for what is removed."""
    rows.begin(SPEC, False)
    index, group = groups.own_groups(SPEC, TILE)
    row, token = rows.open_row(logits, index, steps, SPEC), rows.tokens_of(group, SPEC)
    if NORMALISE:
        result = rows.probability(row, token, True, SPEC)
    else:
        result = rows.read(row, token, True, SPEC)
        if SPEC.filters:
            cut, _, _ = rows.load_cut(row, SPEC)
            result = tl.where(rows.keeps(cut, result, token), result, float("-inf"))
        result = tl.div_rn(result, row.temperature)
    tl.store(out + index.to(tl.int64) * SPEC.vocab + token, result, token < SPEC.vocab)
