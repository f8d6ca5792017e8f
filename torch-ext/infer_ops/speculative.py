"""Lossless verification of speculative drafts, straight from logits."""

import torch
from torch import Tensor

from ._attention.options import MAX_TREE_TOKENS
from ._runtime import checks as check
from ._sampling import arguments as sampler
from ._sampling.call import Parameters, Sampling


def verify(
    target_logits: Tensor,
    draft_logits: Tensor | None,
    draft_tokens: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
    prompt_tokens: Tensor | None = None,
    output_tokens: Tensor | None = None,
    allowed_tokens: Tensor | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    filter_draft: bool = True,
    coupled: bool = False,
    return_valid: bool = False,
) -> tuple[Tensor, ...]:
    """Accepts a prefix of each draft and draws one more token, so that the result follows the filtered target.

    The options are those of `sample`, one value for each request. Penalties at a position count the drafts before it.

    Args:
        target_logits: `[B, k + 1, V]`. Row i predicts draft i, and row k the token after them all.
        draft_logits: `[B, k, V]`, from which the drafts were drawn. None if they were not drawn: argmax, n-grams.
        draft_tokens: `[B, k]`. A shorter draft is padded with -1, and its further rows may hold anything.
        allowed_tokens: `[B, k + 1, words]`, or `[B, words]` for every position.
        offset: the position of the first draft. Advance it by `accept_len + 1`.
        filter_draft: whether the drafts were drawn from `draft_logits` under these same options. If False, they were
            drawn from its plain softmax, as when it is the result of `filter_logits`.
        coupled: emit the very tokens that `sample` would at this seed and these offsets. Fewer drafts are accepted.
        return_valid: also return `[B]` flags, False where no last token was possible and it is 0.

    Returns:
        `accept_len` `[B]`, the number of accepted drafts, and `tokens` `[B, k + 1]`: those, one more, then -1.
    """
    penalties = repetition_penalty, frequency_penalty, presence_penalty
    call = sampler.start("target_logits", target_logits, 3, Parameters(temperature, top_k, top_p, min_p, *penalties))
    sampler.set_context(call, prompt_tokens, output_tokens, allowed_tokens, 3)
    sampler.set_drafts(call, ("target_logits", "draft_tokens", "draft_logits"), draft_tokens, draft_logits)
    if check.flag("coupled", coupled) or call.is_greedy:
        call.draft_logits = None
    call.filter_draft = check.flag("filter_draft", filter_draft)
    sampler.set_noise(call, seed, offset, generator)
    return _finish(call, check.flag("return_valid", return_valid))


def verify_tree(
    target_logits: Tensor,
    tree_tokens: Tensor,
    tree_mask: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
    prompt_tokens: Tensor | None = None,
    output_tokens: Tensor | None = None,
    allowed_tokens: Tensor | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    return_valid: bool = False,
) -> tuple[Tensor, ...]:
    """Draws a token at the root of each draft tree, and goes on from the first child that holds it, while one does.

    The tokens are those that `sample` would draw, however the tree was built. The options are those of `verify`.

    Args:
        target_logits: `[B, N, V]`, the prediction after each node. N is at most 64.
        tree_tokens: `[B, N]`. Node 0 is the root: the last token emitted, which the history already holds.
            Unused nodes hold -1.
        tree_mask: int64 `[B or 1, N]`, as for `attention`: bit j is set for a node's ancestors, which come before it,
            and for itself.

    Returns:
        `accept_len` `[B]`, the accepted nodes below the root; `tokens` `[B, N]`: theirs, one more, then -1; and `path`
        `[B, N]`: the root and those nodes, whose KV is to be kept, then -1.
    """
    penalties = repetition_penalty, frequency_penalty, presence_penalty
    call = sampler.start("target_logits", target_logits, 3, Parameters(temperature, top_k, top_p, min_p, *penalties))
    sampler.set_context(call, prompt_tokens, output_tokens, allowed_tokens, 3)
    requests, nodes, _ = target_logits.shape
    if not 1 <= nodes <= MAX_TREE_TOKENS:
        raise ValueError(f"a tree has 1 to {MAX_TREE_TOKENS} nodes, got target_logits of {list(target_logits.shape)}")
    tokens = sampler.token_rows(call, "tree_tokens", tree_tokens)
    check.shape("tree_tokens", tokens, (requests, nodes), "one for each row of target_logits")
    check.tensor("tree_mask", tree_mask, (torch.int64,), target_logits.device, (2,))
    check.shape("tree_mask", tree_mask, (1 if len(tree_mask) == 1 else requests, nodes), "one word for each node")
    call.drafts, call.tree_mask = tokens[:, 1:], tree_mask.expand(requests, nodes).contiguous()
    call.path = sampler.output(call, torch.int64, nodes)
    sampler.set_noise(call, seed, offset, generator)
    return _finish(call, check.flag("return_valid", return_valid))


def _finish(call: Sampling, return_valid: bool) -> tuple[Tensor, ...]:
    call.accept_len = sampler.output(call, torch.int64)
    call.tokens = sampler.output(call, torch.int64, call.logits.shape[1])
    call.valid = sampler.output(call, torch.bool) if return_valid else None
    sampler.run(call)
    return tuple(result for result in (call.accept_len, call.tokens, call.path, call.valid) if result is not None)
