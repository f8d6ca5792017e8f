"""The sampler as a transformers logits processor."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as check
from ..sampling import filter_logits, sample


@dataclass
class SamplingProcessor:
    """Draws each row's token with `sample` and leaves only that one, for `generate(do_sample=False)` to pick.

    The options are those of `sample`, with these differences:

    Args:
        prompt_length: the width of the prompt, padding included. Tokens after it are output, and offsets count from
            it. The frequency and presence penalties need it.
        seed: an int gives row r the seed `seed + r`.
        draw: if False, return the result of `filter_logits` instead, for transformers to sample from.
    """

    temperature: float | Tensor = 1.0
    top_k: int | Tensor = 0
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    _: KW_ONLY
    repetition_penalty: float | Tensor = 1.0
    frequency_penalty: float | Tensor = 0.0
    presence_penalty: float | Tensor = 0.0
    prompt_length: int | None = None
    seed: int | Tensor | None = None
    draw: bool = True

    def __post_init__(self) -> None:
        self.draw = check.flag("draw", self.draw)
        counts_output = _may_be_on(self.frequency_penalty) or _may_be_on(self.presence_penalty)
        if self.prompt_length is not None:
            check.integer("prompt_length", self.prompt_length, minimum=0)
        elif counts_output:
            raise ValueError("frequency_penalty and presence_penalty count only generated tokens: pass prompt_length")
        if self.seed is not None and not self.draw:
            raise ValueError("seed needs draw=True: otherwise transformers draws, with torch's generator")

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        check.tensor("input_ids", input_ids, check.INDICES, dims=(2,))
        width = input_ids.shape[1]
        prompt_length = self.prompt_length or 0
        if prompt_length > width:
            raise ValueError(f"prompt_length is {prompt_length}, but input_ids has only {width} tokens")
        options: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "prompt_tokens": input_ids[:, :prompt_length],
            "output_tokens": input_ids[:, prompt_length:],
        }
        if not self.draw:
            return filter_logits(scores, **options)

        tokens = sample(scores, **options, seed=self._row_seeds(scores), offset=width - prompt_length)
        only_drawn = torch.full_like(scores, -math.inf)
        return only_drawn.scatter_(1, tokens[:, None], 0.0)

    def _row_seeds(self, scores: Tensor) -> Tensor | None:
        if self.seed is None or isinstance(self.seed, Tensor):
            return self.seed
        first_seed = check.integer("seed", self.seed) % 2**63
        return first_seed + torch.arange(len(scores), device=scores.device)


def _may_be_on(penalty: float | Tensor) -> bool:
    """A tensor's values are not read, since that would sync."""
    return isinstance(penalty, Tensor) or bool(penalty)
