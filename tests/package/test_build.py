"""`make build`: what it writes, and the source trees that it refuses."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import checkouts
from checkouts import BACKENDS, edit
from hub import read_tree

ROOT = Path(__file__).resolve().parents[2]


def built(checkout):
    return read_tree(checkouts.build(checkout))


def ids(files):
    return {json.loads(files[f"torch-{backend}/metadata.json"])["id"] for backend in BACKENDS}


@pytest.fixture
def package(checkout):
    """A small one: these tests do not depend on what is in it."""
    checkouts.shrink(checkout)
    return checkouts.package(checkout)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_build_copies_the_package_into_each_variant(checkout):
    subprocess.run(["make", "build", f"PYTHON={sys.executable}", f"PY={sys.executable}"], cwd=checkout, check=True)

    assert sorted(path.name for path in (checkout / "build").iterdir()) == [f"torch-{name}" for name in BACKENDS]
    for backend in BACKENDS:
        files = read_tree(checkout / "build" / f"torch-{backend}")
        metadata = json.loads(files.pop("metadata.json"))
        assert (metadata["name"], metadata["version"], metadata["backend"]) == ("infer-ops", 1, {"type": backend})
        assert metadata["digest"]["files"].keys() == files.keys()
        del files["_ops.py"]
        assert files == read_tree(checkouts.package(checkout))


def test_the_flake_and_the_workflow_pin_the_release_whose_parser_we_test():
    pin = r"github:huggingface/kernels([^\s\"#]*)"
    (version,) = re.findall(r"^kernels~=(\S+)", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)
    assert re.findall(pin, (ROOT / "flake.nix").read_text()) == [f"/v{version}"]
    assert re.findall(pin, (ROOT / ".github" / "workflows" / "ci.yml").read_text()) == [f"/v{version}"]


def test_kernels_takes_build_toml_as_its_current_edition(checkout, capfd):
    parser = pytest.importorskip("kernels._rust", reason="needs kernels 0.19")
    parser.Build.open(checkout)
    assert capfd.readouterr().err == ""  # an older edition is upgraded, with a warning


def test_the_id_follows_the_content(checkout, package):
    first = built(checkout)
    assert built(checkout) == first
    assert len(ids(first)) == len(BACKENDS)

    (package / "extra.py").write_text("x = 1\n")
    edited = built(checkout)
    edit(checkout / "build.toml", "version = 1", "version = 2")
    assert len(ids(first) | ids(edited) | ids(built(checkout))) == 3 * len(BACKENDS)


def test_a_rebuild_drops_stale_files_and_variants_only(checkout, package):
    (package / "extra.py").write_text("x = 1\n")
    assert "torch-cpu/extra.py" in built(checkout)

    (package / "extra.py").unlink()
    edit(checkout / "build.toml", ', "rocm"', "")
    (checkout / "build" / "notes.txt").write_text("not ours")
    files = built(checkout)
    assert "torch-cpu/extra.py" not in files
    assert {name.split("/")[0] for name in files} == {
        "torch-cpu",
        "torch-cuda",
        "torch-metal",
        "torch-xpu",
        "notes.txt",
    }


def test_leftovers_in_the_source_do_not_ship(checkout, package):
    clean = built(checkout)
    (package / "__pycache__").mkdir()
    for name in ("__pycache__/attention.pyc", ".DS_Store", "_ops.py"):
        (package / name).write_text("left over")
    assert built(checkout) == clean


FAULTS = {
    "is a symlink": lambda root, package: (package / "linked").symlink_to(root / "tools"),
    "add its extension to pyext": lambda root, package: (package / "table.csv").touch(),
    "has no __init__.py": lambda root, package: (package / "__init__.py").unlink(),
    "lacks the key 'license'": lambda root, package: edit(root / "build.toml", "license =", "licence ="),
    "cannot read": lambda root, package: edit(root / "build.toml", "[general]", "[general"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_source_is_named_and_the_last_build_stays(checkout, package, message):
    before = built(checkout)
    FAULTS[message](checkout, package)
    result = checkouts.try_build(checkout)

    assert result.returncode == 1
    assert result.stderr.startswith("build failed: ") and message in result.stderr
    assert read_tree(checkout / "build") == before
