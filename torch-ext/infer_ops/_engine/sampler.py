"""Picks the tokens of a step from its logits. Options are data here, so no graph depends on them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.sizes import ceil_div
from ..sampling import sample
from ..speculative import verify
from .request import NO_TOKEN, Request, SamplingOptions
from .step import Arrays, Work, upload

BITS = 32  # in a word of `allowed_tokens`


class Picked(NamedTuple):
    tokens: Tensor  # [rows, width], padded with -1
    logprobs: Tensor | None = None  # of those tokens


class Sampler:
    picks_on_device = True  # if not, a subclass gives the requests their tokens itself

    def __init__(self, early_stops: list[int], wants_logprobs: bool = False, vocabulary: int | None = None) -> None:
        """`early_stops` are forbidden before `min_new_tokens`. Logits are cut or padded to a given `vocabulary`."""
        self._early_stops = early_stops
        self._wants_logprobs = wants_logprobs
        self._vocabulary = vocabulary
        self._all_but_stops: Tensor | None = None

    def pick(self, works: list[Work], logits: Tensor, last_tokens: Tensor) -> Picked | None:
        """From `[rows, width, V]`. `last_tokens [rows]` ends each request, even where the host has yet to learn it."""
        if self._vocabulary is not None and self._vocabulary != logits.shape[2]:
            logits = torch.nn.functional.pad(logits, (0, self._vocabulary - logits.shape[2]), value=-torch.inf)
        width = logits.shape[1]
        options = self._options(works, logits, last_tokens)
        if width == 1:
            if "allowed_tokens" in options:
                options["allowed_tokens"] = options["allowed_tokens"][:, 0]
            tokens = sample(logits[:, 0], **options)[:, None]
        else:
            drafts = options.pop("drafts")
            _, tokens = verify(logits, None, drafts, **options)
        if not self._wants_logprobs:
            return Picked(tokens)
        logprobs = logits.log_softmax(2, dtype=torch.float32).gather(2, tokens.clamp_min(0)[..., None])
        return Picked(tokens, logprobs[..., 0])

    def _options(self, works: list[Work], logits: Tensor, last_tokens: Tensor) -> dict[str, Any]:
        requests = [work.request for work in works]
        distinct = {request.sampling for request in requests}
        width = logits.shape[1]
        options: dict[str, Any] = {}
        arrays: Arrays = {}
        for name, values in zip(SamplingOptions._fields, zip(*distinct, strict=True), strict=True):
            if len(set(values)) == 1:
                options[name] = values[0]
            else:
                arrays[name] = _option_array(requests, name, logits.shape[2])
        if any(each.temperature for each in distinct):
            arrays["seed"] = np.array([request.seed for request in requests], np.int64)
            arrays["offset"] = np.array([request.new_count for request in requests], np.int64)
        if any(each.has_penalties for each in distinct):
            arrays |= _histories(requests)
        if self._early_stops and any(request.new_count < request.min_new_tokens for request in requests):
            tokens_to_go = np.array([request.min_new_tokens - request.new_count for request in requests])
            arrays["is_early"] = (np.arange(width) < tokens_to_go[:, None]).astype(np.int32)
        if width > 1:
            arrays["drafts"] = _padded([work.drafts for work in works], width - 1)
        if arrays:
            options |= upload(arrays, logits.device)

        if "last_columns" in options:
            options["output_tokens"].scatter_(1, options.pop("last_columns"), last_tokens[:, None])
            options["output_tokens"] = options["output_tokens"][:, 1:]
        if "is_early" in options:
            is_early = options.pop("is_early")[..., None] != 0
            all_tokens = -1
            options["allowed_tokens"] = torch.where(is_early, self._words_without_stops(logits), all_tokens)
        return options

    def _words_without_stops(self, logits: Tensor) -> Tensor:
        if self._all_but_stops is None:
            vocabulary = logits.shape[2]
            is_allowed = np.ones(ceil_div(vocabulary, BITS) * BITS, np.uint8)
            is_allowed[[token for token in self._early_stops if 0 <= token < vocabulary]] = 0
            words = np.packbits(is_allowed, bitorder="little").view(np.int32)
            self._all_but_stops = upload({"words": words}, logits.device)["words"]
        return self._all_but_stops


def _option_array(requests: list[Request], name: str, vocabulary: int) -> np.ndarray:
    values = [getattr(request.sampling, name) for request in requests]
    if name == "top_k":
        return np.array([min(max(value, 0), vocabulary) for value in values], np.int32)
    return np.array(values, np.float32)


def _histories(requests: list[Request]) -> Arrays:
    """The outputs have a spare first column, which takes the last token of a request that has no output yet."""
    prompts = [request.tokens[: request.prompt_length] for request in requests]
    outputs = [[NO_TOKEN, *request.tokens[request.prompt_length :]] for request in requests]
    return {
        "prompt_tokens": _padded(prompts, max(map(len, prompts))),
        "output_tokens": _padded(outputs, max(map(len, outputs)) + 1),
        "last_columns": np.array([[request.new_count] for request in requests], np.int64),
    }


def _padded(rows: list[Any], width: int) -> np.ndarray:
    result = np.full((len(rows), width), NO_TOKEN, np.int64)
    for index, row in enumerate(rows):
        result[index, : len(row)] = row
    return result
