"""Latent KV (MLA), which on Hopper has a kernel of its own."""

import importlib

import pytest
import torch

from batches import Batch, ints, poison, running_sum

GPU = torch.device("cuda")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def not_the_portable_kernel(ops, monkeypatch):
    if torch.cuda.get_device_capability() == (9, 0):
        launch = importlib.import_module(f"{ops.__name__}._attention.launch.portable")
        monkeypatch.setattr(launch, "_launch", lambda *_: pytest.fail("the portable kernel was chosen"))


def latent(lengths, heads, dtype=torch.bfloat16):
    batch = Batch(GPU, lengths, (heads, 1), (576, 512), dtype)
    batch.v = [k[..., :512] for k in batch.k]
    return batch


@pytest.mark.parametrize("splits", [None, 1, 3])
@pytest.mark.parametrize("causal, window", [(True, None), (True, 100), (False, None), (False, 7)])
def test_ragged_pages(ops, splits, causal, window):
    batch = latent([(13, 2061), (0, 5), (4, 0), (5, 3), (1, 63), (4, 64), (5, 65), (70, 129)], 16)
    k, _, table, lengths = batch.pages(16)
    options = {"causal": causal, "window": window}
    batch.check(
        batch._packed_call(ops.paged_attention, k, k[..., :512], table, lengths, num_splits=splits, **options),
        **options,
    )


@pytest.mark.parametrize("heads, dtype", [(80, torch.bfloat16), (16, torch.float16)], ids=str)
def test_one_long_decode_among_short_ones(ops, heads, dtype, monkeypatch):
    splits, plans = importlib.import_module(f"{ops.__name__}._attention.launch.splits"), []
    finish = splits.finish
    monkeypatch.setattr(splits, "finish", lambda *call: (plans.append(call[1].plan), finish(*call)))
    batch = latent([(1, 20000)] + [(1, 17 * index) for index in range(20)], heads, dtype)
    k, _, table, lengths = batch.pages(1)
    batch.check(ops.paged_attention(torch.cat(batch.q), k, k[..., :512], table, lengths, return_lse=True), causal=True)
    counts = {sequence: count for queries, sequence, *_, count in plans[0].tolist() if queries}
    assert counts[0] > 8 * counts[20]


def test_batched_keys(ops):
    batch = latent([(7, 700)] * 3, 16)
    k = torch.stack(batch.k)
    result = ops.attention(torch.stack(batch.q), k, k[..., :512], causal=True, return_lse=True)
    batch.check([x.flatten(0, 1) for x in result], causal=True)


def test_extend_leaves_other_rows_alone(ops):
    batch = latent([(13, 2061), (9, 9), (5, 70)], 16)
    cached = [m - n for n, m in zip(batch.q_lens, batch.kv_lens, strict=True)]
    pool = torch.cat([k[:count] for k, count in zip(batch.k, cached, strict=True)])
    spare = poison((2, 16, 576), torch.bfloat16, GPU)
    q = torch.cat([spare, *batch.q, spare])
    k = torch.cat([spare[:, :1], *(k[count:] for k, count in zip(batch.k, cached, strict=True)), spare[:, :1]])
    out, slots = torch.ones_like(q[..., :512]), ints(range(len(pool)), GPU)
    sums = running_sum(batch.q_lens, GPU, 2), running_sum(cached, GPU)
    ops.extend_attention_fwd(q, k, k[..., :512], out, pool, pool[..., :512], *sums, slots, None, True, None, 13)
    assert out[:2].eq(1).all() and out[-2:].eq(1).all()
    whole, sums = torch.cat(batch.k), running_sum(batch.kv_lens, GPU)
    _, lse = batch._packed_call(ops.attention, whole, whole[..., :512], cu_seqlens_k=sums, causal=True)
    batch.check((out[2:-2], lse), causal=True)


def test_values_whose_single_head_has_another_stride(ops):
    batch = latent([(1, 99)], 16)
    k = batch.k[0][:, None]
    flat = k.flatten(0, 1), k[..., :512].flatten(0, 1)
    assert flat[0].stride() != flat[1].stride()
    batch.check(ops.attention(batch.q[0], *flat, return_lse=True))
