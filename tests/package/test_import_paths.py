"""Every released `from infer_ops.module import name`, against import_paths.txt."""

import importlib
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("import_paths.txt").read_text(encoding="utf-8").splitlines()
RELEASED = dict(line.split(": ") for line in LINES if not line.startswith("#"))


def in_build(ops, path):
    """`get_kernel` loads the package under a name of its own."""
    return path.replace("infer_ops", ops.__name__, 1)


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_keeps_its_names(ops, path):
    if path == "infer_ops.hf":
        pytest.importorskip("transformers")
    module = importlib.import_module(in_build(ops, path))
    missing = [name for name in RELEASED[path].split() if not hasattr(module, name)]
    assert missing == []


@pytest.mark.parametrize("name", ["attention", "warmup"])
def test_a_function_keeps_the_name_that_it_shares_with_its_module(ops, name):
    module = importlib.import_module(f"{ops.__name__}.{name}")
    assert getattr(ops, name) is getattr(module, name)


def test_every_public_module_is_recorded(build_dir):
    found = set()
    for file in build_dir.rglob("*.py"):
        parts = file.relative_to(build_dir).with_suffix("").parts
        if parts[-1] == "__init__":
            parts = parts[:-1]
        if not any(part.startswith("_") for part in parts):
            found.add(".".join(["infer_ops", *parts]))
    assert found == set(RELEASED)
