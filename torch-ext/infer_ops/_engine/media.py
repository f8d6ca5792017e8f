"""What images, video and sound add to a prompt: inputs for some of its tokens, and blocks that see both ways."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class TokenValues(NamedTuple):
    places: np.ndarray  # indices of tokens, in rising order
    values: Tensor  # [len(places), ...]


Inputs = dict[Hashable, TokenValues]  # the model knows what each name means


@dataclass
class Media:
    inputs: Inputs
    blocks: np.ndarray  # [n, 2], in order: each block's first token, and the one after its last
    # The windows of the layers in which a block's tokens see each other, and whether the window still holds there.
    block_windows: dict[int | None, bool]

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for _, values in self.inputs.values())

    def to(self, device: str) -> "Media":
        inputs = {name: TokenValues(places, values.to(device)) for name, (places, values) in self.inputs.items()}
        return replace(self, inputs=inputs)

    def block_around(self, cut: int) -> tuple[int, int]:
        """The block that a cut before this token would split, or else `(cut, cut)`."""
        for first, end in self.blocks[(self.blocks[:, 0] < cut) & (cut < self.blocks[:, 1])].tolist():
            return first, end
        return cut, cut

    def blocks_within(self, start: int, end: int, window: int | None) -> np.ndarray:
        """Those that count in layers with this window."""
        is_within = (self.blocks[:, 0] >= start) & (self.blocks[:, 1] <= end)
        return self.blocks[is_within & (window in self.block_windows)]


def key_ranges(media: Media | None, start: int, end: int, window: int | None) -> np.ndarray:
    """`[end - start, 2]`: the first key that each of these tokens sees, and the one after its last."""
    indices = np.arange(start, end)
    firsts = np.zeros_like(indices) if window is None else np.maximum(indices - window + 1, 0)
    ranges = np.stack([firsts, indices + 1], 1).astype(np.int32)
    if media is not None:
        for first, last in media.blocks_within(start, end, window):
            own = ranges[first - start : last - start]
            own[:, 1] = last
            if not media.block_windows[window]:
                own[:, 0] = np.minimum(own[:, 0], first)
    return ranges


def gather(parts: Iterable[tuple[Media | None, int, int]]) -> Inputs:
    """The inputs of a step in which each part's tokens from `start` to `end` follow those of the part before."""
    found: dict[Hashable, list[TokenValues]] = {}
    column = 0
    for media, start, end in parts:
        for name, (places, values) in media.inputs.items() if media else ():
            own = slice(*np.searchsorted(places, [start, end]))
            if own.start < own.stop:
                found.setdefault(name, []).append(TokenValues(places[own] + (column - start), values[own]))
        column += end - start
    return {name: _joined(each) for name, each in found.items()}


def _joined(parts: list[TokenValues]) -> TokenValues:
    """Values that had to wait on the host join the others on the device."""
    device = next((part.values.device for part in parts if not part.values.is_cpu), "cpu")
    places = np.concatenate([part.places for part in parts])
    return TokenValues(places, torch.cat([part.values.to(device) for part in parts]))
