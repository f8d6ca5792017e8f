"""Launches the kernel that decodes over a 4-bit cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._kv.formats import int4
from ..._runtime import driver
from ..._runtime.card import Card
from ..._runtime.driver import optional_view, stride, view
from ..._runtime.sizes import power_of_two
from ..call import AttentionCall
from ..kernels.specs import Int4Spec, Tiles
from . import splits

MAX_TOKENS = 64  # of a sequence. For more, expanding the keys costs less
WARPS = 2  # a quarter of 128 channels is two tiles of the product with the values
PER_CORE = 4  # by their registers
STRIPS = (16, 8)  # the rows of the one tile that is no power of two

_make_spec: Callable[..., Int4Spec] = functools.cache(Int4Spec)


def fits(call: AttentionCall, card: Card) -> bool:
    return call.kv.sealed is not None and call.queries.tokens <= MAX_TOKENS


@functools.cache
def choose_tiles(card: Card, rows_per_sequence: int, k_dim: int, v_dim: int) -> Tiles:
    """`qk_main` and `v_block` cover all four quarters."""
    layout = int4.layout(k_dim, v_dim)
    k_block = max(power_of_two(layout.k_words), 16)
    v_block = max(power_of_two(layout.v_words), 16)
    width = max(k_block, v_block)
    least_rows = 8 if card.arch or card.interpreted else 16
    most_rows = 32 if width <= 32 else 16
    rows = min(max(power_of_two(rows_per_sequence), least_rows), most_rows)
    if rows == 32 and least_rows == 8 and rows_per_sequence <= sum(STRIPS):
        rows = sum(STRIPS)
    keys = int4.PAGE if width <= 64 else 32
    block_bytes = 2 * keys * (k_block + v_block) + 16 * k_block + 4 * keys
    shared_bytes = block_bytes + 2 * rows * (keys + 4 * k_block) + 2048
    return Tiles(
        rows=rows,
        keys=keys,
        qk_main=4 * k_block,
        qk_rest=0,
        v_block=4 * v_block,
        warps=WARPS,
        registers=None,
        lookahead=1,
        interior=False,
        shared_bytes=shared_bytes,
        per_core=PER_CORE,
    )


def open_pages(call: AttentionCall) -> dict[str, Any]:
    """The arguments by which a kernel finds them."""
    table = call.kv.open_table
    return {"open_table": table, "open_stride": stride(table, 0), "open_width": 1 if table is None else table.shape[1]}


def attend(call: AttentionCall, card: Card) -> None:
    from ..kernels.int4.kernel import attend as kernel

    queries = call.queries
    kv = call.kv
    assert kv.sealed is not None
    tiles = choose_tiles(card, queries.tokens * call.group, queries.dim, kv.v_dim)
    split = splits.prepare(call, card, tiles)
    spec = _make_spec(
        kv_heads=kv.heads,
        group=call.group,
        layout=int4.layout(queries.dim, kv.v_dim),
        rows=tiles.rows,
        first_strip=STRIPS[0] if tiles.rows == sum(STRIPS) else tiles.rows,
        keys=tiles.keys,
        open_keys=32 if tiles.v_block * queries.q.element_size() <= 512 else 16,
        k_block=tiles.qk_main // 4,
        v_block=tiles.v_block // 4,
        stages=1 + 2 * tiles.lookahead,  # loading page numbers is a level of its own in the pipeline
        subnormal=card.arch > 0,
        upcast=card.interpreted and queries.q.dtype == torch.bfloat16,
        softcap=call.scoring.softcap > 0,
        dependent_launch=card.dependent_launch,
    )
    driver.launch(
        kernel,
        split.slots * split.per_slot * kv.heads,
        queries.q.device,
        q=view(queries.q),
        out=view(call.outputs.out),
        lse=call.outputs.lse,
        carry=optional_view(call.outputs.carry),
        carry_lse=call.outputs.carry_lse,
        sealed=kv.sealed,
        open_k=view(kv.k),
        open_v=view(kv.v),
        **split.arguments(card, always_waits=True),
        batch=queries.batch,
        tokens=queries.tokens,
        capacity=kv.capacity,
        kv_lens=kv.lengths,
        page_table=kv.page_table,
        table_stride=stride(kv.page_table, 0),
        pages=len(kv.sealed),
        **open_pages(call),
        open_pages=len(kv.k),
        left=call.visibility.left,
        right=call.visibility.right,
        key_ranges=call.visibility.key_ranges,
        scale=call.scoring.scale,
        softcap=call.scoring.softcap,
        sinks=call.scoring.sinks,
        SPEC=spec,
        num_warps=tiles.warps,
    )
    splits.finish(call, split, card.dependent_launch)
