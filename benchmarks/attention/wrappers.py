"""What a step costs through FlashInfer's batch wrappers: one `plan`, and one `run` or one for each layer."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import timing
from ..report import markdown
from ..timing import OURS, Call
from .paged import PAGED
from .paged_batch import PagedBatch

ROUNDS = 51
LAYERS = 32
WORKSPACE_BYTES = 2**29
PEER = "FlashInfer"

Step = tuple[Call, Call]  # `plan`, and `run`
Prepare = Callable[[Any, PagedBatch, Tensor], Step]  # from the library, the batch and a workspace


def decode(library: Any, batch: PagedBatch, workspace: Tensor) -> Step:
    wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
    plan = functools.partial(wrapper.plan, *_pages(batch), *_sizes(batch), batch.shape.page_size, **_dtypes(batch))
    return plan, functools.partial(wrapper.run, batch.q, (batch.k, batch.v))


def paged_prefill(library: Any, batch: PagedBatch, workspace: Tensor) -> Step:
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace)
    given = batch.cu_seqlens_q.cpu(), *_pages(batch), *_sizes(batch), batch.shape.page_size
    plan = functools.partial(wrapper.plan, *given, causal=True, **_dtypes(batch))
    return plan, functools.partial(wrapper.run, batch.q, (batch.k, batch.v))


def ragged_prefill(library: Any, batch: PagedBatch, workspace: Tensor) -> Step:
    wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace)
    given = batch.cu_seqlens_q.cpu(), batch.cu_seqlens_k.cpu(), *_sizes(batch)
    plan = functools.partial(wrapper.plan, *given, causal=True, **_dtypes(batch))
    slots = torch.cat(batch.slots)
    return plan, functools.partial(wrapper.run, batch.q, batch.k_by_slot[slots], batch.v_by_slot[slots])


def mla(library: Any, batch: PagedBatch, workspace: Tensor) -> Step:
    shape = batch.shape
    widths = [shape.v_dim, shape.qk_dim - shape.v_dim]
    wrapper = library.mla.BatchMLAPagedAttentionWrapper(workspace)
    lists = batch.cu_seqlens_q.cpu(), batch.cu_pages.cpu(), batch.pages, batch.kv_lens.cpu()
    given = *lists, shape.heads, *widths, shape.page_size, True, batch.scale, shape.dtype, shape.dtype
    parts = *batch.q.split(widths, -1), *batch.k[:, :, 0].split(widths, -1)
    return functools.partial(wrapper.plan, *given), functools.partial(wrapper.run, *parts)


ROWS: list[tuple[str, Prepare, str]] = [
    ("Decode", decode, "decode-small"),
    ("Decode", decode, "decode"),
    ("Paged prefill", paged_prefill, "short-turns"),
    ("Ragged prefill", ragged_prefill, "short-turns"),
    ("MLA", mla, "mla-decode"),
]


def wrappers(ops: Any) -> str:
    """FlashInfer's batch wrappers: the wall time of `plan` and `run`, in µs"""
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    batches = [PagedBatch(PAGED[workload]._replace(page_size=16)) for _, _, workload in ROWS]
    ours = [
        prepare(ops.compat.flashinfer, batch, workspace) for (_, prepare, _), batch in zip(ROWS, batches, strict=True)
    ]
    # One by one, compiling would take most of the page's time.
    precompile = importlib.import_module(f"{ops.__name__}._runtime.precompile").precompile
    precompile([functools.partial(_step, *step, 1) for step in ours], workspace.device)
    rows = []
    reasons: dict[str, None] = {}  # each once, in order
    for (wrapper, prepare, workload), batch, our_step in zip(ROWS, batches, ours, strict=True):
        steps = {OURS: _checked(our_step, batch)}
        try:
            steps[PEER] = _checked(prepare(importlib.import_module("flashinfer"), batch, workspace), batch)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            reasons[f"- {PEER} has no time: {type(error).__name__}: {first_line[:100]}\n"] = None
        for runs in 1, LAYERS:
            calls: dict[str, Call] = {name: functools.partial(_step, *step, runs) for name, step in steps.items()}
            rows.append([f"{wrapper}, {workload}", str(runs), *_cells(timing.wall(calls, ROUNDS))])
    table = markdown([["Wrapper and workload", "Runs", OURS, PEER, "Peer / ours"], *rows])
    return "\n".join([table, "".join(reasons)]) if reasons else table


def _step(plan: Call, run: Call, runs: int) -> Any:
    plan()
    for _ in range(runs):
        out = run()
    return out


def _checked(step: Step, batch: PagedBatch) -> Step:
    """Twice, since a second call may take a shorter way."""
    batch.check(_step(*step, 1))
    batch.check(_step(*step, 1))
    return step


def _cells(milliseconds: dict[str, float]) -> list[str]:
    ours = f"{1000 * milliseconds[OURS]:,.0f}"
    if PEER not in milliseconds:
        return [ours, "", ""]
    return [ours, f"{1000 * milliseconds[PEER]:,.0f}", f"**{milliseconds[PEER] / milliseconds[OURS]:.2f}**"]


def _pages(batch: PagedBatch) -> tuple[Tensor, Tensor, Tensor]:
    """The counts are on the host, where engines keep them so that FlashInfer need not read them back."""
    last_page_lens = (batch.kv_lens - 1) % batch.shape.page_size + 1
    return batch.cu_pages.cpu(), batch.pages, last_page_lens.cpu()


def _sizes(batch: PagedBatch) -> tuple[int, int, int]:
    return batch.shape.heads, batch.shape.kv_heads, batch.shape.qk_dim


def _dtypes(batch: PagedBatch) -> dict[str, torch.dtype]:
    return {"q_data_type": batch.shape.dtype, "kv_data_type": batch.shape.dtype}
