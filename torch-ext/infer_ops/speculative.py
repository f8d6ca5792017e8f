"""Lossless verification of speculative drafts, straight from logits."""

from typing import Literal, overload

import torch
from torch import Tensor

from ._runtime import checks as check
from ._runtime.sizes import MAX_TREE_TOKENS
from ._sampling import arguments
from ._sampling.call import Sampling
from ._sampling.op import SAMPLING


@overload
def verify(
    target_logits: Tensor,
    draft_logits: Tensor | None,
    draft_tokens: Tensor,
    temperature: float | Tensor = ...,
    *,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    filter_draft: bool = ...,
    coupled: bool = ...,
    return_valid: Literal[False] = ...,
) -> tuple[Tensor, Tensor]: ...


@overload
def verify(
    target_logits: Tensor,
    draft_logits: Tensor | None,
    draft_tokens: Tensor,
    temperature: float | Tensor = ...,
    *,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    filter_draft: bool = ...,
    coupled: bool = ...,
    return_valid: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...


@overload
def verify(
    target_logits: Tensor,
    draft_logits: Tensor | None,
    draft_tokens: Tensor,
    temperature: float | Tensor = ...,
    *,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    filter_draft: bool = ...,
    coupled: bool = ...,
    return_valid: bool = ...,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]: ...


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
    call = arguments.start("target_logits", target_logits, dims=3)
    arguments.set_parameters(
        call,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
    )
    arguments.set_history(call, prompt_tokens, output_tokens)
    arguments.set_allowed(call, allowed_tokens, dims=3)
    arguments.set_draft_tokens(call, "draft_tokens", draft_tokens, target_name="target_logits")
    if draft_logits is not None:
        arguments.set_draft_logits(call, "draft_logits", draft_logits)
    if check.flag("coupled", coupled) or call.parameters.is_greedy:
        call.drafts.logits = None  # a draft is then accepted if it matches the token that the target draws
    call.drafts.filtered = check.flag("filter_draft", filter_draft)
    arguments.set_randomness(call, seed, offset, generator)
    return _run(call, check.flag("return_valid", return_valid))


@overload
def verify_tree(
    target_logits: Tensor,
    tree_tokens: Tensor,
    tree_mask: Tensor,
    temperature: float | Tensor = ...,
    *,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    return_valid: Literal[False] = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...


@overload
def verify_tree(
    target_logits: Tensor,
    tree_tokens: Tensor,
    tree_mask: Tensor,
    temperature: float | Tensor = ...,
    *,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    return_valid: Literal[True],
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...


@overload
def verify_tree(
    target_logits: Tensor,
    tree_tokens: Tensor,
    tree_mask: Tensor,
    temperature: float | Tensor = ...,
    *,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    return_valid: bool = ...,
) -> tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor, Tensor, Tensor]: ...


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
    call = arguments.start("target_logits", target_logits, dims=3)
    arguments.set_parameters(
        call,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
    )
    arguments.set_history(call, prompt_tokens, output_tokens)
    arguments.set_allowed(call, allowed_tokens, dims=3)
    _set_tree(call, tree_tokens, tree_mask)
    arguments.set_randomness(call, seed, offset, generator)
    call.outputs.path = arguments.new_output(call, torch.int64, call.steps)
    return _run(call, check.flag("return_valid", return_valid))


def _set_tree(call: Sampling, tree_tokens: Tensor, tree_mask: Tensor) -> None:
    requests, nodes, _ = call.logits.shape
    if not 1 <= nodes <= MAX_TREE_TOKENS:
        raise ValueError(f"a tree has 1 to {MAX_TREE_TOKENS} nodes, got target_logits of {list(call.logits.shape)}")
    tokens = arguments.token_rows(call, "tree_tokens", tree_tokens)
    check.shape("tree_tokens", tokens, (requests, nodes), "one for each row of target_logits")
    check.tensor("tree_mask", tree_mask, (torch.int64,), call.logits.device, dims=(2,))
    trees = 1 if len(tree_mask) == 1 else requests
    check.shape("tree_mask", tree_mask, (trees, nodes), "one word for each node")
    call.drafts.tokens = tokens[:, 1:]  # the root is no draft
    call.drafts.tree_mask = tree_mask.expand(requests, nodes).contiguous()


def _run(call: Sampling, return_valid: bool) -> tuple[Tensor, ...]:
    outputs = call.outputs
    outputs.accept_len = arguments.new_output(call, torch.int64)
    outputs.tokens = arguments.new_output(call, torch.int64, call.steps)
    results = [outputs.accept_len, outputs.tokens]
    if outputs.path is not None:
        results.append(outputs.path)
    if return_valid:
        outputs.valid = arguments.new_output(call, torch.bool)
        results.append(outputs.valid)
    SAMPLING(call)
    return tuple(results)
