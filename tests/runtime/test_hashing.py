"""A kernel's key in Triton's disk cache follows its source, and nothing else."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def hashes(build_dir, seed, *pivots):
    script = Path(__file__).with_name("kernel_hashes.py")
    printed = subprocess.check_output([sys.executable, script, build_dir, seed, *pivots], text=True)
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def usual(build_dir):
    return hashes(build_dir, "0")


def test_the_order_of_first_launches_changes_no_hash(build_dir, usual):
    assert "._attention.kernels.hopper.kernel.attend" in usual
    assert hashes(build_dir, "1") == usual


def test_a_constant_of_a_callee_changes_the_hash_of_its_kernel(build_dir, usual):
    changed = {name for name, value in hashes(build_dir, "0", "8").items() if value != usual[name]}
    assert "._sampling.kernels.sample.sample" in changed
    assert "._attention.kernels.portable.kernel.attend" not in changed
