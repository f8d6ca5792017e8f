"""The rows' tokens on the device, and the sampling that extends them.

Between calls of `reserve`, every tensor here is changed in place and none is read back, so a graph can replay it.
"""

from typing import Any

import torch
from torch import Tensor

from ... import pad, sample, unpad, verify
from .inputs import Prompt
from .settings import Settings


class Batch:
    def __init__(self, prompt: Prompt, settings: Settings) -> None:
        self.settings, self.longest = settings, max(prompt.lengths)
        self.prompt_lengths = prompt.mask.sum(1)
        self.lengths = self.prompt_lengths.clone()
        packed = unpad(prompt.ids, mask=prompt.mask, token_num=sum(prompt.lengths)).tokens
        self.tokens = pad(packed, self.lengths, width=self.longest, value=-1)  # each row's real tokens, then -1
        self.done = torch.zeros_like(self.lengths, dtype=torch.bool)  # such a row repeats its step, and keeps nothing
        self.drafted, self.accepted = (self.lengths.new_zeros(()) for _ in range(2))
        self.eos, self.too_early = (self.lengths.new_tensor(ids) for ids in (settings.eos, settings.too_early))
        self.early_words: Tensor | None = None
        # A token depends on its row's seed and its place alone, so speculation changes none, and a step needs no RNG.
        self.seeds = None
        if settings.sampler["temperature"]:
            self.seeds = torch.randint(2**62, self.lengths.shape, device="cpu").to(self.lengths.device)

    def reserve(self, new_tokens: int) -> None:
        more = self.longest + new_tokens - self.tokens.shape[1]
        self.tokens = torch.nn.functional.pad(self.tokens, (0, more), value=-1)

    def span(self, first: int, count: int) -> Tensor:
        """`[B, count]` positions. `first` counts from each row's end, where -1 is its last token."""
        return self.lengths[:, None] + torch.arange(first, first + count, device=self.lengths.device)

    def start(self, logits: Tensor) -> Tensor:
        """Draws each row's first token from `[B, V]`."""
        if self.settings.min_new and self.settings.too_early:
            bits = torch.arange(32, device=logits.device)
            ids = torch.arange(0, logits.shape[1], 32, device=logits.device)[:, None] + bits
            self.early_words = (torch.isin(ids, self.too_early, invert=True).long() << bits).sum(1).int()
        return self.append(self.draw(logits))

    def draw(self, logits: Tensor, drafts: Tensor | None = None) -> Tensor:
        """From `[B, V]`, the tokens `[B, 1]` that follow the rows and their `drafts`."""
        ahead = 0 if drafts is None else drafts.shape[1]
        allowed = self._allowed(ahead, 1)
        options = self._options(ahead, drafts)
        tokens = sample(logits, allowed_tokens=None if allowed is None else allowed[:, 0], **options)
        assert isinstance(tokens, Tensor)
        return tokens[:, None]

    def accept(self, logits: Tensor, drafts: Tensor, in_lockstep: bool) -> Tensor:
        """Appends the `drafts [B, k]` that `logits [B, k + 1, V]` bear out, and one more token."""
        count = drafts.shape[1]
        drafts = drafts.masked_fill(self.done[:, None] | (self._places(1, count) >= self.settings.max_new), -1)
        accepted, tokens = verify(logits, None, drafts, allowed_tokens=self._allowed(0, count + 1), **self._options())
        if in_lockstep:
            fewest = accepted.masked_fill(self.done, count).amin()
            tokens = tokens.masked_fill(torch.arange(count + 1, device=tokens.device) > fewest, -1)
        tokens = self.append(tokens)
        self.drafted += (drafts >= 0).sum()
        self.accepted += accepted.minimum((tokens >= 0).sum(1)).sum()
        return tokens

    def append(self, tokens: Tensor) -> Tensor:
        """Adds `[B, n]` tokens, padded with -1, up to each row's end. Returns them with -1 for those past it."""
        is_eos = ((tokens[..., None] == self.eos).any(2) & (tokens >= 0)).long()  # some pass an EOS of -1 for none
        tokens = tokens.masked_fill(self.done[:, None] | (is_eos.cumsum(1) > is_eos), -1)
        self.tokens.scatter_(1, self.span(0, tokens.shape[1]), tokens)
        self.lengths += (tokens >= 0).sum(1)
        self.done |= is_eos.any(1) | (self.lengths - self.prompt_lengths >= self.settings.max_new)
        return tokens

    def _places(self, first: int, count: int) -> Tensor:
        """As `span`, but counted from the end of the prompt."""
        return self.span(first, count) - self.prompt_lengths[:, None]

    def _options(self, ahead: int = 0, drafts: Tensor | None = None) -> dict[str, Any]:
        options = dict(self.settings.sampler)
        if self.seeds is not None:
            options |= {"seed": self.seeds, "offset": self._places(ahead, 1)}
        if options["repetition_penalty"] != 1:
            options |= {"prompt_tokens": self.tokens, "output_tokens": drafts}
        return options

    def _allowed(self, first: int, count: int) -> Tensor | None:
        """`[B, count, words]`, with a bit for each token."""
        if self.early_words is None:
            return None
        is_late = self._places(first, count) >= self.settings.min_new
        return self.early_words | -is_late[..., None].int()
