"""What calls cost on the host, and how long `warmup` takes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from .paged import PAGED, PagedBatch
from .report import markdown
from .timing import OURS, Call

CALLS = 100  # few enough that the card's queue never fills
WARMUP = """
import sys, time, pathlib, kernels, torch, triton
ops = kernels.get_local_kernel(pathlib.Path(sys.argv[1]))
torch.zeros(1, device="cuda")
compiled, start = [], time.perf_counter()
triton.knobs.runtime.jit_post_compile_hook = lambda **_: compiled.append(1)
ops.warmup(heads=32, kv_heads=8, head_dim=128, vocab_size=128256)
print(time.perf_counter() - start, len(compiled))
"""


def host_time(ops: Any) -> str:
    """The host's time for one eager decode call, in µs"""
    rows = []
    for name in "decode-small", "decode":
        batch = PagedBatch(PAGED[name])
        calls = {OURS: batch.ours(ops)}
        try:
            calls["FlashInfer `run`"] = batch.flashinfer("fa2")
        except ImportError:
            pass
        for call in calls.values():
            batch.check(call())
        samples = [[_host_microseconds(call) for call in calls.values()] for _ in range(9)]
        rows.append([name, *(f"{statistics.median(times):.1f}" for times in zip(*samples, strict=True))])
    return markdown([["Workload", *calls], *rows])


def _host_microseconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


def warmup(ops: Any) -> str:
    """`warmup` for Llama-3-8B's shape, its sampler included, in a new process"""
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for state in "Empty", "Filled by that run":
            command = [sys.executable, "-c", WARMUP, str(Path(ops.__file__).parent)]
            printed = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, text=True)
            seconds, kernels = printed.split()[-2:]
            rows.append([state, kernels, f"{float(seconds):.1f}"])
    return markdown([["Triton's cache", "Kernels", f"Seconds, on {os.cpu_count()} cores"], *rows])
