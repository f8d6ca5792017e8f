"""Each feature is right or refused for every type of model in the installed transformers, as docs/models.md says."""

import os
from pathlib import Path

import cells
import page
import pytest
import tiny

TYPES = tiny.model_types()
ROWS_FOLDER = os.environ.get("MODELS_PAGE_ROWS")  # `make models-page` collects the rows there
STALE = "docs/models.md is out of date. If this change is meant, run `make models-page`"

# `make test` runs these two groups. Every feature must work for the first, on any release of transformers.
FULLY_SERVED = "llama qwen2 qwen3 qwen3_moe mixtral phi phi3 gpt2 gpt_neox olmo2 llava qwen2_5_vl".split()
UNUSUAL = [
    *"mistral gemma2 gemma3 gemma4_text gemma4_unified gpt_oss llama4_text deepseek_v3 lfm2 qwen3_next".split(),
    *"mpt xlnet rwkv bart whisper moshi modernbert-decoder".split(),
    "bert (encoder)",
    "modernbert (encoder)",
    "vit (image encoder)",
    "bart (encoder-decoder)",
    "nllb-moe (encoder-decoder)",
]


def case(label):
    is_quick = label in FULLY_SERVED or label in UNUSUAL
    return pytest.param(label, marks=() if is_quick else pytest.mark.sweep)


def check_row(label, results):
    row = page.row(label, results)
    if ROWS_FOLDER:
        Path(ROWS_FOLDER, label).write_text(row, "utf-8")
    elif page.version() == page.INSTALLED:
        assert row == page.rows().get(label), STALE


@pytest.mark.parametrize("label", [case(label) for label in TYPES])
def test_each_feature_is_right_or_refused(ops, label):
    try:
        trial = cells.Trial(ops, *TYPES[label])
    except cells.Unbuildable as error:
        if label in FULLY_SERVED:
            raise
        check_row(label, {})
        pytest.skip(f"{label} has no tiny reference: {error}")
    results = trial.cells()
    if label in FULLY_SERVED:
        untried = {} if trial.kind == "image-text" else {"images": cells.NOT_TRIED}
        assert results == dict.fromkeys(page.FEATURES, cells.RIGHT) | untried
    check_row(label, results)


def test_the_page_is_about_the_pinned_transformers():
    requirements = (page.PATH.parents[1] / "requirements-dev.txt").read_text("utf-8")
    assert f"transformers~={page.version()}." in requirements, STALE


def test_the_page_has_a_row_for_each_type_and_no_edit_by_hand():
    if page.version() != page.INSTALLED:
        pytest.skip(f"the page is about transformers {page.version()}")
    assert page.rows().keys() == TYPES.keys(), STALE
    assert page.PATH.read_text("utf-8") == page.render(page.rows().values()), STALE
    assert {*FULLY_SERVED, *UNUSUAL} <= TYPES.keys()
