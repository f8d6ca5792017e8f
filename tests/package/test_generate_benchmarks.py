"""The pages on generation, with tiny models on the CPU."""

import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

TINY = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture(autouse=True)
def checkout_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2])


@pytest.fixture
def page(ops, monkeypatch):
    from benchmarks import run, shapes, timing
    from benchmarks.generate import many, reuse, steps, windows
    from benchmarks.generate.peers import Peers

    def build_tiny(shape):
        torch.manual_seed(0)
        sizes = shape.sizes | TINY
        if "layer_types" not in sizes:
            sizes["num_hidden_layers"] = 1
        if shape is shapes.QWEN3_MOE:
            sizes |= EXPERTS
        return build(shape._replace(sizes=sizes))

    build = shapes.build
    small = {
        shapes: {"DEVICE": "cpu", "DTYPE": torch.float32, "build": build_tiny},
        timing: {"ceilings": lambda: timing.Ceilings(1.0, 1.0), "peak_bytes": lambda call: (call(), 2**30)},
        steps: {
            "SHORT": steps.Batch(1, 256),
            "LONG": steps.Batch(1, 300),
            "WIDE": steps.Batch(3, 20),
            "NEW_TOKENS": 12,
        },
        steps.Batch: {"rounds": 1},
        reuse: {"NEW_TOKENS": 4, "SAMPLES": 3, "SHARED_PROMPT": 70, "DOCUMENT": 70, "ANSWER": 2, "ROUNDS": 1},
        many: {"REQUESTS": 4, "SHORTEST": 3, "LONGEST": 9},
        windows: {"WINDOWS": [16], "TOKENS": 100, "NEW_TOKENS": 2},
    }
    for owner, values in small.items():
        for name, value in values.items():
            monkeypatch.setattr(owner, name, value)
    return lambda name, peers=Peers.QUICK: run.GENERATE_PAGES[name](ops, Peers(peers))


def rows_of(text):
    """The cells of each row that starts a figure, after its name."""
    rows = [line.strip("| ").split(" | ")[1:] for line in text.splitlines() if line.startswith("|")]
    return [cells for cells in rows if re.fullmatch(r"-?[\d,.]+", cells[0])]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("generate", 8),
        ("generate_small", 5),
        ("generate_moe", 3),
        ("generate_reuse", 9),
        ("generate_many", 2),
        ("generate_windows", 1),
    ],
)
def test_each_page_has_its_rows(page, name, rows):
    text = page(name)
    assert len(rows_of(text)) == rows, text
    assert "failed" not in text


def test_the_first_call_is_timed_apart_from_the_second(ops, page):
    from benchmarks.generate import first_call

    first, second = first_call.two_calls(ops)
    assert float(first) > 0 and float(second) > 0


def test_a_peer_that_fails_is_named_and_our_rows_stay(page, monkeypatch):
    from benchmarks.generate import many

    monkeypatch.setattr(many, "_theirs", lambda *_: 1 / 0)
    text = page("generate_many", peers=2)
    assert len(rows_of(text)) == 2
    assert "`generate_batch` failed: ZeroDivisionError" in text


@pytest.mark.parametrize(("name", "message"), [("generate_small", "below the best"), ("generate_many", "logprobs")])
def test_wrong_results_stop_a_page(page, monkeypatch, name, message):
    from benchmarks.generate import calls

    plain_logits = calls.plain_logits
    monkeypatch.setattr(calls, "plain_logits", lambda *arguments: plain_logits(*arguments).roll(1, 1))
    with pytest.raises(AssertionError, match=message):
        page(name)


@pytest.mark.parametrize(
    ("name", "rows", "tokens", "gigabytes"),
    [("LLAMA_8B", 1, 2**15, 19.30), ("QWEN3_SMALL", 64, 1024, 8.71), ("QWEN3_MOE", 1, 512, 6.13)],
)
def test_the_bytes_behind_a_floor(monkeypatch, name, rows, tokens, gigabytes):
    from benchmarks import shapes

    monkeypatch.setattr(shapes, "DEVICE", "meta")
    model = shapes.build(getattr(shapes, name))
    assert shapes.step_bytes(model, rows, tokens) / 1e9 == pytest.approx(gigabytes, abs=0.01)
