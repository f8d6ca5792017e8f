"""Launches the kernels that score, select and compact keys."""

import torch
from torch import Tensor

from .._runtime import checks as check
from .._runtime import driver
from .._runtime.driver import stride, view
from .._runtime.sizes import ceil_div, power_of_two
from .call import DIFFERENCE, MASS, Compaction, Scoring, Selection
from .kernels.specs import KeySpec

BLOCK_ELEMENTS = 4096


def score(call: Scoring) -> None:
    from .kernels.scores import geometry, mass

    (batch, heads, width), dim, device = call.out.shape, call.k.shape[3], call.k.device
    columns, fp8 = max(power_of_two(dim), 16), driver.FP8_FORMATS.get(call.k.dtype)
    keys = max(BLOCK_ELEMENTS // columns, 2)
    if call.q is not None:
        keys = 16 if call.q.dtype == torch.float32 else 64 if columns <= 128 else 32
    spec = KeySpec(heads, dim, columns, keys, _page_size(call.k, call.page_table), fp8)
    programs, k = batch * heads * ceil_div(width, keys), call.k if fp8 is None else call.k.view(torch.uint8)
    source = view(k), call.page_table, stride(call.page_table, 0), len(k), call.kv_starts, call.kv_lens, width
    if call.kind == MASS:
        assert call.q is not None
        upcast = driver.card(device).interpreted and call.q.dtype == torch.bfloat16
        driver.launch(
            mass, programs, device, call.out, *source, view(call.q), call.lse, call.q.shape[1], call.left, call.right,
            call.scale, call.softcap, call.q.shape[2] // heads, call.softcap > 0, upcast, spec,
        )  # fmt: skip
        return
    anchor = None
    if call.kind == DIFFERENCE:
        sums = call.out.new_empty(batch, heads, ceil_div(width, keys), columns)
        driver.launch(geometry, programs, device, sums, *source, None, True, spec)
        anchor = torch.nn.functional.normalize(sums.sum(2), dim=2)
    driver.launch(geometry, programs, device, call.out, *source, anchor, False, spec)


def select(call: Selection) -> None:
    from .kernels import top_k

    (batch, heads, keys), keep, device = call.scores.shape, call.positions.shape[2], call.scores.device
    block, digits, passes = top_k.BLOCK.value, top_k.DIGITS.value, top_k.PASSES.value
    blocks = ceil_div(max(keys, keep, 1), block)
    programs = batch * heads * blocks
    ranks, tallies = (call.lengths.new_empty(programs * size) for size in (block, digits + 1))
    state = ranks, call.lengths.new_zeros(batch * heads * passes * digits), call.lengths
    protected = call.protected if call.protected is None else call.protected.view(torch.uint8)
    inputs = [part for x in (call.scores, protected, call.counts) for part in (x, stride(x, 0), stride(x, 1))]
    driver.launch(
        top_k.rank, programs, device, *state, *inputs, call.kv_starts, call.kv_lens, heads, keys, blocks, keep,
        call.protect_first, call.protect_last,
    )  # fmt: skip
    for byte in range(1, passes):
        driver.launch(top_k.refine, programs, device, *state, tallies, blocks, byte)
    driver.launch(top_k.emit, programs, device, *state, tallies, blocks, call.positions, keep)


def compact(call: Compaction) -> None:
    from .kernels.compact import compact as kernel

    (batch, heads, keep), dims = call.positions.shape, (call.k.shape[3], call.v.shape[3])
    slots = max(BLOCK_ELEMENTS // power_of_two(max(dims)), 2)
    if call.back:
        driver.mark_written(call.k, call.v)
    driver.launch(
        kernel, batch * heads * ceil_div(keep, slots), call.k.device,
        *(view(check.as_words(x)) for x in (call.k, call.v, call.kept_k, call.kept_v)), call.positions,
        call.page_table, stride(call.page_table, 0), len(call.k), keep,
        heads, *dims, slots, _page_size(call.k, call.page_table), call.back,
    )  # fmt: skip


def _page_size(k: Tensor, page_table: Tensor | None) -> int:
    return 0 if page_table is None else max(k.shape[1], 1)
