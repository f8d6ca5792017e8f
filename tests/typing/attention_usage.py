"""User code that mypy checks in `make lint`. It is never run."""

from torch import Tensor
from typing_extensions import assert_type

import infer_ops as ops
from infer_ops.compat import flash_attn, flashinfer

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


def own_functions(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, flag: bool) -> None:
    assert_type(ops.attention(q, k, v), Tensor)
    assert_type(ops.attention(q, k, v, causal=True, return_lse=False), Tensor)
    assert_type(ops.attention(q, k, v, window=8, return_lse=True), Pair)
    assert_type(ops.attention(q, k, v, return_lse=flag), Tensor | Pair)

    assert_type(ops.paged_attention(q, k, v, table, lengths), Tensor)
    assert_type(ops.paged_attention(q, k, v, table, lengths, return_lse=True), Pair)
    assert_type(ops.paged_attention(q, k, v, table, lengths, return_lse=flag), Tensor | Pair)

    assert_type(ops.offloaded_attention(q, k, v, budget=2**28), Tensor)
    assert_type(ops.offloaded_attention(q, k, v, return_lse=True), Pair)
    assert_type(ops.offloaded_attention(q, k, v, return_lse=flag), Tensor | Pair)

    assert_type(ops.sharded_attention(q, k, v), Tensor)
    assert_type(ops.sharded_attention(q, k, v, return_lse=True), Pair)
    assert_type(ops.sharded_attention(q, k, v, return_lse=flag), Tensor | Pair)

    out, lse = ops.attention(q, k, v, return_lse=True)
    assert_type(ops.merge_attention([out, out], [lse, lse]), Pair)
    assert_type(ops.merge_attention(out, lse), Pair)


def flash_attn_functions(q: Tensor, k: Tensor, v: Tensor, sums: Tensor, flag: bool) -> None:
    assert_type(flash_attn.flash_attn_func(q, k, v, 0.0, None, True), Tensor)
    assert_type(flash_attn.flash_attn_func(q, k, v, return_attn_probs=True), Triple)
    assert_type(flash_attn.flash_attn_func(q, k, v, return_attn_probs=flag), Tensor | Triple)

    assert_type(flash_attn.flash_attn_varlen_func(q, k, v, sums, sums, 8, 8), Tensor)
    assert_type(flash_attn.flash_attn_varlen_func(q, k, v, sums, sums, 8, 8, return_attn_probs=True), Triple)

    assert_type(flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=8), Tensor)
    assert_type(flash_attn.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True), Pair)


def flashinfer_functions(q: Tensor, k: Tensor, v: Tensor, flag: bool) -> None:
    assert_type(flashinfer.single_prefill_with_kv_cache(q, k, v, causal=True), Tensor)
    assert_type(flashinfer.single_prefill_with_kv_cache(q, k, v, return_lse=True), Pair)
    assert_type(flashinfer.single_prefill_with_kv_cache(q, k, v, return_lse=flag), Tensor | Pair)
    assert_type(flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v), Pair)
    assert_type(flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, return_lse=False), Tensor)

    assert_type(flashinfer.single_decode_with_kv_cache(q, k, v), Tensor)
    assert_type(flashinfer.single_decode_with_kv_cache(q, k, v, return_lse=True), Pair)
