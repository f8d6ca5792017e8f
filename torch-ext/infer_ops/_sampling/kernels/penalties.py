"""Applies the penalties at the tokens of the history only, so that their cost does not follow the vocabulary."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import rows
from .layout import Logits
from .rows import Row

BLOCK = tl.constexpr(1024)
CLEAR, COUNT, APPLY = (tl.constexpr(phase) for phase in range(3))


class Penalties(NamedTuple):
    repetition: Any
    frequency: Any
    presence: Any


@triton.jit
def _visit(
    row: Row,
    history: tl.tensor,
    length: tl.tensor,
    ancestors: tl.tensor,
    penalties: Penalties,
    PHASE: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """A token's entry of `penalised` first counts it, then holds its logit. `ancestors` picks among the first 64."""
    for first in range(0, length, BLOCK):
        place = first + tl.arange(0, BLOCK)
        token = tl.load(history + place, place < length, -1)
        real = (token >= 0) & (token < SPEC.vocab) & (((ancestors >> (place & 63)) & 1) != 0)
        token = token.to(tl.int32)
        if PHASE == CLEAR:
            tl.store(row.penalised + token, 0.0, real)
        elif PHASE == COUNT:
            tl.atomic_add(row.penalised + token, 1.0, real, sem="relaxed")
        else:
            # Of a token's occurrences, the one that sets its bit does the work.
            bit = 1 << (token & 31)
            real &= (tl.atomic_or(row.seen + (token >> 5), bit, real, sem="relaxed") & bit) == 0
            count = tl.load(row.penalised + token, real, 0.0, cache_modifier=".cg")
            logit = tl.load(row.logits + token, real, 0.0).to(tl.float32)
            logit = tl.where(logit < 0, logit * penalties.repetition, tl.div_rn(logit, penalties.repetition))
            logit -= penalties.frequency * count + tl.where(count > 0, penalties.presence, 0.0)
            tl.store(row.penalised + token, logit, real)


@triton.jit(
    do_not_specialize=["steps", "prompt_stride", "prompt_length", "output_stride", "output_length", "drafts_stride"],
    do_not_specialize_on_alignment=["prompt", "output", "drafts", "tree_mask", "repetition", "frequency", "presence"],
)
def penalise(
    logits: Logits,
    steps: tl.tensor,
    prompt: tl.tensor | None,
    prompt_stride: tl.tensor,
    prompt_length: tl.tensor,
    output: tl.tensor | None,
    output_stride: tl.tensor,
    output_length: tl.tensor,
    drafts: tl.tensor | None,
    drafts_stride: tl.tensor,
    tree_mask: tl.tensor | None,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One program for each row. The drafts that lead to a row count as output."""
    rows.begin(SPEC, True)
    row = rows.open_row(logits, tl.program_id(0), steps, SPEC)
    penalties = Penalties(
        rows.parameter(repetition, row.request, tl.float32),
        rows.parameter(frequency, row.request, tl.float32),
        rows.parameter(presence, row.request, tl.float32),
    )
    everyone = tl.full([], -1, tl.int64)
    ancestors = everyone if tree_mask is None else tl.load(tree_mask + tl.program_id(0)) >> 1
    for first in range(0, SPEC.words, BLOCK):
        word = first + tl.arange(0, BLOCK)
        tl.store(row.seen + word, 0, word < SPEC.words)
    for phase in tl.static_range(3):
        if prompt is not None and phase != COUNT:
            _visit(row, prompt + row.request * prompt_stride, prompt_length, everyone, penalties, phase, SPEC)
        if output is not None:
            _visit(row, output + row.request * output_stride, output_length, everyone, penalties, phase, SPEC)
        if drafts is not None:
            _visit(row, drafts + row.request * drafts_stride, row.step.to(tl.int32), ancestors, penalties, phase, SPEC)
        tl.debug_barrier()
