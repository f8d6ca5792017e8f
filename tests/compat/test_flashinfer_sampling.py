"""`compat.flashinfer.sampling`."""

import inspect
import math

import pytest
import torch

import sampling_reference as reference
from batches import ints
from sampling_reference import randn

TAIL = "deterministic generator check_nan seed offset"
SIGNATURES = {
    "softmax": "logits temperature enable_pdl",
    "sampling_from_logits": f"logits indices {TAIL}",
    "sampling_from_probs": f"probs indices {TAIL} return_valid",
    "top_k_sampling_from_probs": f"probs top_k indices {TAIL} return_valid",
    "top_p_sampling_from_probs": f"probs top_p indices {TAIL} return_valid",
    "min_p_sampling_from_probs": f"probs min_p indices {TAIL} return_valid",
    "top_k_top_p_sampling_from_logits": f"logits top_k top_p indices filter_apply_order {TAIL}",
    "top_k_top_p_sampling_from_probs": f"probs top_k top_p indices filter_apply_order {TAIL} return_valid",
    "top_k_renorm_probs": "probs top_k",
    "top_p_renorm_probs": "probs top_p is_deterministic",
    "top_k_mask_logits": "logits top_k",
    "chain_speculative_sampling": "draft_probs draft_token_ids target_probs maybe_output_accepted_token_num "
    "maybe_output_emitted_draft_token_num deterministic generator seed offset",
}
PROBS = [0.05, 0.4, 0.0, 0.15, 0.15, 0.25]


@pytest.fixture
def sampling(ops):
    return ops.compat.flashinfer.sampling


def test_signatures(sampling):
    assert {
        name: " ".join(inspect.signature(getattr(sampling, name)).parameters) for name in sampling.__all__
    } == SIGNATURES


def test_softmax_mask_and_renormalisation(sampling, device):
    logits = randn(device, 2, 700)
    temperature = torch.tensor([0.5, 2.0], device=device)
    probs = sampling.softmax(logits, temperature)
    torch.testing.assert_close(probs, (logits / temperature[:, None]).softmax(1))
    top = logits >= logits.topk(9).values[:, -1:]
    assert torch.equal(sampling.top_k_mask_logits(logits, 9), logits.masked_fill(~top, -math.inf))
    torch.testing.assert_close(sampling.top_k_renorm_probs(probs, 9), probs * top / (probs * top).sum(1, keepdim=True))
    nucleus = torch.stack([reference.probabilities(row.log(), top_p=0.8) for row in probs])
    torch.testing.assert_close(sampling.top_p_renorm_probs(probs, 0.8), nucleus.to(probs))


def test_top_p_keeps_ties(sampling, device):
    kept = sampling.top_p_renorm_probs(torch.tensor([PROBS], device=device), 0.7)
    assert (kept[0] > 0).nonzero()[:, 0].tolist() == [1, 3, 4, 5]


@pytest.mark.parametrize(
    "name, arguments, options, kept",
    [
        ("sampling_from_logits", (), {}, [0, 1, 3, 4, 5]),
        ("sampling_from_probs", (), {}, [0, 1, 3, 4, 5]),
        ("top_k_sampling_from_probs", (2,), {}, [1, 5]),
        ("top_p_sampling_from_probs", (0.7,), {}, [1, 3, 4, 5]),
        ("min_p_sampling_from_probs", (0.5,), {}, [1, 5]),
        ("top_k_top_p_sampling_from_logits", (2, 0.6), {}, [1]),
        ("top_k_top_p_sampling_from_probs", (2, 0.6), {"filter_apply_order": "joint"}, [1, 5]),
    ],
)
def test_draws_of_one_seed_are_independent_across_rows(sampling, device, request, name, arguments, options, kept):
    count = 10 if request.node.callspec.params["device"] == "interpreter" else 4000
    probs = torch.tensor([PROBS], device=device)
    rows = (probs.log() if name.endswith("logits") else probs).expand(count, -1)
    tokens = getattr(sampling, name)(rows, *arguments, **options, seed=3, offset=8)
    expected = torch.tensor([PROBS[token] * (token in kept) for token in range(6)])
    assert tokens.dtype == torch.int32 and reference.fits(tokens, expected / expected.sum())
    assert len(tokens.unique()) >= min(2, len(kept))


def test_indices_with_thresholds_for_inputs_or_outputs(sampling, device):
    probs = torch.tensor([[0, 0.6, 0.4], [0, 0, 0], [0.6, 0, 0.4]], device=device)
    indices = ints([2, 2, 1, 0, 0], device, torch.int64)
    for top_p in [0.1, 1, 0.1], [0.1, 0.1, 1, 0.1, 0.1]:
        tokens, valid = sampling.top_p_sampling_from_probs(
            probs, torch.tensor(top_p, device=device), indices, return_valid=True
        )
        assert tokens.tolist() == [0, 0, 0, 1, 1] and tokens.dtype == torch.int64
        assert valid.tolist() == [True, True, False, True, True]


def test_chain_counts_and_adds_to_its_counters(sampling, device):
    one_hot = torch.eye(4, device=device)
    drafts = ints([[1, 2, 3], [1, 2, 3]], device)
    target = one_hot[ints([[1, 2, 3, 0], [1, 0, 3, 0]], device)]
    counters = ints([10, 10], device), ints([20, 20], device)
    tokens, accepted, emitted = sampling.chain_speculative_sampling(one_hot[drafts], drafts, target, *counters)
    assert tokens.tolist() == [[1, 2, 3, 0], [1, 0, -1, -1]] and tokens.dtype == torch.int32
    assert accepted is counters[0] and accepted.tolist() == [13, 12] and emitted.tolist() == [23, 21]


def test_chain_accepts_a_draft_of_probability_zero(sampling, device):
    target = torch.eye(3, device=device)[None, 1:]
    assert sampling.chain_speculative_sampling(target[:, 1:], ints([[1]], device), target)[0].tolist() == [[1, 2]]


def test_subnormal_probabilities_keep_their_proportions(sampling, device):
    shares = torch.tensor([[0.5, 0.3, 0.2]])
    torch.testing.assert_close(sampling.top_p_renorm_probs((shares * 1e-38).to(device), 1.0).cpu(), shares)


def test_chain_is_lossless_with_one_seed_for_everything(sampling):
    p, q = (torch.tensor(row).expand(8000, 2, 3) for row in ([0.1, 0.6, 0.3], [0.6, 0.38, 0.02]))
    noise = {"seed": torch.tensor([5], dtype=torch.uint64), "offset": torch.tensor([0])}
    drafts = sampling.sampling_from_probs(q[:, 0], **noise)[:, None]
    assert reference.fits(sampling.chain_speculative_sampling(q[:, :1], drafts, p, **noise)[0][:, 0], p[0, 0])


def test_wrong_input(sampling):
    with pytest.raises(ValueError, match="probs contains NaN"):
        sampling.sampling_from_probs(torch.full((1, 3), math.nan), check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order must be"):
        sampling.top_k_top_p_sampling_from_logits(torch.zeros(1, 3), 1, 0.5, filter_apply_order="top_p_first")
