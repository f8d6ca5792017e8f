"""A warpgroup that copies a tile's queries, and then its keys, row by row."""

from ...._kv.kernels.pages import Source, locate, row_starts
from ...._runtime.kernels.specs import View
from ..hopper import rings
from ..hopper.blocks import ROWS
from ..hopper.gather import LAYOUT
from ..hopper.versions import Buffer, async_copy, async_load, gl, jit
from .work import HALF, KEYS, REST, Shared, Span, Work, span, span_count


@jit
def _copy(halves: Buffer, rests: Buffer, stage: gl.tensor, rows: gl.tensor, wanted: gl.tensor) -> None:
    """Unwanted rows become zeros."""
    half = rows[:, None] + gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))[None, :]
    rest = rows[:, None] + 2 * HALF + gl.arange(0, REST, gl.SliceLayout(0, LAYOUT))[None, :]
    async_load(halves.index(2 * stage), half, wanted[:, None])
    async_load(halves.index(2 * stage + 1), half + HALF, wanted[:, None])
    async_load(rests.index(stage), rest, wanted[:, None])


@jit
def _find_block(
    work: Work, k: View, fresh: View | None, source: Source, keys: Span, block: gl.tensor, PAGE_SIZE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each key's address, and whether to read it."""
    key = keys.origin + block * keys.step + gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))
    is_seen = (key >= keys.low) & (key < keys.high)
    page, offset, wanted = locate(source, key, is_seen & (key < work.cached), PAGE_SIZE)
    rows = row_starts(k, page, offset, source.head)
    if fresh is not None:
        is_fresh = is_seen & (key >= work.cached)
        fresh_rows = row_starts(fresh, work.q_outer, work.q_start + key - work.cached, source.head)
        rows = gl.multiple_of(gl.where(is_fresh, fresh_rows, rows), 16)
        wanted = wanted | is_fresh
    return rows, wanted


@jit
def produce(
    work: Work,
    shared: Shared,
    q: View,
    k: View,
    fresh: View | None,
    source: Source,
    HEADS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    INVARIANT: gl.constexpr,
) -> None:
    """The queries have no barrier of their own: that of the first block waits for all earlier copies."""
    row = work.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    queries = row_starts(q, work.q_outer, work.q_start + row // HEADS, row % HEADS)
    _copy(shared.q_halves, shared.q_rest, 0, queries, row < work.end_row)

    use = gl.to_tensor(0)
    for index in range(span_count(work, INVARIANT)):
        keys = span(work, index, INVARIANT)
        for block in range(keys.blocks):
            rows, wanted = _find_block(work, k, fresh, source, keys, block, PAGE_SIZE)
            stage = rings.claim(shared.keys, use + block)
            _copy(shared.keys.buffers, shared.key_rests, stage, rows, wanted)
            async_copy.mbarrier_arrive(shared.keys.full.index(stage), increment_count=False)
        use = use + keys.blocks
    async_copy.commit_group()
    async_copy.wait_group(0)
