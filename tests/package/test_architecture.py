"""The pages for contributors, against the source that they describe."""

import re
from pathlib import Path

import pytest
import tomlkit

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "torch-ext" / "infer_ops"


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def first_cells(text):
    """For each table row that starts with code, the names in its first cell."""
    return [re.findall(r"`(.+?)`", cell) for cell in re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)]


def test_the_layers_are_those_that_import_linter_enforces():
    contracts = tomlkit.parse(read("pyproject.toml")).unwrap()["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    section = read("docs/architecture.md").split("\n## Layers\n")[1].split("\n## ")[0]
    documented = [set(names) for names in first_cells(section)]
    assert documented == [set(re.findall(r"\w+", layer)) for layer in layers], "update docs/architecture.md"


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|txt))`", read(page))
    paths = [path for path in paths if "double" not in path]  # the op that CONTRIBUTING.md adds
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


def test_the_list_of_kernels_has_every_family_and_no_missing_file():
    paths = [path for names in first_cells(read("kernel-src/README.md")) for path in names]
    assert [path for path in paths if not (ROOT / "kernel-src" / path).exists()] == []
    families = {folder.parent.name.removeprefix("_") for folder in PACKAGE.glob("*/kernels")}
    assert {path.split("/")[0] for path in paths} == families - {"runtime"}
