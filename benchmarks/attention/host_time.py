"""What a call costs on the host."""

import functools
from collections.abc import Iterator
from typing import Any

from .. import timing
from ..report import markdown
from ..timing import OURS, Workload
from .paged import PAGED
from .paged_batch import PagedBatch

ROUNDS = 9
PEER = "FlashInfer `run`"


def host_time(ops: Any) -> str:
    """The host's time for one eager decode call, in µs"""
    rows = []
    for workload in workloads():
        calls = {OURS: workload.ours[OURS](ops)}
        try:
            calls[PEER] = workload.peers[PEER]()
        except ImportError:
            pass
        for call in calls.values():
            workload.check(call())
        times = timing.host_times(calls, ROUNDS)
        rows.append([workload.name, *(f"{time:.1f}" for time in times.values())])
    return markdown([["Workload", *calls], *rows])


def workloads() -> Iterator[Workload]:
    for name in "decode-small", "decode":
        batch = PagedBatch(PAGED[name])
        yield Workload(name, {OURS: batch.ours}, {PEER: functools.partial(batch.flashinfer, "fa2")}, batch.check)
