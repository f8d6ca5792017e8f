"""`kernels` finds a variant for every build of torch, and a variant's folder is safe on PYTHONPATH."""

import importlib.metadata
import importlib.util
import os
import pkgutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import kernels
import pytest
import torch

import checkouts
from checkouts import BACKENDS
from hub import Hub

REPO = "test-org/infer-ops"
TESTS = Path(__file__).resolve().parents[1]
TORCH_VERSIONS = {"cuda": {"cuda": "12.8"}, "rocm": {"hip": "7.1.25424", "rocm": "7.1.0"}, "xpu": {"xpu": "20250301"}}
LATER_STANDARD_MODULES = {"annotationlib", "compression", "profiling", "tomllib"}


@contextmanager
def torch_built_for(backend):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("cuda", "hip", "rocm", "xpu"):
            patch.setattr(torch.version, name, TORCH_VERSIONS.get(backend, {}).get(name), raising=False)
        patch.setattr(torch.backends.mps, "is_available", lambda: backend == "metal")
        yield


def test_each_torch_loads_and_runs_its_variant_of_a_local_build(checkout):
    checkouts.make_unique(checkout)
    build = checkouts.build(checkout)
    q, k, v = torch.randn(3, 1, 5, 2, 16)
    for backend in BACKENDS:
        with torch_built_for(backend):
            ops = kernels.get_local_kernel(build)
        assert ops.__file__ == str(build / f"torch-{backend}" / "__init__.py")
        torch.testing.assert_close(ops.attention(q, k, v, causal=True)[:, 0], v[:, 0])


def test_each_torch_downloads_its_variant_and_no_other(checkout, tmp_path):
    checkouts.shrink(checkout)
    checkouts.make_unique(checkout)
    with Hub() as hub, hub.as_endpoint(tmp_path / "cache"):
        hub.add_build(REPO, checkouts.build(checkout))
        for backend in BACKENDS:
            hub.requests.clear()
            with torch_built_for(backend):
                ops = kernels.get_kernel(REPO, version=1, trust_remote_code=True)
            assert Path(ops.__file__).parent.name == f"torch-{backend}"
            downloads = [request for request in hub.requests if request.endswith(".py")]
            assert downloads and all(f"/build/torch-{backend}/" in request for request in downloads)


def test_no_top_level_name_hides_another_module(build_dir):
    """`nix run .#ci-test` puts the variant's folder on PYTHONPATH, ahead of the standard library."""
    ours = {module.name for module in pkgutil.iter_modules([str(build_dir)])}
    assert "attention" in ours
    assert ours & (sys.stdlib_module_names | LATER_STANDARD_MODULES) == set()
    assert ours & {path.stem for path in TESTS.rglob("*.py")} == set()
    # A build from kernel-builder has an alias of the package's own name.
    assert ours & (importlib.metadata.packages_distributions().keys() - {"infer_ops"}) == set()


IMPORTS = """
import importlib, sys

variant, *names = sys.argv[1:]
for name in names:
    importlib.import_module(name)
files = [vars(module).get("__file__") or "" for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
assert not (ours := [file for file in files if file.startswith(variant)]), ours
"""


def test_other_imports_never_reach_the_variant_on_pythonpath(build_dir):
    """This also finds a name that a library imports only if it is there."""
    names = ["torch", "kernels", "hub", "reference", "batches"]
    if importlib.util.find_spec("transformers"):
        names.append("transformers")
    path = os.pathsep.join(filter(None, [str(build_dir), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", IMPORTS, build_dir, *names]
    result = subprocess.run(command, cwd=TESTS, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
