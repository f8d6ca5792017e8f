"""The kernels' random draws in plain PyTorch, so that a seed gives the same tokens on every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.layout import STREAMS, TOKEN_NOISE, group_width

LOW_32_BITS = 2**32 - 1


class Noise(NamedTuple):
    """One int64 for each row, on the CPU."""

    seed: Tensor
    salt: Tensor
    position: Tensor

    def select(self, rows: Tensor) -> "Noise":
        return Noise(self.seed[rows], self.salt[rows], self.position[rows])

    def uniform(self, stream: int, index: Tensor) -> Tensor:
        """`[rows, n]` numbers strictly between 0 and 1."""
        salted_stream = stream + STREAMS * self.salt[:, None]
        position = self.position[:, None]
        counter = (index, salted_stream, position, position >> 32)
        return from_word(philox(counter, self.seed[:, None]))

    def draw(self, weights: Tensor, stream: int) -> Tensor:
        """A token of each row, in proportion to its weight. As in the kernels, its group is drawn first."""
        rows, vocab = weights.shape
        width = group_width(vocab)
        grouped = torch.nn.functional.pad(weights, (0, -vocab % width)).unflatten(1, (-1, width))
        group = self._race(grouped.sum(2), stream, torch.arange(grouped.shape[1])[None])

        used_width = min(width, vocab)
        token = group[:, None] * width + torch.arange(used_width)
        token_weights = grouped[torch.arange(rows), group, :used_width]
        return group * width + self._race(token_weights, stream, TOKEN_NOISE + token)

    def _race(self, weights: Tensor, stream: int, index: Tensor) -> Tensor:
        exponential = -torch.log1p(-self.uniform(stream, index))
        return (weights / exponential).argmax(1)


def from_word(word: Tensor) -> Tensor:
    """32 random bits as a number strictly between 0 and 1, rounded to fp32 as in the kernels."""
    return ((word.float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24).double()


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], key: Tensor) -> Tensor:
    """The first word of Philox-4x32-10. Products wrap around in int64, which leaves their bits right."""
    words = [word & LOW_32_BITS for word in counter]
    key_low = key & LOW_32_BITS
    key_high = (key >> 32) & LOW_32_BITS
    for _ in range(10):
        first_product = words[0] * 0xD2511F53
        second_product = words[2] * 0xCD9E8D57
        words = [
            ((second_product >> 32) ^ words[1] ^ key_low) & LOW_32_BITS,
            second_product & LOW_32_BITS,
            ((first_product >> 32) ^ words[3] ^ key_high) & LOW_32_BITS,
            first_product & LOW_32_BITS,
        ]
        key_low = (key_low + 0x9E3779B9) & LOW_32_BITS
        key_high = (key_high + 0xBB67AE85) & LOW_32_BITS
    return words[0]
