"""Compiles the kernels for each kind of card, with no GPU, and checks that they fit its shared memory."""

import collections
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def run(build_dir, card, check):
    script = Path(__file__).parents[1] / "compile_cases.py"
    done = subprocess.run([sys.executable, script, build_dir, card, check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def count(report):
    return collections.Counter(variant["kernel"] for variant in report["variants"])


def assert_fits(report):
    assert report["variants"]
    assert [variant for variant in report["variants"] if variant["shared"] > variant["limit"]] == []
    assert [variant for variant in report["variants"] if variant["mixed"]] == []


def test_each_family_compiles_for_hopper(build_dir):
    report = run(build_dir, "sm_90", "quick")
    assert_fits(report)
    assert "hopper.kernel.attend" in count(report)


@pytest.mark.compile_matrix
@pytest.mark.parametrize("check", ["tiles", "features", "sampling", "compression", "fused", "int4"])
@pytest.mark.parametrize("card", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_matrix(build_dir, card, check):
    report = run(build_dir, card, check)
    assert_fits(report)
    assert ("hopper.kernel.attend" in count(report)) == (card == "sm_90" and check in ("tiles", "features", "int4"))


@pytest.mark.compile_matrix
@pytest.mark.parametrize("card", ["sm_90", "sm_100"])
def test_narrow_heads(build_dir, card):
    assert_fits(run(build_dir, card, "narrow"))


def test_lengths_and_batch_sizes_fork_no_variants(build_dir):
    """Four tile heights, two of them also planned; merges of few and many splits; dense and paged Hopper; two draws."""
    expected = {"portable.kernel.attend": 6, "merge.merge_stack": 2, "hopper.kernel.attend": 2}
    expected |= {"balance.make_plan": 2, "merge.merge_planned": 2}
    expected |= {"penalties.penalise": 1, "groups.survey": 2, "sample.sample": 2}
    expected |= {"scores.geometry": 1, "top_k.rank": 1, "top_k.refine": 3, "top_k.emit": 1}
    expected |= {"compact.compact": 1}
    assert count(run(build_dir, "sm_90", "sweep")) == expected


@pytest.mark.parametrize("card", ["sm_90", pytest.param("sm_86", marks=pytest.mark.compile_matrix)])
def test_warmup_reaches_every_variant(build_dir, card):
    report = run(build_dir, card, "warmup")
    assert report["missing"] == [] and all(0 < count < 30 for count in report["counts"])


def test_unknown_triton_warns_once_and_uses_the_portable_kernel(build_dir):
    report = run(build_dir, "sm_90", "unknown_triton")
    assert "hopper.kernel.attend" not in count(report)
    (warning,) = (text for text in report["warnings"] if "infer-ops" in text)
    assert "portable kernel" in warning and "4.0.0" in warning
