"""Seeded chi-square tests. The interpreter is too slow for them, so it must give the PyTorch back end's very tokens."""

import importlib
import math

import pytest
import torch

import sampling_reference as reference
from batches import tree_words
from sampling_reference import randn
from test_filter_logits import hard_rows

VOCAB = 260  # two whole groups and a part
FILTERS = [
    {"temperature": 0.7},
    {"top_k": 20},
    {"top_p": 0.6},
    {"top_p": 0.3},
    {"min_p": 0.03},
    {"temperature": 1.5, "top_k": 90, "top_p": 0.9, "min_p": 0.05},
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def seeds(request):
    return torch.arange(8000 if request.param == "cpu" else 200_000, device=request.param)


def models(seeds):
    """Three target rows, and two of a drafter that is off by enough to be rejected often."""
    target = randn(seeds.device, 3, VOCAB, spread=1.5)
    draft = target[:2] + randn(seeds.device, 2, VOCAB, spread=0.7, seed=1)
    return target.expand(len(seeds), -1, -1), draft.expand(len(seeds), -1, -1)


def assert_lossless(tokens, target, options):
    for position, column in enumerate(tokens.T):
        assert (column >= 0).sum() > 200
        assert reference.fits(column[column >= 0], reference.probabilities(target[0, position], **options))


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_sample(ops, seeds, options):
    logits = models(seeds)[0][:, 0].bfloat16()
    tokens = ops.sample(logits, **options, seed=seeds)
    assert reference.fits(tokens, reference.probabilities(logits[0], **options))
    assert not reference.fits(tokens, reference.probabilities(logits[0] * 1.2, **options))


def test_one_seed_at_successive_offsets(ops, seeds):
    logits = models(seeds)[0][:, 0]
    assert reference.fits(ops.sample(logits, seed=7, offset=seeds), reference.probabilities(logits[0]))


@pytest.mark.parametrize("options", [FILTERS[0], FILTERS[-1]], ids=str)
@pytest.mark.parametrize("mode", ["rejection", "final draft logits", "argmax drafts", "coupled"])
def test_verify_with_the_drafters_own_seed(ops, seeds, options, mode):
    target, draft = models(seeds)
    drawn_with = {"final draft logits": {"top_k": 30}, "argmax drafts": {"temperature": 0}}.get(mode, options)
    drafts = torch.stack([ops.sample(draft[:, i], **drawn_with, seed=seeds, offset=i) for i in range(2)], 1)
    if mode == "argmax drafts":
        draft = None
    if mode == "final draft logits":
        draft = ops.filter_logits(draft[0], **drawn_with).expand_as(draft)
    flags = {"coupled": mode == "coupled", "filter_draft": mode != "final draft logits"}
    _, tokens = ops.verify(target, draft, drafts, **options, **flags, seed=seeds)
    assert_lossless(tokens[:, : 2 if draft is None else 3], target, options)


def test_acceptance_rate_is_the_overlap_and_a_wrong_residual_is_noticed(ops, seeds):
    target, draft = models(seeds)
    p = reference.probabilities(target[0, 0])
    q = reference.probabilities(draft[0, 0])
    drafts = ops.sample(draft[:, 0], seed=seeds)[:, None]
    accept_len, tokens = ops.verify(target[:, :2], draft[:, :1], drafts, seed=seeds)
    overlap = p.minimum(q).sum()
    assert reference.fits(accept_len, torch.stack([1 - overlap, overlap])) and reference.fits(tokens[:, 0], p)
    from_p = ops.sample(target[:, 0], seed=seeds, offset=99)
    assert not reference.fits(torch.where(accept_len > 0, tokens[:, 0], from_p), p)


@pytest.mark.parametrize("options", [FILTERS[0], FILTERS[-1]], ids=str)
def test_verify_tree(ops, seeds, options):
    """The root's children are the drafter's two best guesses. Each has a distribution of its own."""
    target, draft = models(seeds)
    nodes = torch.cat([seeds[:1], draft[0, 0].topk(2).indices]).expand(len(seeds), -1)
    words = torch.tensor([tree_words([-1, 0, 0])], device=seeds.device)
    _, tokens, path = ops.verify_tree(target, nodes, words, **options, seed=seeds)
    assert reference.fits(tokens[:, 0], reference.probabilities(target[0, 0], **options))
    for node in 1, 2:
        below = tokens[path[:, 1] == node]
        assert len(below) > 100 and (below[:, 0] == nodes[0, node]).all()
        assert reference.fits(below[:, 1], reference.probabilities(target[0, node], **options))


@pytest.mark.gpu
@pytest.mark.parametrize("rest", [-60, -math.inf])
def test_hopeless_tokens_are_never_drawn(ops, rest):
    logits = torch.full((131072,), rest, dtype=torch.float32, device="cuda")
    logits[77777] = 0
    assert (ops.sample(logits.expand(100_000, -1)) == 77777).all()


def on_kernels_and_on_pytorch(function, *tensors, device, monkeypatch, **options):
    moved = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    result = function(*(x.to(device) for x in tensors), **moved)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    return result, function(*tensors, **options)


KERNELS = pytest.mark.parametrize(
    "device",
    [pytest.param("gpu", marks=pytest.mark.gpu) if torch.cuda.is_available() else "interpreter"],
    indirect=True,
)


@KERNELS
@pytest.mark.parametrize("case", ["top-k", "top-p", "heavy groups that keep little"])
def test_a_cut_that_keeps_part_of_most_groups(ops, device, monkeypatch, case):
    """The kernel first races the groups that look fastest. In the last case, the winner is often not among them."""
    vocab, rows = (151936, 200) if device.type == "cuda" else (20000, 6)
    logits = randn("cpu", rows, vocab, spread=0.1)
    options = {"top_k": vocab // 8, "top_p": 0.9} if case == "top-k" else {"top_p": 0.3}
    if case.startswith("heavy"):
        logits[:, vocab // 2 :] = -math.inf
        logits[:, ::128] = 0.6
        options["min_p"] = 0.9
    ours, theirs = on_kernels_and_on_pytorch(
        ops.sample, logits, device=device, monkeypatch=monkeypatch, **options, seed=torch.arange(rows)
    )
    assert ours.tolist() == theirs.tolist()


@KERNELS
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_kernels_draw_the_tokens_of_the_pytorch_back_end(ops, device, monkeypatch, options):
    vocab, copies = (151936, 4) if device.type == "cuda" else (1500, 1)
    logits = torch.stack([*hard_rows("cpu", vocab).values(), *randn("cpu", 4, vocab)]).repeat(copies, 1)
    noise = {"seed": torch.arange(len(logits)) * -(2**40 + 1), "offset": 2**33 + 5}
    ours, theirs = on_kernels_and_on_pytorch(
        ops.sample, logits, device=device, monkeypatch=monkeypatch, **options, **noise
    )
    assert ours.tolist() == theirs.tolist()


@KERNELS
@pytest.mark.parametrize("options, in_halves", [(FILTERS[0], False), (FILTERS[0], True), (FILTERS[-1], True)], ids=str)
def test_kernels_verify_as_the_pytorch_back_end_does(ops, device, monkeypatch, options, in_halves):
    if in_halves:
        monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._sampling.launch"), "HALVES_FROM_LOGITS", 0)
    seeds = torch.arange(2000 if device.type == "cuda" else 12)
    target, draft = models(seeds)
    drafts = ops.sample(draft.flatten(0, 1), **options, seed=torch.arange(2 * len(seeds))).view(-1, 2)
    drafts[::5, 1] = -1
    inputs = target, draft, drafts
    ours, theirs = on_kernels_and_on_pytorch(
        ops.verify, *inputs, device=device, monkeypatch=monkeypatch, **options, seed=seeds
    )
    assert [x.tolist() for x in ours] == [x.tolist() for x in theirs] and set(theirs[0].tolist()) == {0, 1, 2}
