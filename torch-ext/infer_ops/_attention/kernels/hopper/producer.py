"""Fills the rings with queries, keys and values, in the order in which the consumers want them."""

from ...._runtime.kernels.specs import View
from . import gather, schedule, transfers
from .blocks import ROWS
from .gather import Pages
from .rings import Ring
from .schedule import Item, Work
from .transfers import Tiled
from .versions import gl, jit


@jit
def _locate(pages: Pages, item: Item, block: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The batch entry or page that holds the whole block, its first token there, and where the keys end.

    TMA takes one place for a block, not one for each key, so this look-up is not that of `_kv/kernels/pages.py`.
    """
    outer = item.kv_outer
    token = item.kv_start + block * SPEC.keys
    end = item.kv_start + item.keys
    if SPEC.page_size:
        page = gl.load(pages.table + outer.to(gl.int64) * pages.stride + token // SPEC.page_size, token < end, -1)
        is_in_pool = (page >= 0) & (page < pages.count)
        count = gl.minimum(end - token, SPEC.keys)
        outer = gl.where(is_in_pool, page, 0).to(gl.int32)
        token = token % SPEC.page_size
        end = token + gl.where(is_in_pool, count, 0)
    return outer, token, end


@jit
def _load_queries(q_ring: Ring, q_use: gl.tensor, q: Tiled, item: Item) -> None:
    CONSUMERS: gl.constexpr = q_ring.full.shape[0]
    for part in gl.static_range(CONSUMERS):
        first = item.q_first + part * ROWS
        transfers.refill(q_ring, q_use + part, q, item.q_outer, item.head, first, item.q_end, None)


@jit
def produce(
    work: Work,
    q_ring: Ring,
    k_ring: Ring,
    v_ring: Ring,
    inputs: gl.tuple,
    fresh_k: View | None,
    fresh_v: View | None,
    pages: Pages,
    SPEC: gl.constexpr,
) -> None:
    q, k, v = inputs
    q_use = gl.to_tensor(0)
    use = gl.to_tensor(0)
    for turn in range(schedule.rounds(work, SPEC)):
        item = schedule.item(work, turn, SPEC)
        if item.q_first < item.q_end:
            if SPEC.list_lanes:
                _load_queries(q_ring, q_use, q, item)
                gather.sweep_listed(work, k_ring, v_ring, use, k, v, fresh_k, fresh_v, pages, item, SPEC)
            elif SPEC.gather:
                _load_queries(q_ring, q_use, q, item)
                # Blocks with fresh keys have a loop of their own, which keeps the other one short.
                mixed = 0
                if SPEC.fresh:
                    mixed = item.blocks - gl.minimum(item.cached // SPEC.keys, item.blocks)
                    gather.sweep(k_ring, v_ring, use, k, v, fresh_k, fresh_v, pages, item, 0, mixed, SPEC)
                gather.sweep(k_ring, v_ring, use, k, v, None, None, pages, item, mixed, item.blocks, SPEC)
            else:
                kv_head = item.head // SPEC.group
                for step in range(item.blocks):
                    block = item.blocks - 1 - step
                    outer, token, end = _locate(pages, item, block, SPEC)
                    unseen = item.unseen - block * SPEC.keys if SPEC.window and SPEC.invariant else None
                    transfers.refill(k_ring, use + step, k, outer, kv_head, token, end, unseen)
                    if step == 0:
                        _load_queries(q_ring, q_use, q, item)
                    transfers.refill(v_ring, use + step, v, outer, kv_head, token, end, unseen)
            q_use = q_use + SPEC.consumers
            use = use + item.blocks
