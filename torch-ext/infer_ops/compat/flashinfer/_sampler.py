"""Builds and runs a sampling call under FlashInfer's conventions."""

import dataclasses
from typing import Any

import torch
from torch import Generator, Tensor

from ..._runtime import checks as check
from ..._sampling import arguments
from ..._sampling.call import Outputs, Sampling
from ..._sampling.op import SAMPLING
from ..._sampling.parameters import RULES, Value

Seed = int | Tensor | None
Drawn = Tensor | tuple[Tensor, Tensor]  # the tokens, and with `return_valid` whether each row had a possible token

SCRATCH_BYTES = 2**28  # about the most that draws with `indices` take at once
SEED_STEP = 0x1E3779B97F4A7C15  # between parts of a call, in each of which the rows are numbered from 0
# The original reads `top_k_max` only within these limits.
MOST_TOP_K_MAX = 256
LEAST_VOCAB_FOR_TOP_K_MAX = 65536


def start(
    name: str,
    rows: Tensor,
    indices: Tensor | None = None,
    *,
    by_output: bool = False,
    order: str = "top_k_first",
    temperature: Tensor | float | None = None,
    **filters: Any,
) -> Sampling:
    """With `indices`, a parameter's tensor has an entry for each input row, or one for each output.

    If there are as many of both, a temperature is read by output. So is a filter if `by_output` is set.
    """
    check.choice("filter_apply_order", order, ("top_k_first", "joint"))
    call = arguments.start(name, rows, dims=2, indices=indices)
    call.conventions.probabilities = name == "probs"
    call.conventions.keep_ties = True
    call.conventions.joint = order == "joint"
    for key, value in (filters | {"temperature": temperature}).items():
        if isinstance(value, Tensor):
            value = _for_outputs(call, key, value, by_output or key == "temperature")
        arguments.set_parameters(call, **{key: value})
    return call


def _for_outputs(call: Sampling, name: str, value: Tensor, by_output: bool) -> Tensor:
    """A parameter that is given for each input row follows `indices`."""
    if value.dtype in check.INDICES and not RULES[name].counts_tokens:
        value = value.float()
    indices = call.conventions.indices
    inputs = call.logits.shape[0]
    if indices is None or inputs == 0 or value.shape[:1] != (inputs,) or (by_output and inputs == call.requests):
        return value
    check.tensor(name, value, (value.dtype,), call.logits.device)
    return value[indices.clamp(0, inputs - 1)]


def lower_top_k(call: Sampling, top_k_max: int | None, batch_invariant: bool) -> None:
    """Where the original does so, `top_k_max` replaces a tensor's larger entries, and those that keep all tokens."""
    top_k = call.parameters.top_k.tensor
    if top_k_max is None or top_k is None or call.conventions.joint or check.flag("batch_invariant", batch_invariant):
        return
    bound = check.integer("top_k_max", top_k_max)
    if 0 < bound <= MOST_TOP_K_MAX and call.vocab >= LEAST_VOCAB_FOR_TOP_K_MAX:
        arguments.set_parameters(call, top_k=top_k.masked_fill((top_k <= 0) | (top_k > bound), bound))


