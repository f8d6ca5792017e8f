"""Applies the penalties at the tokens of the history only, so that their cost does not follow the vocabulary."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import rows
from .layout import Logits
from .rows import Row

BLOCK = tl.constexpr(1024)

# The phases in which the history is visited. A token's entry of `penalised` first counts it, then holds its logit.
CLEAR = tl.constexpr(0)
COUNT = tl.constexpr(1)
APPLY = tl.constexpr(2)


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
    """Runs one phase over a history. The token at place n counts only if bit n % 64 of `ancestors` is set."""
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
            earlier_bits = tl.atomic_or(row.seen + (token >> 5), bit, real, sem="relaxed")
            real &= (earlier_bits & bit) == 0
            count = tl.load(row.penalised + token, real, 0.0, cache_modifier=".cg")
            logit = tl.load(row.logits + token, real, 0.0).to(tl.float32)
            logit = tl.where(logit < 0, logit * penalties.repetition, tl.div_rn(logit, penalties.repetition))
            logit -= penalties.frequency * count + tl.where(count > 0, penalties.presence, 0.0)
            tl.store(row.penalised + token, logit, real)


@triton.jit(
    do_not_specialize=["steps", "prompt_stride", "prompt_length", "output_stride", "output_length", "drafts_stride"],
    do_not_specialize_on_alignment=[
        "prompt",
        "output",
        "drafts",
        "tree_mask",
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
    ],
)
def penalise(
    source: Logits,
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
    repetition_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One program for each row. The drafts that lead to a row count as output."""
    rows.begin(SPEC, True)
    row = rows.open_row(source, tl.program_id(0), steps, SPEC)
    penalties = Penalties(
        rows.parameter(repetition_penalty, row.request, tl.float32),
        rows.parameter(frequency_penalty, row.request, tl.float32),
        rows.parameter(presence_penalty, row.request, tl.float32),
    )
    everyone = tl.full([], -1, tl.int64)
    ancestors = everyone
    if tree_mask is not None:
        ancestors = tl.load(tree_mask + tl.program_id(0)) >> 1  # the root is no draft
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
