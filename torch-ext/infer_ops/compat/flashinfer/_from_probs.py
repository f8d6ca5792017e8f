"""FlashInfer's draws from probabilities. The docstring of `sampling` explains the arguments."""

from typing import Literal, overload

from torch import Generator, Tensor

from . import _sampler
from ._sampler import Drawn, Seed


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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Drawn:
    call = _sampler.start("probs", probs, indices)
    return _sampler.draw(call, generator, check_nan, seed, offset, batch_invariant, out, return_valid)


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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, by_output=True, top_k=top_k)
    return _sampler.draw(call, generator, check_nan, seed, offset, batch_invariant, out, return_valid)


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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, top_p=top_p)
    return _sampler.draw(call, generator, check_nan, seed, offset, batch_invariant, out, return_valid)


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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, by_output=True, min_p=min_p)
    return _sampler.draw(call, generator, check_nan, seed, offset, batch_invariant, out, return_valid)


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
    top_k_max: int | None = ...,
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    top_k_max: int | None = ...,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    top_k_max: int | None = ...,
    *,
    batch_invariant: bool = ...,
    out: Tensor | None = ...,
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
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Drawn:
    call = _sampler.start("probs", probs, indices, order=filter_apply_order, top_k=top_k, top_p=top_p)
    _sampler.lower_top_k(call, top_k_max, batch_invariant)
    return _sampler.draw(call, generator, check_nan, seed, offset, batch_invariant, out, return_valid)
