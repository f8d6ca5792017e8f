"""FlashInfer's `sampling` module. Tokens are int32, top-p keeps ties, and a row's number enters its noise.

The functions that draw share these arguments.

Args:
    indices: each output's row of the input. The tokens then have its dtype.
    batch_invariant: a row's token depends only on its own values, seed and offset. One with no possible token gets -1.
    out: a contiguous tensor for the tokens.
    top_k_max: a bound on a `top_k` tensor. As in the original, it lowers the entries above it only if it is at most
        256, with 65,536 tokens or more, in the order "top_k_first", and without `batch_invariant`.
    deterministic: changes nothing, since results always are.
"""

from typing import Literal, overload

import torch
from torch import Generator, Tensor

from ..._runtime import checks as check
from . import _sampler
from ._from_probs import (
    min_p_sampling_from_probs,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from ._sampler import Seed
from ._speculative import chain_speculative_sampling
from .jit.core import spec_generator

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

gen_sampling_module = spec_generator("sampling")


def softmax(
    logits: Tensor,
    temperature: Tensor | float | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The softmax of each row over its temperature. It is fp32 by default, or with `batch_invariant` like `logits`."""
    call = _sampler.start("logits", logits, temperature=temperature)
    check.output_dtype(out_dtype)
    default = logits.dtype if check.flag("batch_invariant", batch_invariant) else torch.float32
    return _sampler.filter_rows(call, out_dtype or default, normalise=True, out=out)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """The logits, with -inf for those below each row's k-th largest."""
    call = _sampler.start("logits", logits, top_k=top_k)
    return _sampler.filter_rows(call, logits.dtype, normalise=False)


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int, is_deterministic: bool = False) -> Tensor:
    """The probabilities that top-k keeps, scaled to a sum of 1."""
    call = _sampler.start("probs", probs, top_k=top_k)
    return _sampler.filter_rows(call, probs.dtype, normalise=True)


def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False) -> Tensor:
    """The probabilities that top-p keeps, in fp32, scaled to a sum of 1."""
    call = _sampler.start("probs", probs, top_p=top_p)
    return _sampler.filter_rows(call, torch.float32, normalise=True)


# The older names, which engines still import.
top_k_renorm_prob = top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs


@overload
def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    *,
    batch_invariant: bool = ...,
    temperature: Tensor | float | None = ...,
    return_logprob: Literal[False] = ...,
    out: Tensor | None = ...,
    logprob_out: None = ...,
) -> Tensor: ...
@overload
def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    *,
    batch_invariant: bool = ...,
    temperature: Tensor | float | None = ...,
    return_logprob: bool = ...,
    out: Tensor | None = ...,
    logprob_out: Tensor | None = ...,
) -> Tensor | tuple[Tensor, ...]: ...


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    *,
    batch_invariant: bool = False,
    temperature: Tensor | float | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`top_k_top_p_sampling_from_logits` without the filters."""
    return top_k_top_p_sampling_from_logits(
        logits,
        0,
        1.0,
        indices,
        generator=generator,
        check_nan=check_nan,
        seed=seed,
        offset=offset,
        batch_invariant=batch_invariant,
        temperature=temperature,
        return_logprob=return_logprob,
        out=out,
        logprob_out=logprob_out,
    )


@overload
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    filter_apply_order: str = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    top_k_max: int | None = ...,
    *,
    batch_invariant: bool = ...,
    temperature: Tensor | float | None = ...,
    return_logprob: Literal[False] = ...,
    return_kept_logprob: Literal[False] = ...,
    out: Tensor | None = ...,
    logprob_out: None = ...,
    kept_logprob_out: None = ...,
) -> Tensor: ...
@overload
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    filter_apply_order: str = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    top_k_max: int | None = ...,
    *,
    batch_invariant: bool = ...,
    temperature: Tensor | float | None = ...,
    return_logprob: bool = ...,
    return_kept_logprob: bool = ...,
    out: Tensor | None = ...,
    logprob_out: Tensor | None = ...,
    kept_logprob_out: Tensor | None = ...,
) -> Tensor | tuple[Tensor, ...]: ...


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Tensor | float | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Returns the tokens, or a tuple of them and the fp32 logprobs that are asked for, by a flag or by a buffer.

    Args:
        temperature: a number, or one for each output.
        return_logprob: each token's natural logprob among all tokens, at that temperature.
        return_kept_logprob: the same among those that the filters keep.
    """
    call = _sampler.start(
        "logits", logits, indices, order=filter_apply_order, temperature=temperature, top_k=top_k, top_p=top_p
    )
    _sampler.lower_top_k(call, top_k_max, batch_invariant)
    logprobs = []
    kept = None
    if check.flag("return_logprob", return_logprob) or logprob_out is not None:
        call.outputs.logprobs = _sampler.result(call, "logprob_out", logprob_out, torch.float32)
        logprobs.append(call.outputs.logprobs)
    if check.flag("return_kept_logprob", return_kept_logprob) or kept_logprob_out is not None:
        kept = _sampler.result(call, "kept_logprob_out", kept_logprob_out, torch.float32)
    tokens = _sampler.draw(call, generator, check_nan, seed, offset, batch_invariant, out)
    if kept is not None:
        logprobs.append(_sampler.kept_logprobs(call, tokens, kept))
    return (tokens, *logprobs) if logprobs else tokens
