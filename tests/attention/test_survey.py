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
