"""`verify` and `verify_tree`: what is accepted and emitted. `test_distributions.py` has the statistics."""

import math

import pytest
import torch

import sampling_reference as reference
from batches import ints, tree_words
from sampling_reference import randn


def certain(tokens, device, vocab=200):
    """Logits that allow only the given token in each row; None gives a row of NaN."""
    ids = torch.tensor([[-1 if token is None else token for token in row] for row in tokens], device=device)[..., None]
    return torch.where(ids < 0, math.nan, torch.where(torch.arange(vocab, device=device) == ids, 0.0, -math.inf))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("mode", ["greedy", "rejection", "no draft logits", "coupled"])
def test_prefix_then_one_token_with_ragged_drafts(ops, device, mode):
    target = certain(
        [[1, 0, 1, 150, None], [5, 6, 7, 8, 9], [5, 6, 7, 8, 9], [3] + [None] * 4, [0, None, 0, 0, 0]], device
    )
    drafts = [[1, 0, 1, -1], [5, 6, 7, 8], [5, 199, 7, 8], [-1] * 4, [0, 0, 0, 0]]
    draft_logits = None if mode == "no draft logits" else certain(drafts, device).half()
    accept_len, tokens, valid = ops.verify(
        target,
        draft_logits,
        ints(drafts, device),
        float(mode != "greedy"),
        coupled=mode == "coupled",
        return_valid=True,
    )
    assert accept_len.tolist() == [3, 4, 1, 0, 1] and accept_len.dtype == tokens.dtype == torch.int64
    assert tokens.tolist() == [
        [1, 0, 1, 150, -1],
        [5, 6, 7, 8, 9],
        [5, 6] + [-1] * 3,
        [3] + [-1] * 4,
        [0, 0] + [-1] * 3,
    ]
    assert valid.tolist() == [True] * 4 + [False]


def test_drafts_that_their_drafter_could_not_draw_are_rejected(ops, device):
    target = certain([[4, 5]] * 3, device)
    draft = certain([[9], [None], [4]], device)
    accept_len, tokens = ops.verify(target, draft, ints([[4], [4], [2**32 + 4]], device, torch.int64))
    assert accept_len.tolist() == [0, 0, 0] and tokens.tolist() == [[4, -1]] * 3


def test_greedy_rows_beside_random_ones_ignore_the_draft_logits(ops, device):
    target = randn(device, 4, 4, 300)
    best = target.argmax(2)
    drafts = best[:, :3].clone()
    drafts[1, 1] += 1
    temperature = torch.tensor([0, 0, 1, 1.0], device=device)
    accept_len, tokens = ops.verify(target, torch.cat([-target[:2, :3], target[2:, :3]]), drafts, temperature)
    assert accept_len.tolist() == [3, 1, 3, 3]
    assert torch.equal(tokens[0], best[0]) and torch.equal(tokens[1, :2], best[1, :2])


def test_no_drafts_at_all(ops, device):
    target = certain([[7]], device)
    accept_len, tokens = ops.verify(target, target[:, :0], ints([[]], device))
    assert accept_len.tolist() == [0] and tokens.tolist() == [[7]]


@pytest.mark.parametrize("with_logits", [False, True])
def test_penalties_count_earlier_drafts_and_masks_are_for_each_position(ops, device, with_logits):
    target = torch.tensor([400.0, 300, 200, 100, 0], device=device).expand(1, 4, 5)
    allowed = torch.ones(1, 4, 5, dtype=torch.bool, device=device)
    allowed[0, 2:, 3] = torch.tensor([False, True])
    options = {
        "output_tokens": ints([[0]], device),
        "presence_penalty": 999.0,
        "allowed_tokens": reference.pack(allowed),
    }
    accept_len, tokens = ops.verify(
        target, target[:, :3] if with_logits else None, ints([[1, 2, 4]], device), **options
    )
    assert accept_len.tolist() == [3] and tokens.tolist() == [[1, 2, 4, 3]]


