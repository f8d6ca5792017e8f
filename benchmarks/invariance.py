"""What `batch_invariant=True` costs."""

import functools
from collections.abc import Iterator
from typing import Any

from . import timing
from .attention import check_rows, randn
from .paged import PAGED, VARIANTS, PagedBatch
from .report import markdown
from .timing import OURS, Workload


def batch_invariant(ops: Any) -> str:
    """Attention with `batch_invariant=True`, beside the default"""
    rows = []
    for workload in workloads(ops):
        result = timing.measure(workload)
        default, ours = result.times["default"], result.times[OURS]
        rows.append([result.name, f"{default:,.1f}", f"{ours:,.1f}", f"**{ours / default:.2f}**"])
    return markdown([["Workload", "Default (µs)", "Invariant (µs)", "Cost"], *rows])


def workloads(ops: Any) -> Iterator[Workload]:
    for tokens, window in (4096, None), (16384, None), (16384, 4096):
        yield _dense(ops, tokens, window)
    for name, shape in [*PAGED.items(), *list(VARIANTS.items())[:4]]:
        batch = PagedBatch(shape)
        contenders = {
            OURS: functools.partial(batch.ours, ops, batch_invariant=True),
            "default": functools.partial(batch.ours, ops),
        }
        yield Workload(name, dict(contenders), batch.check)


def _dense(ops: Any, tokens: int, window: int | None) -> Workload:
    q, k, v = randn(tokens, 32, 128), randn(tokens, 8, 128), randn(tokens, 8, 128)
    call = functools.partial(ops.attention, q, k, v, causal=True, window=window)
    contenders = {OURS: lambda: functools.partial(call, batch_invariant=True), "default": lambda: call}
    name = f"prefill, {tokens // 1024}k" + (f", window of {window // 1024}k" if window else "")
    return Workload(name, dict(contenders), functools.partial(check_rows, q=q, k=k, v=v, window=window))
