"""The forward passes of flash-attn 2. transformers reads these signatures, so every option is named explicitly."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _attention
from .._attention.call import Problem
from .._attention.launch.tuning import MAX_SPLITS
from .._runtime import checks as check
from .._runtime.gradients import refuse_gradients
from ..kv_cache import write_kv
from . import _cache


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention of `q [B, T, H, D]` over `k [B, S, Hkv, D]` and `v [B, S, Hkv, Dv]`. Query i sits at `S - T + i`.

    Args:
        dropout_p: must be 0.
        softmax_scale: multiplies `q . k`. Default `D ** -0.5`.
        window_size: how many keys before and after its own a query sees. Negative is all.
        softcap: a soft cap, if positive.
        alibi_slopes: `[H]` or `[B, H]`; `-slope * distance` is added to the logits.
        deterministic: concerns the original's backward pass. Here it changes nothing.
        s_aux: `[H]` attention sinks: logits that join each row's softmax and carry no value.

    Returns:
        `out [B, T, H, Dv]`; with `return_attn_probs`, `(out, lse [B, H, T], an empty tensor)`.
    """
    _refuse_dropout(dropout_p)
    check.tensor("q", q, check.FLOATS, dims=(4,))
    check.tensor("k", k, check.STORED, dims=(4,))
    causal = check.flag("causal", causal)
    if causal and not torch.compiler.is_compiling():
        _warn_of_a_static_cache(k)
    problem = _attention.dense(q, k, v)
    _set_options(problem, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux)
    _attention.attend(problem, check.flag("return_attn_probs", return_attn_probs))
    return problem.out if problem.lse is None else (problem.out, _heads_first(problem.lse), q.new_empty(0))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_func` for packed sequences: `q [T, H, D]`, `k [S, Hkv, D]` and `v [S, Hkv, Dv]`.

    Args:
        cu_seqlens_q: `[B + 1]` running sum of the query counts. `cu_seqlens_k` is that of the key counts.
        max_seqlen_q: sizes the original's grid, as does `max_seqlen_k`. Here they change nothing.
        block_table: `[B, pages a sequence]`. `k` and `v` are then `[pages, page size, Hkv, D or Dv]`.
        seqused_k: `[B]` keys to use of each sequence. With a `block_table` it replaces `cu_seqlens_k`.

    Returns:
        `out [T, H, Dv]`; with `return_attn_probs`, `(out, lse [H, T], an empty tensor)`.
    """
    _refuse_dropout(dropout_p)
    check.tensor("q", q, check.FLOATS, dims=(3,))
    causal = check.flag("causal", causal)
    batch = check.running_sum("cu_seqlens_q", cu_seqlens_q, q.device).shape[0] - 1
    lengths = None if seqused_k is None else check.vector("seqused_k", seqused_k, q.device, batch)
    if block_table is None:
        check.tensor("cu_seqlens_k", cu_seqlens_k, check.INDICES)
        problem = _attention.dense(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, kv_lens=lengths)
    else:
        _cache.check_block_table(block_table, q.device, batch)
        check.tensor("k", k, check.STORED, dims=(4,))
        if lengths is None:
            lengths = check.running_sum("cu_seqlens_k", cu_seqlens_k, q.device, batch).diff()
        problem = _attention.paged(
            q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, names=("q", "k", "v", "out")
        )
    _set_options(problem, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux)
    _attention.attend(problem, check.flag("return_attn_probs", return_attn_probs))
    return problem.out[0] if problem.lse is None else (problem.out[0], _heads_first(problem.lse)[0], q.new_empty(0))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v` to a cache in place, then runs `flash_attn_func` of `q [B, T, H, D]` over the cache.

    Args:
        k_cache: `[rows, capacity, Hkv, D]`, or with a `block_table` `[pages, page size, Hkv, D]`. So is `v_cache`.
        k: `[B, new tokens, Hkv, D]`, written from `cache_seqlens` on. So is `v`.
        rotary_cos: `[at least the capacity, n]`, as is `rotary_sin`. They turn the first `2 n` channels of `k` and `q`
            from position `cache_seqlens` on. Without `causal` or a window, all queries take that first position.
        cache_seqlens: a number or `[B]`: where each sequence ends before the append. Default: the capacity.
        cache_batch_idx: `[B]`, each sequence's row of the cache. Default: the first B.
        cache_leftpad: `[B]`, where each sequence starts.
        block_table: `[B, pages a sequence]`.
        rotary_interleaved: pair neighbouring channels rather than channels n apart.
        num_splits: into how many parts to cut the keys on a GPU. 0 is enough to fill the card.

    Returns:
        `out [B, T, H, Dv]`; with `return_softmax_lse`, `(out, lse [B, H, T])`.
    """
    causal, return_lse = check.flag("causal", causal), check.flag("return_softmax_lse", return_softmax_lse)
    interleaved = check.flag("rotary_interleaved", rotary_interleaved)
    problem = _cache.problem_on(q, k_cache, v_cache, cache_batch_idx, block_table)
    _set_options(problem, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux)
    problem.num_splits = min(check.integer("num_splits", num_splits, minimum=0), MAX_SPLITS)
    added = _cache.check_new_tokens(problem, k, v, k_cache, v_cache)
    ends = _cache.old_ends(problem, cache_seqlens, added)
    problem.kv_lens = ends + added if added else ends
    if cache_leftpad is not None:
        problem.kv_starts = check.vector("cache_leftpad", cache_leftpad, q.device, problem.batch)
        problem.kv_lens = problem.kv_lens - problem.kv_starts

    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin apply only together with new tokens, but k is None")
        tables = _cache.check_rotary(problem, rotary_cos, rotary_sin)
        q_positions = q.shape[1] if causal or max(window_size) >= 0 else 1
        problem.q = _cache.rotate(problem.q, tables, _cache.positions_from(ends, q_positions), interleaved)
        k = _cache.rotate(k, tables, _cache.positions_from(ends, added), interleaved)
    if k is not None:
        write_kv(k, v, k_cache, v_cache, _cache.slots(problem, _cache.positions_from(ends, added)))
    _attention.attend(problem, return_lse)
    refuse_gradients((problem.out, problem.lse), (k, v))
    return problem.out if problem.lse is None else (problem.out, _heads_first(problem.lse))


def _warn_of_a_static_cache(k: Tensor) -> None:
    """transformers marks its static caches for torch.compile, and hands over a transposed view of the whole."""
    cache = k._base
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


def _refuse_dropout(dropout_p: float) -> None:
    if check.number("dropout_p", dropout_p) != 0:
        raise NotImplementedError(f"dropout_p must be 0, since infer-ops is for inference; got {dropout_p}")


def _set_options(
    problem: Problem,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float | None,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
) -> None:
    if scale is not None:
        problem.scale = check.number("softmax_scale", scale)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = (check.integer("window_size", side) for side in window_size)
    _attention.set_reach(problem, left if left >= 0 else None, 0 if causal else right if right >= 0 else None)
    if s_aux is not None:
        check.vector("s_aux", s_aux, problem.q.device, problem.q.shape[2], "one for each query head", check.FLOATS)
    capped = softcap is not None and check.number("softcap", softcap) > 0
    _attention.set_biases(problem, softcap if capped else None, s_aux, alibi_slopes)


def _heads_first(lse: Tensor) -> Tensor:
    return lse.transpose(1, 2).contiguous()
