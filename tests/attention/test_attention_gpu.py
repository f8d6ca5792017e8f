"""What only a GPU shows: graphs, streams, recompiles and large sizes."""

import pytest
import torch

import reference
from batches import Batch, filled, ints

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=GPU)


def test_pool_beyond_32_bit_offsets(ops):
    pool = zeros(131073, 16, 8, 128)
    pool[0] = 7
    new = filled([1, 2], GPU, 8, 128, torch.bfloat16)
    ops.write_kv(new, None, pool, None, ints([131072 * 16, 65536 * 16], GPU))
    out = ops.paged_attention(zeros(2, 8, 128), pool, pool, ints([[131072], [65536]], GPU), ints([1, 1], GPU))
    assert torch.equal(out, new) and (pool[0] == 7).all()


@pytest.mark.parametrize("window", [None, 64], ids=["plain", "window"])
def test_queries_beyond_32_bit_offsets(ops, window):
    q = zeros(2**19 + 128, 32, 128)
    v = filled([1] * 64 + [3] * 64, GPU, 8, 128, torch.bfloat16)
    out = ops.attention(q, v, v, causal=True, window=window)
    assert (out[-1] == (3 if window else 2)).all() and (out[-128] == 1).all() and not out[:-128].any()


def test_more_sequences_than_a_grid_axis_holds(ops):
    count = 65536 + 3
    sums = torch.arange(count + 1, device=GPU)
    v = filled([index % 251 for index in range(count)], GPU)
    cache = torch.zeros_like(v)
    ops.write_kv(v, None, cache, None, sums[:-1])
    assert torch.equal(ops.attention(v * 0, v, v, cu_seqlens_q=sums, cu_seqlens_k=sums), v)
    out, lse = ops.paged_attention(v * 0, cache, cache, sums[:-1, None], torch.ones_like(sums[1:]), return_lse=True)
    assert torch.equal(out, v) and torch.equal(ops.merge_attention([out, out], [lse, lse])[0], v)


def test_scratch_does_not_follow_the_declared_length(ops):
    k = torch.randn(64, 1, 1, 576, device=GPU).bfloat16()
    q, table = zeros(64, 128, 576), torch.arange(64, dtype=torch.int32, device=GPU)[:, None].repeat(1, 200_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.paged_attention(q, k, k[..., :512], table, ints([1] * 64, GPU))
    assert torch.cuda.max_memory_allocated() - before < 2**27
    assert torch.equal(out, k[:, 0, :, :512].expand_as(out))


@pytest.mark.parametrize("dim", [64, 128])
def test_prefill_needs_no_memory_beyond_its_result(ops, dim):
    q, k = zeros(32768, 8, dim), zeros(32768, 2, dim)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = ops.attention(q, k, k, causal=True, return_lse=True)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + lse.nbytes + 2**20


@pytest.mark.parametrize("queries", [1, 64])
def test_long_fp8_cache_keeps_its_accuracy(ops, queries):
    batch = Batch(GPU, [(queries, 131072)], (2, 1), (128, 128), torch.bfloat16, torch.float8_e4m3fn)
    batch.check(batch.packed(ops, causal=True, num_splits=1), causal=True)
    batch.v = [torch.ones_like(batch.v[0])]
    assert (batch.packed(ops, num_splits=1)[0] == 1).all()


def test_one_graph_serves_changing_lengths_without_a_sync(ops):
    batch = Batch(GPU, [(1, 700), (4, 300), (2, 90)])
    k, v, table, lengths = batch.pages(16)
    q, sums = torch.cat(batch.q), ints([0, 1, 5, 7], GPU)

    def step():
        return ops.paged_attention(q, k, v, table, lengths, cu_seqlens_q=sums, return_lse=True)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = step()
    sums.copy_(ints([0, 3, 3, 6], GPU))
    lengths.copy_(ints([650, 0, 17], GPU))
    graph.replay()
    for rows, index, keys in (slice(0, 3), 0, 650), (slice(3, 6), 2, 17):
        visible = reference.band(3, keys, right=0)
        reference.check(out[rows], lse[rows], q[rows], batch.k[index][:keys], batch.v[index][:keys], visible=visible)
    assert not out[6].any()


@pytest.mark.parametrize("queries", [1, 256])
def test_runs_on_the_current_stream(ops, queries):
    q, v = zeros(queries, 2, 128), zeros(2048, 1, 128)
    ops.attention(q, v, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        v.fill_(1)
        assert (ops.attention(q, v, v) == 1).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(ops):
    batch = Batch(torch.device("cuda", 1), [(130, 200)], dims=(128, 128))
    batch.check(batch.packed(ops))
    batch.check(batch.paged(ops))
    assert torch.cuda.current_device() == 0
