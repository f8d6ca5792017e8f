"""Known faults of attention kernels, on inputs whose answer is plain arithmetic: q = 0 averages the values."""

import math

import pytest
import torch

from batches import Batch, filled, ints, poison


def cache(values, device, page_size=16):
    """Keys of 0 and the given values, in order, in pages 1 on. Page 0 and every None are NaN."""
    padded = [None] * page_size + values + [None] * (-len(values) % page_size)
    v = filled([math.nan if value is None else value for value in padded], device).view(-1, page_size, 1, 16)
    return v * 0, v, torch.arange(1, len(v), dtype=torch.int32, device=device)[None]


def zeros(device, *shape):
    return torch.zeros(*shape, 1, 16, dtype=torch.float16, device=device)


def test_slots_past_the_length_and_unused_pages_do_not_matter(ops, device):
    k, v, table = cache([1, 2, 3], device)
    table = torch.nn.functional.pad(table, (0, 5))
    out = ops.paged_attention(zeros(device, 1), k, v, table, ints([3], device))
    assert (out == 2).all()


def test_expired_slots_and_pages_do_not_matter(ops, device):
    k, v, table = cache([None] * 92 + [1] * 8, device)
    table[0, :5] = -1
    assert (ops.paged_attention(zeros(device, 1), k, v, table, ints([100], device), window=8) == 1).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_masked_slots_do_not_matter(ops, device, dtype):
    v = filled([1, math.nan, 3, math.inf], device)
    values = [1, 0, 1, 0] if dtype == torch.bool else [0, -math.inf, 0, torch.finfo(dtype).min]
    mask = torch.tensor([values], dtype=dtype, device=device)
    assert (ops.attention(zeros(device, 2), v * 0, v, mask=mask) == 2).all()


def test_nan_in_a_visible_key_is_not_hidden(ops, device):
    v = filled([1, 2], device)
    for options in {}, {"softcap": 5.0}, {"num_splits": 2}:
        out, lse = ops.attention(zeros(device, 1), filled([0, math.nan], device), v, return_lse=True, **options)
        assert out.isnan().all() and lse.isnan().all()


def test_softcap_bounds_an_infinite_logit(ops, device):
    k, v = filled([math.inf, 0], device), filled([1, 0], device)
    out = ops.attention(filled([1], device), k, v, softcap=math.log(3))
    assert (out == 0.75).all()


def test_empty_sequence_gives_zero_and_minus_infinity(ops, device):
    k, v, table = cache([1, 2, 3], device)
    out = poison((2, 1, 16), torch.float16, device)
    _, lse = ops.paged_attention(
        zeros(device, 2), k, v, table.repeat(2, 1), ints([3, 0], device), out=out, return_lse=True
    )
    assert out[:, 0, 0].tolist() == [2, 0] and lse[1] == -math.inf


def test_causal_rows_before_the_first_key(ops, device):
    v = filled([1, 3], device)
    out, lse = ops.attention(zeros(device, 4), v * 0, v, causal=True, return_lse=True)
    assert out[:, 0, 0].tolist() == [0, 0, 1, 2]
    assert lse[:, 0].tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)])


@pytest.mark.parametrize("queries", [1, 10])
def test_window_counts_the_querys_own_key(ops, device, queries):
    v = filled(list(range(10)), device)
    assert (ops.attention(zeros(device, queries), v * 0, v, causal=True, window=4)[-1] == 7.5).all()


@pytest.mark.parametrize("splits", [1, 2, 3])
def test_sink_counts_once(ops, device, splits):
    v = filled([1] * 48, device)
    sinks = torch.tensor([math.log(16)], device=device)
    assert (ops.attention(zeros(device, 1), v * 0, v, sinks=sinks, num_splits=splits) == 0.75).all()


def test_causal_aligns_to_the_length_of_a_static_cache(ops, device):
    v = filled([1, 2, 3] + [math.nan] * 5, device)[None]
    out = ops.attention(zeros(device, 1, 3), v * 0, v, causal=True, kv_lens=ints([3], device))
    assert out[0, :, 0, 0].tolist() == [1, 1.5, 2]


def test_bad_lengths_and_pages_stay_inside_the_pool(ops, device):
    pool = poison((5, 4, 1, 16), torch.float16, device)
    pool[2] = 1
    table = ints([[0, 1], [0, -1], [0, 2**32], [0, 0], [0, 0]], device, torch.int64)
    lengths = ints([8, 8, 8, 2**32 + 1, -5], device, torch.int64)
    out = ops.paged_attention(zeros(device, 5), pool[2:3], pool[2:3], table, lengths)
    assert out[:, 0, 0].tolist() == [0.5, 0.5, 0.5, 1, 0]


def test_bad_running_sums_stay_inside_the_tensors(ops, device):
    v, out = poison((12, 1, 16), torch.float16, device), zeros(device, 12) + 7
    v[4:8] = 1
    sums = ints([-3, 2, 99], device)
    ops.attention(zeros(device, 4), v[4:8], v[4:8], cu_seqlens_q=sums, cu_seqlens_k=sums, out=out[4:8])
    assert out[:, 0, 0].tolist() == [7] * 4 + [1] * 4 + [7] * 4


@pytest.mark.parametrize(
    "change, message",
    [
        ({"kv_lens": [20, 70]}, r"kv_lens\[1\] must be between 0 and 48, got 70"),
        ({"page_table": [[1, 2, 0], [99, 0, 0]]}, r"page_table\[1, 0\] must be between 0 and 5, got 99"),
        ({"cu_seqlens_q": [0, 3, 2]}, "cu_seqlens_q must not decrease"),
        ({"cu_seqlens_q": [0, 1, 9]}, r"cu_seqlens_q\[2\] must be between 0 and 3, got 9"),
    ],
)
def test_debug_mode_names_bad_values(ops, device, monkeypatch, change, message):
    monkeypatch.setenv("INFER_OPS_DEBUG", "1")
    batch = Batch(device, [(1, 20), (2, 5)])
    k, v, table, lengths = batch.pages(16)
    table[:, 2] = -1  # never read
    good = {"page_table": table, "kv_lens": lengths, "cu_seqlens_q": ints([0, 1, 3], device)}
    ops.paged_attention(torch.cat(batch.q), k, v, **good)
    with pytest.raises(ValueError, match=message):
        ops.paged_attention(torch.cat(batch.q), k, v, **good | {name: ints(x, device) for name, x in change.items()})
