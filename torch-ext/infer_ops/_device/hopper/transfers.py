"""Moves tiles between global and shared memory with TMA, through rings of buffers.

TMA clips a copy only at the edges of its tensor, but a tile must stop at the end of its sequence: what follows may be
NaN, or another sequence's output. So a tensor of L tokens is described as `[outer, head, end, token, dim]`, where `end`
and `token` both have the token stride and the base lies L tokens early. Token t of a sequence that ends at e is then
`(e, L - e + t)`, which leaves the tensor exactly when t reaches e. Loads past it give zeros and stores are dropped.
"""

from typing import Any, NamedTuple

from .versions import Buffer, Descriptor, barrier, fence_async_shared, gl, jit, mbarrier, tma_load, tma_store, tma_store_wait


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
def _as_block(descriptor: Descriptor, buffer: Buffer) -> Buffer:
    return buffer._reinterpret(descriptor.dtype, descriptor.block_shape, descriptor.layout)


@jit
def refill(
    ring: Ring, use: gl.tensor, descriptor: Descriptor, outer: gl.tensor, head: gl.tensor, token: gl.tensor, end: gl.tensor
) -> None:
    stage, phase = _slot(ring, use)
    mbarrier.wait(ring.empty.index(stage), phase ^ 1)
    mbarrier.expect(ring.full.index(stage), descriptor.block_type.nbytes)
    place = [outer, head, end, descriptor.shape[3] - end + token, 0]
    tma_load(descriptor, place, ring.full.index(stage), _as_block(descriptor, ring.buffers.index(stage)))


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
    buffer: Buffer, tile: gl.tensor, descriptor: Descriptor, outer: gl.tensor, head: gl.tensor, token: gl.tensor, end: gl.tensor
) -> None:
    """Starts a store through `buffer`, once the previous one has left it."""
    tma_store_wait(0)
    barrier()
    buffer.store(tile)
    fence_async_shared()
    barrier()
    tma_store(descriptor, [outer, head, end, descriptor.shape[3] - end + token, 0], _as_block(descriptor, buffer))
