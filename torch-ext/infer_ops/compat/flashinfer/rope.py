"""FlashInfer's `rope` module: rotary position embedding of queries and keys."""

import math

import torch
from torch import Tensor

from ... import fused
from ..._runtime import checks as check
from .. import _places, _rotary
from .jit.core import spec_generator

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
]

gen_rope_module = spec_generator("rope")


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    """Rotated copies of `query [T, H * head_size]` and `key [T, Hkv * head_size]`, whose heads may also be a dimension.

    Args:
        positions: `[T]`, each token's row of the cache.
        cos_sin_cache: `[positions, rotary dim]`: the cosines, and then the sines.
        is_neox: pair the two halves of the rotary channels rather than neighbours.
    """
    head_size = check.integer("head_size", head_size, minimum=2)
    q = _by_head("query", query, head_size)
    k = _by_head("key", check.tensor("key", key, (q.dtype,), q.device), head_size)
    check.tensor("cos_sin_cache", cos_sin_cache, check.FLOATS, q.device, (2,))
    rows, width = cos_sin_cache.shape
    if rows == 0 or width % 2 or not 0 < width <= head_size:
        raise ValueError(f"cos_sin_cache must have rows of an even width up to head_size, got shape {[rows, width]}")
    positions = check.vector("positions", positions, q.device, q.shape[0], "one for each token")
    cos, sin = cos_sin_cache.index_select(0, positions.clamp(0, rows - 1)).chunk(2, 1)
    q, k = fused.rope(q, k, cos, sin, interleaved=not check.flag("is_neox", is_neox), rotary_dim=width)
    return q.view(query.shape), k.view(key.shape)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """`apply_rope_with_cos_sin_cache`, in place."""
    _store(
        ("query", "key"),
        (query, key),
        apply_rope_with_cos_sin_cache(positions, query, key, head_size, cos_sin_cache, is_neox),
    )


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Rotated copies of `q [T, H, D]` and `k [T, Hkv, D]`, whose tokens sit at `pos_ids [T]`.

    Args:
        rotary_dim: only this many leading channels turn. By default, all.
        interleave: pair neighbouring channels rather than the two halves.
        rope_scale: divides every frequency.
    """
    frequencies = _frequencies(q, rotary_dim, rope_scale, rope_theta)
    return _rotate(q, k, pos_ids, frequencies, interleave)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids`, in place."""
    _store(("q", "k"), (q, k), apply_rope_pos_ids(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta))


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` for the sequences that `indptr [B + 1]` bounds, which start at positions `offsets [B]`."""
    return apply_rope_pos_ids(q, k, _positions(q, indptr, offsets), rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope`, in place."""
    _store(("q", "k"), (q, k), apply_rope(q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta))


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` with the frequencies of Llama 3.1.

    `rope_scale` divides those that turn fewer than `low_freq_factor` times in `old_context_len` positions, and leaves
    those that turn more than `high_freq_factor` times. The ones between are blended.
    """
    frequencies = _frequencies(q, rotary_dim, rope_scale, rope_theta)
    low = check.number("low_freq_factor", low_freq_factor)
    span = check.number(
        "high_freq_factor - low_freq_factor", check.number("high_freq_factor", high_freq_factor) - low, positive=True
    )
    context = check.number("old_context_len", old_context_len, positive=True)
    frequencies = frequencies._replace(slope=context / math.tau / span, intercept=-low / span)
    return _rotate(q, k, pos_ids, frequencies, interleave)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids`, in place."""
    _store(
        ("q", "k"),
        (q, k),
        apply_llama31_rope_pos_ids(
            q,
            k,
            pos_ids,
            rotary_dim,
            interleave,
            rope_scale,
            rope_theta,
            low_freq_factor,
            high_freq_factor,
            old_context_len,
        ),
    )


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with the frequencies of Llama 3.1."""
    return apply_llama31_rope_pos_ids(
        q,
        k,
        _positions(q, indptr, offsets),
        rotary_dim,
        interleave,
        rope_scale,
        rope_theta,
        low_freq_factor,
        high_freq_factor,
        old_context_len,
    )


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope`, in place."""
    _store(
        ("q", "k"),
        (q, k),
        apply_llama31_rope(
            q,
            k,
            indptr,
            offsets,
            rotary_dim,
            interleave,
            rope_scale,
            rope_theta,
            low_freq_factor,
            high_freq_factor,
            old_context_len,
        ),
    )


def _by_head(name: str, tensor: Tensor, head_size: int) -> Tensor:
    check.tensor(name, tensor, check.FLOATS, dims=(2, 3))
    width = tensor.shape[1:].numel()
    if width % head_size:
        raise ValueError(f"{name} must hold whole heads of head_size {head_size}, got shape {list(tensor.shape)}")
    return tensor.reshape(tensor.shape[0], width // head_size, head_size)


def _positions(q: Tensor, indptr: Tensor, offsets: Tensor) -> Tensor:
    """A token outside every sequence gets position 0, which leaves it as it is."""
    check.tensor("q", q, check.FLOATS, dims=(3,))
    indptr = check.running_sum("indptr", indptr, q.device)
    offsets = check.vector("offsets", offsets, q.device, indptr.shape[0] - 1)
    if offsets.shape[0] == 0:
        return offsets.new_zeros(q.shape[0])
    sequence, offset = _places.packed(indptr, q.shape[0])
    is_inside = _places.is_inside(indptr, q.shape[0])
    return torch.where(is_inside, offsets[sequence] + offset, 0)


def _frequencies(q: Tensor, rotary_dim: int | None, scale: float, theta: float) -> _rotary.Frequencies:
    dim = check.tensor("q", q, check.FLOATS, dims=(3,)).shape[2]
    if rotary_dim is not None:
        dim = check.integer("rotary_dim", rotary_dim, 2, dim)
    theta = check.number("rope_theta", theta, positive=True)
    return _rotary.Frequencies(dim, theta, check.number("rope_scale", scale, positive=True))


def _rotate(
    q: Tensor, k: Tensor, pos_ids: Tensor, frequencies: _rotary.Frequencies, interleave: bool
) -> tuple[Tensor, Tensor]:
    positions = check.vector("pos_ids", pos_ids, q.device, q.shape[0], "one for each token")
    cos, sin = _rotary.tables(positions.long(), frequencies)
    return fused.rope(q, k, cos, sin, interleaved=check.flag("interleave", interleave), rotary_dim=frequencies.dim)


def _store(names: tuple[str, str], targets: tuple[Tensor, Tensor], results: tuple[Tensor, Tensor]) -> None:
    for name, target in zip(names, targets, strict=True):
        check.writable(name, target)
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)
