"""Builds and runs a sampling call under FlashInfer's conventions."""

from typing import Any

import torch
from torch import Generator, Tensor

from ..._runtime import checks as check
from ..._sampling import arguments
from ..._sampling.call import Sampling
from ..._sampling.op import SAMPLING

Seed = int | Tensor | None
Drawn = Tensor | tuple[Tensor, Tensor]  # the tokens, and with `return_valid` whether each row had a possible token


def start(
    name: str,
    rows: Tensor,
    indices: Tensor | None = None,
    *,
    by_output: bool = False,
    order: str = "top_k_first",
    **parameters: Any,
) -> Sampling:
    """With `indices`, a parameter's tensor has an entry for each input row, or one for each output.

    If there are as many of both, it is read by input row, unless `by_output` is set.
    """
    check.choice("filter_apply_order", order, ("top_k_first", "joint"))
    call = arguments.start(name, rows, dims=2, indices=indices)
    call.conventions.probabilities = name == "probs"
    call.conventions.keep_ties = True
    call.conventions.joint = order == "joint"
    indices = call.conventions.indices
    if indices is not None and rows.shape[0] > 0 and not (by_output and rows.shape[0] == indices.shape[0]):
        parameters = {key: _for_outputs(key, value, rows, indices) for key, value in parameters.items()}
    arguments.set_parameters(call, **parameters)
    return call


def _for_outputs(name: str, value: Any, rows: Tensor, indices: Tensor) -> Any:
    """A threshold that is given for each input row follows `indices`."""
    if not isinstance(value, Tensor) or value.shape[:1] != rows.shape[:1]:
        return value
    check.tensor(name, value, (value.dtype,), rows.device)
    return value[indices.clamp(0, rows.shape[0] - 1)]


def filter_rows(call: Sampling, dtype: torch.dtype, normalise: bool) -> Tensor:
    filtered = arguments.new_output(call, dtype, call.vocab)
    call.outputs.filtered = filtered
    call.conventions.normalise = normalise
    SAMPLING(call)
    return filtered


def set_randomness(call: Sampling, generator: Generator | None, seed: Seed, offset: Seed) -> None:
    if seed is not None:
        generator = None
    if offset is None:
        offset = 0
    arguments.set_randomness(call, _signed(seed), _signed(offset), generator)
    call.conventions.salted = True


def _signed(value: Seed) -> Seed:
    if isinstance(value, Tensor) and value.dtype == torch.uint64:
        return value.view(torch.int64)
    return value


def draw(call: Sampling, generator: Generator | None, check_nan: bool, seed: Seed, offset: Seed) -> Tensor:
    if check.flag("check_nan", check_nan) and bool(call.logits.isnan().any()):
        name = "probs" if call.conventions.probabilities else "logits"
        raise ValueError(f"{name} contains NaN")
    set_randomness(call, generator, seed, offset)
    indices = call.conventions.indices
    tokens = arguments.new_output(call, torch.int32 if indices is None else indices.dtype)
    call.outputs.tokens = tokens
    SAMPLING(call)
    return tokens


def draw_and_flag(
    call: Sampling, generator: Generator | None, check_nan: bool, seed: Seed, offset: Seed, return_valid: bool
) -> Drawn:
    if not check.flag("return_valid", return_valid):
        return draw(call, generator, check_nan, seed, offset)
    valid = arguments.new_output(call, torch.bool)
    call.outputs.valid = valid
    return draw(call, generator, check_nan, seed, offset), valid
