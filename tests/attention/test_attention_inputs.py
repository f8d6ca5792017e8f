"""Ordinary input works, and wrong input gets an error that names its cause."""

import numpy as np
import pytest
import torch

import reference
from batches import Batch, ints, poison


def test_views_and_slices(ops, device):
    batch = Batch(device, [])
    q = batch.randn(4, 5, 64).half().transpose(0, 1)[..., ::2]
    k = batch.randn(41, 1, 35).half()[1:, :, 3:].expand(-1, 2, -1)
    v = batch.randn(32, 2, 40).half().permute(2, 1, 0)
    out = poison((32, 4, 5), torch.float16, device).permute(2, 1, 0)
    assert ops.attention(q, k, v, out=out) is out
    reference.check(out, None, q, k, v)


@pytest.mark.parametrize("start", [0, 1, 600], ids=["queries", "shifted queries", "values"])
def test_output_may_overlap_an_input(ops, device, start):
    memory = Batch(device, []).randn(900, 1, 16).half()
    inputs = memory.clone().chunk(3)
    reference.check(ops.attention(*memory.chunk(3), out=memory[start : start + 300]), None, *inputs)


def test_keys_that_are_a_narrower_view_of_the_values(ops, device):
    batch = Batch(device, [(3, 9)], dims=(56, 64))
    batch.k = [batch.v[0][..., :56]]
    batch.check(ops.attention(*batch.q, *batch.k, *batch.v, return_lse=True))


def test_int64_columns_strided_tables_and_numpy_scalars(ops, device):
    batch = Batch(device, [(1, 20), (1, 45)])
    k, v, table, lengths = batch.pages(16)
    table, lengths = table.long().T.contiguous().T, lengths.long()[:, None].repeat(1, 3)[:, 1:2]
    options = {"window": np.int64(30), "scale": np.float32(0.25), "num_splits": np.int32(2)}
    batch.check(
        ops.paged_attention(torch.cat(batch.q), k, v, table, lengths, return_lse=True, **options), window=30, scale=0.25
    )


def test_defaults_and_autocast_do_not_leak_in(ops, device):
    batch = Batch(device, [(3, 300)], dtype=torch.float32)
    k, v, table, lengths = batch.pages(16)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
            result = ops.paged_attention(batch.q[0][None], k, v, table, lengths, return_lse=True)
    finally:
        torch.set_default_dtype(torch.float32)
    batch.check([x[0] for x in result], causal=True)


@pytest.mark.parametrize("sequences, queries, keys", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_inputs(ops, device, sequences, queries, keys):
    q, k = (torch.ones(sequences, n, 2, 16, dtype=torch.float16, device=device) for n in (queries, keys))
    out, lse = ops.attention(q, k, k, return_lse=True)
    assert torch.equal(out, q * 0) and torch.equal(lse, torch.full(q.shape[:3], -torch.inf, device=device))


def test_packed_batch_of_no_sequences(ops, device):
    q, sums = torch.ones(3, 2, 16, device=device), ints([0], device)
    out, lse = ops.attention(q, q, q, cu_seqlens_q=sums, cu_seqlens_k=sums, out=q.clone(), return_lse=True)
    assert not out.any() and (lse == -torch.inf).all()


def shaped(*shape, dtype=torch.float32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
        ({"q": shaped(2, 3, 4, 8, dtype=torch.float64)}, TypeError, "q must have dtype .* got torch.float64"),
        ({"q": shaped(4, 8)}, ValueError, r"q must have 3 or 4 dimensions, got shape \[4, 8\]"),
        ({"q": shaped(2, 4, 3, 8)}, ValueError, "q's 3 heads must be a positive multiple of k's 2"),
        ({"q": shaped(3, 3, 4, 8)}, ValueError, "q holds 3 sequences"),
        ({"q": shaped(2, 3, 4, 16)}, ValueError, "k must have q's head dim, 16"),
        ({"k": shaped(2, 5, 2, 8, dtype=torch.float16)}, TypeError, "k must have dtype torch.float32"),
        ({"k": shaped(2, 5, 2, 8, device="meta")}, ValueError, "k must be on cpu"),
        ({"v": shaped(2, 6, 2, 8)}, ValueError, "k and v may differ only in head dim"),
        ({"v": shaped(2, 5, 2, 577)}, ValueError, "v's head dim must be between 1 and 576, got 577"),
        ({"cu_seqlens_q": shaped(3, dtype=torch.int32)}, ValueError, "with cu_seqlens_q, q must be"),
        ({"kv_lens": shaped(3, dtype=torch.int32)}, ValueError, "kv_lens must have 2 entries"),
        ({"kv_starts": shaped(2)}, TypeError, "kv_starts must have dtype torch.int32 or torch.int64"),
        ({"window": 0}, ValueError, "window must be at least 1, got 0"),
        ({"window": (3, 0)}, TypeError, "window must be an integer, got tuple"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"softcap": -1}, ValueError, "softcap must be positive"),
        ({"sinks": shaped(2)}, ValueError, "sinks must have 4 entries"),
        ({"alibi_slopes": shaped(3, 4)}, ValueError, r"alibi_slopes must have shape \[4\] or \[2, 4\]"),
        ({"mask": shaped(5, 3)}, ValueError, "mask must broadcast .* with 3 queries"),
        ({"mask": shaped(3, 5, dtype=torch.int64)}, TypeError, "mask must have dtype torch.bool"),
        ({"softcap": 3e38}, ValueError, "soft cap must be between"),
        ({"tree_mask": shaped(2, 3, dtype=torch.int64), "window": 1}, ValueError, "tree_mask needs causal=True"),
        ({"k_scale": shaped(4)}, ValueError, "k_scale must have 1 or 2 entries"),
        ({"num_splits": 1000}, ValueError, "num_splits must be at most 256"),
        ({"out": shaped(2, 3, 4, 9)}, ValueError, r"out must have shape \[2, 3, 4, 8\]"),
        ({"out": shaped(1, 3, 4, 8).expand(2, -1, -1, -1)}, ValueError, "out is written to"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be"),
        ({"scale": 1e39}, ValueError, "the scale must lie between"),
        ({name: shaped(2, 1, 2, 8).expand(2, 2**30, 2, 8) for name in "kv"}, ValueError, "can address fewer than"),
    ],
)
def test_wrong_input(ops, change, error, message):
    with pytest.raises(error, match=message):
        ops.attention(**{"q": shaped(2, 3, 4, 8), "k": shaped(2, 5, 2, 8), "v": shaped(2, 5, 2, 8)} | change)
