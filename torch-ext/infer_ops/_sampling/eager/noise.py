"""The kernels' random draws in plain PyTorch, so that a seed gives the same tokens on every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.layout import TOKEN_NOISE, group_width

WORD = 2**32 - 1


class Noise(NamedTuple):
    """One int64 for each row."""

    seed: Tensor
    salt: Tensor
    position: Tensor

    def select(self, rows: Tensor) -> "Noise":
        return Noise(self.seed[rows], self.salt[rows], self.position[rows])

    def uniform(self, stream: int | Tensor, index: Tensor) -> Tensor:
        """`[rows, n]` numbers strictly between 0 and 1."""
        counter = index, (stream + 8 * self.salt)[:, None], self.position[:, None], self.position[:, None] >> 32
        return from_word(philox(counter, self.seed[:, None]))

    def draw(self, weights: Tensor, stream: int | Tensor) -> Tensor:
        """A token of each row, in proportion to its weight."""
        width = group_width(weights.shape[1])
        grouped = torch.nn.functional.pad(weights, (0, -weights.shape[1] % width)).unflatten(1, (-1, width))
        group = self._race(grouped.sum(2), stream, torch.arange(grouped.shape[1])[None])
        token = group[:, None] * width + torch.arange(min(width, weights.shape[1]))
        own = grouped[torch.arange(len(group)), group, : token.shape[1]]
        return group * width + self._race(own, stream, TOKEN_NOISE + token)

    def _race(self, weights: Tensor, stream: int | Tensor, index: Tensor) -> Tensor:
        return (weights / -torch.log1p(-self.uniform(stream, index))).argmax(1)


def from_word(word: Tensor) -> Tensor:
    return ((word.float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24).double()


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], key: Tensor) -> Tensor:
    """The first word of Philox-4x32-10. Products wrap around in int64, which leaves their bits right."""
    a, b, c, d = (part & WORD for part in counter)
    low, high = key & WORD, key >> 32 & WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32 ^ b ^ low) & WORD, second & WORD, (first >> 32 ^ d ^ high) & WORD, first & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return a
