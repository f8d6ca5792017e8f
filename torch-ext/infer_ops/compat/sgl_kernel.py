"""Of SGLang's `sgl_kernel`, the verification of draft trees."""

import torch
from torch import Tensor

from .._runtime import checks as check
from .._runtime.sizes import MAX_TREE_TOKENS
from ..speculative import verify_tree

__all__ = ["tree_speculative_sampling_target_only", "verify_tree_greedy"]


def verify_tree_greedy(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    """Walks each tree from its root, for as long as a child holds the token that the target predicts.

    It writes the first three arguments. The entries that the walk does not reach keep their values.

    Args:
        predicts: a vector; receives the token after each node of the walk, at that node's `retrive_index`.
        accept_index: `[B, S]`; receives the `retrive_index` of those nodes, the root first. A walk has at most S.
        accept_token_num: `[B]`; receives the number of accepted nodes below the root.
        candidates: `[B, N]`, each node's token. Node 0 is the root, and N is at most 64.
        retrive_index: `[B, N]`, each node's place in `predicts`, and in the flattened `target_predict`.
        retrive_next_token: `[B, N]`, each node's first child, or -1. One that precedes its parent is rejected.
        retrive_next_sibling: `[B, N]`, each node's next sibling, or -1.
        target_predict: `[B, N]`, the target's token after each node.
    """
    tree_mask = _tree_mask(candidates, retrive_next_token, retrive_next_sibling)
    _check_results(predicts, accept_index, accept_token_num, retrive_index, candidates)
    _check_nodes("target_predict", target_predict, candidates)
    predicted = target_predict.take(retrive_index.long().clamp(0, target_predict.numel() - 1))

    # `verify_tree` needs logits. So a token is renamed to the first node that holds it, or to N if none does.
    names = (candidates[:, :, None] == candidates[:, None]).int().argmax(2)
    holds_predicted = predicted[:, :, None] == candidates[:, None]
    logits = torch.nn.functional.pad(holds_predicted.float(), (0, 1), value=0.5)
    _, _, path = verify_tree(logits, names, tree_mask, temperature=0.0)
    _store(predicts, accept_index, accept_token_num, retrive_index, path, predicted.gather(1, path.clamp_min(0)))


def tree_speculative_sampling_target_only(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    uniform_samples: Tensor,
    uniform_samples_for_final_sampling: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor | None,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
) -> None:
    """`verify_tree_greedy`, with the token after each node drawn from `target_probs [B, N, V]`.

    Args:
        uniform_samples: `[B, N]` random numbers. A request's first one, and its entry in
            `uniform_samples_for_final_sampling [B]`, make up its seed. They are not compared with probabilities.
        draft_probs: the original's scratch memory. Here it is neither read nor written.
        threshold_single: must be 1, as must `threshold_acc`.
        deterministic: changes nothing, since results always are.
    """
    for name, threshold in ("threshold_single", threshold_single), ("threshold_acc", threshold_acc):
        if check.number(name, threshold) != 1:
            raise NotImplementedError(f"{name} must be 1, which keeps the target's distribution; got {threshold}")
    tree_mask = _tree_mask(candidates, retrive_next_token, retrive_next_sibling)
    _check_results(predicts, accept_index, accept_token_num, retrive_index, candidates)
    check.tensor("target_probs", target_probs, check.FLOATS, candidates.device, (3,))
    check.shape("target_probs", target_probs, (*candidates.shape, target_probs.shape[2]), "a row for each candidate")
    seeds = _seeds(uniform_samples, uniform_samples_for_final_sampling, candidates)
    _, drawn, path = verify_tree(target_probs.float().log(), candidates, tree_mask, seed=seeds)
    _store(predicts, accept_index, accept_token_num, retrive_index, path, drawn)


def _tree_mask(candidates: Tensor, first_child: Tensor, next_sibling: Tensor) -> Tensor:
    """As `verify_tree` takes it. A node that comes before one of its ancestors is cut off, with its subtree."""
    nodes = check.tensor("candidates", candidates, check.INDICES, dims=(2,)).shape[1]
    if not 1 <= nodes <= MAX_TREE_TOKENS:
        raise ValueError(f"candidates must have 1 to {MAX_TREE_TOKENS} nodes in each tree, got {nodes}")
    _check_nodes("retrive_next_token", first_child, candidates)
    _check_nodes("retrive_next_sibling", next_sibling, candidates)

    # Entry [b, i, j] of each of these says whether links lead from node i to node j.
    node = torch.arange(nodes, device=candidates.device)
    to_itself = node[:, None] == node
    to_first_child = first_child[..., None] == node
    to_next_sibling = next_sibling[..., None] == node
    by_any_links = to_itself | to_first_child | to_next_sibling
    for _ in range((nodes - 1).bit_length()):
        by_any_links = _follow(by_any_links, by_any_links)
    to_descendant = _follow(to_first_child, by_any_links)
    to_subtree = to_itself | to_descendant

    tree_mask = (to_subtree.long() << node[:, None]).sum(1)
    is_out_of_order = to_descendant.tril().any(1)
    is_cut_off = (to_subtree & is_out_of_order[..., None]).any(1)
    return tree_mask.masked_fill(is_cut_off, 0)


def _follow(first: Tensor, second: Tensor) -> Tensor:
    """Where one kind of link leads, and then another."""
    return first.float() @ second.float() > 0


def _seeds(uniform_samples: Tensor, final_samples: Tensor, candidates: Tensor) -> Tensor:
    """From the caller's numbers alone, so that tensor-parallel ranks which share those accept the same tokens."""
    device = candidates.device
    check.tensor("uniform_samples", uniform_samples, (torch.float32,), device)
    check.shape("uniform_samples", uniform_samples, candidates.shape, "that of candidates")
    name = "uniform_samples_for_final_sampling"
    final_samples = check.vector(name, final_samples, device, len(candidates), "one for each tree", (torch.float32,))
    high = check.as_words(uniform_samples[:, 0].detach()).long()
    low = check.as_words(final_samples.detach()).long()
    return (high << 32) + low


def _check_nodes(name: str, values: Tensor, candidates: Tensor) -> None:
    check.tensor(name, values, check.INDICES, candidates.device)
    check.shape(name, values, candidates.shape, "that of candidates")


def _check_results(
    predicts: Tensor, accept_index: Tensor, accept_token_num: Tensor, places: Tensor, candidates: Tensor
) -> None:
    _check_nodes("retrive_index", places, candidates)
    trees = len(candidates)
    results = ("predicts", predicts, 1), ("accept_index", accept_index, 2), ("accept_token_num", accept_token_num, 1)
    for name, result, dims in results:
        check.tensor(name, result, check.INDICES, candidates.device, (dims,))
        check.writable(name, result)
    if len(predicts) < candidates.numel():
        raise ValueError(f"predicts must have an entry for each of {candidates.numel()} nodes, got {len(predicts)}")
    steps = max(accept_index.shape[1], 1)
    check.shape("accept_index", accept_index, (trees, steps), "a row for each tree, with room for its root")
    check.shape("accept_token_num", accept_token_num, (trees,), "one for each tree")


def _store(
    predicts: Tensor, accept_index: Tensor, accept_token_num: Tensor, places: Tensor, path: Tensor, tokens: Tensor
) -> None:
    """`path` holds the nodes of each walk, and then -1. `tokens` holds the token after each of them."""
    steps = min(accept_index.shape[1], path.shape[1])
    path = path[:, :steps]
    is_reached = path >= 0
    # A step that is not reached writes the root's token again, since leaving it out would wait for the device.
    reached_places = places.gather(1, path.clamp_min(0))
    tokens = torch.where(is_reached, tokens[:, :steps], tokens[:, :1])
    predicts[reached_places.clamp(0, len(predicts) - 1)] = tokens.to(predicts.dtype)
    accept_index[:, :steps] = torch.where(is_reached, reached_places, accept_index[:, :steps])
    accept_token_num.copy_(is_reached.sum(1) - 1)
