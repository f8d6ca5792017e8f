"""`sample`: greedy rows, details, seeds and bad input. `test_distributions.py` has the statistics."""

import importlib
import math

import numpy as np
import pytest
import torch

import sampling_reference as reference
from sampling_reference import randn
from test_filter_logits import MIXED

INF = math.inf


@pytest.mark.kernels_ci
def test_greedy_takes_the_first_of_the_largest(ops, device):
    logits = randn(device, 4, 3000).round().clamp_max(7).bfloat16()
    tokens = ops.sample(logits, temperature=0)
    assert tokens.dtype == torch.int64
    assert tokens.tolist() == [row.index(max(row)) for row in logits.tolist()]


@pytest.mark.kernels_ci
def test_mixed_rows_draw_from_their_kept_sets(ops, device):
    logits = randn(device, 7, 5003, spread=1.0)
    options = {name: torch.tensor(values, device=device) for name, values in MIXED.items()}
    for row, token in enumerate(ops.sample(logits, **options).tolist()):
        assert reference.kept(logits[row], **{name: values[row] for name, values in MIXED.items()})[token]


def test_greedy_beside_a_tiny_temperature(ops, device):
    logits = torch.tensor([[2, 11, -INF]] * 3, dtype=torch.float16, device=device)
    details = ops.sample(logits, torch.tensor([0, 1e-5, 1e-44], device=device), return_details=True)
    assert details.tokens.tolist() == [1, 1, 1]
    assert details.logprobs.tolist() == pytest.approx(
        [-math.log1p(math.exp(-9)) * greedy for greedy in (1, 0, 1)], abs=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"top_p": 0.9}], ids=str)
def test_rows_with_one_possible_token_or_none(ops, device, options):
    logits = torch.full((4, 10000), -INF, device=device)
    logits[0, 5000] = -7
    logits[1] = math.nan
    logits[3] = math.nan
    logits[3, 9999] = 1
    details = ops.sample(logits, **options, return_details=True, top_n=2)
    assert details.tokens.tolist() == [5000, 0, 0, 9999] == ops.sample(logits, **options).tolist()
    assert details.valid.tolist() == [True, False, False, True]
    assert details.logprobs.tolist() == [0, -INF, -INF, 0]
    assert details.top_tokens.tolist() == [[5000, 0], [0, 0], [0, 0], [9999, 0]]
    assert details.top_logprobs.tolist() == [[0, -INF], [-INF, -INF], [-INF, -INF], [0, -INF]]


def test_logprobs_follow_penalties_mask_and_temperature_but_not_the_filters(ops, device):
    logits = randn(device, 2, 1000).round()
    logits[:, 130:136] = 20
    allowed = torch.arange(1000) != 131
    options = {"output_tokens": torch.tensor([[133]] * 2, device=device), "presence_penalty": 1.0, "seed": 5}
    options |= {"allowed_tokens": reference.pack(allowed[None]).to(device)}
    details = ops.sample(logits, 4.0, 20, **options, return_details=True, top_n=12)
    assert torch.equal(details.tokens, ops.sample(logits, 4.0, 20, **options))
    logits[:, 133] = 19
    logits[:, 131] = -INF
    ranked, order = (logits / 4).log_softmax(1).sort(descending=True, stable=True)
    assert torch.equal(details.top_tokens, order[:, :12])
    torch.testing.assert_close(details.top_logprobs, ranked[:, :12])
    torch.testing.assert_close(details.logprobs, (logits / 4).log_softmax(1).gather(1, details.tokens[:, None])[:, 0])


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 500}], ids=str)
def test_seeded_rows_do_not_depend_on_their_batch(ops, device, options):
    logits = randn(device, 1, 1001, spread=0.1).repeat(6, 1)
    seeds = torch.tensor([1, 2, 1, 2, 1, 2**32 + 1], device=device)
    offsets = torch.tensor([0, 0, 0, 0, 2**32, 0], device=device)
    tokens = ops.sample(logits, **options, seed=seeds, offset=offsets).tolist()
    assert tokens[:2] == tokens[2:4] and len(set(tokens)) == 4
    assert ops.sample(logits, **options, seed=seeds.flip(0), offset=offsets.flip(0)).tolist() == tokens[::-1]
    assert ops.sample(logits[3:4], **options, seed=2).item() == tokens[1]
    assert ops.sample(logits[:1], **options, seed=np.int64(1), offset=2**32).item() == tokens[4]


