"""Reads what `survey` has found out about a mask: the blocks that an item visits, and a bit for each row and key.

`work` is a `schedule.Work`.
"""

from ..specs import LIST_HEADER
from .versions import gl, jit

HEADER = gl.constexpr(LIST_HEADER)
TILE_ROWS = gl.constexpr(128)


@jit
def counts(work: gl.tuple, tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of the partial blocks, and of all."""
    own = work.lists + tile.to(gl.int64) * (HEADER + work.list_width)
    return gl.load(own), gl.load(own + 1)


@jit
def block_at(work: gl.tuple, tile: gl.tensor, step: gl.tensor, count: gl.tensor) -> gl.tensor:
    """-1 past the `count` that are listed."""
    return gl.load(work.lists + tile.to(gl.int64) * (HEADER + work.list_width) + HEADER + step, step < count, -1)


@jit
def _bits_of(work: gl.tuple, tile: gl.tensor, block: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return work.list_bits + (tile.to(gl.int64) * work.list_width + block) * ((TILE_ROWS + 1) * KEYS // 32)


@jit
def row_words(work: gl.tuple, tile: gl.tensor, block: gl.tensor, row: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    """Each row's bits, as one word for each 32 keys."""
    own = _bits_of(work, tile, block, KEYS) + row * (KEYS // 32)
    words = (gl.load(own, block >= 0, 0),)
    for index in gl.static_range(1, KEYS // 32):
        words = words + (gl.load(own + index, block >= 0, 0),)
    return words


@jit
def is_seen(work: gl.tuple, tile: gl.tensor, block: gl.tensor, offset: gl.tensor) -> gl.tensor:
    """Whether any row sees each key of the block."""
    KEYS: gl.constexpr = offset.shape[0]
    words = gl.load(_bits_of(work, tile, block, KEYS) + TILE_ROWS * KEYS // 32 + (offset >> 5), block >= 0, 0)
    return ((words >> (offset & 31)) & 1) != 0
