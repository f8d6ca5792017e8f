"""Turns flash-attn's arguments into attention calls.

The replayed functions take only tensors and plain values, and leave the LSE in the layout that the kernels write.
"""

import warnings
from collections.abc import Sequence

from torch import Tensor

from .. import _attention
from .._attention import AttentionCall
from .._runtime import checks as check
from .._runtime import replay
from . import _cache


@replay.entry
def attend_batched(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    left: int,
    right: int,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    check.tensor("q", q, check.FLOATS, dims=(4,))
    check.tensor("k", k, check.STORED, dims=(4,))
    call = _attention.dense(q, k, v)
    set_options(call, scale, causal, left, right, softcap, alibi_slopes, s_aux)
    _attention.attend(call, return_lse)
    return _attention.result(call, q, None)


@replay.entry
def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    block_table: Tensor | None,
    seqused_k: Tensor | None,
    scale: float | None,
    causal: bool,
    left: int,
    right: int,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    check.tensor("q", q, check.FLOATS, dims=(3,))
    batch = check.running_sum("cu_seqlens_q", cu_seqlens_q, q.device).shape[0] - 1
    lengths = None
    if seqused_k is not None:
        lengths = check.vector("seqused_k", seqused_k, q.device, batch)

    if block_table is None:
        check.tensor("cu_seqlens_k", cu_seqlens_k, check.INDICES)
        call = _attention.dense(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, kv_lens=lengths)
    else:
        _cache.check_block_table(block_table, q.device, batch)
        check.tensor("k", k, check.STORED, dims=(4,))
        if lengths is None:
            lengths = check.running_sum("cu_seqlens_k", cu_seqlens_k, q.device, batch).diff()
        names = ("q", "k", "v", "out")
        call = _attention.paged(q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, names=names)
    set_options(call, scale, causal, left, right, softcap, alibi_slopes, s_aux)
    _attention.attend(call, return_lse)
    return _attention.result(call, q, None)


def window_sides(window_size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = window_size
    return check.integer("window_size", left), check.integer("window_size", right)


def set_options(
    call: AttentionCall,
    scale: float | None,
    causal: bool,
    left: int,
    right: int,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
) -> None:
    if scale is not None:
        call.scoring.scale = check.number("softmax_scale", scale)
    if causal:
        right = 0
    _attention.set_reach(call, left if left >= 0 else None, right if right >= 0 else None)
    if s_aux is not None:
        check.vector("s_aux", s_aux, call.queries.q.device, call.queries.heads, "one for each query head", check.FLOATS)
    if softcap is not None and check.number("softcap", softcap) <= 0:
        softcap = None
    _attention.set_biases(call, softcap, s_aux, alibi_slopes)


def warn_of_a_static_cache(k: Tensor) -> None:
    """transformers marks its static caches for torch.compile, and hands over a transposed view of the whole."""
    cache = getattr(k, "_base", None)
    if (
        cache is not None
        and hasattr(cache, "_dynamo_static_input_type")
        and cache.numel() == k.numel()
        and k.stride(2) > k.stride(1)
    ):
        warnings.warn(
            "flash_attn_func got a whole static cache with no length: unless the cache is full, the result is wrong. "
            "With transformers, use attn_implementation=ops.hf.register()",
            stacklevel=3,
        )


def refuse_dropout(dropout_p: float) -> None:
    if check.number("dropout_p", dropout_p) != 0:
        raise NotImplementedError(f"dropout_p must be 0, since infer-ops is for inference; got {dropout_p}")


def heads_first(lse: Tensor) -> Tensor:
    return lse.transpose(-2, -1).contiguous()