def test_coupled_speculation_emits_the_tokens_of_plain_sampling(ops, device):
    """A Markov chain stands in for the model, and a noisy copy for its drafter."""
    model = randn(device, 150, 150)
    drafter = model + randn(device, 150, 150, spread=1.0, seed=1)

    def options(history):
        return {"top_p": 0.9, "frequency_penalty": 2.0, "output_tokens": ints([history], device), "seed": 11}

    def extend(logits, history):
        return history + ops.sample(logits[history[-1:]], offset=len(history), **options(history)).tolist()

    plain = [0]
    spec = [0]
    accepted = []
    while len(plain) < 12:
        plain = extend(model, plain)
    while len(spec) < 12:
        guess = extend(drafter, extend(drafter, spec))[-3:]
        inputs = model[guess][None], drafter[guess[:2]][None], ints([guess[1:]], device)
        accept_len, tokens = ops.verify(*inputs, offset=len(spec), coupled=True, **options(spec))
        accepted.append(accept_len.item())
        spec += tokens[0, : accepted[-1] + 1].tolist()
    assert spec[:12] == plain and min(accepted) < 2 and max(accepted) > 0


@pytest.mark.kernels_ci
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_tree_follows_the_first_matching_child(ops, device, temperature):
    parents = [-1, 0, 0, 1, 2, 2, 5]
    tokens = ints([[9, 10, 20, 30, 40, 50, 60], [9, 20, 20, 30, 30, -1, -1], [9, 10, 20, 30, 40, 50, 60]], device)
    target = certain([[20, 30, 50, 0, 0, 60, 70], [20, 30, 30, 31, 0, None, None], [30, 30, 0, 0, 0, 0, 0]], device)
    accept_len, emitted, path = ops.verify_tree(
        target, tokens, ints([tree_words(parents)], device, torch.int64), temperature
    )
    assert accept_len.tolist() == [3, 2, 0]
    assert emitted.tolist() == [[20, 50, 60, 70] + [-1] * 3, [20, 30, 31] + [-1] * 4, [30] + [-1] * 6]
    assert path.tolist() == [[0, 2, 5, 6] + [-1] * 3, [0, 1, 3] + [-1] * 4, [0] + [-1] * 6]


def test_tree_of_64_nodes_draws_by_depth_and_penalises_only_ancestors(ops, device):
    row = randn(device, 1, 40, spread=1.0)
    options = {"presence_penalty": 50.0, "seed": 4}
    plain = []
    for position in range(3):
        history = ints([plain], device)
        plain += ops.sample(row, offset=7 + position, output_tokens=history, **options).tolist()
    # The siblings of node 62 hold the tokens that come later, which they must not penalise.
    tokens = ints([[plain[0]] + [plain[1], plain[2]] * 30 + [-1, plain[0], plain[1]]], device)
    words = ints([tree_words([-1] + [0] * 62 + [62])], device, torch.int64)
    _, emitted, path = ops.verify_tree(
        row.expand(1, 64, 40), tokens, words, offset=7, output_tokens=tokens[:, :0], **options
    )
    assert emitted[0, :4].tolist() == [*plain, -1] and path[0, :4].tolist() == [0, 62, 63, -1]


def test_wrong_input(ops):
    target = torch.zeros(2, 4, 9)
    drafts = torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"draft_tokens must have shape \[2, 3\]"):
        ops.verify(target, None, drafts[:, :2])
    with pytest.raises(ValueError, match=r"draft_logits must have shape \[2, 3, 9\]"):
        ops.verify(target, target, drafts)
    with pytest.raises(ValueError, match="a tree has 1 to 64 nodes"):
        ops.verify_tree(torch.zeros(1, 65, 9), drafts, drafts)
    with pytest.raises(ValueError, match=r"tree_mask must have shape \[2, 3\]"):
        ops.verify_tree(target[:, :3], drafts, drafts[:, :2])
