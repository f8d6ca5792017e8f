"""FlashInfer's verification of a chain of drafts."""

import torch
from torch import Generator, Tensor

from ..._runtime import checks as check
from ..._sampling import arguments
from ..._sampling.call import Sampling
from ..._sampling.op import SAMPLING
from ._sampler import Seed, set_randomness


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    seed: Seed = None,
    offset: Seed = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens, padded with -1, and two counters, which are added to if given.

    The emitted count is that of the accepted drafts. The accepted count also includes the later drafts, from the
    rejected one on, that pass a test of their own.
    """
    call = arguments.start("target_probs", target_probs, dims=3)
    check.tensor("draft_probs", draft_probs, check.FLOATS)
    arguments.set_draft_tokens(call, "draft_token_ids", draft_token_ids, target_name="target_probs")
    arguments.set_draft_logits(call, "draft_probs", draft_probs)
    call.conventions.probabilities = True
    call.drafts.filtered = False
    _check_counter(call, "maybe_output_accepted_token_num", maybe_output_accepted_token_num)
    _check_counter(call, "maybe_output_emitted_draft_token_num", maybe_output_emitted_draft_token_num)
    set_randomness(call, generator, seed, offset)

    tokens = arguments.new_output(call, torch.int32, call.steps)
    emitted = arguments.new_output(call, torch.int32)
    call.outputs.tokens = tokens
    call.outputs.accept_len = emitted
    accepted = emitted  # without drafts, both are 0
    if call.drafts.logits is not None:
        accepted = arguments.new_output(call, torch.int32)
        call.outputs.trials = accepted
    SAMPLING(call)
    return (
        tokens,
        _add_to_counter(maybe_output_accepted_token_num, accepted),
        _add_to_counter(maybe_output_emitted_draft_token_num, emitted),
    )


def _check_counter(call: Sampling, name: str, counter: Tensor | None) -> None:
    if counter is not None:
        check.vector(name, counter, call.logits.device, call.requests, "one for each request")
        check.writable(name, counter)


def _add_to_counter(counter: Tensor | None, count: Tensor) -> Tensor:
    if counter is None:
        return count
    return counter.add_(count.view_as(counter))
