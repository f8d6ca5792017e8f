"""Launches the sampling kernels."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.driver import stride
from .._runtime.sizes import ceil_div, power_of_two
from .call import Sampling
from .kernels.layout import ROW_WARPS, Logits, Spec, group_width

TILE_TOKENS = 4096  # read at once by a program that has a row to itself
# Logits of this size do not fit in L2, and should not push out the summaries and the code of the next kernel.
STREAMED_FROM_BYTES = 2**25
SPREAD_TOKENS = 2048  # read by each program when rows are spread over the card
# From this size on, verification reads the later positions only of the requests that accepted the earlier ones. Below
# it, the extra launches cost more than that saves.
HALVES_FROM_LOGITS = 2**26
UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}


def run(call: Sampling) -> None:
    if call.filtered is not None:
        _filter(call)
    elif call.accept_len is None:
        _sample(call, call.tokens, call.valid)
    elif call.draft_logits is None:
        _match(call)
    else:
        _reject(call)


class _Rows:
    """A call's logits as the kernels take them, penalised, with their scratch memory."""

    def __init__(self, call: Sampling, filters: bool, greedy: bool = False) -> None:
        logits, parameters = call.logits, call.parameters
        _, self.steps, vocab = logits.shape
        self.requests, self.count, self.device = call.requests, call.requests * self.steps, logits.device
        width, card = group_width(vocab), driver.card(logits.device)
        groups = ceil_div(vocab, width)
        lanes = max(power_of_two(groups), 2)
        self.spec = spec = Spec(
            vocab=vocab,
            width=width,
            groups=groups,
            lanes=lanes,
            tile=min(lanes, max(TILE_TOKENS // width, 2)),
            unused_bits=0 if call.has_penalties else UNUSED_BITS[logits.dtype],
            greedy=greedy,
            filters=filters and not greedy,
            penalties=call.has_penalties,
            allowed=call.allowed is not None,
            indices=call.indices is not None,
            probabilities=call.probabilities,
            keep_ties=call.keep_ties,
            joint=call.joint,
            salted=call.salted,
            dependent_launch=card.dependent_launch,
        )
        seen = logits.new_empty(self.count * spec.words, dtype=torch.int32) if spec.penalties else 0
        penalised = logits.new_empty(self.count * vocab, dtype=torch.float32) if spec.penalties else 0
        self.logits = Logits(
            logits, logits.stride(0), stride(logits, 1), _aligned(0 if call.indices is None else call.indices),
            float(len(logits) - 1),
            0 if call.allowed is None else call.allowed, stride(call.allowed, 0), stride(call.allowed, 1),
            seen, penalised, logits.new_empty(self.count * spec.scratch_size, dtype=torch.float32),
            *map(_aligned, parameters[:4]),
        )  # fmt: skip
        if spec.penalties:
            from .kernels.penalties import penalise

            histories = [
                argument
                for tokens in (call.prompt_tokens, call.output_tokens)
                for argument in (tokens, stride(tokens, 0), 0 if tokens is None else tokens.shape[1])
            ]
            drafts = call.drafts, stride(call.drafts, 0), call.tree_mask
            self.launch(
                penalise, self.count, ROW_WARPS, self.logits, self.steps, *histories, *drafts, *parameters[4:], spec
            )

    def launch(self, kernel: Any, programs: int, warps: int, *arguments: Any) -> None:
        options = {"launch_pdl": True} if self.spec.dependent_launch else {}
        driver.launch(kernel, programs, self.device, *arguments, num_warps=warps, **options)

    def spread(self, rows: int) -> tuple[int, int]:
        """The programs, and the groups of each, of a launch that spreads rows over the card."""
        tile = min(self.spec.lanes, max(SPREAD_TOKENS // self.spec.width, 2))
        return rows * ceil_div(self.spec.groups, tile), tile

    def survey(self, first: int, end: int, stops: Tensor | None = None) -> None:
        """Of the steps `first .. end - 1`, in the requests that have not stopped before."""
        from .kernels.groups import survey

        programs, tile = self.spread(self.requests * (end - first))
        streamed = self.logits.base.nbytes >= STREAMED_FROM_BYTES
        self.launch(survey, programs, 4, self.logits, self.steps, first, end - first, stops, self.spec, tile, streamed)

    def cut(self, first: int, end: int, stops: Tensor | None = None, weigh: bool = True) -> None:
        from .kernels.filter import cut_rows

        self.survey(first, end, stops)
        span = self.steps, first, end - first, stops
        self.launch(cut_rows, self.requests * (end - first), ROW_WARPS, self.logits, *span, self.spec, weigh)


def _aligned(value: float | Tensor) -> float | Tensor:
    """Inside a record, a slice that starts off a 16-byte boundary would compile the kernels anew."""
    return value.clone() if isinstance(value, Tensor) and value.data_ptr() % 16 else value


def _may_filter(call: Sampling) -> bool:
    return call.numbers[1:4] != [0, 1, 0] or any(rows is not None for rows in call.tensors[1:4])


def _may_cut(call: Sampling) -> bool:
    """A greedy row is cut down to one token."""
    return _may_filter(call) or call.is_greedy or call.tensors[0] is not None


def _noise(call: Sampling) -> tuple[int | Tensor, int | Tensor]:
    # Kernels ignore the seed's top bit. Setting it makes every seed a 64-bit argument, so that none compiles anew.
    seed = call.seed - 2**63 if call.seeds is None else call.seeds
    return seed, call.offset if call.offsets is None else call.offsets


def _bytes(flags: Tensor | None) -> Tensor | None:
    return None if flags is None else flags.view(torch.uint8)


def _filter(call: Sampling) -> None:
    from .kernels.filter import write_rows

    rows = _Rows(call, _may_cut(call))
    if rows.spec.filters or call.normalise:
        rows.cut(0, 1, weigh=call.normalise)
    programs, tile = rows.spread(rows.count)
    rows.launch(write_rows, programs, 4, rows.logits, rows.steps, call.filtered, rows.spec, tile, call.normalise)


def _sample(call: Sampling, tokens: Tensor | None, valid: Tensor | None) -> _Rows:
    from .kernels.sample import sample

    rows = _Rows(call, _may_filter(call), greedy=call.is_greedy and call.logprobs is None)
    rows.survey(0, rows.steps)
    top_n = 0 if call.top_tokens is None else call.top_tokens.shape[1]
    best = (call.top_tokens, call.top_logprobs) if top_n else (None, None)
    rows.launch(
        sample, rows.count * (2 if top_n else 1), ROW_WARPS, rows.logits, rows.steps, *_noise(call), call.tree_mask,
        tokens, _bytes(valid), call.logprobs, *best, top_n, rows.spec,
    )  # fmt: skip
    return rows


def _match(call: Sampling) -> None:
    from .kernels.verify import follow

    drawn = call.logits.new_empty(call.logits.shape[:2], dtype=torch.int32)
    drawn_valid = torch.empty_like(drawn, dtype=torch.uint8)
    rows = _sample(call, drawn, drawn_valid)
    rows.launch(
        follow, call.requests, 1, drawn, drawn_valid, rows.steps, call.drafts, stride(call.drafts, 0), call.tree_mask,
        call.accept_len, call.tokens, _bytes(call.valid), call.path, rows.spec, _step_lanes(rows),
    )  # fmt: skip


def _reject(call: Sampling) -> None:
    from .kernels.verify import emit, judge, survey_residual

    of_draft = call.of_draft()
    target, draft = _Rows(call, _may_cut(call)), _Rows(of_draft, _may_cut(of_draft))
    stops = call.logits.new_empty(call.requests, dtype=torch.int32)
    both, specs, lanes = (
        (target.logits, draft.logits, target.steps, stops),
        (target.spec, draft.spec),
        _step_lanes(target),
    )
    drafts = call.drafts, stride(call.drafts, 0), *_noise(call)
    in_halves = call.logits.numel() >= HALVES_FROM_LOGITS and call.trials is None
    bounds = [0, target.steps // 2, target.steps] if in_halves else [0, target.steps]
    for first, end in itertools.pairwise(bounds):
        target.cut(first, end, stops if first else None)
        draft.cut(first, min(end, draft.steps), stops if first else None)
        target.launch(judge, call.requests, 1, *both, *drafts, min(end, draft.steps), *specs, lanes)
    programs, tile = target.spread(call.requests)
    target.launch(survey_residual, programs, 4, *both, *specs, tile)
    outputs = call.accept_len, call.tokens, _bytes(call.valid), call.trials
    target.launch(emit, call.requests, ROW_WARPS, *both, *drafts, *outputs, *specs, lanes)


def _step_lanes(rows: _Rows) -> int:
    return max(power_of_two(rows.steps), 32)
