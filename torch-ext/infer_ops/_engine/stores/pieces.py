"""Runs a mixer over the tokens of a step, from and into slots of state.

A prefill step packs its requests into one row, which a mixer cannot read. So it is cut into *runs*: the tokens of one
request from one kept state to the next. Runs that the mixer can read as one batch form a *piece*.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..step import Arrays, Work
from .base import Mix, StatePools

NO_SLOT = -1
SHORT_RUN = 64  # tokens. Padding a run to this length costs less than another call of the mixer


class Run(NamedTuple):
    column: int  # of its first token
    length: int
    source: int  # NO_SLOT at the start of a text
    target: int


def for_decode(works: list[Work], rows: int, width: int) -> Arrays:
    """The state after each token has a slot of its own, since any draft may be the last that is kept."""
    slots = np.full((rows, 1 + width), NO_SLOT, np.int32)
    slots[: len(works)] = [
        [request.states[length] for length in range(start, start + 1 + width)] for request, start, _, _ in works
    ]
    return {"state_slots": slots[:, 0].copy(), "next_state_slots": slots[:, 1:].copy()}


def for_prefill(works: list[Work], may_pad: bool) -> Arrays:
    """A request's runs come in the order of its pieces. With `may_pad`, first runs of like lengths share one."""
    pieces: dict[tuple[int, bool, int], list[Run]] = {}
    column = 0
    for request, start, end, _ in works:
        stops = [start, *sorted(length for length in request.states if start < length <= end)]
        for turn, (first, last) in enumerate(itertools.pairwise(stops)):
            run = Run(column, last - first, request.states.get(first, NO_SLOT), request.states[last])
            is_first = first == 0
            size = max(run.length, SHORT_RUN).bit_length() if is_first and may_pad else run.length
            pieces.setdefault((turn, is_first, size), []).append(run)
            column += run.length

    arrays: Arrays = {}
    for number, key in enumerate(sorted(pieces)):
        arrays |= {f"piece{number}.{name}": array for name, array in _piece(pieces[key]).items()}
    return arrays


def _piece(runs: list[Run]) -> Arrays:
    """Shorter runs are padded on the left, with column -1."""
    firsts, lengths, sources, targets = np.array(runs, np.int64).T.copy()
    offsets = np.arange(-lengths.max(), 0) + lengths[:, None]
    is_real = offsets >= 0
    arrays = {"columns": np.where(is_real, firsts[:, None] + offsets, -1), "targets": targets}
    if sources[0] != NO_SLOT:
        arrays["sources"] = sources
    if not is_real.all():
        arrays["real"] = is_real.astype(np.int32)
    return arrays


def mix_in_decode(mix: Mix, x: Tensor, pools: StatePools) -> list[Tensor]:
    states = [tensor[pools.slots] for tensor in pools.tensors]
    by_token = []
    for column in range(x.shape[1]):
        outputs, states = mix(x[:, column : column + 1], states, None)
        _write(pools.tensors, pools.next_slots[:, column], states)
        by_token.append(outputs)
    return join_tokens(by_token)


def mix_in_prefill(mix: Mix, x: Tensor, tensors: list[Tensor], step: dict[str, Tensor]) -> list[Tensor]:
    tokens = x.shape[1]
    results: list[Tensor] = []  # each has a spare last row, which takes the padding
    for number in itertools.count():
        columns = step.get(f"piece{number}.columns")
        if columns is None:
            break
        sources = step.get(f"piece{number}.sources")
        real = step.get(f"piece{number}.real")
        states = None if sources is None else [tensor[sources] for tensor in tensors]
        is_whole = columns.shape == x.shape[:2]
        outputs, states = mix(x if is_whole else x[0, columns], states, None if real is None else real != 0)
        _write(tensors, step[f"piece{number}.targets"], states)
        if is_whole:
            return outputs
        results = results or [output.new_empty(tokens + 1, *output.shape[2:]) for output in outputs]
        for result, output in zip(results, outputs, strict=True):
            result[columns] = output
    return [result[None, :tokens] for result in results]


def join_tokens(parts: list[list[Tensor]]) -> list[Tensor]:
    """The outputs of several calls of a mixer, as if from one."""
    if len(parts) == 1:
        return parts[0]
    return [torch.cat(outputs, 1) for outputs in zip(*parts, strict=True)]


def _write(tensors: list[Tensor], slots: Tensor, states: list[Tensor]) -> None:
    for tensor, state in zip(tensors, states, strict=True):
        tensor[slots] = state
