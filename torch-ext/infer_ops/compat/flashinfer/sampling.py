"""FlashInfer's `sampling` module. Tokens are int32, top-p keeps ties, and a row's number enters its noise."""

from typing import Any

import torch
from torch import Generator, Tensor

from ..._runtime import checks as check
from ..._sampling import arguments as sampler
from ..._sampling.call import Parameters, Sampling

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]

_Seed = int | Tensor | None
_Drawn = Tensor | tuple[Tensor, Tensor]


def softmax(logits: Tensor, temperature: Tensor | float | None = None, enable_pdl: bool | None = None) -> Tensor:
    parameters = Parameters(1.0 if temperature is None else temperature)
    return _filter(_start("logits", logits, parameters), torch.float32, normalise=True)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    return _filter(_start("logits", logits, Parameters(top_k=top_k)), logits.dtype, normalise=False)


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int) -> Tensor:
    return _filter(_start("probs", probs, Parameters(top_k=top_k)), probs.dtype, normalise=True)


def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False) -> Tensor:
    return _filter(_start("probs", probs, Parameters(top_p=top_p)), torch.float32, normalise=True)


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Seed = None,
    offset: _Seed = None,
) -> _Drawn:
    return _draw(_start("logits", logits, Parameters(), indices), generator, check_nan, seed, offset)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Seed = None,
    offset: _Seed = None,
    return_valid: bool = False,
) -> _Drawn:
    return _draw(_start("probs", probs, Parameters(), indices), generator, check_nan, seed, offset, return_valid)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Seed = None,
    offset: _Seed = None,
    return_valid: bool = False,
) -> _Drawn:
    call = _start("probs", probs, Parameters(top_k=top_k), indices, by_output=True)
    return _draw(call, generator, check_nan, seed, offset, return_valid)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Seed = None,
    offset: _Seed = None,
    return_valid: bool = False,
) -> _Drawn:
    call = _start("probs", probs, Parameters(top_p=top_p), indices)
    return _draw(call, generator, check_nan, seed, offset, return_valid)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Seed = None,
    offset: _Seed = None,
    return_valid: bool = False,
) -> _Drawn:
    call = _start("probs", probs, Parameters(min_p=min_p), indices, by_output=True)
    return _draw(call, generator, check_nan, seed, offset, return_valid)


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Seed = None,
    offset: _Seed = None,
) -> _Drawn:
    call = _start("logits", logits, Parameters(top_k=top_k, top_p=top_p), indices, order=filter_apply_order)
    return _draw(call, generator, check_nan, seed, offset)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Seed = None,
    offset: _Seed = None,
    return_valid: bool = False,
) -> _Drawn:
    call = _start("probs", probs, Parameters(top_k=top_k, top_p=top_p), indices, order=filter_apply_order)
    return _draw(call, generator, check_nan, seed, offset, return_valid)


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    seed: _Seed = None,
    offset: _Seed = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens, padded with -1, and two counters, which are added to if given.

    The emitted count is that of the accepted drafts. The accepted count also includes the later drafts, from the
    rejected one on, that pass a test of their own.
    """
    call = sampler.start("target_probs", target_probs, 3, Parameters())
    check.tensor("draft_probs", draft_probs, check.FLOATS)
    sampler.set_drafts(call, ("target_probs", "draft_token_ids", "draft_probs"), draft_token_ids, draft_probs)
    call.probabilities, call.filter_draft = True, False
    counters = {
        "maybe_output_accepted_token_num": maybe_output_accepted_token_num,
        "maybe_output_emitted_draft_token_num": maybe_output_emitted_draft_token_num,
    }
    for name, counter in counters.items():
        if counter is not None:
            check.vector(name, counter, target_probs.device, call.requests, "one for each request")
            check.writable(name, counter)
    _set_noise(call, generator, seed, offset)
    call.tokens = tokens = sampler.output(call, torch.int32, target_probs.shape[1])
    call.accept_len = emitted = accepted = sampler.output(call, torch.int32)
    if call.draft_logits is not None:
        call.trials = accepted = sampler.output(call, torch.int32)
    sampler.run(call)
    return tokens, _add(maybe_output_accepted_token_num, accepted), _add(maybe_output_emitted_draft_token_num, emitted)


def _add(counter: Tensor | None, count: Tensor) -> Tensor:
    return count if counter is None else counter.add_(count.view_as(counter))


def _start(
    name: str,
    rows: Tensor,
    parameters: Parameters,
    indices: Tensor | None = None,
    by_output: bool = False,
    order: str = "top_k_first",
) -> Sampling:
    check.choice("filter_apply_order", order, ("top_k_first", "joint"))
    if indices is not None:
        check.tensor(name, rows, check.FLOATS, dims=(2,))
        indices = check.vector("indices", indices, rows.device)
        if rows.shape[0] > 0 and not (by_output and rows.shape[0] == indices.shape[0]):
            named = zip(Parameters._fields, parameters, strict=True)
            parameters = Parameters(*[_for_outputs(field, value, rows, indices) for field, value in named])
    call = sampler.start(name, rows, 2, parameters, indices)
    call.probabilities, call.keep_ties, call.joint = name == "probs", True, order == "joint"
    return call


def _for_outputs(name: str, value: Any, rows: Tensor, indices: Tensor) -> Any:
    """A threshold that is given for each input row follows `indices`."""
    if not isinstance(value, Tensor) or value.shape[:1] != rows.shape[:1]:
        return value
    return check.tensor(name, value, (value.dtype,), rows.device)[indices.clamp(0, rows.shape[0] - 1)]


def _filter(call: Sampling, dtype: torch.dtype, normalise: bool) -> Tensor:
    call.filtered = filtered = sampler.output(call, dtype, call.logits.shape[2])
    call.normalise = normalise
    sampler.run(call)
    return filtered


def _set_noise(call: Sampling, generator: Generator | None, seed: _Seed, offset: _Seed) -> None:
    seed, offset = (
        x.view(torch.int64) if isinstance(x, Tensor) and x.dtype == torch.uint64 else x for x in (seed, offset)
    )
    sampler.set_noise(call, seed, 0 if offset is None else offset, generator if seed is None else None)
    call.salted = True


def _draw(
    call: Sampling, generator: Generator | None, check_nan: bool, seed: _Seed, offset: _Seed, return_valid: bool = False
) -> _Drawn:
    if check.flag("check_nan", check_nan) and bool(call.logits.isnan().any()):
        raise ValueError(f"{'probs' if call.probabilities else 'logits'} contains NaN")
    _set_noise(call, generator, seed, offset)
    call.tokens = tokens = sampler.output(call, torch.int32 if call.indices is None else call.indices.dtype)
    call.valid = sampler.output(call, torch.bool) if check.flag("return_valid", return_valid) else None
    sampler.run(call)
    return tokens if call.valid is None else (tokens, call.valid)
