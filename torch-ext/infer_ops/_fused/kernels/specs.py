"""The compile-time records of the fused kernels. This module does not need Triton."""

from dataclasses import dataclass

from ..._runtime.kernels.specs import Constant


@dataclass(frozen=True)
class Tiles(Constant):
    """The part of a matrix product that a program works on at a time."""

    rows: int  # of x
    outputs: int  # rows of the weight
    inputs: int  # columns of both
    warps: int
    stages: int  # how many blocks of inputs are on their way at once


@dataclass(frozen=True)
class Rotation(Constant):
    dim: int  # of a head
    rotary_dim: int
    interleaved: bool
    shared_angles: bool  # the two elements of a pair have one entry in cos and sin
