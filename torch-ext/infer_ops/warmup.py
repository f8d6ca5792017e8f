"""Compiles, before the first request, the kernels that a model's shape needs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
    for name, size in ("heads", heads), ("kv_heads", kv_heads), ("head_dim", head_dim):
        check.integer(name, size, minimum=1)
    for name, optional_size in ("v_head_dim", v_head_dim), ("page_size", page_size), ("vocab_size", vocab_size):
        if optional_size is not None:
            check.integer(name, optional_size, minimum=1)
    v_dim = v_head_dim or head_dim
    values_in_keys = check.flag("values_in_keys", values_in_keys)
    if values_in_keys and v_dim > head_dim:
        raise ValueError(f"with values_in_keys, v_head_dim must be at most head_dim, {head_dim}; got {v_dim}")
    _check_dtype("dtype", dtype, check.FLOATS)
    _check_dtype("index_dtype", index_dtype, check.INDICES)
    if kv_dtype is not None:
        _check_dtype("kv_dtype", kv_dtype, (dtype, *check.FP8))
    if logits_dtype is not None:
        _check_dtype("logits_dtype", logits_dtype, check.FLOATS)

    like = _empty_on(device, dtype)
    layer = _Layer(like, heads, kv_heads, head_dim, v_dim, values_in_keys, kv_dtype or dtype, index_dtype)
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    options = {
        "causal": True,
        "window": window,
        "softcap": softcap,
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "return_lse": return_lse,
        "batch_invariant": batch_invariant,
        **scales,
    }
    if page_size is None:
        calls = _dense_calls(layer, options)
    else:
        calls = itertools.chain(_paged_calls(layer, page_size, options), _write_calls(layer, page_size, scales))
    first_call = next(calls)  # stays first, so that bad arguments raise before anything is compiled
    if vocab_size is not None:
        calls = itertools.chain(_sample_calls(like, vocab_size, logits_dtype or dtype), calls)

    with torch.no_grad(), torch.random.fork_rng([like.device] if like.is_cuda else []):
        if dispatch.uses_triton(like):
            precompile(itertools.chain([first_call], calls), like.device)
        else:
            first_call()


class _Layer(NamedTuple):
    """Makes tensors of a layer's shapes. No kernel reads them."""

    like: Tensor  # has the device, and the queries' dtype
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    values_in_keys: bool
    kv_dtype: torch.dtype
    index_dtype: torch.dtype

    def queries(self, batch: int, tokens: int) -> Tensor:
        return self.like.new_empty(batch, tokens, self.heads, self.head_dim)

    def keys_and_values(self, *shape: int, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        k = self.like.new_empty(*shape, self.kv_heads, self.head_dim, dtype=dtype or self.kv_dtype)
        if self.values_in_keys:
            return k, k[..., : self.v_dim]
        return k, k.new_empty(*shape, self.kv_heads, self.v_dim)

    def indices(self, *shape: int) -> Tensor:
        return self.like.new_zeros(shape[-1], dtype=self.index_dtype).expand(shape)


def _check_dtype(name: str, value: Any, choices: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, torch.dtype) or value not in choices:
        raise TypeError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def _empty_on(device: Any, dtype: torch.dtype) -> Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"device must be a torch.device or its name, got {type(device).__name__}")
    try:
        return torch.empty(0, dtype=dtype, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, for one kind of device or another
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device must be one that torch can use on this machine, got {device!r}: {reason}") from error


def _shapes() -> Iterator[tuple[int, int, int]]:
    for batch, queries, keys in itertools.product(BATCHES, QUERIES, KEYS):
        if batch * queries <= MAX_TOKENS:
            yield batch, queries, keys


def _dense_calls(layer: _Layer, options: dict[str, Any]) -> Calls:
    for batch, queries, keys in _shapes():
        q = layer.queries(batch, queries)
        k, v = layer.keys_and_values(keys)
        yield functools.partial(attention, q, k.expand(batch, *k.shape), v.expand(batch, *v.shape), **options)

        sums = layer.indices(batch + 1)
        packed = options | {"cu_seqlens_q": sums, "cu_seqlens_k": sums}
        yield functools.partial(attention, q.flatten(0, 1), k, v, **packed)
        # Many keys, in no memory.
        k = k[:1].expand(batch * keys, -1, -1)
        v = v[:1].expand(batch * keys, -1, -1)
        yield functools.partial(attention, q.flatten(0, 1), k, v, **packed)


def _paged_calls(layer: _Layer, page_size: int, options: dict[str, Any]) -> Calls:
    for batch, queries, keys in _shapes():
        q = layer.queries(batch, queries)
        k, v = layer.keys_and_values(2, page_size)
        page_table = layer.indices(batch, ceil_div(keys, page_size))
        lengths = layer.indices(batch)
        yield functools.partial(paged_attention, q, k, v, page_table, lengths, **options)
        packed = options | {"cu_seqlens_q": layer.indices(batch + 1)}
        yield functools.partial(paged_attention, q.flatten(0, 1), k, v, page_table, lengths, **packed)


def _write_calls(layer: _Layer, page_size: int, scales: dict[str, Any]) -> Calls:
    k, v = layer.keys_and_values(2, dtype=layer.like.dtype)
    k_cache, v_cache = layer.keys_and_values(2, page_size)
    if layer.values_in_keys:
        yield functools.partial(write_kv, k, None, k_cache, None, layer.indices(2), **scales)
    else:
        yield functools.partial(write_kv, k, v, k_cache, v_cache, layer.indices(2), **scales)


def _sample_calls(like: Tensor, vocab_size: int, dtype: torch.dtype) -> Calls:
    """Those with filters come first: no other kernel takes as long to compile."""
    many_rows = ceil_div(STREAMED_FROM_BYTES // 2, vocab_size) + 2
    logits = like.new_empty(many_rows, vocab_size, dtype=dtype)
    for rows in logits[:2], logits:
        ones = rows.new_ones(len(rows), dtype=torch.float32)
        for options in (ones, ones.int(), ones, ones), (1.0, 50), (1.0,), (0.0,):
            yield functools.partial(sample, rows, *options)
