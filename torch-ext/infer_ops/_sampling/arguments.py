"""Checks the arguments that the sampling functions share, and sets them on a `Sampling`."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from .call import Sampling
from .kernels.layout import GREEDY_BELOW
from .parameters import PENALTIES, RULES, Rule, Value

MAX_VOCAB = 2**22
MAX_DRAFTS = 255
MAX_INDEXED_ROWS = 2**24
LARGEST_NUMBER = 1e30  # parameters are clamped to this size, which leaves room for arithmetic in fp32
PARAMETER_DTYPES = (*check.FLOATS, torch.float64)


def start(name: str, logits: Any, *, dims: int, indices: Tensor | None = None) -> Sampling:
    """`logits` is `[requests, vocab]` or `[requests, steps, vocab]`, as `dims` says."""
    check.tensor(name, logits, check.FLOATS, dims=(dims,))
    if not 1 <= logits.shape[-1] <= MAX_VOCAB:
        raise ValueError(f"{name} must have a vocabulary of 1 to {MAX_VOCAB} tokens, got shape {list(logits.shape)}")
    logits = check.unit_stride(logits.detach())
    if dims == 2:
        logits = logits.unsqueeze(1)
    call = Sampling.of(logits)
    if indices is not None:
        call.conventions.indices = check.vector("indices", indices, logits.device)
        if call.requests > 0 and not 1 <= logits.shape[0] <= MAX_INDEXED_ROWS:
            raise ValueError(f"with indices, {name} must have 1 to {MAX_INDEXED_ROWS} rows, got {logits.shape[0]}")
    return call


def set_parameters(call: Sampling, **given: Any) -> None:
    """Each is a number, a tensor, or None for the default."""
    for name, value in given.items():
        rule = RULES[name]
        is_default = type(value) is type(rule.default) and value == rule.default
        if is_default or value is None:
            continue
        if isinstance(value, Tensor):
            dtypes = check.INDICES if rule.counts_tokens else PARAMETER_DTYPES
            checked = Value(float(rule.default), _per_request(call, name, value, dtypes))
        elif rule.counts_tokens:
            checked = Value(_token_count(name, rule, value, call.vocab))
        else:
            checked = Value(_number(name, rule, value))
        setattr(call.parameters, name, checked)


def _token_count(name: str, rule: Rule, value: Any, vocab: int) -> float:
    count = check.integer(name, value, minimum=int(rule.low))
    return float(count if 0 < count < vocab else rule.default)


def _number(name: str, rule: Rule, value: Any) -> float:
    number = check.number(name, value, positive=rule.positive)
    if not rule.low <= number <= rule.high:
        if rule.high == math.inf:
            raise ValueError(f"{name} must be at least {rule.low}, got {value}")
        raise ValueError(f"{name} must be from {rule.low} to {rule.high}, got {value}")
    if rule.stage == "temperature" and number < GREEDY_BELOW:
        return 0.0
    return min(max(number, -LARGEST_NUMBER), LARGEST_NUMBER)


def _per_request(call: Sampling, name: str, value: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    check.tensor(name, value, dtypes)
    if value.numel() == 1:
        value = value.reshape(1).expand(call.requests)
    return check.vector(name, value.detach(), call.logits.device, call.requests, "one for each row", dtypes)


def set_history(call: Sampling, prompt_tokens: Tensor | None, output_tokens: Tensor | None) -> None:
    """Comes after `set_parameters`, since it refuses a penalty that has no tokens to apply to."""
    if prompt_tokens is not None:
        call.context.prompt_tokens = token_rows(call, "prompt_tokens", prompt_tokens)
    if output_tokens is not None:
        call.context.output_tokens = token_rows(call, "output_tokens", output_tokens)
        return
    for name in PENALTIES:
        if not call.parameters.is_set(name):
            continue
        if not RULES[name].reads_prompt:
            raise ValueError(f"{name} needs the tokens to penalise: pass output_tokens")
        if prompt_tokens is None:
            raise ValueError(f"{name} needs the tokens to penalise: pass prompt_tokens or output_tokens")


def token_rows(call: Sampling, name: str, tokens: Tensor) -> Tensor:
    """Token ids `[requests, any]`."""
    check.tensor(name, tokens, check.INDICES, call.logits.device, dims=(2,))
    if tokens.shape[0] != call.requests:
        raise ValueError(f"{name} must have {call.requests} rows, like the logits; got shape {list(tokens.shape)}")
    return check.unit_stride(tokens)


def set_allowed(call: Sampling, allowed: Tensor | None, *, dims: int) -> None:
    """If the logits have 3 `dims`, each step may have a mask of its own."""
    if allowed is None:
        return
    check.tensor("allowed_tokens", allowed, (torch.int32,), call.logits.device, dims=(2, dims))
    words = (call.vocab + 31) // 32
    if allowed.dim() == 3:
        by_step = allowed
        expected = [call.requests, call.steps, words]
    else:
        by_step = allowed.unsqueeze(1)
        expected = [call.requests, words]
    given_requests, given_steps, given_words = by_step.shape
    fits_requests = given_requests == 1 or given_requests == call.requests
    fits_steps = given_steps == 1 or given_steps == call.steps
    if not (fits_requests and fits_steps and given_words == words):
        raise ValueError(f"allowed_tokens must have shape {expected}, 32 tokens to a word; got {list(allowed.shape)}")
    call.context.allowed = check.unit_stride(by_step)


def set_draft_tokens(call: Sampling, name: str, tokens: Tensor, *, target_name: str) -> None:
    if not 1 <= call.steps <= MAX_DRAFTS + 1:
        raise ValueError(
            f"{target_name} must be [requests, drafts + 1, vocabulary] with at most {MAX_DRAFTS} drafts, "
            f"got shape {list(call.logits.shape)}"
        )
    call.drafts.tokens = token_rows(call, name, tokens)
    check.shape(name, tokens, (call.requests, call.steps - 1), "one fewer than the target has rows")


def set_draft_logits(call: Sampling, name: str, logits: Tensor) -> None:
    requests, steps, vocab = call.logits.shape
    check.tensor(name, logits, check.FLOATS, call.logits.device)
    check.shape(name, logits, (requests, steps - 1, vocab), "one row fewer than the target")
    if steps > 1:
        call.drafts.logits = check.unit_stride(logits.detach())


def set_randomness(call: Sampling, seed: Any, offset: Any, generator: torch.Generator | None) -> None:
    """Comes after `set_parameters`, since a greedy call takes nothing from the generator."""
    randomness = call.randomness
    if isinstance(offset, Tensor):
        randomness.offsets = _per_request(call, "offset", offset, check.INDICES)
    else:
        randomness.offset = check.integer("offset", offset, minimum=0, maximum=2**62)

    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if seed is not None and generator is not None:
        raise ValueError("pass seed or generator, not both")
    if isinstance(seed, Tensor):
        randomness.seeds = _per_request(call, "seed", seed, check.INDICES)
    elif seed is not None:
        randomness.seed = check.integer("seed", seed) % 2**63
    elif not call.parameters.is_greedy:
        options: dict[str, Any] = {"dtype": torch.int64, "device": call.logits.device}
        if generator is not None:
            options["generator"] = generator
        randomness.seeds = torch.randint(2**62, (call.requests,), **options)


def new_output(call: Sampling, dtype: torch.dtype, *shape: int) -> Tensor:
    """An empty tensor `[requests, *shape]`."""
    return call.logits.new_empty((call.requests, *shape), dtype=dtype)
