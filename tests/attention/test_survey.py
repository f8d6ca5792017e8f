"""The survey of a mask, which lets a prefill skip hidden blocks and leave whole ones unmasked."""

import functools
import importlib
import os

import pytest
import torch

from batches import Batch


@pytest.fixture
def surveys(ops, device, monkeypatch):
    """What each survey returns."""
    if device.type == "cpu" and os.environ["TRITON_INTERPRET"] == "0":
        pytest.skip("the PyTorch back end has no blocks")
    survey = importlib.import_module(f"{ops.__name__}._attention.launch.survey")
    run, found = survey.run, []
    monkeypatch.setattr(survey, "run", lambda *arguments: found.append(run(*arguments)) or found[-1])
    return found


@pytest.mark.parametrize("layout, heads, is_additive", [("packed", 1, False), ("paged", 2, True)])
def test_results_under_a_surveyed_mask(ops, device, surveys, layout, heads, is_additive):
    batch = Batch(device, [(140, 530), (0, 9), (60, 50)], (heads, 1))
    mask, each, spoiled = batch.mask_in_blocks(heads)
    if is_additive:
        bias = batch.randn(*mask.shape) * (torch.arange(530, device=device) > 300)
        mask = bias.masked_fill(~mask, -torch.inf)
        visible = each

        def each(index, queries, keys, **reach):
            return visible(index, queries, keys, **reach) | {"bias": bias[index, :, :queries, :keys].cpu()}

    result = getattr(spoiled, layout)(ops, mask=mask, causal=True, window=400, num_splits=1)
    batch.check(result, each=functools.partial(each, left=399, right=0))
    assert surveys


def test_blocks_are_sorted_into_their_kinds_and_get_their_bits(ops, device, surveys):
    core = importlib.import_module(f"{ops.__name__}._attention")
    survey = importlib.import_module(f"{ops.__name__}._attention.launch.survey")
    q, k = torch.zeros(40, 1, 16, device=device), torch.zeros(320, 1, 16, device=device)
    mask = torch.zeros(40, 320, dtype=torch.bool, device=device)
    mask[:, 64:128] = mask[:, 256:] = mask[3, 192 + 33] = True
    call = core.dense(q, k, k)
    core.set_window(call, True, None)
    core.set_mask(call, mask)
    card = importlib.import_module(f"{ops.__name__}._runtime.driver").card(q.device)
    lists, bits, _ = survey.run(call, card, survey.Grid(slots=1, group=1, rows=64, keys=64, has_bits=True))
    assert lists[0, :5].tolist() == [2, 3, 3, 4, 1]
    assert bits[0, 3].view(65, 2).nonzero().tolist() == [[3, 1], [64, 1]] and bits[0, 3, 7] == 2


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("first_column, width", [(0, 640), (3, 647)])
def test_one_entry_that_differs_makes_its_block_partial(ops, device, surveys, dtype, first_column, width):
    """Uniform blocks are found by whole words, which rows need not start at."""
    core = importlib.import_module(f"{ops.__name__}._attention")
    survey = importlib.import_module(f"{ops.__name__}._attention.launch.survey")
    q, k = torch.zeros(20, 1, 16, device=device), torch.zeros(640, 1, 16, device=device)
    visible = torch.zeros(20, width, dtype=torch.bool, device=device)
    own = visible[:, first_column : first_column + 640]
    own[:, 320:] = True
    for row, key in (0, 64), (19, 191), (19, 384 + 30), (7, 511 - 16):
        own[row, key] = ~own[row, key]
    mask = visible if dtype == torch.bool else torch.where(visible, 0.0, -torch.inf).to(dtype)
    call = core.dense(q, k, k)
    core.set_mask(call, mask[:, first_column : first_column + 640])
    card = importlib.import_module(f"{ops.__name__}._runtime.driver").card(q.device)
    lists, bits, _ = survey.run(call, card, survey.Grid(slots=1, group=1, rows=32, keys=64, has_bits=True))
    assert lists[0, :9].tolist() == [4, 7, 1, 2, 6, 7, 5, 8, 9]
    for block in 5, 8, 9:
        words = bits[0, block].view(33, 2)
        assert (words[:20] == -1).all() and (words[32] == -1).all()


def test_an_even_bias_is_not_skipped(ops, device, surveys):
    batch = Batch(device, [(140, 530)], (1, 1))
    bias = torch.zeros(1, 1, 140, 530, device=device)
    bias[..., 100:400] = 1.5
    result = batch.packed(ops, mask=bias, num_splits=1)
    batch.check(result, bias=bias[0].cpu())
    assert surveys
