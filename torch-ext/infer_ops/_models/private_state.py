"""What transformers' recurrent layers ask of their cache. It is not public, and differs between releases.

`tests/hf/test_hybrids.py` runs each kind of layer on it. One that asks for anything else fails, and is refused.
"""

from typing import Any

import torch
from torch import Tensor

CACHE_ARGUMENTS = "cache", "cache_params", "past_key_values"
MASK_ARGUMENTS = "attention_mask", "conv_mask"
KNOWN_ARGUMENTS = *CACHE_ARGUMENTS, *MASK_ARGUMENTS, "position_embeddings"  # MiniMax takes those, and ignores them


class CarriedState:
    """Stands in for both the cache and its layer, in one call of one mixer. States are named `conv0`, `recurrent0`."""

    record_past = False

    def __init__(self, states: dict[str, Tensor]) -> None:
        """Without states, the rows are at the start of their texts."""
        self._has_past = bool(states)
        self.conv_states = _numbered(states, "conv")
        self.recurrent_states = _numbered(states, "recurrent")

    def by_name(self) -> dict[str, Tensor]:
        states = {f"conv{number}": state for number, state in self.conv_states.items()}
        return states | {f"recurrent{number}": state for number, state in self.recurrent_states.items()}

    @property
    def layers(self) -> "CarriedState":
        return self

    def __getitem__(self, layer_idx: int) -> "CarriedState":
        return self

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self._has_past

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.conv_states.get(state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_states.get(state_idx)

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        """Takes the new inputs `[B, channels, T]` of a convolution, and returns them after the earlier ones."""
        conv_kernel_size = conv_kernel_size or conv_states.shape[-1]
        if state_idx in self.conv_states:
            conv_states = torch.cat([self.conv_states[state_idx], conv_states], -1)
        elif conv_states.shape[-1] < conv_kernel_size:
            conv_states = torch.nn.functional.pad(conv_states, (conv_kernel_size - conv_states.shape[-1], 0))
        self.conv_states[state_idx] = conv_states[..., -conv_kernel_size:]
        return conv_states

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The store counts the tokens."""

    def get_linear_cache(self, layer_idx: int) -> Tensor | None:
        """MiniMax has names of its own."""
        return self.get_recurrent_state(layer_idx)

    def set_linear_cache(self, layer_idx: int, linear_cache: Tensor) -> None:
        self.update_recurrent_state(linear_cache, layer_idx)


def _numbered(states: dict[str, Tensor], kind: str) -> dict[int, Tensor]:
    return {int(name.removeprefix(kind)): state for name, state in states.items() if name.startswith(kind)}
