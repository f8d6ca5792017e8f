"""One sequence that is being generated. All of it lives on the host."""

import sys
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .media import Media

NO_TOKEN = -1  # in `Request.tokens`: an embedding that has no id, or a token that is still on the device


class SamplingOptions(NamedTuple):
    """Arguments of `sample` and `verify`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0


class Variant(NamedTuple):
    """How the model must be set for some tokens. Only tokens of one variant share a step, or a page."""

    adapter: str | None = None
    rope_length: int = 0  # the length that rotary embedding adapts to, or 0 within the model's original context


class RopeRule(NamedTuple):
    """For rotary embedding whose frequencies change once a sequence outgrows the model's original context."""

    original_length: int = sys.maxsize
    is_gradual: bool = False  # they differ for each longer length (dynamic NTK), and do not just switch (LongRoPE)
    restarts: bool = False  # at the switch, the model reads all its tokens again

    def recurs(self, variant: Variant) -> bool:
        """Whether later steps may have this variant too. If not, no graph of it would be used twice."""
        return not (variant.rope_length and self.is_gradual)


@dataclass(eq=False)
class Request:
    tokens: array  # of int64: the prompt, then the new tokens
    max_new_tokens: int
    min_new_tokens: int = 0
    sampling: SamplingOptions = SamplingOptions()
    seed: int = 0  # a token's noise depends only on this and on its place among the new tokens

    embeds: Tensor | None = None  # [prompt length, hidden], which the model reads in place of the prompt's tokens
    media: Media | None = None
    # [prompt length] or [axes, prompt length], where they do not count from 0. New tokens continue from the last.
    prompt_positions: np.ndarray | None = None
    first_column: int | None = None  # in its padded batch, for a model that counts the padding
    prompt_salt: np.ndarray | None = None  # int64 hashes of those four, so that only equal prompts share pages
    adapter: str | None = None
    rope: RopeRule = RopeRule()
    rope_lead: int = 0  # by how much the longest row of its batch is longer. transformers adapts to that row

    computed: int = 0  # the tokens whose keys and values are stored
    pages: list[list[int]] = field(default_factory=list)  # for each group of layers
    states: dict[int, int] = field(default_factory=dict)  # the slot of its recurrent state after so many tokens
    branch_points: list[int] = field(default_factory=list)  # lengths of prefixes that later requests will share
    pending: int = 0  # how many of its last tokens have not reached the host
    allowance: int = sys.maxsize  # it waits once it has this many new tokens
    is_tentative: bool = False  # its new tokens may be taken back, so they are never shared
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.read_at_once = self.prompt_length  # the tokens that transformers would have read in one pass

    @property
    def new_count(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def new_tokens(self) -> list[int]:
        """Those that have reached the host."""
        return self.tokens[self.prompt_length : len(self.tokens) - self.pending].tolist()

    @property
    def final_length(self) -> int:
        """Its tokens that cannot be taken back."""
        return self.prompt_length if self.is_tentative else len(self.tokens)

    @property
    def shareable_length(self) -> int:
        """Those of them that are stored, and that the host knows."""
        return min(self.final_length, self.computed, len(self.tokens) - self.pending)

    @property
    def can_step(self) -> bool:
        return self.finish_reason is None and self.new_count < min(self.max_new_tokens, self.allowance)

    @property
    def is_decoding(self) -> bool:
        """Whether its latest new token is all that the model has yet to read."""
        return self.computed == len(self.tokens) - 1 and self.computed >= self.prompt_length

    @property
    def position_axes(self) -> tuple[int, ...]:
        return () if self.prompt_positions is None else self.prompt_positions.shape[:-1]

    def new_position(self, index: int) -> int | np.ndarray:
        """Of a token after the prompt. An array ends in a dimension of size 1."""
        if self.prompt_positions is None:
            return index
        return self.prompt_positions[..., -1:] + (index + 1 - self.prompt_length)

    def positions(self, start: int, end: int) -> np.ndarray:
        result = np.arange(end - start) + self.new_position(start)
        if self.prompt_positions is not None:
            given = self.prompt_positions[..., start:end]
            result[..., : given.shape[-1]] = given
        return result

    def block_around(self, cut: int) -> tuple[int, int]:
        """See `Media.block_around`. Neither a chunk nor a shared prefix may end inside a block."""
        return (cut, cut) if self.media is None else self.media.block_around(cut)

    def variant(self, index: int) -> Variant:
        """Of the token at this index."""
        length = max(index + 1, self.read_at_once) + self.rope_lead
        if length <= self.rope.original_length:
            return Variant(self.adapter, 0)
        return Variant(self.adapter, length if self.rope.is_gradual else self.rope.original_length + 1)

    def variant_end(self, index: int) -> int:
        """The first later index whose token has another variant."""
        if self.variant(index).rope_length == 0:
            return self.rope.original_length - self.rope_lead
        if self.rope.is_gradual:
            return max(index + 1, self.read_at_once)
        return sys.maxsize

    @property
    def must_restart(self) -> bool:
        return self.rope.restarts and self.variant(0) != self.variant(len(self.tokens) - 1)

    @property
    def has_lost_state(self) -> bool:
        """Whether it was taken back to a token after which no recurrent state was kept."""
        return bool(self.states) and self.computed > 0 and self.computed not in self.states

    def end_with(self, reason: str) -> None:
        """Tokens that are still on the device come after the end, and are dropped."""
        del self.tokens[len(self.tokens) - self.pending :]
        self.pending = 0
        self.finish_reason = reason

    def receive(self, token: int, stop_tokens: frozenset[int]) -> None:
        """Takes its earliest pending token, or else one more."""
        if self.pending:
            self.tokens[-self.pending] = token
            self.pending -= 1
        else:
            self.tokens.append(token)
        if token in stop_tokens:
            self.end_with("stop")
        elif self.new_count - self.pending >= self.max_new_tokens:
            self.end_with("length")
