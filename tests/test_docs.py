"""Runs the reference pages' examples, and follows the docs' links."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
PAGES = "attention", "sampling", "offload", "padding", "compression"


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples_run(ops, repo_id, page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    names = {"ops": ops, "torch": torch, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    for example in examples:
        exec(example.replace("your-org/infer-ops", repo_id), names)


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", ROOT / "kernel-src" / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []
