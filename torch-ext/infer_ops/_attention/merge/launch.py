"""Launches the merge kernels. `dependent` lets one start while the kernel that writes its states still runs."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.driver import view
from ..._runtime.sizes import ceil_div, power_of_two
from ..call import AttentionCall
from .call import PairMerge, StackMerge


def merge_pair(call: PairMerge) -> None:
    from ..kernels.merge import merge_pair as kernel

    driver.mark_written(call.out, call.lse)
    tokens, heads, dim = call.out.shape
    a, a_lse = call.first_state
    rows = max(1, 2048 // power_of_two(dim))
    driver.launch(
        kernel,
        ceil_div(tokens * heads, rows),
        call.out.device,
        out=view(call.out),
        lse=call.lse,
        a=view(a),
        a_lse=a_lse,
        b=view(call.b),
        b_lse=call.b_lse,
        keep=None if call.keep is None else call.keep.view(torch.uint8),
        row_count=tokens * heads,
        HEADS=heads,
        DIM=dim,
        ROWS=rows,
        BASE2=call.base2,
        num_warps=8,
    )


def merge_stack(call: StackMerge) -> None:
    merge_states(call.out, call.lse, call.outs, call.lses, base2=call.base2)


def merge_states(
    out: Tensor,
    lse: Tensor | None,
    outs: Tensor,
    lses: Tensor,
    *,
    base2: bool = False,
    cu_seqlens: Tensor | None = None,
    dependent: bool = False,
) -> None:
    """With `cu_seqlens`, tokens outside its span are left alone."""
    from ..kernels.merge import merge_stack as kernel

    states, tokens, heads, dim = outs.shape
    # Each warp has a row to itself, so that sums over the states need no barrier.
    if states > 16:
        rows = 1
        state_block = 32
        columns = min(power_of_two(dim), 64)
    else:
        rows = 4
        state_block = 8
        columns = min(power_of_two(dim), 128)
    state_stride, token_stride, head_stride = lses.stride()
    driver.launch(
        kernel,
        ceil_div(tokens * heads, rows) * ceil_div(dim, columns),
        out.device,
        out=view(out),
        lse=lse,
        outs=view(outs),
        lses=lses,
        lses_state=state_stride,
        lses_token=token_stride,
        lses_head=head_stride,
        states=states,
        row_count=tokens * heads,
        tokens=out.shape[-3],
        cu_seqlens=cu_seqlens,
        batch=0 if cu_seqlens is None else len(cu_seqlens) - 1,
        HEADS=heads,
        DIM=dim,
        ROWS=rows,
        STATES=state_block,
        COLUMNS=columns,
        BASE2=base2,
        DEPENDENT=dependent,
        **_options(rows, lses, dependent),
    )


def merge_planned(
    call: AttentionCall, outs: Tensor, lses: Tensor, plan: Tensor, used_rows: int, dependent: bool
) -> None:
    """`outs` is `[slots, KV heads, rows of a tile, Dv]`, and a tile has about `used_rows`."""
    from ..kernels.merge import merge_planned as kernel

    slots, kv_heads, tile_rows, dim = outs.shape
    rows = 4
    row_blocks = ceil_div(used_rows, rows)
    if dim > 256:
        state_block = 4
        columns = 256
    else:
        state_block = 8
        columns = min(power_of_two(dim), 128)
    driver.launch(
        kernel,
        slots * kv_heads * row_blocks * ceil_div(dim, columns),
        outs.device,
        out=view(call.outputs.out),
        lse=call.outputs.lse,
        outs=outs,
        lses=lses,
        plan=plan,
        tokens=0 if call.queries.is_packed else call.queries.tokens,
        row_blocks=row_blocks,
        HEADS=call.queries.heads,
        GROUP=call.group,
        DIM=dim,
        TILE=tile_rows,
        ROWS=rows,
        STATES=state_block,
        COLUMNS=columns,
        DEPENDENT=dependent,
        **_options(rows, lses, dependent),
    )


def _options(warps: int, lses: Tensor, dependent: bool) -> dict[str, Any]:
    is_invariant = lses.dtype == torch.int64  # only segments pack their LSEs into integers
    options = {"num_warps": warps, "enable_fp_fusion": not is_invariant}
    if dependent:
        options["launch_pdl"] = True
    return options
