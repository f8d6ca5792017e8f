"""Moves tiles between global and shared memory with TMA.

TMA clips a copy only at the edges of its tensor, but a tile must stop at the end of its sequence: what follows may be
NaN, or another sequence's output. So a tensor is described as `[rewind, head, end, token, dim]`, where `end` and
`token` both have the token stride and `token` has size SPAN. Token t of a sequence that ends at e is `(e, SPAN - e +
t)`, which leaves the tensor exactly when t reaches e: loads then give zeros and stores are dropped. That address is
SPAN tokens too far, and index SPAN of `rewind`, whose stride is 2^64 / SPAN less the token stride, takes it back by
wrapping around. Moving the base back instead would fault, since the hardware needs it to be mapped. A batch entry or a
page adds to `end`.

To clip a tile at its start instead, `end` is the first wanted token, `token` is negative, and nothing rewinds.
"""

from typing import Any, NamedTuple

from ..specs import TMA_SPAN
from . import rings
from .rings import Ring
from .versions import (
    Buffer,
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
    outer_tokens: Any  # the stride of a batch entry or page, in tokens


@jit
def _coordinates(
    tensor: Tiled, outer: gl.tensor, head: gl.tensor, token: gl.tensor, end: gl.tensor, COLUMN: gl.constexpr
) -> gl.tuple:
    return SPAN, head, outer * tensor.outer_tokens + end, SPAN - end + token, COLUMN


@jit
def refill(
    ring: Ring,
    use: gl.tensor,
    tensor: Tiled,
    outer: gl.tensor,
    head: gl.tensor,
    token: gl.tensor,
    end: gl.tensor,
    unseen: gl.tensor | None,
) -> None:
    """The first `unseen` tokens become zeros. A tile that has any must not reach past `end`."""
    PANELS: gl.constexpr = ring.buffers.shape[0] // ring.full.shape[0]
    stage = rings.claim(ring, use)
    mbarrier.expect(ring.full.index(stage), PANELS * tensor.descriptor.block_type.nbytes)
    for index in gl.static_range(PANELS):
        place = _coordinates(tensor, outer, head, token, end, index * ring.buffers.shape[2])
        if unseen is not None:
            is_cut = unseen > 0
            start = outer * tensor.outer_tokens + token + unseen
            place = (
                gl.where(is_cut, 0, SPAN),
                head,
                gl.where(is_cut, start, place[2]),
                gl.where(is_cut, -unseen, place[3]),
                place[4],
            )
        block = as_block(tensor.descriptor, rings.panel(ring, stage, index))
        tma_load(tensor.descriptor, place, ring.full.index(stage), block)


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
    tma_store(tensor.descriptor, _coordinates(tensor, outer, head, token, end, 0), as_block(tensor.descriptor, buffer))
