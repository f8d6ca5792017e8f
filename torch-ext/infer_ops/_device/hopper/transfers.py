"""Moves tiles between global and shared memory with TMA, through rings of buffers.

TMA clips a copy only at the edges of its tensor, but a tile must stop at the end of its sequence: what follows may be
NaN, or another sequence's output. So a tensor is described as `[rewind, head, end, token, dim]`, where `end` and
`token` both have the token stride and `token` has size SPAN. Token t of a sequence that ends at e is `(e, SPAN - e +
t)`, which leaves the tensor exactly when t reaches e: loads then give zeros and stores are dropped. That address is
SPAN tokens too far, and index SPAN of `rewind`, whose stride is 2^64 / SPAN less the token stride, takes it back by
wrapping around. Moving the base back instead would fault, since the hardware needs it to be mapped. A batch entry adds
to `end`.
"""

from typing import Any, NamedTuple

from ..specs import TMA_SPAN
from .versions import (
    Buffer,
    Descriptor,
    as_block,
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
)

SPAN = gl.constexpr(TMA_SPAN)


class Tiled(NamedTuple):
    descriptor: Any
    outer_tokens: Any  # the batch stride, in tokens


class Ring(NamedTuple):
    """Use number n of the ring takes buffer `n % stages`."""

    buffers: Any
    full: Any
    empty: Any


@jit
def allocate(descriptor: Descriptor, COUNT: gl.constexpr) -> Buffer:
    SHAPE: gl.constexpr = [descriptor.block_shape[3], descriptor.block_shape[4]]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(SHAPE, descriptor.dtype)
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, SHAPE[0], SHAPE[1]], LAYOUT)


@jit
def make_ring(descriptor: Descriptor, STAGES: gl.constexpr, READERS: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=READERS)
    return Ring(allocate(descriptor, STAGES), full, empty)


@jit
def _slot(ring: Ring, use: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A use's buffer and its barriers' phase."""
    STAGES: gl.constexpr = ring.buffers.shape[0]
    unsigned = use.to(gl.uint32)
    return (unsigned % STAGES).to(gl.int32), (unsigned // STAGES & 1).to(gl.int32)


@jit
def _coordinates(tensor: Tiled, outer: gl.tensor, head: gl.tensor, token: gl.tensor, end: gl.tensor) -> gl.tuple:
    return SPAN, head, outer * tensor.outer_tokens + end, SPAN - end + token, 0


@jit
def refill(
    ring: Ring, use: gl.tensor, tensor: Tiled, outer: gl.tensor, head: gl.tensor, token: gl.tensor, end: gl.tensor
) -> None:
    stage, phase = _slot(ring, use)
    mbarrier.wait(ring.empty.index(stage), phase ^ 1)
    mbarrier.expect(ring.full.index(stage), tensor.descriptor.block_type.nbytes)
    block = as_block(tensor.descriptor, ring.buffers.index(stage))
    tma_load(tensor.descriptor, _coordinates(tensor, outer, head, token, end), ring.full.index(stage), block)


@jit
def acquire(ring: Ring, use: gl.tensor) -> Buffer:
    stage, phase = _slot(ring, use)
    mbarrier.wait(ring.full.index(stage), phase)
    return ring.buffers.index(stage)


@jit
def release(ring: Ring, use: gl.tensor) -> None:
    stage, _ = _slot(ring, use)
    mbarrier.arrive(ring.empty.index(stage))


@jit
def write(
    buffer: Buffer, tile: gl.tensor, tensor: Tiled, outer: gl.tensor, head: gl.tensor, token: gl.tensor, end: gl.tensor
) -> None:
    """Starts a store through `buffer`, once the previous one has left it."""
    tma_store_wait(0)
    barrier()
    buffer.store(tile)
    fence_async_shared()
    barrier()
    tma_store(tensor.descriptor, _coordinates(tensor, outer, head, token, end), as_block(tensor.descriptor, buffer))
