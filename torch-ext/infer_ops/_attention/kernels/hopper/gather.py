"""Copies keys and values row by row, for pages that are too small for TMA, and under a mask. It takes a warpgroup.

This is the look-up of `_kv/kernels/pages.py` in two halves: `_look_up` loads page ids a block ahead, as int32, since
the producer has few registers, and `_refill` turns them into addresses.
"""

from typing import Any, NamedTuple

from ...._runtime.kernels.specs import View
from . import lists, rings
from .rings import Ring
from .schedule import Item, Work
from .versions import async_copy, async_load, gl, jit

THREADS = gl.constexpr(128)
UNSEEN = gl.constexpr(-(2**31))  # in place of the page of a key that a mask hides from the whole tile. It may hold NaN
# Eight threads copy 128 bytes of a row, so each needs the addresses of only a sixteenth of the rows.
LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Pages(NamedTuple):
    table: Any
    stride: Any
    count: Any  # in the pool


@jit
def _keys(block: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return block * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))


@jit
def _look_up(pages: Pages, item: Item, block: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The page of each of the block's keys, or -1. A block before the first has none."""
    key = _keys(block, SPEC.keys)
    wanted = key.to(gl.uint32) < gl.minimum(item.keys, item.cached).to(gl.uint32)
    if SPEC.window and SPEC.invariant:
        wanted &= key >= item.unseen
    if SPEC.page_size:
        entry = ((item.kv_start + key).to(gl.uint32) // SPEC.page_size).to(gl.int32)
        page = gl.load(pages.table + item.kv_outer.to(gl.int64) * pages.stride + entry, wanted, -1)
        if page.dtype != gl.int32:
            page = gl.where(page.to(gl.uint64) < pages.count, page, -1).to(gl.int32)
    else:
        page = gl.where(wanted, item.kv_outer % pages.count, -1)
    return page


@jit
def _advance(start: gl.tensor, index: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """`start + index * stride` for 16-bit elements, unless the index is negative.

    The producer's instructions take their turns from the consumers'. This is one, where Triton's own sum takes seven.
    """
    if stride.dtype == gl.int32:
        operands = [index.to(gl.uint32), stride.to(gl.uint32) * 2, start.to(gl.int64, bitcast=True)]
        address = gl.inline_asm_elementwise("mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", operands, gl.int64, True, 1)
        result = gl.multiple_of(address.to(start.dtype, bitcast=True), 16)
    else:
        result = start + index.to(gl.int64) * stride
    return result


@jit
def _copy(ring: Ring, use: gl.tensor, rows: gl.tensor, wanted: gl.tensor, DIM: gl.constexpr) -> None:
    COLUMNS: gl.constexpr = ring.buffers.shape[2]
    stage = rings.claim(ring, use)
    for index in gl.static_range(ring.buffers.shape[0] // ring.full.shape[0]):
        column = index * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
        mask = wanted[:, None]
        if (index + 1) * COLUMNS > DIM:
            mask = mask & (column < DIM)[None, :]
        async_load(rings.panel(ring, stage, index), rows[:, None] + column[None, :], mask)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@jit
def _refill(
    ring: Ring,
    use: gl.tensor,
    pool: View,
    fresh: View | None,
    page: gl.tensor,
    pages: Pages,
    item: Item,
    block: gl.tensor,
    DIM: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Rows past the keys, and pages outside the pool, become zeros."""
    key = _keys(block, SPEC.keys)
    head = (item.head // SPEC.group).to(gl.int64)
    offset = (item.kv_start + key).to(gl.uint32)
    rows = pool.base + head * pool.head
    if SPEC.page_size:
        rows = _advance(rows, page, pool.outer)
        offset = offset % SPEC.page_size
    else:
        rows += (item.kv_outer % pages.count).to(gl.int64) * pool.outer
    if SPEC.page_size != 1:
        rows = _advance(rows, offset, pool.token)
    wanted = page.to(gl.uint32) < pages.count.to(gl.uint32)
    if fresh is not None:
        is_fresh = (key >= item.cached) & (key < item.keys)
        if SPEC.list_lanes:
            is_fresh &= page != UNSEEN
        fresh_rows = _advance(fresh.base + head * fresh.head, item.fresh_shift + key, fresh.token)
        rows = gl.multiple_of(gl.where(is_fresh, fresh_rows, rows), 16)
        wanted = wanted | is_fresh
    _copy(ring, use, rows, wanted, DIM)


@jit
def sweep(
    k_ring: Ring,
    v_ring: Ring,
    use: gl.tensor,
    k: View,
    v: View,
    fresh_k: View | None,
    fresh_v: View | None,
    pages: Pages,
    item: Item,
    first_step: gl.tensor,
    end_step: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Steps count back from the item's last block. Each block's pages are looked up a step ahead."""
    page = _look_up(pages, item, item.blocks - 1 - first_step, SPEC)
    for step in range(first_step, end_step):
        block = item.blocks - 1 - step
        _refill(k_ring, use + step, k, fresh_k, page, pages, item, block, SPEC.qk_columns, SPEC)
        next_page = _look_up(pages, item, block - 1, SPEC)
        _refill(v_ring, use + step, v, fresh_v, page, pages, item, block, SPEC.v_columns, SPEC)
        page = next_page


@jit
def _look_up_seen(work: Work, pages: Pages, item: Item, block: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    is_seen = lists.is_seen(work, item.tile, block, _keys(0, SPEC.keys))
    return gl.where(is_seen, _look_up(pages, item, block, SPEC), UNSEEN)


@jit
def sweep_listed(
    work: Work,
    k_ring: Ring,
    v_ring: Ring,
    use: gl.tensor,
    k: View,
    v: View,
    fresh_k: View | None,
    fresh_v: View | None,
    pages: Pages,
    item: Item,
    SPEC: gl.constexpr,
) -> None:
    """The same for the blocks that a survey has listed, whose numbers are read two steps ahead."""
    block = lists.block_at(work, item.tile, 0, item.listed)
    next_block = lists.block_at(work, item.tile, 1, item.listed)
    page = _look_up_seen(work, pages, item, block, SPEC)
    for step in range(item.blocks):
        later_block = lists.block_at(work, item.tile, step + 2, item.listed)
        _refill(k_ring, use + step, k, fresh_k, page, pages, item, block, SPEC.qk_columns, SPEC)
        next_page = _look_up_seen(work, pages, item, next_block, SPEC)
        _refill(v_ring, use + step, v, fresh_v, page, pages, item, block, SPEC.v_columns, SPEC)
        page = next_page
        block = next_block
        next_block = later_block
