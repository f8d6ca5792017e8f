"""The arithmetic that gives a row the same bits in any batch, tile or kernel.

Keys are cut at fixed positions into segments, and those into blocks. Each segment starts a softmax state of its own,
and both blocks and segments are folded from the last to the first. Hidden keys change no bit, so it does not matter how
many of them a tile visits. These kernels are compiled without fused multiply-adds, which a compiler places freely.
"""

import triton
import triton.language as tl

from .. import specs
from .softmax import FLOOR, State

# Short segments spread a short sequence over the card. Long ones keep a long sequence's fold short.
SHORT = tl.constexpr(specs.SHORT_SEGMENT)
LONG = tl.constexpr(specs.LONG_SEGMENT)
LONG_FROM = tl.constexpr(specs.LONG_SEGMENTS_FROM)


@triton.jit
def index(key: tl.tensor) -> tl.tensor:
    """Of the segment that holds the key."""
    return tl.where(key < LONG_FROM, key // SHORT, LONG_FROM // SHORT + (key - LONG_FROM) // LONG)


@triton.jit
def count(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys > 0, index(keys - 1) + 1, 0)


@triton.jit
def start(segment: tl.tensor) -> tl.tensor:
    """The segment's first key."""
    return SHORT * segment + (LONG - SHORT) * tl.maximum(segment - LONG_FROM // SHORT, 0)


@triton.jit
def is_start(key: tl.tensor) -> tl.tensor:
    return (key & tl.where(key < LONG_FROM, SHORT - 1, LONG - 1)) == 0


@triton.jit
def from_sink(sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The peak and the total that the fold starts from."""
    peak = tl.maximum(sink, FLOOR)
    return peak, tl.exp2(sink - peak)


@triton.jit
def shares(peak: tl.tensor, total: tl.tensor, own_peak: tl.tensor, own_total: tl.tensor) -> tuple[tl.tensor, ...]:
    """The joint peak and total, and what to multiply the earlier sums and the segment's own by."""
    new_peak = tl.maximum(peak, own_peak)
    decay = tl.exp2(peak - new_peak)
    weight = tl.exp2(own_peak - new_peak)
    return new_peak, total * decay + own_total * weight, decay, weight


@triton.jit
def fold(state: State, own: State) -> State:
    peak, total, decay, weight = shares(state.peak, state.total, own.peak, own.total)
    return State(state.acc * decay[:, None] + own.acc * weight[:, None], peak, total)


@triton.jit
def pack(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """As one int64, which stands in for the LSE of a split whose sums are not normalised."""
    high = peak.to(tl.int32, bitcast=True).to(tl.int64) << 32
    low = total.to(tl.uint32, bitcast=True).to(tl.int64)
    return high | low


@triton.jit
def unpack(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peak = (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    total = word.to(tl.int32).to(tl.float32, bitcast=True)
    return peak, total
