"""Counter-based random draws.

To draw in proportion to some weights, divide each by an exponential random number and take the largest of these
*speeds*. One such race picks a group, and a second picks a token in it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import layout, rows
from .rows import Row

TOKEN_NOISE = tl.constexpr(layout.TOKEN_NOISE)
STREAMS = tl.constexpr(layout.STREAMS)
TWO_TO_MINUS_32 = tl.constexpr(2.0**-32)
LARGEST_BELOW_ONE = tl.constexpr(0.99999994)  # in fp32


class Noise(NamedTuple):
    seed: Any
    salt: Any  # the row's number under FlashInfer's conventions, and otherwise 0
    position: Any  # of the token in its sequence


@triton.jit
def open_noise(
    seed: tl.tensor, offset: tl.tensor, row: Row, index: tl.tensor, depth: tl.tensor, SPEC: tl.constexpr
) -> Noise:
    """A row that lies `depth` tokens ahead draws as `sample` will when it gets there."""
    key = rows.parameter(seed, row.request, tl.int64) & 0x7FFFFFFFFFFFFFFF
    start = rows.parameter(offset, row.request, tl.int64)
    if SPEC.salted:
        salt = index
        position = start
    else:
        salt = index * 0
        position = start + depth
    return Noise(key, salt, position)


@triton.jit
def from_word(word: tl.tensor) -> tl.tensor:
    """Strictly between 0 and 1. Near 0, where unlikely events are decided, all 32 bits count."""
    return tl.minimum((word.to(tl.float32) + 0.5) * TWO_TO_MINUS_32, LARGEST_BELOW_ONE)


@triton.jit
def uniform(noise: Noise, stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    zero = (index * 0).to(tl.uint32)
    salted_stream = zero + (noise.salt * STREAMS + stream).to(tl.uint32)
    position_low = zero + noise.position.to(tl.uint32)
    position_high = zero + (noise.position >> 32).to(tl.uint32)
    key_low = noise.seed.to(tl.uint32)
    key_high = (noise.seed >> 32).to(tl.uint32)
    word, _, _, _ = tl.philox_impl(index.to(tl.uint32), salted_stream, position_low, position_high, key_low, key_high)
    return from_word(word)


@triton.jit
def speeds(weights: tl.tensor, noise: Noise, stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Each is the greatest with a probability in proportion to its weight."""
    u = uniform(noise, stream, index)
    # For a small u, 1 - u would lose its bits, so the logarithm's series is used.
    exponential = tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3))), -tl.log(1 - u))
    return weights / exponential


@triton.jit
def draw_group(masses: tl.tensor, noise: Noise, stream: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Draws a group, and returns its first token."""
    return tl.argmax(speeds(masses, noise, stream, tl.arange(0, SPEC.lanes)), 0) * SPEC.width


@triton.jit
def draw_token(first: tl.tensor, weights: tl.tensor, noise: Noise, stream: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Draws a token of the group that starts at `first`, and returns its place in that group."""
    return tl.argmax(speeds(weights, noise, stream, first + tl.arange(0, SPEC.width) + TOKEN_NOISE), 0)
