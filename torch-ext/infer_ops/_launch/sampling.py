"""Launches the sampling kernels."""

from typing import Any

import torch
from torch import Tensor

from .._device.sampling.layout import Logits, Spec, group_width
from .._sampling import Sampling
from .._tuning import ceil_div, power_of_two
from . import runtime
from .runtime import stride

TUNE = dict(spread=2048, spread_warps=4, residual=8192, residual_warps=8, tile=4096, warps=8, light_warps=8, regs=0)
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
        self.count, self.device = call.requests * self.steps, logits.device
        width, card = group_width(vocab), runtime.card(logits.device)
        groups = ceil_div(vocab, width)
        lanes = max(power_of_two(groups), 2)
        self.spec = spec = Spec(
            vocab=vocab,
            width=width,
            groups=groups,
            lanes=lanes,
            tile=min(lanes, max(TUNE["tile"] // width, 2)),
            unused_bits=0 if call.has_penalties else UNUSED_BITS[logits.dtype],
            greedy=greedy,
            filters=filters and not greedy,
            penalties=call.has_penalties,
            allowed=call.allowed is not None,
            indices=0 if call.indices is None else logits.shape[0],
            probabilities=call.probabilities,
            keep_ties=call.keep_ties,
            joint=call.joint,
            salted=call.salted,
            dependent_launch=card.arch >= 90,
        )
        seen = logits.new_empty(self.count * spec.words, dtype=torch.int32) if spec.penalties else 0
        penalised = logits.new_empty(self.count * vocab, dtype=torch.float32) if spec.penalties else 0
        self.logits = Logits(
            logits, logits.stride(0), stride(logits, 1), 0 if call.indices is None else call.indices,
            0 if call.allowed is None else call.allowed, stride(call.allowed, 0), stride(call.allowed, 1),
            seen, penalised, logits.new_empty(self.count * spec.scratch_size, dtype=torch.float32), *parameters[:4],
        )  # fmt: skip
        if spec.penalties:
            from .._device.sampling.penalties import penalise

            histories = [
                argument
                for tokens in (call.prompt_tokens, call.output_tokens)
                for argument in (tokens, stride(tokens, 0), 0 if tokens is None else tokens.shape[1])
            ]
            drafts = call.drafts, stride(call.drafts, 0), call.tree_mask
            self.launch(penalise, self.count, 8, self.logits, self.steps, *histories, *drafts, *parameters[4:], spec)

    def launch(self, kernel: Any, programs: int, warps: int, *arguments: Any) -> None:
        options = {"launch_pdl": True} if self.spec.dependent_launch else {}
        if TUNE["regs"] and self.spec.filters and kernel.fn.__name__ in ("sample", "cut_rows"):
            options["maxnreg"] = TUNE["regs"]
        runtime.launch(kernel, programs, self.device, *arguments, num_warps=warps, **options)

    def spread(self, rows: int, tokens: int) -> tuple[int, int]:
        """The programs, and the groups of each, when each program takes about `tokens` tokens of a row."""
        tile = min(self.spec.lanes, max(tokens // self.spec.width, 2))
        return rows * ceil_div(self.spec.groups, tile), tile

    def survey(self) -> None:
        from .._device.sampling.groups import survey

        programs, tile = self.spread(self.count, TUNE["spread"])
        self.launch(survey, programs, TUNE["spread_warps"], self.logits, self.steps, self.spec, tile)

    def cut(self, weigh: bool) -> None:
        from .._device.sampling.filter import cut_rows

        self.survey()
        self.launch(cut_rows, self.count, self.warps, self.logits, self.steps, self.spec, weigh)

    @property
    def warps(self) -> int:
        """Of a program that has a row to itself."""
        return TUNE["warps"] if self.spec.filters else TUNE["light_warps"]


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
    from .._device.sampling.filter import write_rows

    rows = _Rows(call, _may_cut(call))
    if rows.spec.filters or call.normalise:
        rows.cut(weigh=call.normalise)
    programs, tile = rows.spread(rows.count, 2048)
    rows.launch(write_rows, programs, 4, rows.logits, rows.steps, call.filtered, rows.spec, tile, call.normalise)


def _sample(call: Sampling, tokens: Tensor | None, valid: Tensor | None) -> _Rows:
    from .._device.sampling.sample import sample

    rows = _Rows(call, _may_filter(call), greedy=call.is_greedy and call.logprobs is None)
    rows.survey()
    top_n = 0 if call.top_tokens is None else call.top_tokens.shape[1]
    best = (call.top_tokens, call.top_logprobs) if top_n else (None, None)
    rows.launch(
        sample, rows.count * (2 if top_n else 1), rows.warps, rows.logits, rows.steps, *_noise(call), call.tree_mask,
        tokens, _bytes(valid), call.logprobs, *best, top_n, rows.spec,
    )  # fmt: skip
    return rows


def _match(call: Sampling) -> None:
    from .._device.sampling.verify import follow

    drawn = call.logits.new_empty(call.logits.shape[:2], dtype=torch.int32)
    drawn_valid = torch.empty_like(drawn, dtype=torch.uint8)
    rows = _sample(call, drawn, drawn_valid)
    rows.launch(
        follow, call.requests, 1, drawn, drawn_valid, rows.steps, call.drafts, stride(call.drafts, 0), call.tree_mask,
        call.accept_len, call.tokens, _bytes(call.valid), call.path, rows.spec, _step_lanes(rows),
    )  # fmt: skip


def _reject(call: Sampling) -> None:
    from .._device.sampling.verify import emit, survey_residual

    of_draft = call.of_draft()
    target, draft = _Rows(call, _may_cut(call)), _Rows(of_draft, _may_cut(of_draft))
    target.cut(weigh=True)
    draft.cut(weigh=True)
    inputs = target.logits, draft.logits, target.steps, call.drafts, stride(call.drafts, 0), *_noise(call)
    specs = target.spec, draft.spec, _step_lanes(target)
    programs, tile = target.spread(call.requests, TUNE["residual"])
    target.launch(survey_residual, programs, TUNE["residual_warps"], *inputs, *specs, tile)
    outputs = call.accept_len, call.tokens, _bytes(call.valid), call.trials
    target.launch(emit, call.requests, 8, *inputs, *outputs, *specs)


def _step_lanes(rows: _Rows) -> int:
    return max(power_of_two(rows.steps), 32)
