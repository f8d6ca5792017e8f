"""The records of the fused kernels. This module does not need Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._runtime.kernels.specs import Constant

L2_EPS = 1e-6  # of Gated DeltaNet's queries and keys


@dataclass(frozen=True)
class Tiles(Constant):
    """The part of a matrix product that a program works on at a time."""

    rows: int  # of x
    outputs: int  # rows of the weight
    inputs: int  # columns of both
    warps: int
    stages: int  # how many blocks of inputs are on their way at once
    splits: int = 1  # into how many parts such a block is cut, each for a warp of its own


@dataclass(frozen=True)
class Rotation(Constant):
    dim: int  # of a head
    rotary_dim: int
    interleaved: bool
    shared_angles: bool  # the two elements of a pair have one entry in cos and sin


@dataclass(frozen=True)
class Gating(Constant):
    """How an expert turns its first product into the input of its second."""

    activation: str
    limit: float  # 0 for none
    up_offset: float
    interleaved: bool  # gates and ups alternate. Otherwise all gates come first


@dataclass(frozen=True)
class DeltaNetShape(Constant):
    k_heads: int
    group: int  # value heads for each of those
    k_dim: int
    v_dim: int
    taps: int  # of the convolution
    history: int  # how many inputs its state holds
    activation: str
    gate_activation: str


class Heads(NamedTuple):
    """A tensor `[token, group, member, dim]` whose last stride is 1. A group is the heads that share a key head."""

    base: Any
    token: Any
    group: Any
    member: Any


class Pool(NamedTuple):
    """A tensor `[slot, head, row, column]`, as its address and strides."""

    base: Any
    slot: Any
    head: Any
    row: Any
    column: Any
