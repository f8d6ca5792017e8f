"""Launches the sampling kernels."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.driver import stride
from .._runtime.sizes import ceil_div, power_of_two
from .call import Sampling
from .kernels.layout import ROW_WARPS, Logits, Spec, group_width
from .parameters import FILTERS, PENALTIES

TILE_TOKENS = 4096  # read at once by a program that has a row to itself
SPREAD_TOKENS = 2048  # read by each program when rows are spread over the card
SPREAD_WARPS = 4
# Logits of this size do not fit in L2, and should not push out the summaries and the code of the next kernel.
STREAMED_FROM_BYTES = 2**25
# From this size on, verification reads the later positions only of the requests that accepted the earlier ones. Below
# it, the extra launches cost more than that saves.
HALVES_FROM_LOGITS = 2**26
UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}
UNUSED_ADDRESS = 0  # stands for a missing tensor inside `Logits`


def run(call: Sampling) -> None:
    if call.outputs.filtered is not None:
        _filter(call)
    elif call.outputs.accept_len is None:
        _sample(call, call.outputs.tokens, call.outputs.valid)
    elif call.drafts.logits is None:
        _verify_by_matching(call)
    else:
        _verify_by_rejection(call)


class _Rows:
    """A call's logits as the kernels take them, with their scratch memory. Making one applies the penalties."""

    def __init__(self, call: Sampling, *, filters: bool, greedy: bool = False) -> None:
        conventions = call.conventions
        self.device = call.logits.device
        self.requests = call.requests
        self.steps = call.steps
        self.count = self.requests * self.steps
        self.spec = _spec(
            call.vocab,
            call.logits.dtype,
            greedy=greedy,
            filters=filters and not greedy,
            penalties=call.parameters.has_penalties,
            allowed=call.context.allowed is not None,
            indices=conventions.indices is not None,
            probabilities=conventions.probabilities,
            keep_ties=conventions.keep_ties,
            joint=conventions.joint,
            salted=conventions.salted,
            dependent_launch=driver.card(self.device).dependent_launch,
        )
        self.logits = _describe_logits(call, self.spec, self.count)
        if self.spec.penalties:
            self._penalise(call)

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        """Every kernel takes these rows' `steps` and `SPEC`, besides `arguments`."""
        if self.spec.dependent_launch:
            arguments["launch_pdl"] = True
        driver.launch(kernel, programs, self.device, steps=self.steps, SPEC=self.spec, **arguments)

    def spread(self, rows: int) -> tuple[int, int]:
        """For a launch that spreads rows over the card: the number of programs, and the groups that each reads."""
        tile = min(self.spec.lanes, max(SPREAD_TOKENS // self.spec.width, 2))
        return rows * ceil_div(self.spec.groups, tile), tile

    def survey(self, first: int, end: int, stops: Tensor | None = None) -> None:
        """Summarises the steps `first .. end - 1`, in the requests that have not stopped before them."""
        from .kernels.groups import survey

        programs, tile = self.spread(self.requests * (end - first))
        self.launch(
            survey,
            programs,
            source=self.logits,
            first=first,
            count=end - first,
            stops=stops,
            TILE=tile,
            STREAMED=self.logits.base.nbytes >= STREAMED_FROM_BYTES,
            num_warps=SPREAD_WARPS,
        )

    def cut(self, first: int, end: int, stops: Tensor | None = None, weigh: bool = True) -> None:
        """Surveys those steps, and stores the threshold that the filters come down to in each."""
        from .kernels.filter import cut_rows

        self.survey(first, end, stops)
        self.launch(
            cut_rows,
            self.requests * (end - first),
            source=self.logits,
            first=first,
            count=end - first,
            stops=stops,
            WEIGH=weigh,
            num_warps=ROW_WARPS,
        )

    def _penalise(self, call: Sampling) -> None:
        from .kernels.penalties import penalise

        prompt = call.context.prompt_tokens
        output = call.context.output_tokens
        penalties = {name: getattr(call.parameters, name).given for name in PENALTIES}
        self.launch(
            penalise,
            self.count,
            source=self.logits,
            prompt=prompt,
            prompt_stride=stride(prompt, 0),
            prompt_length=_length(prompt),
            output=output,
            output_stride=stride(output, 0),
            output_length=_length(output),
            drafts=call.drafts.tokens,
            drafts_stride=stride(call.drafts.tokens, 0),
            tree_mask=call.drafts.tree_mask,
            **penalties,
            num_warps=ROW_WARPS,
        )


@functools.lru_cache(256)
def _spec(vocab: int, dtype: torch.dtype, **flags: bool) -> Spec:
    width = group_width(vocab)
    groups = ceil_div(vocab, width)
    lanes = max(power_of_two(groups), 2)
    if flags["penalties"]:
        dtype = torch.float32  # a penalised logit uses all of its bits
    return Spec(
        vocab=vocab,
        width=width,
        groups=groups,
        lanes=lanes,
        tile=min(lanes, max(TILE_TOKENS // width, 2)),
        unused_bits=UNUSED_BITS[dtype],
        **flags,
    )


def _describe_logits(call: Sampling, spec: Spec, rows: int) -> Logits:
    logits = call.logits
    indices = call.conventions.indices
    allowed = call.context.allowed
    seen: Tensor | int = UNUSED_ADDRESS
    penalised: Tensor | int = UNUSED_ADDRESS
    if spec.penalties:
        seen = logits.new_empty(rows * spec.words, dtype=torch.int32)
        penalised = logits.new_empty(rows * spec.vocab, dtype=torch.float32)
    parameters = {}
    for name in ("temperature", *FILTERS):
        value = getattr(call.parameters, name)
        parameters[name] = value.number if value.tensor is None else _aligned(value.tensor)
    return Logits(
        base=logits,
        request_stride=logits.stride(0),
        step_stride=stride(logits, 1),
        indices=UNUSED_ADDRESS if indices is None else _aligned(indices),
        last_index=float(logits.shape[0] - 1),
        allowed=UNUSED_ADDRESS if allowed is None else allowed,
        allowed_request_stride=stride(allowed, 0),
        allowed_step_stride=stride(allowed, 1),
        seen=seen,
        penalised=penalised,
        scratch=logits.new_empty(rows * spec.scratch_size, dtype=torch.float32),
        **parameters,
    )


def _aligned(tensor: Tensor) -> Tensor:
    """Inside a record, a slice that starts off a 16-byte boundary would compile the kernels anew."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _length(history: Tensor | None) -> int:
    return 0 if history is None else history.shape[1]


def _as_bytes(flags: Tensor | None) -> Tensor | None:
    return None if flags is None else flags.view(torch.uint8)


def _seed_and_offset(call: Sampling) -> tuple[int | Tensor, int | Tensor]:
    randomness = call.randomness
    # Kernels ignore the seed's top bit. Setting it makes every seed a 64-bit argument, so that none compiles anew.
    seed = randomness.seed - 2**63 if randomness.seeds is None else randomness.seeds
    offset = randomness.offset if randomness.offsets is None else randomness.offsets
    return seed, offset


def _step_lanes(steps: int) -> int:
    """The length of a vector with an entry for each step. It is at least a warp's, so that few sizes compile."""
    return max(power_of_two(steps), 32)


def _filter(call: Sampling) -> None:
    from .kernels.filter import write_rows

    normalise = call.conventions.normalise
    rows = _Rows(call, filters=call.parameters.may_remove_tokens)
    if rows.spec.filters or normalise:
        rows.cut(0, 1, weigh=normalise)
    programs, tile = rows.spread(rows.count)
    rows.launch(
        write_rows,
        programs,
        source=rows.logits,
        out=call.outputs.filtered,
        TILE=tile,
        NORMALISE=normalise,
        num_warps=SPREAD_WARPS,
    )


def _sample(call: Sampling, tokens: Tensor | None, valid: Tensor | None) -> _Rows:
    from .kernels.sample import sample

    outputs = call.outputs
    needs_no_weights = call.parameters.is_greedy and outputs.logprobs is None
    rows = _Rows(call, filters=call.parameters.has_filters, greedy=needs_no_weights)
    rows.survey(0, rows.steps)

    top_n = _length(outputs.top_tokens)
    programs_per_row = 1
    top_tokens = None
    top_logprobs = None
    if top_n > 0:
        programs_per_row = 2
        top_tokens = outputs.top_tokens
        top_logprobs = outputs.top_logprobs
    seed, offset = _seed_and_offset(call)
    rows.launch(
        sample,
        rows.count * programs_per_row,
        source=rows.logits,
        seed=seed,
        offset=offset,
        tree_mask=call.drafts.tree_mask,
        tokens=tokens,
        valid=_as_bytes(valid),
        logprobs=outputs.logprobs,
        top_tokens=top_tokens,
        top_logprobs=top_logprobs,
        top_n=top_n,
        num_warps=ROW_WARPS,
    )
    return rows


def _verify_by_matching(call: Sampling) -> None:
    from .kernels.verify import follow

    drawn = call.logits.new_empty(call.logits.shape[:2], dtype=torch.int32)
    drawn_valid = torch.empty_like(drawn, dtype=torch.uint8)
    rows = _sample(call, drawn, drawn_valid)
    rows.launch(
        follow,
        rows.requests,
        drawn=drawn,
        drawn_valid=drawn_valid,
        drafts=call.drafts.tokens,
        drafts_stride=stride(call.drafts.tokens, 0),
        tree_mask=call.drafts.tree_mask,
        accept_len=call.outputs.accept_len,
        tokens=call.outputs.tokens,
        valid=_as_bytes(call.outputs.valid),
        path=call.outputs.path,
        LANES=_step_lanes(rows.steps),
        num_warps=1,
    )


def _verify_by_rejection(call: Sampling) -> None:
    from .kernels.verify import emit, judge, survey_residual

    drafter = call.of_drafter()
    target = _Rows(call, filters=call.parameters.may_remove_tokens)
    draft = _Rows(drafter, filters=drafter.parameters.may_remove_tokens)
    stops = call.logits.new_empty(target.requests, dtype=torch.int32)
    seed, offset = _seed_and_offset(call)
    both_models = {"target": target.logits, "draft": draft.logits, "stops": stops, "DRAFT": draft.spec}
    draft_tests = {
        "drafts": call.drafts.tokens,
        "drafts_stride": stride(call.drafts.tokens, 0),
        "seed": seed,
        "offset": offset,
        "LANES": _step_lanes(target.steps),
    }

    bounds = [0, target.steps]
    if call.logits.numel() >= HALVES_FROM_LOGITS and call.outputs.trials is None:
        bounds = [0, target.steps // 2, target.steps]
    for first, end in itertools.pairwise(bounds):
        earlier_stops = stops if first > 0 else None
        draft_end = min(end, draft.steps)
        target.cut(first, end, earlier_stops)
        draft.cut(first, draft_end, earlier_stops)
        target.launch(judge, target.requests, **both_models, **draft_tests, count=draft_end, num_warps=1)

    programs, tile = target.spread(target.requests)
    target.launch(survey_residual, programs, **both_models, TILE=tile, num_warps=SPREAD_WARPS)
    target.launch(
        emit,
        target.requests,
        **both_models,
        **draft_tests,
        accept_len=call.outputs.accept_len,
        tokens=call.outputs.tokens,
        valid=_as_bytes(call.outputs.valid),
        trials=call.outputs.trials,
        num_warps=ROW_WARPS,
    )
