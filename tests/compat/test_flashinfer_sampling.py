"""`compat.flashinfer.sampling`."""

import math

import pytest
import torch

import sampling_reference as reference
from batches import ints
from sampling_reference import randn

PROBS = [0.05, 0.4, 0.0, 0.15, 0.15, 0.25]


@pytest.fixture
def sampling(ops):
    return ops.compat.flashinfer.sampling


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


def test_thresholds_may_be_integers(sampling):
    probs = torch.tensor([PROBS] * 2)
    assert sampling.min_p_sampling_from_probs(probs, ints([1, 1], "cpu")).tolist() == [1, 1]
    kept = sampling.top_p_renorm_probs(probs, torch.tensor([0, 1]))
    torch.testing.assert_close(kept, torch.tensor([[0, 1.0, 0, 0, 0, 0], PROBS]))


def test_a_batch_invariant_token_does_not_depend_on_its_row(sampling):
    probs = torch.linspace(1, 2, 500).repeat(9, 1)
    probs[8] = 0
    seeds = torch.arange(9)
    order = torch.tensor([7, 6, 5, 4, 3, 2, 1, 0, 8])
    tokens = sampling.top_p_sampling_from_probs(probs, 0.9, seed=seeds, batch_invariant=True)
    assert len(tokens.unique()) > 5 and tokens[8] == -1
    assert torch.equal(sampling.top_p_sampling_from_probs(probs, 0.9, seed=order, batch_invariant=True), tokens[order])
    with pytest.raises(ValueError, match="seed or offset must have an entry for each row"):
        sampling.sampling_from_probs(probs, seed=3, batch_invariant=True)


def test_logprobs_at_a_temperature_for_each_output(sampling):
    logits = randn("cpu", 3, 50)
    indices = ints([2, 0, 0], "cpu")
    temperature = torch.tensor([0.5, 1.0, 2.0])
    buffers = {"out": ints([0] * 3, "cpu"), "logprob_out": torch.zeros(3), "kept_logprob_out": torch.zeros(3)}
    results = sampling.top_k_top_p_sampling_from_logits(logits, 4, 1.0, indices, temperature=temperature, **buffers)
    assert all(result is buffer for result, buffer in zip(results, buffers.values(), strict=True))
    tokens, logprobs, kept = results
    scaled = logits[indices] / temperature[:, None]
    drawn = scaled[range(3), tokens]
    torch.testing.assert_close(logprobs, drawn - scaled.logsumexp(1))
    torch.testing.assert_close(kept, drawn - scaled.topk(4).values.logsumexp(1))


def test_softmax_into_a_dtype_or_a_buffer(sampling):
    logits = randn("cpu", 2, 50).bfloat16()
    exact = logits.float().softmax(1)
    torch.testing.assert_close(sampling.softmax(logits, batch_invariant=True), exact.bfloat16())
    out = torch.empty(2, 50)
    assert sampling.softmax(logits, batch_invariant=True, out_dtype=torch.float32, out=out) is out
    torch.testing.assert_close(out, exact)


@pytest.mark.parametrize("seed", [None, 5, torch.tensor([5])], ids=str)
def test_many_draws_from_few_rows_go_in_parts_with_noise_of_their_own(ops, sampling, monkeypatch, seed):
    sampler = ops.compat.flashinfer._sampler
    run = sampler.SAMPLING
    sizes = []
    monkeypatch.setattr(sampler, "SCRATCH_BYTES", 2**23)
    monkeypatch.setattr(sampler, "SAMPLING", lambda call: (sizes.append(call.requests), run(call)))
    probs = torch.tensor([PROBS])
    top_k = torch.where(torch.arange(4000) < 3000, 6, 1)
    tokens, valid = sampling.top_k_sampling_from_probs(probs, top_k, top_k * 0, seed=seed, return_valid=True)
    assert sizes == [1008, 1008, 1008, 976] and valid.all()
    assert reference.fits(tokens[:3000], probs[0]) and (tokens[3000:] == 1).all()
    assert (tokens[:1008] == tokens[1008:2016]).float().mean() < 0.4


@pytest.mark.gpu
def test_a_million_draws_from_one_row_take_little_memory(sampling):
    probs = torch.zeros(1, 128_256, device="cuda")
    probs[0, :6] = torch.tensor(PROBS)
    indices = torch.zeros(10**6, dtype=torch.int32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tokens = sampling.sampling_from_probs(probs, indices)
    assert torch.cuda.max_memory_allocated() - before < 2**29
    assert reference.fits(tokens, torch.tensor(PROBS))


@pytest.mark.parametrize(("vocab", "is_lowered"), [(65536, True), (65535, False)])
def test_top_k_max_lowers_a_tensor_where_the_original_does(ops, vocab, is_lowered):
    flashinfer = ops.compat.flashinfer
    logits = torch.zeros(3, vocab)
    logits[:, 7] = 0.1
    top_k = torch.tensor([vocab, -1, 50])
    options = {"top_p": 1.0, "top_k_max": 1, "seed": 0}
    from_logits = flashinfer.top_k_top_p_sampling_from_logits(logits, top_k, **options)
    from_probs = flashinfer.top_k_top_p_sampling_from_probs(logits.exp(), top_k, **options)
    assert (torch.cat([from_logits, from_probs]) == 7).tolist() == [is_lowered] * 6
