"""`compat.sgl_kernel`: SGLang's linked trees and its result buffers, against a walk in plain Python."""

import random

import pytest
import torch

UNTOUCHED = -7


def links(parents):
    """Each node's first child and next sibling. A parent of -1 leaves a node out of the tree."""
    first_child = [-1] * len(parents)
    next_sibling = [-1] * len(parents)
    for node in reversed(range(1, len(parents))):
        if parents[node] >= 0:
            next_sibling[node] = first_child[parents[node]]
            first_child[parents[node]] = node
    return first_child, next_sibling


def arguments(parents, candidates, steps, device="cpu"):
    """The seven that both functions start with. The nodes' places run backwards."""
    candidates = torch.tensor(candidates)
    trees, nodes = candidates.shape
    first_child, next_sibling = torch.tensor([links(each) for each in parents]).unbind(1)
    given = {
        "predicts": torch.full((trees * nodes,), UNTOUCHED, dtype=torch.int32),
        "accept_index": torch.full((trees, steps), UNTOUCHED, dtype=torch.int32),
        "accept_token_num": torch.full((trees,), UNTOUCHED, dtype=torch.int32),
        "candidates": candidates,
        "retrive_index": torch.arange(trees * nodes).flip(0).view(trees, nodes),
        "retrive_next_token": first_child,
        "retrive_next_sibling": next_sibling,
    }
    return {name: tensor.to(device) for name, tensor in given.items()}


def results(given):
    return [given[name].tolist() for name in ("predicts", "accept_index", "accept_token_num")]


def walked(given, parents, predicted):
    """The results, if the token after the node at each place is `predicted[place]`."""
    predicts, accept_index, counts = results(given)
    for tree, (places, tokens) in enumerate(zip(given["retrive_index"], given["candidates"], strict=True)):
        node = 0
        for step in range(len(accept_index[tree])):
            place = int(places[node])
            predicts[place] = predicted[place]
            accept_index[tree][step] = place
            counts[tree] = step
            children = [child for child, parent in enumerate(parents[tree]) if parent == node]
            node = next((child for child in children if tokens[child] == predicted[place]), None)
            if node is None:
                break
    return [predicts, accept_index, counts]


