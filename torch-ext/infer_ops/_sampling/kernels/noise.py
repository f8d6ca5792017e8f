"""Counter-based random draws: races between exponential clocks, first among groups, then within the winner."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import layout, rows
from .rows import Row

TOKEN_NOISE = tl.constexpr(layout.TOKEN_NOISE)


class Noise(NamedTuple):
    seed: Any
    salt: Any
    position: Any


@triton.jit
def open_noise(
    seed: tl.tensor, offset: tl.tensor, row: Row, index: tl.tensor, depth: tl.tensor, SPEC: tl.constexpr
) -> Noise:
    """A row that lies `depth` tokens ahead draws as `sample` will when it gets there."""
    key = rows.parameter(seed, row.request, tl.int64) & 0x7FFFFFFFFFFFFFFF
    start = rows.parameter(offset, row.request, tl.int64)
    return Noise(key, index if SPEC.salted else index * 0, start if SPEC.salted else start + depth)


@triton.jit
def from_word(word: tl.tensor) -> tl.tensor:
    """Strictly between 0 and 1. Near 0, where unlikely events are decided, all 32 bits count."""
    return tl.minimum((word.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)


@triton.jit
def uniform(noise: Noise, stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    zero = (index * 0).to(tl.uint32)
    lane = zero + (noise.salt * 8 + stream).to(tl.uint32)
    low, high = zero + noise.position.to(tl.uint32), zero + (noise.position >> 32).to(tl.uint32)
    key_low, key_high = noise.seed.to(tl.uint32), (noise.seed >> 32).to(tl.uint32)
    word, _, _, _ = tl.philox_impl(index.to(tl.uint32), lane, low, high, key_low, key_high)
    return from_word(word)


@triton.jit
def speeds(weights: tl.tensor, noise: Noise, stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Each is the greatest with a probability in proportion to its weight."""
    u = uniform(noise, stream, index)
    return weights / tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3))), -tl.log(1 - u))


@triton.jit
def draw_group(masses: tl.tensor, noise: Noise, stream: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The first token of a group."""
    return tl.argmax(speeds(masses, noise, stream, tl.arange(0, SPEC.lanes)), 0) * SPEC.width


@triton.jit
def draw_token(first: tl.tensor, weights: tl.tensor, noise: Noise, stream: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A place in the group that starts at `first`."""
    return tl.argmax(speeds(weights, noise, stream, first + tl.arange(0, SPEC.width) + TOKEN_NOISE), 0)
