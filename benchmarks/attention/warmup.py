"""How long `warmup` takes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..report import markdown

SCRIPT = """
import sys, time, pathlib, kernels, torch, triton
ops = kernels.get_local_kernel(pathlib.Path(sys.argv[1]))
torch.zeros(1, device="cuda")
compiled = []
triton.knobs.runtime.jit_post_compile_hook = lambda **_: compiled.append(1)
start = time.perf_counter()
ops.warmup(heads=32, kv_heads=8, head_dim=128, vocab_size=128256)
print(time.perf_counter() - start, len(compiled))
"""


def warmup(ops: Any) -> str:
    """`warmup` for Llama-3-8B's shape, its sampler included, in a new process"""
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for state in "Empty", "Filled by that run":
            command = [sys.executable, "-c", SCRIPT, str(Path(ops.__file__).parent)]
            printed = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, text=True)
            seconds, kernels = printed.split()[-2:]
            rows.append([state, kernels, f"{float(seconds):.1f}"])
    return markdown([["Triton's cache", "Kernels", f"Seconds, on {os.cpu_count()} cores"], *rows])
