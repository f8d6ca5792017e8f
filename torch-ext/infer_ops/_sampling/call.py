"""The one description of a filtering, sampling or verification call that every back end reads."""

from dataclasses import dataclass

from torch import Tensor

from .parameters import DEFAULTS, Parameters


@dataclass(slots=True)
class Context:
    """The tokens that are penalised, and those that may be drawn."""

    prompt_tokens: Tensor | None = None  # [requests, any]; ids outside the vocabulary are padding
    output_tokens: Tensor | None = None
    allowed: Tensor | None = None  # int32 [requests or 1, steps or 1, words], one bit for each token


@dataclass(slots=True)
class Randomness:
    """A tensor, with one entry for each request, replaces its number."""

    seed: int = 0  # below 2^63
    offset: int = 0
    seeds: Tensor | None = None
    offsets: Tensor | None = None


@dataclass(slots=True)
class Drafts:
    tokens: Tensor | None = None  # [requests, steps - 1]; row n of the target's logits follows draft n - 1
    tree_mask: Tensor | None = None  # [requests, steps], contiguous
    logits: Tensor | None = None  # [requests, steps - 1, vocab]; without them, drafts must match drawn tokens
    filtered: bool = True  # the drafts were drawn under the call's parameters, and not from the plain softmax


@dataclass(slots=True)
class Conventions:
    """Where FlashInfer's functions differ from ours. `layout.Spec` explains the flags."""

    indices: Tensor | None = None  # each request's row of the logits
    probabilities: bool = False
    keep_ties: bool = False
    joint: bool = False
    salted: bool = False
    normalise: bool = False  # `Outputs.filtered` gets probabilities


@dataclass(slots=True)
class Outputs:
    """Those that are set say what to do. With `filtered`, filter. With `accept_len`, verify. Otherwise, sample."""

    filtered: Tensor | None = None  # [requests, vocab]
    tokens: Tensor | None = None  # [requests], or [requests, steps] to verify
    valid: Tensor | None = None  # [requests]
    logprobs: Tensor | None = None  # [requests]
    top_tokens: Tensor | None = None  # [requests, top_n]
    top_logprobs: Tensor | None = None
    accept_len: Tensor | None = None  # [requests]
    path: Tensor | None = None  # [requests, steps]
    trials: Tensor | None = None  # accept_len, plus the drafts from there on that pass a second, independent test


@dataclass(slots=True)
class Sampling:
    """A request has one row of logits for each step: one to sample, or one more than it has drafts to verify.

    The fields are checked, inputs have a last stride of 1, and outputs are contiguous.
    """

    logits: Tensor  # [requests, steps, vocab]
    parameters: Parameters
    context: Context
    randomness: Randomness
    drafts: Drafts
    conventions: Conventions
    outputs: Outputs

    @staticmethod
    def of(logits: Tensor) -> "Sampling":
        """A call with every option at its default. torch.compile cannot trace a dataclass's default factories."""
        return Sampling(logits, Parameters(*DEFAULTS), Context(), Randomness(), Drafts(), Conventions(), Outputs())

    @property
    def requests(self) -> int:
        indices = self.conventions.indices
        return self.logits.shape[0] if indices is None else indices.shape[0]

    @property
    def steps(self) -> int:
        return self.logits.shape[1]

    @property
    def vocab(self) -> int:
        return self.logits.shape[2]

    def of_drafter(self) -> "Sampling":
        """The call that describes the distributions from which the drafts were drawn."""
        assert self.drafts.logits is not None
        drafter = Sampling.of(self.drafts.logits)
        drafter.conventions.probabilities = self.conventions.probabilities
        if self.drafts.filtered:
            drafter.parameters = self.parameters
            drafter.context = self.context
            drafter.drafts.tokens = self.drafts.tokens
        return drafter
