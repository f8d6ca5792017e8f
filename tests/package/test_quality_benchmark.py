"""The page on quality under compression, with a tiny model."""

import argparse
from pathlib import Path

import pytest
import torch

import models
from generation import text
from models import CACHE


@pytest.fixture(autouse=True)
def checkout_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2])


@pytest.fixture
def model():
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation("sdpa")
    return model


def test_trying_all_presses_at_once_equals_running_each(ops, model):
    from benchmarks import quality_trials

    presses = quality_trials.presses(ops, model, models.word_tokenizer(), 64, 0.25)
    presses["Random"].seed = 0
    ids = torch.tensor([text(72)])
    outcomes, _ = quality_trials.trials(ops, model, presses, text(72), [64, 66], 4)
    for name, press in presses.items():
        with press(model):
            logits = model(ids[:, 64:-1], **{CACHE: model(ids[:, :64])[CACHE]}).logits[0, -4:]
        assert outcomes[name].loss == pytest.approx(quality_trials.outcome_of(logits, ids[0, -4:]).loss, abs=1e-3), name
    held = [*presses.values(), ops.BasePress(), ops.ScorerPress(), ops.PrefillDecodingPress()]
    assert set(ops.presses.__all__) - {type(press).__name__ for press in held} == {"DecodingPress"}


def test_the_page_and_its_intervals(ops, model, tmp_path):
    from benchmarks import quality
    from benchmarks.quality_trials import Outcome

    pytest.importorskip("matplotlib")
    half = [{"press": Outcome(0.0, number < 20)} for number in range(40)]
    assert quality.found(half, "press") == pytest.approx((50, 35.2, 64.8), abs=0.05)
    sizes = argparse.Namespace(needles=1, passages=2, tokens=64, share=0.25)
    quality.write(tmp_path, quality.measure(ops, model, models.word_tokenizer(), sizes), "A method.")
    page = (tmp_path / "quality.md").read_text(encoding="utf-8")
    assert page.count("\n| ") == 2 + 22 and "| 0 (0 to 0) |" in page and (tmp_path / "quality.png").exists()