def test_unseeded_rows_follow_torchs_generator(ops, device):
    logits = torch.zeros(4, 1000, device=device)
    torch.manual_seed(3)
    first = ops.sample(logits)
    second = ops.sample(logits)
    torch.manual_seed(3)
    assert torch.equal(ops.sample(logits), first) and not torch.equal(first, second) and len(first.unique()) == 4
    assert torch.equal(ops.sample(logits, generator=torch.Generator(device).manual_seed(3)), first)


def test_philox_matches_its_published_vectors_and_no_word_gives_an_endpoint(ops):
    noise = importlib.import_module(f"{ops.__name__}._sampling.eager.noise")
    words = torch.tensor([0, 2**32 - 1])
    assert noise.philox((words,) * 4, torch.tensor([0, -1])).tolist() == [0x6627E8D5, 0x408F276D]
    low, high = noise.from_word(words).tolist()
    assert 0 < low < 1e-9 and 1 - 1e-7 < high < 1


def test_empty_batch_default_dtype_and_gradients(ops, device):
    assert ops.sample(torch.zeros(0, 9, device=device), top_k=2).shape == (0,)
    logits = torch.tensor([[0.0, 50, 1]], device=device, requires_grad=True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            details = ops.sample(logits, top_p=0.9, return_details=True, top_n=2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert details.top_logprobs.tolist() == [[0, -49]] and details.tokens.tolist() == [1]


def test_bad_values_on_the_device_are_safe_and_debug_mode_names_them(ops, device, monkeypatch):
    logits = torch.tensor([[0.0, 50, 1]] * 2, device=device)
    history = torch.tensor([[3, -9], [2**33 + 1, 0]], device=device)
    for options, message in [
        ({"temperature": torch.tensor([-1, math.nan], device=device)}, r"temperature\[0\] must lie between 0 and inf"),
        ({"top_p": torch.tensor([-1, math.nan], device=device)}, r"top_p\[0\] must lie between 0 and 1, got -1"),
        ({"min_p": torch.tensor([0, 7.0], device=device)}, r"min_p\[1\] must lie between 0 and 1, got 7"),
        ({"output_tokens": history, "presence_penalty": 99.0}, r"output_tokens\[0\] must be between -1 and 2, got 3"),
    ]:
        monkeypatch.setenv("INFER_OPS_DEBUG", "0")
        assert ops.sample(logits, **options).tolist() == [1, 1]
        monkeypatch.setenv("INFER_OPS_DEBUG", "1")
        with pytest.raises(ValueError, match=message):
            ops.sample(logits, **options)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"logits": torch.zeros(2, 3, 40)}, ValueError, "logits must have 2 dimensions"),
        ({"logits": torch.zeros(2, 40).long()}, TypeError, "logits must have dtype"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "vocabulary of 1 to 4194304"),
        ({"temperature": -0.5}, ValueError, "temperature must be at least 0, got -0.5"),
        ({"temperature": [1.0, 1.0]}, TypeError, "temperature must be a number, got list"),
        ({"top_k": 0.9}, TypeError, "top_k must be an integer"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must have dtype torch.int32 or torch.int64"),
        ({"top_p": 50}, ValueError, "top_p must be from 0 to 1, got 50"),
        ({"top_p": torch.ones(3)}, ValueError, "top_p must have 2 entries"),
        ({"min_p": torch.ones(2, device="meta")}, ValueError, "min_p must be on cpu"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be positive"),
        ({"repetition_penalty": 1.2}, ValueError, "pass prompt_tokens or output_tokens"),
        ({"presence_penalty": 1, "prompt_tokens": torch.zeros(2, 1).long()}, ValueError, "pass output_tokens"),
        ({"output_tokens": torch.zeros(3, 1).long()}, ValueError, "output_tokens must have 2 rows"),
        ({"allowed_tokens": torch.zeros(2, 40).bool()}, TypeError, "allowed_tokens must have dtype torch.int32"),
        ({"allowed_tokens": torch.zeros(2, 1).int()}, ValueError, r"allowed_tokens must have shape \[2, 2\]"),
        ({"seed": 1, "generator": torch.Generator()}, ValueError, "seed or generator, not both"),
        ({"generator": 5}, TypeError, "generator must be a torch.Generator, got int"),
        ({"offset": -1}, ValueError, "offset must be at least 0"),
        ({"top_n": 3}, ValueError, "top_n needs return_details=True"),
        ({"top_n": 41, "return_details": True}, ValueError, "top_n must be at most 40"),
    ],
)
def test_wrong_input(ops, change, error, message):
    with pytest.raises(error, match=message):
        ops.sample(**{"logits": torch.zeros(2, 40)} | change)
