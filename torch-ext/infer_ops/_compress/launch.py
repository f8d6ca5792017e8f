"""Launches the kernels that score, select and compact keys."""

from typing import Any

import torch

from .._kv import pages
from .._kv.formats.fp8 import FP8_FORMATS
from .._runtime import checks as check
from .._runtime import driver
from .._runtime.driver import stride, view
from .._runtime.sizes import ceil_div, power_of_two
from .call import DIFFERENCE, MASS, Compaction, KeyScoring, Selection
from .kernels.specs import KeySpec

BLOCK_ELEMENTS = 4096


def score(call: KeyScoring) -> None:
    from .kernels.scores import geometry

    keys = call.keys
    device = keys.k.device
    batch, heads, width = call.out.shape
    spec = _key_spec(call)
    blocks = ceil_div(width, spec.keys)
    programs = batch * heads * blocks
    source = {
        "k": view(keys.k if spec.fp8 is None else keys.k.view(torch.uint8)),
        "page_table": keys.page_table,
        "table_stride": stride(keys.page_table, 0),
        "pages": keys.k.shape[0],
        "kv_starts": keys.kv_starts,
        "kv_lens": keys.kv_lens,
        "width": width,
        "SPEC": spec,
    }
    if call.kind == MASS:
        _score_by_mass(call, programs, source)
        return
    anchor = None
    if call.kind == DIFFERENCE:
        sums = call.out.new_empty(batch, heads, blocks, spec.columns)
        driver.launch(geometry, programs, device, out=sums, anchor=None, SUM=True, **source)
        anchor = torch.nn.functional.normalize(sums.sum(2), dim=2)
    driver.launch(geometry, programs, device, out=call.out, anchor=anchor, SUM=False, **source)


def _key_spec(call: KeyScoring) -> KeySpec:
    k = call.keys.k
    _, _, heads, dim = k.shape
    columns = max(power_of_two(dim), 16)
    if call.q is None:
        block = max(BLOCK_ELEMENTS // columns, 2)
    elif call.q.dtype == torch.float32:
        block = 16
    else:
        block = 64 if columns <= 128 else 32
    return KeySpec(heads, dim, columns, block, pages.page_size(k, call.keys.page_table), FP8_FORMATS.get(k.dtype))


def _score_by_mass(call: KeyScoring, programs: int, source: dict[str, Any]) -> None:
    from .kernels.scores import mass

    q = call.q
    assert q is not None
    _, tokens, heads, _ = q.shape
    driver.launch(
        mass,
        programs,
        q.device,
        out=call.out,
        **source,
        q=view(q),
        lse=call.lse,
        tokens=tokens,
        left=call.reach.left,
        right=call.reach.right,
        scale=call.scale,
        softcap=call.softcap,
        GROUP=heads // call.out.shape[1],
        CAPPED=call.softcap > 0,
        UPCAST=driver.card(q.device).interpreted and q.dtype == torch.bfloat16,
    )


def select(call: Selection) -> None:
    from .kernels import top_k

    device = call.scores.device
    batch, heads, keys = call.scores.shape
    keep = call.positions.shape[2]
    blocks = ceil_div(max(keys, keep, 1), top_k.BLOCK.value)
    programs = batch * heads * blocks
    digits = top_k.DIGITS.value
    passes = top_k.PASSES.value
    state: dict[str, Any] = {
        "ranks": call.lengths.new_empty(programs * top_k.BLOCK.value),
        "histograms": call.lengths.new_zeros(batch * heads * passes * digits),
        "lengths": call.lengths,
        "blocks": blocks,
    }
    tallies = call.lengths.new_empty(programs * (digits + 1))

    driver.launch(
        top_k.rank,
        programs,
        device,
        **state,
        scores=call.scores,
        score_row=stride(call.scores, 0),
        score_head=stride(call.scores, 1),
        protected=None if call.protected is None else call.protected.view(torch.uint8),
        mask_row=stride(call.protected, 0),
        mask_head=stride(call.protected, 1),
        counts=call.counts,
        count_row=stride(call.counts, 0),
        count_head=stride(call.counts, 1),
        kv_starts=call.kv_starts,
        kv_lens=call.kv_lens,
        heads=heads,
        keys=keys,
        keep=keep,
        protect_first=call.protect_first,
        protect_last=call.protect_last,
    )
    # Only PASS makes Triton compile `refine` anew, and nothing does for `emit`, so any constant serves as its variant.
    state["tallies"] = tallies
    for byte in range(1, passes):
        driver.launch(top_k.refine, programs, device, variant=byte, **state, PASS=byte)
    driver.launch(top_k.emit, programs, device, variant=passes, **state, positions=call.positions, keep=keep)


def compact(call: Compaction) -> None:
    from .kernels.compact import compact as kernel

    batch, heads, keep = call.positions.shape
    k_dim = call.k.shape[3]
    v_dim = call.v.shape[3]
    slots = max(BLOCK_ELEMENTS // power_of_two(max(k_dim, v_dim)), 2)
    if call.back:
        driver.mark_written(call.k, call.v)
    driver.launch(
        kernel,
        batch * heads * ceil_div(keep, slots),
        call.k.device,
        k=view(check.as_words(call.k)),
        v=view(check.as_words(call.v)),
        kept_k=view(check.as_words(call.kept_k)),
        kept_v=view(check.as_words(call.kept_v)),
        positions=call.positions,
        page_table=call.page_table,
        table_stride=stride(call.page_table, 0),
        pages=call.k.shape[0],
        keep=keep,
        HEADS=heads,
        K_DIM=k_dim,
        V_DIM=v_dim,
        SLOTS=slots,
        PAGE_SIZE=pages.page_size(call.k, call.page_table),
        BACK=call.back,
    )
