"""Runs a transformers model over the caller's offloaded or compressed cache, which keeps the batch's padding."""

from typing import Any

import torch
from torch import Tensor

from .. import OffloadedCache, register
from .forward import Forward
from .inputs import Prompt
from .settings import refuse


class CachedModel:
    """The methods are those of `PagedModel`."""

    in_lockstep = True  # the cache has one length for all rows

    def __init__(self, model: Any, prompt: Prompt, last_position: int, argument: dict[str, Any], drafts: int) -> None:
        """`argument` is the cache under its keyword. It may hold the start of the prompt."""
        self.forward, self.prompt, self.argument = Forward(model, register(), last_position), prompt, argument
        (self.cache,) = argument.values()
        name, held, width = type(self.cache).__name__, self.cache.get_seq_length(), prompt.ids.shape[1]
        if drafts and (any(self.cache.is_sliding) or not isinstance(self.cache, OffloadedCache)):
            where = "its sliding-window layers" if isinstance(self.cache, OffloadedCache) else "it"
            refuse(f"speculation with {name}: rejected drafts cannot be taken out of {where}")
        if not prompt.mask[:, -1].all():
            refuse(f"padding on the right with {name}")
        if held >= width:
            raise ValueError(f"input_ids must hold the {name}'s {held} tokens and at least one more, got {width}")

    def reserve(self, new_tokens: int) -> None:
        """These caches find their own room."""

    def prefill(self, chunk: int) -> Tensor:
        unread = (x[:, self.cache.get_seq_length() :] for x in (self.prompt.ids, self.prompt.mask.cumsum(1) - 1))
        for tokens, positions in zip(*(x.split(chunk, 1) for x in unread), strict=True):
            logits = self._run(tokens, positions, 1)
        return logits[:, 0]

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._run(tokens, positions, tokens.shape[1])

    def rewind(self, new_tokens: int) -> None:
        """Leaves the cache with the prompt and all but the last of that many tokens."""
        if excess := self.cache.get_seq_length() - (self.prompt.ids.shape[1] + new_tokens - 1):
            self.cache.crop(-excess)

    @property
    def kv_bytes(self) -> int:
        sliding = [layer for layer in self.cache.layers if layer.is_sliding]
        return self.cache.device_bytes + sum(layer.keys.nbytes + layer.values.nbytes for layer in sliding)

    def _run(self, tokens: Tensor, positions: Tensor, keep: int) -> Tensor:
        width, end, mask = self.prompt.ids.shape[1], self.cache.get_seq_length() + tokens.shape[1], None
        if min(self.prompt.lengths) < width:
            mask = torch.nn.functional.pad(self.prompt.mask[:, :end], (0, max(end - width, 0)), value=True)
        return self.forward(tokens, positions, keep, attention_mask=mask, use_cache=True, **self.argument)
