"""The one description of a filtering, sampling or verification call that every back end reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Parameters(NamedTuple):
    """Each is one number, or a contiguous tensor with one for each request."""

    temperature: float | Tensor = 1.0
    top_k: float | Tensor = 0
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    repetition_penalty: float | Tensor = 1.0
    frequency_penalty: float | Tensor = 0.0
    presence_penalty: float | Tensor = 0.0


RANGES = {
    "temperature": (0, math.inf),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0, math.inf),
    "frequency_penalty": (-math.inf, math.inf),
    "presence_penalty": (-math.inf, math.inf),
}


@dataclass(slots=True)
class Sampling:
    """A request has one row of logits for each step: one to sample, or one more than it has drafts to verify.

    The fields are checked, inputs have a last stride of 1, and outputs are contiguous. The outputs that are set say
    what to do. `filtered`: filter. `accept_len`: verify. Otherwise: sample.
    """

    logits: Tensor  # [requests, steps, vocab]
    numbers: list[float]  # the `Parameters`, where `tensors` has None
    tensors: list[Tensor | None]
    seed: int = 0  # below 2^63
    offset: int = 0
    seeds: Tensor | None = None
    offsets: Tensor | None = None
    prompt_tokens: Tensor | None = None  # [requests, any]; ids outside the vocabulary are padding
    output_tokens: Tensor | None = None
    allowed: Tensor | None = None  # int32 [requests or 1, steps or 1, words]

    drafts: Tensor | None = None  # [requests, steps - 1]; row n follows draft n - 1
    tree_mask: Tensor | None = None  # [requests, steps], contiguous
    draft_logits: Tensor | None = None  # [requests, steps - 1, vocab]; without them, drafts must match drawn tokens
    filter_draft: bool = True

    # FlashInfer's conventions; `layout.Spec` explains the flags.
    indices: Tensor | None = None  # each request's row of `logits`
    probabilities: bool = False
    keep_ties: bool = False
    joint: bool = False
    salted: bool = False
    normalise: bool = False  # `filtered` gets probabilities

    filtered: Tensor | None = None  # [requests, vocab]
    tokens: Tensor | None = None  # [requests], or [requests, steps] to verify
    valid: Tensor | None = None  # [requests]
    logprobs: Tensor | None = None
    top_tokens: Tensor | None = None  # [requests, n]
    top_logprobs: Tensor | None = None
    accept_len: Tensor | None = None
    path: Tensor | None = None  # [requests, steps]
    trials: Tensor | None = None  # accept_len, plus the drafts from there on that pass a second, independent test

    @property
    def requests(self) -> int:
        return self.logits.shape[0] if self.indices is None else self.indices.shape[0]

    @property
    def parameters(self) -> Parameters:
        return Parameters(*[x if rows is None else rows for x, rows in zip(self.numbers, self.tensors, strict=True)])

    @property
    def is_greedy(self) -> bool:
        """Whether the host knows that every row is."""
        return self.tensors[0] is None and self.numbers[0] == 0

    @property
    def has_penalties(self) -> bool:
        return self.numbers[4:] != [1, 0, 0] or any(rows is not None for rows in self.tensors[4:])

    def of_draft(self) -> "Sampling":
        """The drafter's rows, under what shaped them."""
        assert self.draft_logits is not None
        if not self.filter_draft:
            plain = [float(number) for number in Parameters()]
            return Sampling(self.draft_logits, plain, [None] * len(plain), probabilities=self.probabilities)
        return Sampling(
            self.draft_logits,
            self.numbers,
            self.tensors,
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            allowed=self.allowed,
            drafts=self.drafts,
        )
