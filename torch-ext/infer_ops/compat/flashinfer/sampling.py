"""FlashInfer's `sampling` module. Tokens are int32, top-p keeps ties, and a row's number enters its noise."""

from typing import Literal, overload

import torch
from torch import Generator, Tensor

from . import _sampler
from ._sampler import Drawn, Seed
from ._speculative import chain_speculative_sampling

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


def softmax(logits: Tensor, temperature: Tensor | float | None = None, enable_pdl: bool | None = None) -> Tensor:
    """The fp32 softmax of each row over its temperature."""
    call = _sampler.start("logits", logits, temperature=temperature)
    return _sampler.filter_rows(call, torch.float32, normalise=True)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """The logits, with -inf for those below each row's k-th largest."""
    call = _sampler.start("logits", logits, top_k=top_k)
    return _sampler.filter_rows(call, logits.dtype, normalise=False)


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int) -> Tensor:
    """The probabilities that top-k keeps, scaled to a sum of 1."""
    call = _sampler.start("probs", probs, top_k=top_k)
    return _sampler.filter_rows(call, probs.dtype, normalise=True)


def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False) -> Tensor:
    """The probabilities that top-p keeps, in fp32, scaled to a sum of 1."""
    call = _sampler.start("probs", probs, top_p=top_p)
    return _sampler.filter_rows(call, torch.float32, normalise=True)


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
) -> Tensor:
    call = _sampler.start("logits", logits, indices)
    return _sampler.draw(call, generator, check_nan, seed, offset)


@overload
def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: Literal[False] = ...,
) -> Tensor: ...


@overload
def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    *,
    return_valid: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> Drawn:
    call = _sampler.start("probs", probs, indices)
    return _sampler.draw_and_flag(call, generator, check_nan, seed, offset, return_valid)


@overload
def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: Literal[False] = ...,
) -> Tensor: ...


@overload
def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    *,
    return_valid: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, by_output=True, top_k=top_k)
    return _sampler.draw_and_flag(call, generator, check_nan, seed, offset, return_valid)


@overload
def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: Literal[False] = ...,
) -> Tensor: ...


@overload
def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    *,
    return_valid: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, top_p=top_p)
    return _sampler.draw_and_flag(call, generator, check_nan, seed, offset, return_valid)


@overload
def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: Literal[False] = ...,
) -> Tensor: ...


@overload
def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    *,
    return_valid: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, by_output=True, min_p=min_p)
    return _sampler.draw_and_flag(call, generator, check_nan, seed, offset, return_valid)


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
) -> Tensor:
    call = _sampler.start("logits", logits, indices, order=filter_apply_order, top_k=top_k, top_p=top_p)
    return _sampler.draw(call, generator, check_nan, seed, offset)


@overload
def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    filter_apply_order: str = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: Literal[False] = ...,
) -> Tensor: ...


@overload
def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    filter_apply_order: str = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    *,
    return_valid: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = ...,
    filter_apply_order: str = ...,
    deterministic: bool = ...,
    generator: Generator | None = ...,
    check_nan: bool = ...,
    seed: Seed = ...,
    offset: Seed = ...,
    return_valid: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, order=filter_apply_order, top_k=top_k, top_p=top_p)
    return _sampler.draw_and_flag(call, generator, check_nan, seed, offset, return_valid)
