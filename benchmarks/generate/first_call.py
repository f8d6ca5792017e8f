"""How long the first `generate` call of a process takes. As a script, it is that process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import kernels

from .. import shapes
from ..report import markdown
from . import calls, steps
from .calls import show
from .peers import cell

ROOT = Path(__file__).resolve().parents[2]


def first_call(ops: Any) -> str:
    """The first `generate` call of a process, with Llama-3-8B's shape"""
    lines = [show("Triton's cache", f"First call (s), on {os.cpu_count()} cores", "Second call (s)")]
    command = [sys.executable, "-m", __name__, str(Path(ops.__file__).resolve().parent)]
    with tempfile.TemporaryDirectory() as cache:
        for state in "Empty", "Filled by that run":
            printed = subprocess.check_output(
                command, cwd=ROOT, env=os.environ | {"TRITON_CACHE_DIR": cache}, text=True
            )
            lines.append(show(state, *printed.split()[-2:]))
    return f"{markdown(lines)}\nEach call reads {steps.SHORT.tokens} tokens and writes {steps.NEW_TOKENS}.\n"


def two_calls(ops: Any) -> list[str]:
    """The seconds of each."""
    model = shapes.build(shapes.LLAMA_8B)
    ids = shapes.prompts(model, *steps.SHORT)
    runs = [calls.run(model, ids, steps.NEW_TOKENS, custom_generate=ops.hf.generate) for _ in range(2)]
    calls.check(model, runs[0].sequences, steps.NEW_TOKENS)
    return [cell(run.total / 1000) for run in runs]


if __name__ == "__main__":
    print(*two_calls(kernels.get_local_kernel(Path(sys.argv[1]))))
