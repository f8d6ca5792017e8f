"""Bit counting, in a form that runs everywhere and that compilers turn into one instruction."""

import triton
import triton.language as tl


@triton.jit
def count(word: tl.tensor) -> tl.tensor:
    """The set bits of an int32."""
    bits = word.to(tl.uint32, bitcast=True)
    # Sums over each 2 bits, then each 4, then each byte. The product adds the four bytes up in the top one.
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    return ((bits * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def depth(word: tl.tensor) -> tl.tensor:
    """A draft token's distance from the root: the set bits of its int64 tree mask, less its own."""
    return count(word.to(tl.int32)) + count((word >> 32).to(tl.int32)) - 1
