"""What `batch_invariant=True` costs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .. import timing
from ..report import markdown
from ..timing import OURS, Call, Workload
from .common import check_rows, random_qkv
from .paged import PAGED, RAGGED
from .paged_batch import PagedBatch

PREFILLS = [(4096, None), (16384, None), (16384, 4096)]  # tokens, window


def batch_invariant(ops: Any) -> str:
    """Attention with `batch_invariant=True`, beside the default"""
    rows = []
    for workload in workloads():
        times = timing.measure(ops, workload).times
        default = times["default"]
        invariant = times[OURS]
        rows.append([workload.name, f"{default:,.1f}", f"{invariant:,.1f}", f"**{invariant / default:.2f}**"])
    return markdown([["Workload", "Default (µs)", "Invariant (µs)", "Cost"], *rows])


def workloads() -> Iterator[Workload]:
    for tokens, window in PREFILLS:
        yield _prefill(tokens, window)
    for name, shape in (PAGED | RAGGED).items():
        batch = PagedBatch(shape)
        yield _with_and_without(name, batch.ours, batch.check)


def _prefill(tokens: int, window: int | None) -> Workload:
    q, k, v = random_qkv(tokens, tokens)

    def prepare(ops: Any, **options: bool) -> Call:
        return lambda: ops.attention(q, k, v, causal=True, window=window, **options)

    name = f"prefill, {tokens // 1024}k"
    if window:
        name += f", window of {window // 1024}k"
    return _with_and_without(name, prepare, functools.partial(check_rows, q=q, k=k, v=v, window=window))


def _with_and_without(name: str, prepare: Callable[..., Call], check: Callable[[Any], None]) -> Workload:
    return Workload(name, {OURS: functools.partial(prepare, batch_invariant=True), "default": prepare}, {}, check)
