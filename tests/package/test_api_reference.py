"""docs/api.md, which tools/api_reference.py writes."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def page():
    return (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_the_page_is_current(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    project = importlib.import_module("project").Project.open(ROOT)
    assert importlib.import_module("api_reference").render(project) == page, "run `make api`"


def public_members(module, prefix=""):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_members(member, f"{prefix}{name}.")
        else:
            yield prefix + name, member


def test_the_page_has_every_name_with_the_parameters_that_python_sees(ops, page):
    """The page comes from the source's text, so this compares it with the loaded package."""
    pytest.importorskip("transformers")
    blocks = dict(re.findall(r"^### `(.+)`\n\n```text\n((?s:.+?))^```", page, re.MULTILINE))
    members = dict(public_members(ops))
    assert blocks.keys() == members.keys()
    for name, member in members.items():
        if not callable(member) or blocks[name].startswith(f"{name.rpartition('.')[2]} = "):
            continue
        parameters = inspect.signature(member).parameters.values()
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        assert re.findall(r"(?:\(|, |    )(\w+): ", re.sub("#.*", "", blocks[name])) == named, name
