"""Writes new keys and values into a paged cache."""

import torch
from torch import Tensor

from ._kv import eager
from ._kv import launch as kernels
from ._ops import add_op_namespace_prefix
from ._runtime import checks as check
from ._runtime import debug, dispatch, replay


@replay.entry
def write_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Stores each token's key and value in its slot, which is `page * page size + offset in the page`.

    Args:
        k: `[T, Hkv, D]` or `[B, T, Hkv, D]`; fp16, bf16 or fp32.
        v: like `k`, with a head dim of its own. None, with `v_cache=None`, where values are a view of the keys (MLA).
        k_cache: `[pages, page size, Hkv, D]` with any strides, or `[slots, Hkv, D]`; k's dtype, or fp8.
        v_cache: the same for `v`.
        slots: `[T]` or `[B, T]`, no slot twice. A token whose slot is negative or past the cache is skipped.
        k_scale: keys are divided by this, and attention is given the same: a number, or a tensor of 1 or `Hkv`
            entries. fp8 values are rounded to nearest and saturate.
        v_scale: the same for the values.
    """
    if (v is None) != (v_cache is None):
        raise ValueError(f"v and v_cache go together, but {'v' if v is None else 'v_cache'} is None")
    _check_pair("k", k, k_cache)
    if k.dim() == 4:
        check.shape("slots", check.tensor("slots", slots, check.INDICES), k.shape[:2], "one for each token")
        slots = slots.flatten()
    slots = check.vector("slots", slots, k.device, k.shape[:-2].numel(), "one for each token")
    k_factor, k_scale = check.head_scale("k_scale", k_scale, k.device, k.shape[-2])
    v_factor, v_scale = check.head_scale("v_scale", v_scale, k.device, k.shape[-2])
    if v is not None and v_cache is not None:
        _check_pair("v", check.tensor("v", v, (k.dtype,), k.device), v_cache)
        check.tensor("v_cache", v_cache, (k_cache.dtype,))
        check.shape("v", v, (*k.shape[:-1], v.shape[-1]), "k's tokens and heads")
        check.shape("v_cache", v_cache, (*k_cache.shape[:-1], v.shape[-1]), "k_cache's pages and heads")
    run = _write_op if dispatch.is_traced(k) else _write
    with torch.no_grad():
        run(k, v, k_cache, v_cache, slots, k_factor, v_factor, k_scale, v_scale)


def _check_pair(name: str, new: Tensor, cache: Tensor) -> None:
    check.tensor(name, new, check.FLOATS, dims=(3, 4))
    check.tensor(f"{name}_cache", cache, (new.dtype, *check.FP8), new.device, (3, 4))
    check.shape(f"{name}_cache", cache, (*cache.shape[:-2], *new.shape[-2:]), f"{name}'s heads and head dim")
    check.writable(f"{name}_cache", cache)


def _write(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_factor: float,
    v_factor: float,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    if dispatch.is_debugging(k):
        debug.check_range("slots", slots, -1, k_cache.shape[:-2].numel() - 1)
    if k.numel() == 0 or k_cache.numel() == 0:
        return
    parts = [
        (check.unit_stride(new.flatten(0, -3)), cache if cache.dim() == 4 else cache[:, None], factor, scale)
        for new, cache, factor, scale in ((k, k_cache, k_factor, k_scale), (v, v_cache, v_factor, v_scale))
        if new is not None and cache is not None
    ]
    (kernels if dispatch.uses_triton(k) else eager).write(parts, slots)


_write_op = torch.library.custom_op(add_op_namespace_prefix("write_kv"), _write, mutates_args=("k_cache", "v_cache"))
_write_op.register_fake(lambda *arguments: None)