def sample(ops, given, probs, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    coins = torch.rand(probs.shape[:2], generator=generator).to(probs.device)
    final_coins = torch.rand(len(probs), generator=generator).to(probs.device)
    function = ops.compat.sgl_kernel.tree_speculative_sampling_target_only
    function(*given.values(), coins, final_coins, probs, torch.zeros_like(probs), **options)
    return results(given)


def test_a_walk_into_the_second_branch(ops, device):
    expected = [[2, 1, UNTOUCHED, 3], [[3, 1, 0, UNTOUCHED]], [2]]
    given = arguments([[-1, 0, 0, 2]], [[0, 1, 3, 1]], 4, device)
    ops.compat.sgl_kernel.verify_tree_greedy(**given, target_predict=torch.tensor([[2, 1, 0, 3]], device=device))
    assert results(given) == expected
    given = arguments([[-1, 0, 0, 2]], [[0, 1, 3, 1]], 4, device)
    assert sample(ops, given, torch.eye(4, device=device)[None, [3, 0, 1, 2]]) == expected


@pytest.mark.parametrize(("nodes", "steps"), [(1, 2), (9, 3), (9, 12)])
def test_both_follow_a_certain_target(ops, nodes, steps):
    """With two tokens, walks are long and siblings often hold the same one. A third is in no tree."""
    draw = random.Random(nodes)
    parents = [[-1] + [draw.randint(max(node - 3, -1), node - 1) for node in range(1, nodes)] for _ in range(4)]
    candidates = [draw.choices([5, 6], k=nodes) for _ in parents]
    predicted = draw.choices([5, 6, 7], [8, 8, 1], k=4 * nodes)
    given = arguments(parents, candidates, steps)
    expected = walked(given, parents, predicted)

    target_predict = torch.tensor(predicted).view(4, nodes)
    ops.compat.sgl_kernel.verify_tree_greedy(**given, target_predict=target_predict)
    assert results(given) == expected

    probs = torch.nn.functional.one_hot(target_predict.take(given["retrive_index"]), 8).float()
    assert sample(ops, arguments(parents, candidates, steps), probs) == expected


@pytest.mark.parametrize("parents", [list(range(-1, 63)), [-1] + [0] * 63], ids=["chain", "fan"])
def test_the_last_of_64_nodes_is_reached(ops, parents):
    given = arguments([parents], [range(64)], 64)
    after_node = [max((child for child in range(64) if parents[child] == node), default=99) for node in range(64)]
    expected = walked(given, [parents], after_node[::-1])
    ops.compat.sgl_kernel.verify_tree_greedy(**given, target_predict=torch.tensor([after_node[::-1]]))
    assert results(given) == expected
    assert 0 in expected[1][0]


def test_a_node_before_its_parent_is_rejected_with_its_subtree(ops):
    """The chain is 0, 2, 1, 3. By their numbers alone, node 1 would be the root's child and node 3 that of node 2."""
    given = arguments([[-1, 2, 0, 1]], [[5, 5, 5, 5]], 4)
    ops.compat.sgl_kernel.verify_tree_greedy(**given, target_predict=torch.full((1, 4), 5))
    assert results(given) == [[UNTOUCHED, 5, UNTOUCHED, 5], [[3, 1, UNTOUCHED, UNTOUCHED]], [1]]


def test_tokens_have_the_targets_distribution_and_follow_from_the_coins(ops):
    trees = 4000
    probs = torch.tensor([[0.2, 0.5, 0.3], [0.6, 0.0, 0.4], [0.1, 0.1, 0.8]])

    def run(seed):
        given = arguments([[-1, 0, 0]] * trees, [[9, 1, 2]] * trees, 2)
        return sample(ops, given, probs.expand(trees, 3, 3), seed)

    predicts, _, counts = run(0)
    by_node = torch.tensor(predicts).flip(0).view(trees, 3)
    shares = torch.nn.functional.one_hot(by_node.where(by_node >= 0, 3), 4)[..., :3].float().mean(0)
    chance_of_reaching = torch.tensor([1.0, 0.5, 0.3])
    torch.testing.assert_close(shares, probs * chance_of_reaching[:, None], atol=0.03, rtol=0)
    assert counts == (by_node[:, 0] > 0).int().tolist()
    assert run(0)[0] == predicts != run(1)[0]


@pytest.mark.parametrize("name", ["threshold_single", "threshold_acc"])
def test_a_threshold_is_refused_before_anything_is_written(ops, name):
    given = arguments([[-1, 0]], [[0, 1]], 2)
    before = results(given)
    with pytest.raises(NotImplementedError, match=f"{name} must be 1"):
        sample(ops, given, torch.ones(1, 2, 2), **{name: 0.9})
    assert results(given) == before


def test_a_wrong_shape_is_named(ops):
    greedy = ops.compat.sgl_kernel.verify_tree_greedy
    given = arguments([[-1, 0]] * 2, [[0, 1]] * 2, 2) | {"target_predict": torch.ones(2, 2, dtype=torch.int64)}
    for name in given.keys() - {"candidates"}:
        with pytest.raises(ValueError, match=f"{name} must have"):
            greedy(**given | {name: given[name][:1]})
    with pytest.raises(ValueError, match="candidates must have 1 to 64 nodes"):
        greedy(**given | {"candidates": torch.zeros(2, 65, dtype=torch.int64)})
    greedy(**{name: tensor[:0] for name, tensor in given.items()})


def test_neither_reads_a_value_on_the_host(ops):
    given = arguments([[-1, 0]], [[0, 1]], 2, "meta")
    ops.compat.sgl_kernel.verify_tree_greedy(**given, target_predict=given["candidates"])
    coins = torch.empty(1, 2, device="meta")
    probs = torch.empty(1, 2, 5, device="meta")
    ops.compat.sgl_kernel.tree_speculative_sampling_target_only(*given.values(), coins, coins[:, 0], probs, None)
