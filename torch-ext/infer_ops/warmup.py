"""Compiles, before the first request, the kernels that a model's shape needs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._runtime import checks as check
from ._runtime import dispatch
from ._runtime.precompile import precompile
from ._runtime.sizes import ceil_div
from ._sampling.launch import STREAMED_FROM_BYTES
from .attention import attention, paged_attention
from .kv_cache import write_kv
from .sampling import sample

# Between them, these reach every tile height and every way to split the keys.
BATCHES = 1, 2, 16, 256
QUERIES = 1, 2, 4, 8, 16, 32, 64, 128
KEYS = 128, 2048, 8192, 65536
MAX_TOKENS = 2048

Calls = Iterator[Callable[[], object]]


def warmup(
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    v_head_dim: int | None = None,
    values_in_keys: bool = False,
    page_size: int | None = 16,
    vocab_size: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    logits_dtype: torch.dtype | None = None,
    index_dtype: torch.dtype = torch.int32,
    device: torch.device | str | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> None:
    """After this, `paged_attention` and `write_kv` with these settings compile nothing at any length or batch size.

    Call it once for each kind of layer. It runs no kernel, and on a CPU it only checks its arguments.

    Args:
        v_head_dim: default `head_dim`.
        values_in_keys: the values are a view of the keys' first columns (MLA).
        page_size: None prepares `attention` instead, batched and packed.
        vocab_size: also prepares `sample`: with numbers for the temperature and the filters, and with fp32 and int32
            tensors for `temperature`, `top_k`, `top_p` and `min_p` together.
        kv_dtype: default `dtype`, like `logits_dtype`.
        index_dtype: of page tables, lengths, running sums and slots.
        device: default the current GPU, if there is one.

    The other arguments are those that the attention calls will get.
    """
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "v_head_dim": v_head_dim}
    for name, size in (sizes | {"page_size": page_size, "vocab_size": vocab_size}).items():
        if size is not None or name in ("heads", "kv_heads", "head_dim"):
            check.integer(name, size, minimum=1)
    v_dim = v_head_dim or head_dim
    if check.flag("values_in_keys", values_in_keys) and v_dim > head_dim:
        raise ValueError(f"with values_in_keys, v_head_dim must be at most head_dim, {head_dim}; got {v_dim}")
    if index_dtype not in check.INDICES:
        raise TypeError(f"index_dtype must be torch.int32 or torch.int64, got {index_dtype}")
    place = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def pair(*shape: int, dtype: torch.dtype = kv_dtype or dtype) -> tuple[Tensor, Tensor]:
        k = place.new_empty(*shape, kv_heads, head_dim, dtype=dtype)
        return k, k[..., :v_dim] if values_in_keys else k.new_empty(*shape, kv_heads, v_dim)

    def indices(*shape: int) -> Tensor:
        return place.new_zeros(shape[-1], dtype=index_dtype).expand(shape)

    scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
    options: dict[str, Any] = {"window": window, "softcap": softcap, "sinks": sinks, "alibi_slopes": alibi_slopes}
    options |= scales | {"causal": True, "return_lse": return_lse, "batch_invariant": batch_invariant}

    def calls() -> Calls:
        for batch, queries, keys in itertools.product(BATCHES, QUERIES, KEYS):
            if batch * queries > MAX_TOKENS:
                continue
            q, sums = place.new_empty(batch, queries, heads, head_dim, dtype=dtype), indices(batch + 1)
            if page_size is None:
                k, v = pair(keys)
                yield functools.partial(attention, q, *(x.expand(batch, *x.shape) for x in (k, v)), **options)
                packed: dict[str, Any] = {"cu_seqlens_q": sums, "cu_seqlens_k": sums}
                yield functools.partial(attention, q.flatten(0, 1), k, v, **packed, **options)
                k, v = (x[:1].expand(batch * keys, -1, -1) for x in (k, v))  # many keys in no memory
                yield functools.partial(attention, q.flatten(0, 1), k, v, **packed, **options)
            else:
                cache = *pair(2, page_size), indices(batch, ceil_div(keys, page_size)), indices(batch)
                yield functools.partial(paged_attention, q, *cache, **options)
                yield functools.partial(paged_attention, q.flatten(0, 1), *cache, cu_seqlens_q=sums, **options)
        if page_size is not None:
            (k, v), (k_cache, v_cache) = pair(2, dtype=dtype), pair(2, page_size)
            values = (None, None) if values_in_keys else (v, v_cache)
            yield functools.partial(write_kv, k, values[0], k_cache, values[1], indices(2), **scales)
        if vocab_size is not None:
            rows = ceil_div(STREAMED_FROM_BYTES // 2, vocab_size) + 2
            yield from _draws(place.new_empty(rows, vocab_size, dtype=logits_dtype or dtype))

    with torch.no_grad(), torch.random.fork_rng([place.device] if place.is_cuda else []):
        if dispatch.uses_triton(place):
            precompile(calls(), place.device)
        else:
            next(calls())()


def _draws(logits: Tensor) -> Calls:
    for rows in logits[:2], logits:
        ones = rows.new_ones(len(rows), dtype=torch.float32)
        for options in (0.0,), (1.0,), (1.0, 50), (ones, ones.int(), ones, ones):
            yield functools.partial(sample, rows, *options)
