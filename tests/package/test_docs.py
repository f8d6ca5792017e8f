"""Runs the Python examples of every page, in order, and follows the pages' links.

An example starts with the names that docs/conventions.md lists, and sees those of the page's earlier examples.
"""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("kernel-src/*.md"), *ROOT.glob("docs/**/*.md")])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLACEHOLDERS = r"(your-org|OWNER)/infer-ops|\{\{ ?repo_id ?\}\}"


def examples(page):
    """Each is preceded by blank lines, so that a traceback gives the page's line numbers."""
    if page.name == "CONTRIBUTING.md":  # its blocks are edits to the source
        return []
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def needs_model(example):
    return re.search(r"\bmodel\b|from_pretrained", re.sub("#.*", "", example)) is not None


def pages(where):
    chosen = [page for page in PAGES if any(map(where, examples(page)))]
    slow = [pytest.mark.sweep if "ImageTextToText" in page.read_text("utf-8") else () for page in chosen]
    cases = [pytest.param(page, marks=marks) for page, marks in zip(chosen, slow, strict=True)]
    return pytest.mark.parametrize("page", cases, ids=[page.relative_to(ROOT).as_posix() for page in chosen])


def run(page, example, names, repo_id):
    source = re.sub(r"\{\{ ?version ?\}\}", "1", re.sub(PLACEHOLDERS, repo_id, example))
    exec(compile(source, page, "exec"), names)


@pages(lambda example: not needs_model(example))
def test_examples_run(ops, repo_id, page):
    names = {"ops": ops, "torch": torch, "device": DEVICE, "__name__": __name__}
    torch.manual_seed(0)
    for example in examples(page):
        if not needs_model(example):
            run(page, example, names, repo_id)


@pytest.fixture(scope="module")
def real_model():
    """Its name and its tokenizer. Each page loads the weights again, since an example may change the model."""
    import models

    name = models.real_model()
    return name, models.transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.model
@pages(needs_model)
def test_examples_with_a_model_run(ops, repo_id, real_model, page):
    import models

    transformers = models.transformers
    name, tokenizer = real_model
    names = {"ops": ops, "torch": torch, "device": DEVICE, "__name__": __name__, "name": name, "tokenizer": tokenizer}
    names["AutoModelForCausalLM"] = transformers.AutoModelForCausalLM
    names["model"] = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=ops.hf.register())
    names["ids"] = tokenizer("One, two, three,", return_tensors="pt").input_ids
    for example in examples(page):
        if "allow_all_kernels" in example and not transformers.integrations.hub_kernels.is_kernels_available():
            pytest.skip("this release of transformers needs another release of kernels")
        if models.REAL_IMAGE_MODEL in example:
            pytest.importorskip("PIL")
            models.real_model(models.REAL_IMAGE_MODEL)
        run(page, example, names, repo_id)


def test_no_example_escapes_under_another_label():
    labels = {label for page in PAGES for label in re.findall(r"^ *```(py\w*)", page.read_text("utf-8"), re.MULTILINE)}
    assert labels == {"python"}


def test_links_lead_somewhere():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8"))
    ]
    assert links
    assert [f"{page.name}: {path}#{anchor}" for page, path, anchor in links if not exists(page, path, anchor)] == []


def exists(page, path, anchor):
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
