"""Rings of shared-memory buffers, which pass tiles from the producer to the consumers.

A buffer's width is a power of two, so a tile of 192 columns is held as three panels of 64.
"""

from typing import Any, NamedTuple

from .versions import Buffer, gl, jit, mbarrier


class Ring(NamedTuple):
    """Use number n of the ring takes stage `n % stages`."""

    buffers: Any  # [stages * panels, rows, columns]
    full: Any
    empty: Any


@jit
def allocate(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Buffer:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], LAYOUT)


@jit
def make(buffers: Buffer, STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=WRITERS)
        mbarrier.init(empty.index(stage), count=READERS)
    return Ring(buffers, full, empty)


@jit
def _slot(ring: Ring, use: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A use's stage and its barriers' phase."""
    STAGES: gl.constexpr = ring.full.shape[0]
    unsigned = use.to(gl.uint32)
    return (unsigned % STAGES).to(gl.int32), (unsigned // STAGES & 1).to(gl.int32)


@jit
def panel(ring: Ring, stage: gl.tensor, INDEX: gl.constexpr) -> Buffer:
    return ring.buffers.index(stage * (ring.buffers.shape[0] // ring.full.shape[0]) + INDEX)


@jit
def claim(ring: Ring, use: gl.tensor) -> gl.tensor:
    """The stage, once it may be written."""
    stage, phase = _slot(ring, use)
    mbarrier.wait(ring.empty.index(stage), phase ^ 1)
    return stage


@jit
def publish(ring: Ring, use: gl.tensor) -> None:
    """For a writer that stores from its registers. Copies tell the barrier themselves."""
    stage, _ = _slot(ring, use)
    mbarrier.arrive(ring.full.index(stage))


@jit
def acquire(ring: Ring, use: gl.tensor) -> gl.tensor:
    """The stage, once it may be read."""
    stage, phase = _slot(ring, use)
    mbarrier.wait(ring.full.index(stage), phase)
    return stage


@jit
def release(ring: Ring, use: gl.tensor) -> None:
    stage, _ = _slot(ring, use)
    mbarrier.arrive(ring.empty.index(stage))
