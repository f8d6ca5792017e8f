"""Attention over contiguous and over paged keys and values."""

from typing import Literal, overload

import torch
from torch import Tensor

from . import _attention
from ._attention import AttentionCall
from ._attention.launch.tuning import MAX_SPLITS
from ._runtime import checks as check
from ._runtime import replay


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    cu_seqlens_q: Tensor | None = ...,
    cu_seqlens_k: Tensor | None = ...,
    kv_starts: Tensor | None = ...,
    kv_lens: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    mask: Tensor | None = ...,
    tree_mask: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    num_splits: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[False] = ...,
    batch_invariant: bool = ...,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    cu_seqlens_q: Tensor | None = ...,
    cu_seqlens_k: Tensor | None = ...,
    kv_starts: Tensor | None = ...,
    kv_lens: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    mask: Tensor | None = ...,
    tree_mask: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    num_splits: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[True],
    batch_invariant: bool = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    cu_seqlens_q: Tensor | None = ...,
    cu_seqlens_k: Tensor | None = ...,
    kv_starts: Tensor | None = ...,
    kv_lens: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    mask: Tensor | None = ...,
    tree_mask: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    num_splits: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: bool = ...,
    batch_invariant: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


@replay.entry
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_ranges: Tensor | None = None,
    mask: Tensor | None = None,
    tree_mask: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention of `q` over `k` and `v`. Of n queries on m keys, query i sits at position m - n + i.

    Args:
        q: `[B, T, H, D]`; or `[T, H, D]`, packed with `cu_seqlens_q` or a single sequence. fp16, bf16 or fp32.
        k: `[B, S, Hkv, D]`; or `[S, Hkv, D]`, packed with `cu_seqlens_k` or a single sequence. q's dtype, or fp8.
        v: like `k`, with a head dim `Dv` of its own.
        causal: hide the keys after a query's position.
        cu_seqlens_q: `[B + 1]` running sum of the query counts. Rows outside it come out as `(0, -inf)`.
        cu_seqlens_k: `[B + 1]` running sum of the key counts.
        kv_starts: `[B]` keys to skip at the start of each sequence (left padding).
        kv_lens: `[B]` keys to use from there on (right padding, a static cache).
        scale: multiplies `q . k`. Default `D ** -0.5`.
        window: a query sees the keys less than this far from its position: `window` keys when causal.
        softcap: logits become `softcap * tanh(logit / softcap)`.
        sinks: `[H]` logits that join each row's softmax and carry no value.
        alibi_slopes: `[H]` or `[B, H]`; `-slope * distance` is added after the cap.
        key_ranges: `[B, T, 2]`, or `[T, 2]` where `q` has three dimensions. A query sees only the keys from its first
            number up to, but not including, its second, counted within its sequence. It narrows `causal` and `window`.
        mask: `[queries, keys]`, or broadcastable to `[B, H, queries, keys]`, counted within each sequence.
            True is visible; a float mask is added to the logits. It narrows `causal` and `window`.
        tree_mask: int64, one word for each query. Bit j is set if the query sees its sequence's j-th new token:
            its ancestors, which come before it, and itself. Positions then follow the depth in the tree.
            A packed sequence of more than 64 queries is plainly causal.
        k_scale: what the stored keys are multiplied by: a number, or a tensor of 1 or `Hkv` entries.
        v_scale: the same for the values.
        num_splits: into how many parts to cut the keys on a GPU. Default: enough to fill the card.
        out: where to write the result.
        out_dtype: the result's dtype. Default: that of `out`, else of `q`.
        return_lse: also return each row's natural log-sum-exp, sink included, in fp32.
        batch_invariant: a row gets the same bits alone or in any batch, in any layout and with any `num_splits`,
            from prefill, chunked prefill, decode or the verification of a chain. It takes longer.

    Returns:
        `out`, shaped like `q` with `Dv` last, or `(out, lse)`. A row that sees no key is `(0, -inf)`.
    """
    call = _attention.dense(
        q,
        k,
        v,
        scale=scale,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        kv_starts=kv_starts,
        kv_lens=kv_lens,
        out=out,
        out_dtype=out_dtype,
    )
    _set_visibility(call, q, causal, window, key_ranges, mask, tree_mask)
    _attention.set_biases(call, softcap, sinks, alibi_slopes)
    _attention.set_kv_scales(call, k_scale, v_scale)
    return _finish(call, q, num_splits, out, return_lse, batch_invariant)


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool = ...,
    cu_seqlens_q: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    mask: Tensor | None = ...,
    tree_mask: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    num_splits: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[False] = ...,
    batch_invariant: bool = ...,
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool = ...,
    cu_seqlens_q: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    mask: Tensor | None = ...,
    tree_mask: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    num_splits: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: Literal[True],
    batch_invariant: bool = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool = ...,
    cu_seqlens_q: Tensor | None = ...,
    scale: float | None = ...,
    window: int | None = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ...,
    key_ranges: Tensor | None = ...,
    mask: Tensor | None = ...,
    tree_mask: Tensor | None = ...,
    k_scale: float | Tensor | None = ...,
    v_scale: float | Tensor | None = ...,
    num_splits: int | None = ...,
    out: Tensor | None = ...,
    out_dtype: torch.dtype | None = ...,
    return_lse: bool = ...,
    batch_invariant: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...


@replay.entry
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool = True,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_ranges: Tensor | None = None,
    mask: Tensor | None = None,
    tree_mask: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over a paged cache that already holds the queries' own keys (see `write_kv`).

    Args:
        q: `[B, T, H, D]`; `[B, H, D]` for one query a sequence; or `[T, H, D]`, packed with `cu_seqlens_q`, in which
            prefill, decode and verification mix.
        k_cache: `[pages, page size, Hkv, D]` with any strides, or `[slots, Hkv, D]` for a page size of 1.
        v_cache: like `k_cache`, with a head dim of its own. For MLA, pass the view `k_cache[..., :512]`.
        page_table: `[B, pages a sequence]`. Entries past a sequence's length, or before its window, are not read.
        kv_lens: `[B]` keys in each sequence, those of its queries included.

    The other arguments and the result are those of `attention`.
    """
    call = _attention.paged(
        q, k_cache, v_cache, page_table, kv_lens, scale=scale, cu_seqlens_q=cu_seqlens_q, out=out, out_dtype=out_dtype
    )
    _set_visibility(call, q, causal, window, key_ranges, mask, tree_mask)
    _attention.set_biases(call, softcap, sinks, alibi_slopes)
    _attention.set_kv_scales(call, k_scale, v_scale)
    return _finish(call, q, num_splits, out, return_lse, batch_invariant)


