"""Launches the merge kernels."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.driver import view
from ..._runtime.sizes import ceil_div, power_of_two
from ..call import Problem


def merge_pair(
    out: Tensor, lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, keep: Tensor | None, base2: bool
) -> None:
    from ..kernels.merge import merge_pair as kernel

    driver.mark_written(out, lse)
    _, heads, dim = out.shape
    rows = max(1, 2048 // power_of_two(dim))
    driver.launch(
        kernel, ceil_div(lse.numel(), rows), out.device, view(out), lse, view(a), a_lse, view(b), b_lse,
        None if keep is None else keep.view(torch.uint8), lse.numel(), heads, dim, rows, base2, num_warps=8,
    )  # fmt: skip


def merge_stack(
    out: Tensor,
    lse: Tensor | None,
    outs: Tensor,
    lses: Tensor,
    base2: bool,
    cu_seqlens: Tensor | None = None,
    dependent: bool = False,
) -> None:
    """`dependent` lets the kernel start while the one before it, which writes the states, still runs."""
    from ..kernels.merge import merge_stack as kernel

    states, tokens, heads, dim = outs.shape
    # Each warp has a row to itself, so that sums over the states need no barrier.
    rows, state_block, widest = (1, 32, 64) if states > 16 else (4, 8, 128)
    columns = min(power_of_two(dim), widest)
    driver.launch(
        kernel, ceil_div(tokens * heads, rows) * ceil_div(dim, columns), out.device,
        view(out), lse, view(outs), lses, *lses.stride(), states, tokens * heads, out.shape[-3],
        cu_seqlens, 0 if cu_seqlens is None else len(cu_seqlens) - 1,
        heads, dim, rows, state_block, columns, base2, dependent,
        **_options(rows, lses, dependent),
    )  # fmt: skip


def merge_planned(problem: Problem, outs: Tensor, lses: Tensor, plan: Tensor, used_rows: int, dependent: bool) -> None:
    """`outs` is `[slots, KV heads, rows of a tile, Dv]`, and no tile has more than `used_rows`."""
    from ..kernels.merge import merge_planned as kernel

    (slots, kv_heads, tile, dim), (_, tokens, heads, _), rows = outs.shape, problem.q.shape, 4
    state_block, widest = (4, 256) if dim > 256 else (8, 128)
    columns, row_blocks = min(power_of_two(dim), widest), ceil_div(used_rows, rows)
    driver.launch(
        kernel, slots * kv_heads * row_blocks * ceil_div(dim, columns), outs.device,
        view(problem.out), problem.lse, outs, lses, plan, tokens if problem.cu_seqlens_q is None else 0, row_blocks,
        heads, heads // kv_heads, dim, tile, rows, state_block, columns, dependent,
        **_options(rows, lses, dependent),
    )  # fmt: skip


def _options(warps: int, lses: Tensor, dependent: bool) -> dict[str, Any]:
    """Packed LSEs are those of segments."""
    options = {"num_warps": warps, "enable_fp_fusion": lses.dtype != torch.int64}
    return options | {"launch_pdl": True} if dependent else options
