"""The keys that each query of a step sees, where a causal mask and a window do not say it all."""

import numpy as np

from .. import media
from ..step import Arrays, Work
from .base import LayerSpec


def of_chunks(layers: list[LayerSpec], indices: np.ndarray) -> Arrays:
    """For each length of chunk that a layer has. `indices` has each token's in its own text."""
    arrays = {}
    for chunk in {layer.window for layer in layers if layer.is_chunked and layer.window}:
        ranges = np.stack([indices - indices % chunk, indices + 1], -1)
        arrays[f"chunk_ranges{chunk}"] = ranges.astype(np.int32)
    return arrays


def of_blocks(works: list[Work], layers: list[LayerSpec], width: int) -> Arrays:
    """For each window in whose layers some block of a prefill step sees both ways. They replace the causal mask."""
    arrays = {}
    for window in dict.fromkeys(layer.window for layer in layers):
        if any(own.media and len(own.media.blocks_within(start, end, window)) for own, start, end, _ in works):
            ranges = np.concatenate([media.key_ranges(own.media, start, end, window) for own, start, end, _ in works])
            arrays[f"block_ranges{window}"] = np.pad(ranges, ((0, width - len(ranges)), (0, 0)))
    return arrays
