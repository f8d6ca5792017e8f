"""Runs a transformers model over the caller's offloaded or compressed cache, which keeps the batch's padding."""

from collections.abc import Callable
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

    def __init__(
        self,
        model: Any,
        prompt: Prompt,
        last_position: int,
        argument: dict[str, Any],
        drafts: int,
        text: Callable[[], Tensor],
    ) -> None:
        """`argument` is the cache under its keyword, and may hold the prompt's start. `text()` is the result so far."""
        self.forward, self.prompt, self.argument = Forward(model, register(), last_position), prompt, argument
        (self.cache,), self.text = argument.values(), text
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
        for tokens in self.prompt.ids[:, self.cache.get_seq_length() :].split(chunk, 1):
            logits = self._run(tokens, 1)
        return logits[:, 0]

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The cache keeps only what the caller gets back, so accepted drafts are read again with the next step."""
        unread, drafts = self.text()[:, self.cache.get_seq_length() :].to(tokens.device), tokens[:, 1:]
        logits = self._run(torch.cat([unread, drafts], 1), tokens.shape[1])
        if drafts.shape[1]:
            self.cache.crop(-drafts.shape[1])
        return logits

    @property
    def kv_bytes(self) -> int:
        sliding = [layer for layer in self.cache.layers if layer.is_sliding]
        return self.cache.device_bytes + sum(layer.keys.nbytes + layer.values.nbytes for layer in sliding)

    def _run(self, tokens: Tensor, keep: int) -> Tensor:
        width, end = self.prompt.ids.shape[1], self.cache.get_seq_length() + tokens.shape[1]
        mask = torch.nn.functional.pad(self.prompt.mask[:, :end], (0, max(end - width, 0)), value=True)
        positions, is_padded = mask.cumsum(1)[:, -tokens.shape[1] :] - 1, min(self.prompt.lengths) < width
        arguments = {"attention_mask": mask if is_padded else None, "use_cache": True, **self.argument}
        return self.forward(tokens, positions, keep, **arguments)