def result(call: Sampling, name: str, given: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
    """The caller's tensor for a result `[requests, *shape]`, or else a new one."""
    if given is None:
        return arguments.new_output(call, dtype, *shape)
    check.tensor(name, given, (dtype,), call.logits.device)
    check.shape(name, given, (call.requests, *shape), "that of the result")
    if not given.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {given.stride()}")
    return given


def filter_rows(call: Sampling, dtype: torch.dtype, normalise: bool, out: Tensor | None = None) -> Tensor:
    filtered = result(call, "out", out, dtype, call.vocab)
    call.outputs.filtered = filtered
    call.conventions.normalise = normalise
    SAMPLING(call)
    return filtered


def set_randomness(
    call: Sampling, generator: Generator | None, seed: Seed, offset: Seed, batch_invariant: bool = False
) -> None:
    if seed is not None:
        generator = None
    if offset is None:
        offset = 0
    if batch_invariant and seed is not None and call.requests > 1 and _is_shared(seed) and _is_shared(offset):
        raise ValueError(
            "with batch_invariant, seed or offset must have an entry for each row, or all would draw alike"
        )
    arguments.set_randomness(call, _signed(seed), _signed(offset), generator)
    call.conventions.salted = not batch_invariant


def _is_shared(value: Seed) -> bool:
    return not isinstance(value, Tensor) or value.numel() == 1


def _signed(value: Seed) -> Seed:
    if isinstance(value, Tensor) and value.dtype == torch.uint64:
        return value.view(torch.int64)
    return value


def draw(
    call: Sampling,
    generator: Generator | None,
    check_nan: bool,
    seed: Seed,
    offset: Seed,
    batch_invariant: bool,
    out: Tensor | None,
    return_valid: bool = False,
) -> Any:
    """The tokens, and with `return_valid` also whether each row had a possible one."""
    if check.flag("check_nan", check_nan) and bool(call.logits.isnan().any()):
        name = "probs" if call.conventions.probabilities else "logits"
        raise ValueError(f"{name} contains NaN")
    batch_invariant = check.flag("batch_invariant", batch_invariant)
    return_valid = check.flag("return_valid", return_valid)
    indices = call.conventions.indices
    tokens = result(call, "out", out, torch.int32 if indices is None else indices.dtype)
    set_randomness(call, generator, seed, offset, batch_invariant)
    outputs = call.outputs
    outputs.tokens = tokens
    if return_valid or batch_invariant:
        outputs.valid = arguments.new_output(call, torch.bool)

    step = _rows_at_once(call)
    if indices is None or call.requests <= step:
        SAMPLING(call)
    else:
        for first in range(0, call.requests, step):
            SAMPLING(_part(call, slice(first, first + step)))
    if batch_invariant and outputs.valid is not None:
        tokens.masked_fill_(~outputs.valid, -1)
    return (tokens, outputs.valid) if return_valid else tokens


def kept_logprobs(call: Sampling, tokens: Tensor, out: Tensor) -> Tensor:
    """Of each drawn token, among those that the filters keep."""
    step = _rows_at_once(call, bytes_per_token=4)
    for first in range(0, call.requests, step):
        rows = slice(first, first + step)
        part = _part(call, rows)
        part.outputs = Outputs()
        probabilities = filter_rows(part, torch.float32, normalise=True)
        out[rows] = probabilities.gather(1, tokens[rows, None].long().clamp_min(0))[:, 0].log()
    return out


def _rows_at_once(call: Sampling, bytes_per_token: int = 0) -> int:
    """With `indices`, the input's size does not bound the outputs, each of which needs scratch memory."""
    row_bytes = 8192 + call.vocab // 4 + bytes_per_token * call.vocab
    return max(SCRATCH_BYTES // row_bytes // 16, 1) * 16


def _part(call: Sampling, rows: slice) -> Sampling:
    """The call for some of the outputs."""
    parameters = dataclasses.replace(call.parameters)
    for name in RULES:
        value = getattr(parameters, name)
        if value.tensor is not None:
            setattr(parameters, name, Value(value.number, value.tensor[rows]))
    randomness = _sliced(call.randomness, rows)
    if call.conventions.salted:
        change = rows.start * SEED_STEP % 2**63
        randomness.seed ^= change
        if randomness.seeds is not None:
            randomness.seeds = randomness.seeds.long() ^ change
    logits = call.logits[rows] if call.conventions.indices is None else call.logits
    conventions = _sliced(call.conventions, rows)
    return Sampling(logits, parameters, call.context, randomness, call.drafts, conventions, _sliced(call.outputs, rows))


def _sliced(record: Any, rows: slice) -> Any:
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return type(record)(**{name: value[rows] if isinstance(value, Tensor) else value for name, value in values.items()})
