"""The short examples, as a user runs them, against transformers' own loop on a tiny model."""

import importlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import models

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
NEW_TOKENS = 3
CHAT_TEMPLATE = "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} {% endfor %}w2"


@pytest.fixture
def model():
    return models.tiny("llama", "cpu")


@pytest.fixture
def tokenizer():
    tokenizer = models.word_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


@pytest.fixture
def example(repo_id, model, tokenizer, tmp_path, monkeypatch, capsys):
    """Runs one on the CPU, whose fp32 gives exactly transformers' tokens, and returns what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(name, *arguments):
        model.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        script = EXAMPLES / f"{name}.py"
        shared = "--kernel", repo_id, "--model", tmp_path, "--max-new-tokens", NEW_TOKENS
        monkeypatch.setattr(sys, "argv", [str(each) for each in (script, *shared, *arguments)])
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def tokens_read(ops, monkeypatch):
    """The length of each piece of a prompt that the model reads."""
    runner = importlib.import_module(f"{ops.__name__}._engine.runner").Runner
    run = runner.run
    lengths = []

    def counted(self, plan, *rest):
        if not plan.is_decode:
            lengths.extend(work.end - work.start for work in plan.works)
        return run(self, plan, *rest)

    monkeypatch.setattr(runner, "run", counted)
    return lengths


def answer(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
    return tokenizer.decode(tokens[0, ids.shape[1] :])


def test_a_chat_remembers_its_turns_and_reads_each_once(example, model, tokenizer, tokens_read, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("w5 w9 w40\n\nw7 w11\n"))
    first = answer(model, tokenizer, "w1 w5 w9 w40 w2")
    second = answer(model, tokenizer, f"w1 w5 w9 w40 w2 {first} w1 w7 w11 w2")
    assert example("chat").splitlines() == [first, second]
    assert tokens_read == [5, 5]  # the second turn's four tokens, and the last one of the first answer


def test_a_document_is_read_once_even_over_two_runs(example, model, tokenizer, tokens_read, tmp_path):
    document = " ".join(f"w{3 + index % 50}" for index in range(200))
    (tmp_path / "document.txt").write_text(document)
    files = "--document", tmp_path / "document.txt", "--cache-file", tmp_path / "cache"
    out = example("document", *files, "w7 w11", "w8 w12") + example("document", *files, "w9 w13")
    questions = "w7 w11", "w8 w12", "w9 w13"
    expected = [answer(model, tokenizer, f"w1 {document} {question} w2") for question in questions]
    assert re.findall(r"^Answer: +(.*)", out, re.MULTILINE) == expected
    assert tokens_read == [204, 3, 3]


def test_a_cache_file_that_is_something_else_is_named_and_kept(example, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("some notes")
    with pytest.raises(SystemExit, match="Cannot use --cache-file.*not a saved cache"):
        example("document", "--cache-file", notes)
    assert notes.read_text() == "some notes"


def test_an_evaluation_counts_the_right_answers(example, model, tokenizer):
    tokenizer.add_tokens([str(number) for number in range(1, 13)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    numbers = tokenizer.convert_tokens_to_ids([str(number) for number in range(2, 13)])
    is_sum = torch.isin(torch.arange(len(tokenizer)), torch.tensor(numbers))
    model.lm_head.weight[~is_sum] = 0  # so that it guesses among the possible sums

    worked = runpy.run_path(str(EXAMPLES / "evaluation.py"))["WORKED_EXAMPLES"]
    pairs = [(a, b) for a in range(1, 7) for b in range(1, 7)]
    right = [(a, b) for a, b in pairs if answer(model, tokenizer, f"{worked}{a} + {b} =").split()[0] == str(a + b)]
    assert 0 < len(right) < len(pairs)
    assert f"Right:      {len(right)} of 36\n" in example("evaluation", "--largest", 6)
