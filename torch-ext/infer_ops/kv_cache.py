"""Writes new keys and values into a paged cache."""

from torch import Tensor

from ._kv.call import WriteCall, check_pair
from ._kv.op import WRITE_KV
from ._runtime import checks as check
from ._runtime import replay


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
    check_pair("k", k, k_cache)
    if k.dim() == 4:
        check.tensor("slots", slots, check.INDICES)
        check.shape("slots", slots, k.shape[:2], "one for each token")
        slots = slots.flatten()
    slots = check.vector("slots", slots, k.device, k.shape[:-2].numel(), "one for each token")
    k_factor, k_scale = check.head_scale("k_scale", k_scale, k.device, k.shape[-2])
    v_factor, v_scale = check.head_scale("v_scale", v_scale, k.device, k.shape[-2])
    if v is not None and v_cache is not None:
        check.tensor("v", v, (k.dtype,), k.device)
        check_pair("v", v, v_cache)
        check.tensor("v_cache", v_cache, (k_cache.dtype,))
        check.shape("v", v, (*k.shape[:-1], v.shape[-1]), "k's tokens and heads")
        check.shape("v_cache", v_cache, (*k_cache.shape[:-1], v.shape[-1]), "k_cache's pages and heads")
    WRITE_KV(WriteCall(k, v, k_cache, v_cache, slots, k_factor, v_factor, k_scale, v_scale))
