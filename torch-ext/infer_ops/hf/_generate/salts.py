"""Hashes of what a prompt has beside its tokens. Prompts share pages only as far as these are equal too.

They are the same in every process, since they are saved with a cache. Plain text has zeros.
"""

import numpy as np
import torch
from torch import Tensor

from ..._engine.media import Media
from ..._engine.sharing import digest_of
from ..._runtime import checks as check


def mix(values: np.ndarray) -> np.ndarray:
    """Spreads each value over all 64 bits, and keeps 0."""
    return (values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def of_vectors(vectors: Tensor) -> np.ndarray:
    """Of the bits of each row of `[tokens, width]`."""
    places = mix(np.arange(1, vectors.shape[1] + 1)).view(np.uint64)
    factors = torch.from_numpy(mix(places ^ (places >> np.uint64(31))) | 1).to(vectors.device)
    words = check.as_words(vectors.contiguous())
    return torch.cat([(part.long() * factors).sum(1) for part in words.split(4096)]).cpu().numpy()


def of_positions(positions: np.ndarray, real: np.ndarray) -> np.ndarray:
    """`[B, T]`, from `[B, T]` or `[axes, B, T]`.

    On several axes, only the jumps count. So an answer has the same keys when it comes back in the next prompt.
    """
    offsets = np.where(real, positions - (real.cumsum(1) - 1), 0)
    if positions.ndim == 2:
        return mix(offsets)
    salts = np.zeros(real.shape, np.int64)
    for row, is_real in enumerate(real):
        for axis in offsets[:, row, is_real]:
            salts[row, is_real] = _scramble(salts[row, is_real] + np.diff(axis, prepend=0))
    return salts


def of_media(media: Media, length: int) -> np.ndarray:
    salts = np.zeros(length, np.int64)
    for name, (places, values) in media.inputs.items():
        if len(places):
            vectors = values.reshape(len(places), -1)
            vectors = vectors if vectors.is_floating_point() else vectors.float()
            salts[places] ^= _scramble(of_vectors(vectors) ^ digest_of(repr(name).encode()))
    return salts


def join_blocks(keys: np.ndarray, media: Media) -> np.ndarray:
    """A token in a block depends on the whole block, so its key must too."""
    keys = keys.copy()
    for first, end in media.blocks:
        keys[first:end] ^= digest_of(keys[first:end].tobytes())
    return keys


def _scramble(values: np.ndarray) -> np.ndarray:
    """As `mix`, but sums of its results do not cancel."""
    mixed = mix(values).view(np.uint64)
    return mix(mixed ^ (mixed >> np.uint64(31)))
