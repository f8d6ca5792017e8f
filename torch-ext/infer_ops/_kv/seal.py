"""The op that adds tokens to a 4-bit cache: its record, its launches and its twin."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime import debug, driver
from .._runtime.driver import stride, view
from .._runtime.op import Op
from .._runtime.sizes import ceil_div
from .formats import int4
from .formats.int4 import PAGE

COPIED_ROWS = 16  # by a program


@dataclass(slots=True)
class SealCall:
    """Seals each page that the new tokens fill. Tensors have been checked, and have a last stride of 1."""

    k: Tensor  # [B, T, Hkv, D], or [1, T, Hkv, D] when packed
    v: Tensor
    sealed: Tensor  # [pages, Hkv, words], contiguous
    open_k: Tensor  # [open pages, PAGE, Hkv, D]
    open_v: Tensor
    page_table: Tensor  # [B, pages a sequence]. A page outside the pool is skipped, in both tables
    open_table: Tensor  # [B, n]: a sequence's page j is open in entry j % n
    kv_lens: Tensor  # [B], with the new tokens
    cu_seqlens: Tensor | None = None
    keeps_open: bool = True  # False if the caller writes the open pages itself
    stable: bool = False  # see `int4.encode`


def _slots(call: SealCall, rows: int) -> int:
    """For tiles of so many tokens, as `find_queries` counts them."""
    batch = len(call.kv_lens)
    tokens = call.k.shape[1]
    if call.cu_seqlens is None:
        return batch * ceil_div(tokens, rows)
    return tokens // rows + batch + 2


def _launch(call: SealCall) -> None:
    from .kernels.seal import keep_open, seal

    _, tokens, heads, k_dim = call.k.shape
    device = call.k.device
    arguments = {
        "k": view(call.k),
        "v": view(call.v),
        "open_k": view(call.open_k),
        "open_v": view(call.open_v),
        "batch": len(call.kv_lens),
        "tokens": tokens,
        "cu_seqlens": call.cu_seqlens,
        "kv_lens": call.kv_lens,
        "table_width": call.page_table.shape[1],
        "open_table": call.open_table,
        "open_stride": stride(call.open_table, 0),
        "open_width": call.open_table.shape[1],
        "open_pages": len(call.open_k),
        "HEADS": heads,
        "LAYOUT": int4.layout(k_dim, call.v.shape[3]),
        **driver.chained(driver.card(device)),
    }
    driver.mark_written(call.sealed, call.open_k, call.open_v)
    driver.launch(
        seal,
        2 * heads * _slots(call, PAGE),
        device,
        **arguments,
        sealed=call.sealed,
        page_table=call.page_table,
        table_stride=stride(call.page_table, 0),
        pages=len(call.sealed),
        STABLE=call.stable,
        num_warps=8,
        enable_fp_fusion=False,
    )
    # This comes second, since it may overwrite the open page that the first has read.
    if call.keeps_open:
        driver.launch(keep_open, heads * _slots(call, COPIED_ROWS), device, **arguments, ROWS=COPIED_ROWS)


def _eager(call: SealCall) -> None:
    tokens = call.k.shape[1]
    lengths = call.kv_lens.clamp(0, call.page_table.shape[1] * PAGE).tolist()
    bounds = None if call.cu_seqlens is None else call.cu_seqlens.clamp(0, tokens).tolist()
    for sequence, length in enumerate(lengths):
        place = (sequence, slice(None)) if bounds is None else (0, slice(*bounds[sequence : sequence + 2]))
        k = call.k[place]
        v = call.v[place]
        if 0 < len(k) <= length:
            _seal_sequence(call, sequence, k, v, length)
            if call.keeps_open:
                _keep_open(call, sequence, k, v, length)


def _seal_sequence(call: SealCall, sequence: int, k: Tensor, v: Tensor, length: int) -> None:
    first_column, old_count = divmod(length - len(k), PAGE)
    targets = call.page_table[sequence, first_column : length // PAGE].long()
    if len(targets) == 0:
        return
    source = int(call.open_table[sequence, first_column % call.open_table.shape[1]])
    full_pages = []
    for new, pool in (k, call.open_k), (v, call.open_v):
        old = pool[source, :old_count] if 0 <= source < len(pool) else new.new_zeros(old_count, *new.shape[1:])
        full_pages.append(torch.cat([old.float(), new.float()])[: len(targets) * PAGE].unflatten(0, (-1, PAGE)))
    is_kept = (targets >= 0) & (targets < len(call.sealed))
    full_k, full_v = full_pages
    call.sealed[targets[is_kept]] = int4.encode(full_k, full_v, call.stable)[is_kept]


def _keep_open(call: SealCall, sequence: int, k: Tensor, v: Tensor, length: int) -> None:
    width = call.open_table.shape[1]
    index = torch.arange(length - len(k), length, device=k.device)
    page = call.open_table[sequence, index // PAGE % width].long()
    is_kept = (index // PAGE > (length - 1) // PAGE - width) & (page >= 0) & (page < len(call.open_k))
    for new, pool in (k, call.open_k), (v, call.open_v):
        pool[page[is_kept], index[is_kept] % PAGE] = new[is_kept].to(pool.dtype)


def _check_lengths(call: SealCall) -> None:
    debug.check_range("kv_lens", call.kv_lens, 0, call.page_table.shape[1] * PAGE)


def _unless_empty(call: SealCall, back_end: Callable[[SealCall], None]) -> None:
    if call.k.numel() and call.page_table.numel():
        back_end(call)


SEAL = Op(
    "seal_int4_kv",
    SealCall,
    writes=("sealed", "open_k", "open_v"),
    launch=_launch,
    eager=_eager,
    replay=True,
    check_values=_check_lengths,
    around=_unless_empty,
)
