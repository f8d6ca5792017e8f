"""Checks the arguments that the sampling functions share, sets them on a `Sampling`, and runs it."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from .._runtime import dispatch
from . import debug
from . import launch as kernels
from .call import RANGES, Parameters, Sampling
from .eager import sampling as eager
from .kernels.layout import GREEDY_BELOW

MAX_VOCAB = 2**22
MAX_DRAFTS = 255
MAX_INDEXED_ROWS = 2**24
OUTPUTS = "filtered", "tokens", "valid", "logprobs", "top_tokens", "top_logprobs", "accept_len", "path", "trials"


def start(name: str, logits: Any, dims: int, parameters: Parameters, indices: Tensor | None = None) -> Sampling:
    """`logits` is `[requests, vocab]` or `[requests, steps, vocab]`, as `dims` says."""
    check.tensor(name, logits, check.FLOATS, dims=(dims,))
    if not 1 <= logits.shape[-1] <= MAX_VOCAB:
        raise ValueError(f"{name} must have a vocabulary of 1 to {MAX_VOCAB} tokens, got shape {list(logits.shape)}")
    logits = check.unit_stride(logits.detach())
    call = Sampling(logits if dims == 3 else logits[:, None], [], [])
    if indices is not None:
        call.indices = check.vector("indices", indices, logits.device)
        if call.requests > 0 and not 1 <= logits.shape[0] <= MAX_INDEXED_ROWS:
            raise ValueError(f"with indices, {name} must have 1 to {MAX_INDEXED_ROWS} rows, got {logits.shape[0]}")
    for field, value, default in zip(Parameters._fields, parameters, Parameters(), strict=True):
        is_tensor = isinstance(value, Tensor)
        dtypes = check.INDICES if field == "top_k" else (*check.FLOATS, torch.float64)
        call.tensors.append(per_request(call, field, value, dtypes) if is_tensor else None)
        call.numbers.append(float(default) if is_tensor or value is None else _number(field, value, logits.shape[-1]))
    return call


def _number(name: str, value: Any, vocab: int) -> float:
    low, high = RANGES[name]
    if name == "top_k":
        k = check.integer(name, value, minimum=int(low))
        return float(k) if 0 < k < vocab else 0.0
    number = check.number(name, value, positive=name == "repetition_penalty")
    if not low <= number <= high:
        raise ValueError(
            f"{name} must be {f'at least {low}' if high == math.inf else f'from {low} to {high}'}, got {value}"
        )
    return 0.0 if name == "temperature" and number < GREEDY_BELOW else min(max(number, -1e30), 1e30)


def per_request(call: Sampling, name: str, value: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if check.tensor(name, value, dtypes).numel() == 1:
        value = value.reshape(1).expand(call.requests)
    return check.vector(name, value.detach(), call.logits.device, call.requests, "one for each row", dtypes)


def set_context(
    call: Sampling, prompt: Tensor | None, output: Tensor | None, allowed: Tensor | None, dims: int
) -> None:
    _set_history(call, prompt, output)
    _set_allowed(call, allowed, dims)


def _set_history(call: Sampling, prompt_tokens: Tensor | None, output_tokens: Tensor | None) -> None:
    call.prompt_tokens = None if prompt_tokens is None else token_rows(call, "prompt_tokens", prompt_tokens)
    call.output_tokens = None if output_tokens is None else token_rows(call, "output_tokens", output_tokens)
    if output_tokens is not None:
        return
    for at in range(4 if prompt_tokens is None else 5, 7):
        if call.tensors[at] is not None or call.numbers[at] != Parameters()[at]:
            needed = "prompt_tokens or output_tokens" if at == 4 else "output_tokens"
            raise ValueError(f"{Parameters._fields[at]} needs the tokens to penalise: pass {needed}")


def token_rows(call: Sampling, name: str, tokens: Tensor) -> Tensor:
    check.tensor(name, tokens, check.INDICES, call.logits.device, (2,))
    if tokens.shape[0] != call.requests:
        raise ValueError(f"{name} must have {call.requests} rows, like the logits; got shape {list(tokens.shape)}")
    return check.unit_stride(tokens)


def _set_allowed(call: Sampling, allowed: Tensor | None, dims: int) -> None:
    if allowed is None:
        return
    check.tensor("allowed_tokens", allowed, (torch.int32,), call.logits.device, (2, dims))
    full = allowed if allowed.dim() == 3 else allowed[:, None]
    _, steps, vocab = call.logits.shape
    needed = [call.requests, steps, (vocab + 31) // 32]
    if full.shape[2] != needed[2] or any(n != 1 and n != m for n, m in zip(full.shape[:2], needed, strict=False)):
        shape = needed if allowed.dim() == 3 else needed[::2]
        raise ValueError(f"allowed_tokens must have shape {shape}, 32 tokens to a word; got {list(allowed.shape)}")
    call.allowed = check.unit_stride(full)


def set_drafts(call: Sampling, names: tuple[str, str, str], tokens: Tensor, logits: Tensor | None) -> None:
    (requests, steps, vocab), (target_name, tokens_name, logits_name) = call.logits.shape, names
    if not 1 <= steps <= MAX_DRAFTS + 1:
        raise ValueError(
            f"{target_name} must be [requests, drafts + 1, vocabulary] with at most {MAX_DRAFTS} drafts, "
            f"got shape {list(call.logits.shape)}"
        )
    call.drafts = token_rows(call, tokens_name, tokens)
    check.shape(tokens_name, tokens, (requests, steps - 1), "one fewer than the target has rows")
    if logits is not None:
        check.tensor(logits_name, logits, check.FLOATS, call.logits.device)
        check.shape(logits_name, logits, (requests, steps - 1, vocab), "one row fewer than the target")
        call.draft_logits = check.unit_stride(logits.detach()) if steps > 1 else None


def set_noise(call: Sampling, seed: Any, offset: Any, generator: torch.Generator | None) -> None:
    if isinstance(offset, Tensor):
        call.offsets = per_request(call, "offset", offset, check.INDICES)
    else:
        call.offset = check.integer("offset", offset, minimum=0, maximum=2**62)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if seed is not None and generator is not None:
        raise ValueError("pass seed or generator, not both")
    if isinstance(seed, Tensor):
        call.seeds = per_request(call, "seed", seed, check.INDICES)
    elif seed is not None:
        call.seed = check.integer("seed", seed) % 2**63
    elif not call.is_greedy:
        options: dict[str, Any] = {} if generator is None else {"generator": generator}
        call.seeds = torch.randint(2**62, (call.requests,), dtype=torch.int64, device=call.logits.device, **options)


def output(call: Sampling, dtype: torch.dtype, *shape: int) -> Tensor:
    return call.logits.new_empty((call.requests, *shape), dtype=dtype)


@dispatch.operator("sampling", Sampling, OUTPUTS)
def run(call: Sampling) -> None:
    if dispatch.is_debugging(call.logits):
        debug.check_sampling(call)
    if call.requests > 0:
        (kernels if dispatch.uses_triton(call.logits) else eager).run(call)