def _set_visibility(
    call: AttentionCall,
    q: Tensor,
    causal: bool,
    window: int | None,
    key_ranges: Tensor | None,
    mask: Tensor | None,
    tree_mask: Tensor | None,
) -> None:
    _attention.set_window(call, causal, window)
    _attention.set_key_ranges(call, key_ranges, q)
    _attention.set_mask(call, mask)
    if tree_mask is not None and key_ranges is not None:
        raise NotImplementedError("key_ranges cannot go with a tree_mask, whose keys are not stored by position")
    if tree_mask is not None and not causal:
        raise ValueError("tree_mask needs causal=True")
    _attention.set_tree_mask(call, tree_mask, q)


def _finish(
    call: AttentionCall, q: Tensor, num_splits: int | None, out: Tensor | None, return_lse: bool, batch_invariant: bool
) -> Tensor | tuple[Tensor, Tensor]:
    call.tuning.batch_invariant = check.flag("batch_invariant", batch_invariant)
    if call.tuning.batch_invariant and call.visibility.tree_mask is not None:
        raise NotImplementedError("batch_invariant cannot serve a tree_mask, whose keys are not stored by position")
    if num_splits is not None:
        call.tuning.num_splits = check.integer("num_splits", num_splits, minimum=1, maximum=MAX_SPLITS)
    _attention.attend(call, check.flag("return_lse", return_lse))
    return _attention.result(call, q, out)
