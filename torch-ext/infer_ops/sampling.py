"""Filters logits and draws tokens from them."""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from ._runtime import checks as check
from ._sampling import arguments
from ._sampling.call import Outputs
from ._sampling.op import SAMPLING

MAX_TOP_N = 1024


class SampleDetails(NamedTuple):
    """Logprobs are those after penalties, the mask and temperature, and before top-k, top-p and min-p."""

    tokens: Tensor  # int64 [B]
    logprobs: Tensor  # fp32 [B]
    valid: Tensor  # bool [B]; False where no token was possible, and the token is 0
    top_tokens: Tensor  # int64 [B, top_n], best first; 0 past the possible tokens
    top_logprobs: Tensor  # fp32 [B, top_n]; -inf there


def filter_logits(
    logits: Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    *,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
    prompt_tokens: Tensor | None = None,
    output_tokens: Tensor | None = None,
    allowed_tokens: Tensor | None = None,
) -> Tensor:
    """The fp32 logits whose softmax `sample` draws from: penalised, over the temperature, and -inf where removed.

    Each option is a number, or a tensor with one value for each row. They apply in the order penalties, mask,
    temperature, top-k, top-p, min-p.

    Args:
        logits: `[B, V]`; fp32, fp16 or bf16. NaN counts as -inf.
        temperature: 0 is greedy, which keeps only the first of the largest logits.
        top_k: keeps every logit that reaches the k-th largest. 0 or -1 is off.
        top_p: of what top-k kept, keeps a token if the likelier ones hold less than this share of the probability.
            The best token always stays. Among equal logits the lower id ranks first.
        min_p: keeps a token with at least this share of the best one's probability.
        repetition_penalty: divides the positive and multiplies the negative logits of tokens in either history.
        frequency_penalty: is subtracted for each time that a token is in `output_tokens`.
        presence_penalty: is subtracted once from each token that is in `output_tokens`.
        prompt_tokens: `[B, any]`, the ids in each row's prompt, padded with -1.
        output_tokens: `[B, any]`, the ids that each row has generated, padded with -1.
        allowed_tokens: int32 `[B or 1, ceil(V / 32)]`. Token t is allowed if bit `t % 32` of word `t // 32` is set.
    """
    call = arguments.start("logits", logits, dims=2)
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
    arguments.set_allowed(call, allowed_tokens, dims=2)
    filtered = arguments.new_output(call, torch.float32, call.vocab)
    call.outputs.filtered = filtered
    SAMPLING(call)
    return filtered


@overload
def sample(
    logits: Tensor,
    temperature: float | Tensor = ...,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    *,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    return_details: Literal[False] = ...,
    top_n: int = ...,
) -> Tensor: ...


@overload
def sample(
    logits: Tensor,
    temperature: float | Tensor = ...,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    *,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    return_details: Literal[True],
    top_n: int = ...,
) -> SampleDetails: ...


@overload
def sample(
    logits: Tensor,
    temperature: float | Tensor = ...,
    top_k: int | Tensor = ...,
    top_p: float | Tensor = ...,
    min_p: float | Tensor = ...,
    *,
    repetition_penalty: float | Tensor = ...,
    frequency_penalty: float | Tensor = ...,
    presence_penalty: float | Tensor = ...,
    prompt_tokens: Tensor | None = ...,
    output_tokens: Tensor | None = ...,
    allowed_tokens: Tensor | None = ...,
    seed: int | Tensor | None = ...,
    offset: int | Tensor = ...,
    generator: torch.Generator | None = ...,
    return_details: bool = ...,
    top_n: int = ...,
) -> Tensor | SampleDetails: ...


def sample(
    logits: Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    *,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
    prompt_tokens: Tensor | None = None,
    output_tokens: Tensor | None = None,
    allowed_tokens: Tensor | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    return_details: bool = False,
    top_n: int = 0,
) -> Tensor | SampleDetails:
    """Draws one int64 token for each row from the softmax of `filter_logits`, whose options it shares.

    Args:
        seed: with it, a row's token depends only on its logits, options, seed and offset. Rows with the same seed
            and offset share their noise. Without it, seeds come from torch's generator, anew on each graph replay.
        offset: the position of the token to draw. Advance it by one for each token of a seeded request.
        generator: the generator to use in place of the device's default.
        return_details: return a `SampleDetails`, with logprobs and a flag for rows in which no token is possible.
        top_n: how many of each row's best tokens those details list.
    """
    call = arguments.start("logits", logits, dims=2)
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
    arguments.set_allowed(call, allowed_tokens, dims=2)
    top_n = check.integer("top_n", top_n, minimum=0, maximum=min(MAX_TOP_N, call.vocab))
    return_details = check.flag("return_details", return_details)
    if top_n and not return_details:
        raise ValueError("top_n needs return_details=True")
    arguments.set_randomness(call, seed, offset, generator)

    tokens = arguments.new_output(call, torch.int64)
    if not return_details:
        call.outputs.tokens = tokens
        SAMPLING(call)
        return tokens
    details = SampleDetails(
        tokens=tokens,
        logprobs=arguments.new_output(call, torch.float32),
        valid=arguments.new_output(call, torch.bool),
        top_tokens=arguments.new_output(call, torch.int64, top_n),
        top_logprobs=arguments.new_output(call, torch.float32, top_n),
    )
    call.outputs = Outputs(
        tokens=details.tokens,
        logprobs=details.logprobs,
        valid=details.valid,
        top_tokens=details.top_tokens,
        top_logprobs=details.top_logprobs,
    )
    SAMPLING(call)
    return details
