"""flash-attn's packing of the tokens that a mask chooses. Unlike `unpad`, it takes masks with gaps."""

import torch
from torch import Tensor

from ..._runtime import checks as check

__all__ = ["index_first_axis", "pad_input", "unpad_input"]

_ROWS = (*check.STORED, *check.INDICES, torch.float64)
_MASKS = (torch.bool, torch.uint8, *check.INDICES, *check.FLOATS)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows `indices` of `input`."""
    check.tensor("input", input, _ROWS)
    return input.index_select(0, check.vector("indices", indices, input.device))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `hidden_states [B, T, ...]` that either mask `[B, T]` has. It waits for the device.

    Returns:
        The tokens, their flat indices, `cu_seqlens`, the longest length, and each row's count in `attention_mask`.
    """
    check.tensor("hidden_states", hidden_states, _ROWS)
    used = _chosen("attention_mask", attention_mask, hidden_states)
    kept = used
    if unused_mask is not None:
        kept = used | _chosen("unused_mask", unused_mask, hidden_states)
    indices = kept.flatten().nonzero()[:, 0]
    lengths = kept.sum(1, dtype=torch.int32)
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)])
    longest = max(lengths.tolist(), default=0)
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, bounds, longest, used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`. Returns `[batch, seqlen, ...]`, with zeros for the padding."""
    check.tensor("hidden_states", hidden_states, _ROWS)
    indices = check.vector("indices", indices, hidden_states.device, hidden_states.shape[0], "one for each token")
    rows = (check.integer("batch", batch, minimum=0), check.integer("seqlen", seqlen, minimum=0))
    padded = hidden_states.new_zeros((rows[0] * rows[1], *hidden_states.shape[1:]))
    padded[indices] = hidden_states
    return padded.unflatten(0, rows)


def _chosen(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    check.tensor(name, mask, _MASKS, hidden_states.device, (2,))
    check.shape(name, mask, hidden_states.shape[:2], "one for each token")
    return mask != 0
