"""Loads the package as a user does, and chooses the back end that each test runs on.

The package comes only from `get_kernel(repo, version=1, trust_remote_code=True)`:

1. from the folder that LOCAL_KERNELS gives for the repo, if it gives one;
2. else from the published repo that INFER_OPS_REPO names, if that is set;
3. else from a fresh build of this checkout, served on a loopback Hub.

Reach a private module with `importlib.import_module(ops.__name__ + "._runtime")`. Import the helpers in this folder by
plain name (`import reference`): it has no `__init__.py`, so pytest puts it on `sys.path`.

Without a GPU, Triton and the kernels are imported in interpreter mode, which cannot be undone. A test that compiles
kernels does so in a subprocess, which loads `build_dir` and inherits TRITON_INTERPRET=0.
"""

import importlib
import importlib.util
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import kernels
import pytest
import tomlkit
import torch

from hub import Hub

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = os.environ.get("INFER_OPS_REPO")
REPO_ID = PUBLISHED or str(tomlkit.parse((ROOT / "build.toml").read_text())["general"]["hub"]["repo-id"])
LOCAL = any(entry.startswith(f"{REPO_ID}=") for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
HAS_GPU = torch.cuda.is_available()
INTERPRET = not HAS_GPU and importlib.util.find_spec("triton") is not None

MARKERS = {
    "kernels_ci": "the self-contained set, under a minute, that kernel-builder's CI runs",
    "gpu": "needs a GPU; skipped without one",
    "model": "downloads a real model",
    "compile_matrix": "the slow offline compile of every tuning row; `make test-compile` runs it",
    "sweep": "one of the many model types that `make test` leaves to `make test-sweep`",
    "timeout(seconds)": "replaces the default time-out, where pytest-timeout is installed",
}
GLUON_KERNELS = ("hopper", "latent")
TIMEOUT_SECONDS = 300
COMPILE_TIMEOUT_SECONDS = 1800


def choose_triton_mode():
    if INTERPRET:
        # `triton.jit` reads the variable as it decorates a function, and Triton's own library is decorated at import.
        os.environ["TRITON_INTERPRET"] = "1"
        importlib.import_module("quick_interpreter").speed_up()
    os.environ["TRITON_INTERPRET"] = "0"


# At import, since a folder's own conftest.py is read before `pytest_configure`, and may import Triton.
choose_triton_mode()


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Triton 3.6's interpreter does this in every loop. It is why requirements-dev.txt holds NumPy below 2.4.
    config.addinivalue_line(
        "filterwarnings", "ignore:Conversion of an array:DeprecationWarning:triton.runtime.interpreter"
    )

    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = f"{no_proxy},127.0.0.1" if no_proxy else "127.0.0.1"

    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = max(1, min(cores, torch.get_num_threads()) // int(workers))
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


def pytest_report_header():
    source = "LOCAL_KERNELS" if LOCAL else "the Hub" if PUBLISHED else "a fresh build on a loopback Hub"
    return f"{REPO_ID} from {source}; torch {torch.__version__}; {'GPU' if HAS_GPU else 'no GPU'}"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if not item.get_closest_marker("timeout") and config.getoption("timeout", None) is None:
            slow = item.get_closest_marker("compile_matrix")
            item.add_marker(pytest.mark.timeout(COMPILE_TIMEOUT_SECONDS if slow else TIMEOUT_SECONDS))


def get_package(scratch):
    if LOCAL or PUBLISHED:
        return kernels.get_kernel(REPO_ID, version=1, trust_remote_code=True)
    subprocess.run([sys.executable, ROOT / "tools" / "build.py", "--out", scratch / "build"], check=True)
    with Hub() as hub, hub.as_endpoint(scratch / "cache"):
        hub.add_build(REPO_ID, scratch / "build")
        return kernels.get_kernel(REPO_ID, version=1, trust_remote_code=True)


def import_kernels(name):
    """Imports a module and all below it, except for Gluon, which has no interpreter."""
    module = importlib.import_module(name)
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child.name not in GLUON_KERNELS:
            import_kernels(f"{name}.{child.name}")


@pytest.fixture(scope="session")
def ops(tmp_path_factory):
    """The package, as `get_kernel` returns it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", str(int(INTERPRET)))
        package = get_package(tmp_path_factory.mktemp("artifact"))
        if INTERPRET:
            for folder in Path(package.__file__).parent.glob("*/kernels"):
                import_kernels(f"{package.__name__}.{folder.parent.name}.kernels")
    return package


@pytest.fixture(autouse=True)
def no_hoarded_memory():
    """Workers share the card, and each would keep what its largest test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_earlier_calls(request):
    """A call that is like one of an earlier test would repeat its launches, and miss what this test has patched."""
    if "ops" in request.fixturenames:
        importlib.import_module(f"{request.getfixturevalue('ops').__name__}._runtime.launch_cache").entries.clear()


@pytest.fixture(scope="session")
def build_dir(ops):
    """The loaded variant's folder, with `__init__.py` and `metadata.json`. `get_local_kernel(build_dir)` loads it."""
    return Path(ops.__file__).parent


@pytest.fixture
def repo_id(build_dir, monkeypatch):
    """The repo's name, for code that calls `get_kernel` itself, here or in a subprocess: it gets the loaded build."""
    monkeypatch.setenv("LOCAL_KERNELS", f"{REPO_ID}={build_dir}")
    return REPO_ID


@pytest.fixture
def checkout(tmp_path):
    """A copy of what building, installing and publishing read, which the test may change."""
    copy = tmp_path / "checkout"
    ignore = shutil.ignore_patterns("__pycache__", "_ops.py")
    for folder in ("torch-ext", "kernel-src", "plugins", "tools", "benchmarks"):
        if (ROOT / folder).is_dir():
            shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=ignore)
    for pattern in ("*.toml", "*.md", "LICENSE", "Makefile", ".gitignore"):
        for path in ROOT.glob(pattern):
            shutil.copy(path, copy)
    return copy


@pytest.fixture(params=["eager", pytest.param("gpu", marks=pytest.mark.gpu) if HAS_GPU else "interpreter"])
def device(request, ops, monkeypatch):
    """Runs the test on the PyTorch back end, and on the kernels: on the GPU, or else in Triton's interpreter."""
    if request.param == "interpreter" and not INTERPRET:
        pytest.skip("Triton is not installed")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(request.param == "interpreter")))
    return torch.device("cuda" if request.param == "gpu" else "cpu")
