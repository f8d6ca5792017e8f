"""The pages on generation, with tiny models on the CPU."""

import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

TINY = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOWED = ["sliding_attention", "full_attention"]
FAMILIES = {
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "gpt_oss": {"num_local_experts": 6},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": WINDOWED * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 16, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8},
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}
VISION |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
WITH_VISION = {"text_config": TINY | {"num_hidden_layers": 1, "head_dim": 128}, "vision_config": VISION}
WITH_VISION |= {"vision_start_token_id": 508, "vision_end_token_id": 509, "image_token_id": 510, "video_token_id": 511}


@pytest.fixture(autouse=True)
def checkout_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2])


@pytest.fixture
def page(ops, monkeypatch):
    from benchmarks import run, shapes, timing
    from benchmarks.generate import families, long_context, many, pressed, reuse, steps, windows
    from benchmarks.generate.peers import Peers

    def build_tiny(shape):
        torch.manual_seed(0)
        sizes = shape.sizes | TINY
        sizes |= FAMILIES.get(shape.model_type, {})
        if "layer_types" not in sizes:
            sizes["num_hidden_layers"] = 1
        if shape is shapes.QWEN3_MOE:
            sizes |= EXPERTS
        return build(shape._replace(sizes=sizes))

    build = shapes.build
    small = {
        shapes: {"DEVICE": "cpu", "DTYPE": torch.float32, "build": build_tiny},
        families: {"TOKENS": 12, "IMAGE_SIDE": 2, "TEXT_AROUND_IMAGE": 2, "NEW_TOKENS": 4, "ROUNDS": 1},
        timing: {"ceilings": lambda: timing.Ceilings(1.0, 1.0), "peak_bytes": lambda call: (call(), 2**30)},
        steps: {
            "SHORT": steps.Batch(1, 256),
            "LONG": steps.Batch(1, 300),
            "WIDE": steps.Batch(3, 20),
            "NEW_TOKENS": 12,
        },
        steps.Batch: {"rounds": 1},
        reuse: {"NEW_TOKENS": 4, "SAMPLES": 3, "SHARED_PROMPT": 70, "DOCUMENT": 70, "ANSWER": 2, "ROUNDS": 1},
        long_context: {"TOKENS": 40, "SHORT": 8, "BUDGET": 16, "CHUNK": 8, "FEW_TOKENS": 4, "_link_rate": lambda: 1.0}
        | {"REAL_TOKENS": 256, "MILLION": 2**14},
        pressed: {"TOKENS": 288, "NEW_TOKENS": 6},
        many: {"REQUESTS": 4, "SHORTEST": 3, "LONGEST": 9},
        windows: {"WINDOWS": [16], "TOKENS": 100, "NEW_TOKENS": 2},
    }
    small[shapes]["QWEN3_VL"] = shapes.QWEN3_VL._replace(sizes=WITH_VISION)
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
        ("generate_families", 4),
        ("generate_caches", 9),
        ("generate_million", 3),
        ("generate_pressed", 3),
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
    [
        ("LLAMA_8B", 1, 2**15, 19.30),
        ("QWEN3_SMALL", 64, 1024, 8.71),
        ("QWEN3_MOE", 1, 512, 6.13),
        ("QWEN3_5", 1, 512, 15.94),
        ("GPT_OSS", 1, 512, 7.23),
        ("GEMMA_4", 1, 512, 9.34),
    ],
)
def test_the_bytes_behind_a_floor(monkeypatch, name, rows, tokens, gigabytes):
    from benchmarks import shapes

    monkeypatch.setattr(shapes, "DEVICE", "meta")
    model = shapes.build(getattr(shapes, name))
    assert shapes.step_bytes(model, rows, tokens) / 1e9 == pytest.approx(gigabytes, abs=0.01)
