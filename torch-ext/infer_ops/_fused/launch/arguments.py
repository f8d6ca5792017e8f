"""The arguments that several fused kernels share."""

from typing import Any

from torch import Tensor

from ..call import Normalization
from ..kernels.specs import Tiles


def norm(normalization: Normalization) -> dict[str, Any]:
    return {"norm_weight": normalization.weight, "eps": normalization.eps, "ZERO_CENTERED": normalization.zero_centered}


def tiled(tiles: Tiles) -> dict[str, Any]:
    return {"TILES": tiles, "num_warps": tiles.warps, "num_stages": tiles.stages}


def row_stride(x: Tensor) -> int:
    """A single row's stride is arbitrary, and should not fork a variant."""
    return x.stride(0) if x.shape[0] > 1 else x.shape[1]
