"""Ragged batches whose splits are planned on the device."""

import importlib

import pytest
import torch

from batches import Batch, ints, poison, running_sum


@pytest.fixture
def plans(ops, device, monkeypatch):
    """Plans at small sizes, and yields each plan's splits by sequence."""
    splits, tuning = (
        importlib.import_module(f"{ops.__name__}.{name}")
        for name in ("_attention.launch.splits", "_attention.launch.tuning")
    )
    if not importlib.import_module(f"{ops.__name__}._runtime.dispatch").uses_triton(torch.empty(0, device=device)):
        pytest.skip("the PyTorch back end has no splits")
    monkeypatch.setattr(splits, "MAX_UNPLANNED_KEYS", 0)
    monkeypatch.setattr(tuning, "resident_programs", lambda *_, **__: 12)
    seen, finish = [], splits.finish

    def record(call, parts, dependent):
        seen.append({sequence: count for queries, sequence, *_, count in parts.plan.tolist() if queries})
        finish(call, parts, dependent)

    monkeypatch.setattr(splits, "finish", record)
    return seen


def test_splits_follow_the_lengths(ops, device, plans):
    batch = Batch(device, [(1, 30), (1, 1000), (1, 0), (1, 400), (1, 70)])
    sinks = batch.randn(4)
    result = ops.paged_attention(torch.cat(batch.q), *batch.pages(16), sinks=sinks, return_lse=True)
    batch.check(result, True, sinks=sinks)
    assert plans == [{0: 1, 1: 4, 2: 1, 3: 2, 4: 1}]


@pytest.mark.parametrize("lengths, counts", [([520, 520, 160], [2, 2, 1]), ([380, 380, 320, 120], [2, 2, 2, 1])])
def test_splits_are_rounded_down_to_fit_the_card_unless_they_get_long(ops, device, plans, lengths, counts):
    batch = Batch(device, [(1, length) for length in lengths])
    batch.check(ops.paged_attention(torch.cat(batch.q), *batch.pages(16), return_lse=True), True)
    assert plans == [dict(enumerate(counts))]


@pytest.mark.parametrize("window", [None, 300])
def test_several_tiles_of_a_sequence(ops, device, plans, window):
    batch = Batch(device, [(1, 30), (11, 700), (0, 90), (2, 0), (3, 70)], (6, 2), (32, 160))
    batch.check(batch.packed(ops, causal=True, window=window), True, window)
    assert plans[0][1] > 1 and 2 not in plans[0]


def test_rows_outside_the_sequences_are_cleared(ops, device, plans):
    batch, frame = Batch(device, [(2, 600), (1, 20)]), poison((20, 4, 32), torch.float16, device)
    frame[3:6] = torch.cat(batch.q)
    sums = running_sum(batch.q_lens, device, 3)
    out, lse = ops.paged_attention(frame, *batch.pages(16), cu_seqlens_q=sums, out=frame.clone(), return_lse=True)
    batch.check((out[3:6], lse[3:6]), True)
    for rows in slice(3), slice(6, None):
        assert not out[rows].any() and lse[rows].isneginf().all()


def test_sums_that_run_backwards_stay_inside_the_tensors(ops, device, plans):
    batch, frame = Batch(device, [(8, 600)] * 5), poison((60, 4, 32), torch.float16, device)
    sums = ints([0, 40, 0, 40, 0, 99], device)
    ops.paged_attention(torch.cat(batch.q), *batch.pages(16), cu_seqlens_q=sums, out=frame[10:50])
    assert plans and frame[:10].isnan().all() and frame[50:].isnan().all()
