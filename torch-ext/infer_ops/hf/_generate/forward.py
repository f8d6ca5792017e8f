"""Calls a transformers model with an attention function other than the one that it was loaded with."""

import inspect
import threading
from typing import Any

from torch import Tensor

TURN = threading.RLock()  # threads share a model's config, and the stream on which steps are captured


class Forward:
    def __init__(self, model: Any, attention: str, last_position: int) -> None:
        """No token that counts lies past `last_position`. Drafts may, and a table of learned positions may end."""
        self.model, self.attention, self.last_position = model, attention, last_position
        self.config = model.config.get_text_config(decoder=True)
        self.selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def __call__(self, tokens: Tensor, positions: Tensor, keep: int | Tensor, **arguments: Any) -> Tensor:
        """From `[B, T]` to the logits `[B, kept, V]` of the last `keep` tokens, or of those at the indices `keep`."""
        if self.selects_logits:
            arguments["logits_to_keep"] = keep
        arguments |= {"input_ids": tokens, "position_ids": positions.clamp(0, self.last_position), "return_dict": True}
        with TURN:
            loaded = self.config._attn_implementation
            self.config._attn_implementation = {"": self.attention}  # this form leaves sub-configs alone
            try:
                logits = self.model(**arguments).logits
            finally:
                self.config._attn_implementation = {"": loaded}
        return logits if self.selects_logits else logits[:, -keep:] if isinstance(keep, int) else logits[:, keep]
