"""Layouts, shapes and dtypes of `attention` and `paged_attention`, against the fp64 reference."""

import pytest
import torch

import reference
from batches import FP8, Batch, ints, running_sum

# Prefill, decode and verification together, with empty sequences, more queries than keys, and lengths around a tile.
MIXED = [(65, 129), (1, 64), (0, 5), (4, 63), (3, 0), (9, 2), (1, 1)]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("layout", ["packed", "padded", "paged"])
@pytest.mark.parametrize("causal", [False, True])
def test_mixed_batch(ops, device, layout, causal):
    batch = Batch(device, MIXED)
    batch.check(getattr(batch, layout)(ops, causal=causal), causal=causal)


@pytest.mark.parametrize("queries", [1, 8, 9, 31, 64, 130])
def test_each_tile_height_with_batched_queries(ops, device, queries):
    batch = Batch(device, [(queries, 257), (queries, queries)], heads=(2, 1))
    batch.check(batch.padded(ops, causal=True), causal=True)


@pytest.mark.parametrize("page_size", [1, 19, 1024])
def test_page_sizes(ops, device, page_size):
    batch = Batch(device, [(2, 70), (1, 19), (40, 150)])
    batch.check(batch.paged(ops, page_size, causal=True), causal=True)


@pytest.mark.parametrize("heads", [(1, 1), (10, 2), (7, 1), (3, 3), (130, 1)], ids=str)
def test_group_sizes(ops, device, heads):
    batch = Batch(device, [(1, 33), (5, 70)], heads=heads)
    batch.check(batch.paged(ops, causal=True), causal=True)


@pytest.mark.parametrize(
    "dims", [(1, 1), (17, 19), (64, 64), (80, 80), (96, 40), (128, 128), (192, 128), (256, 256), (576, 576)], ids=str
)
@pytest.mark.parametrize("queries", [2, 70])
def test_head_dims(ops, device, dims, queries):
    batch = Batch(device, [(queries, 140)], heads=(2, 1), dims=dims)
    batch.check(batch.paged(ops, causal=True), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("qk_dim", [16, 32, 48, 80, 128])
@pytest.mark.parametrize("v_dim", [16, 32, 64])
def test_keys_and_values_of_different_widths_in_tall_tiles(ops, qk_dim, v_dim):
    batch = Batch(torch.device("cuda"), [(90, 45), (90, 400)], dims=(qk_dim, v_dim))
    batch.check(batch.padded(ops, causal=True), causal=True)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("dims", [(576, 512), (96, 48)], ids=str)
def test_values_that_are_a_view_of_the_keys(ops, device, queries, dims):
    batch = Batch(device, [(queries, 70), (queries, 33)], heads=(16, 1), dims=dims)
    batch.v = [k[..., : dims[1]] for k in batch.k]
    k, _, table, lengths = batch.pages(16)
    result = ops.paged_attention(torch.stack(batch.q), k, k[..., : dims[1]], table, lengths, return_lse=True)
    batch.check([x.flatten(0, 1) for x in result], causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("lengths", [[(1, 200), (2, 9)], [(100, 200)]], ids=["decode", "prefill"])
def test_dtypes_with_large_logits(ops, device, dtype, lengths):
    batch = Batch(device, lengths, dims=(64, 64), dtype=dtype)
    batch.check(batch.paged(ops, causal=True, scale=1.0), causal=True, scale=1.0)


def test_fp32_output_keeps_more_than_the_inputs_precision(ops, device):
    batch = Batch(device, [(3, 50)])
    out, lse = batch.packed(ops, out_dtype=torch.float32)
    batch.check((out, lse))
    assert out.dtype == torch.float32 and not torch.equal(out, out.half().float())


@pytest.mark.parametrize("kv_dtype", FP8, ids=str)
@pytest.mark.parametrize("dtype, queries", [(torch.float16, 2), (torch.bfloat16, 70)], ids=str)
def test_fp8_cache_with_a_scale_for_each_head(ops, device, kv_dtype, dtype, queries):
    batch = Batch(device, [(queries, 140), (queries, 75)], dtype=dtype, kv_dtype=kv_dtype)
    scales = {"k_scale": torch.tensor([0.5, 2.0], device=device), "v_scale": torch.tensor([4.0, 0.25], device=device)}
    batch.check(batch.paged(ops, causal=True, **scales), causal=True, **scales)


@pytest.mark.parametrize("kv_dtype", FP8, ids=str)
def test_every_fp8_value_is_read_exactly(ops, device, kv_dtype):
    v = torch.arange(256, dtype=torch.uint8, device=device).view(kv_dtype).view(1, 1, 256)
    q = torch.zeros(1, 1, 256, dtype=torch.float16, device=device)
    out = ops.attention(q, q.to(kv_dtype), v)
    torch.testing.assert_close(out, v.to(torch.float16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("splits", [2, 7, 35])  # 35 takes the wide merge round its loop twice
def test_split_keys(ops, device, splits):
    batch = Batch(device, [(1, 300), (3, 20), (2, 0)], heads=(2, 1))
    batch.check(batch.paged(ops, causal=True, num_splits=splits), causal=True)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("queries", [2, 70])
def test_rows_outside_every_sequence_are_cleared(ops, device, splits, queries):
    batch = Batch(device, [(queries + 8, 90)], dims=(128, 128))
    (q,), (k,), (v,) = batch.q, batch.k, batch.v
    out, lse = ops.attention(
        q, k, v, cu_seqlens_q=ints([3, 3 + queries], device), num_splits=splits, out=q * torch.nan, return_lse=True
    )
    own = slice(3, 3 + queries)
    reference.check(out[own], lse[own], q[own], k, v)
    for padding in slice(0, 3), slice(3 + queries, None):
        assert (out[padding] == 0).all() and (lse[padding] == -torch.inf).all()


@pytest.mark.parametrize("options", [{"num_splits": 1}, {"num_splits": 3}, {"batch_invariant": True}], ids=str)
def test_rows_outside_every_sequence_have_no_sink(ops, device, options):
    batch = Batch(device, [(8, 40)], heads=(2, 1))
    (q,), (k,), (v,) = batch.q, batch.k, batch.v
    sinks = batch.randn(2)
    out, lse = ops.attention(q, k, v, cu_seqlens_q=ints([3, 5], device), sinks=sinks, return_lse=True, **options)
    reference.check(out[3:5], lse[3:5], q[3:5], k, v, sinks=sinks)
    for padding in slice(0, 3), slice(5, None):
        assert (out[padding] == 0).all() and (lse[padding] == -torch.inf).all()


def test_one_query_a_sequence_without_a_token_axis(ops, device):
    batch = Batch(device, [(1, 20), (1, 3), (1, 41)])
    k, v, table, lengths = batch.pages(1)
    batch.check(ops.paged_attention(torch.cat(batch.q), k[:, 0], v[:, 0], table, lengths, return_lse=True))


def test_batched_queries_on_packed_keys(ops, device):
    batch = Batch(device, [(2, 20), (2, 3)])
    sums = running_sum(batch.kv_lens, device)
    result = ops.attention(
        torch.stack(batch.q), torch.cat(batch.k), torch.cat(batch.v), cu_seqlens_k=sums, return_lse=True
    )
    batch.check([x.flatten(0, 1) for x in result])
