"""After an exception at any line, the model is untouched, and a cache holds a prefix from which a retry is right."""

import copy
import linecache
import random
import sys

import pytest
import torch

import models
from generation import batch_of, run, speculation, text
from models import CACHE, transformers

ROWS = [text(22), text(22)[:13] + text(5, seed=1)]
IDS = torch.tensor([text(60), text(60, seed=1)])
TRIALS = 25


class Interrupter:
    """Counts the lines that the package runs above its ops, and raises KeyboardInterrupt at one of them."""

    def __init__(self, ops, at=None, parts=("hf", "_engine", "_models", "_offload")):
        self.prefixes = tuple(f"{ops.__name__}.{part}" for part in parts)
        self.at = at
        self.lines = 0

    def __enter__(self):
        sys.settrace(self.on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def on_call(self, frame, event, _):
        return self.on_line if frame.f_globals.get("__name__", "").startswith(self.prefixes) else None

    def on_line(self, frame, event, _):
        # A trace function can raise between a `with` block's body and its exit, where Python handles no signal.
        if event == "line" and not source_line(frame).startswith("with "):
            self.lines += 1
            if self.lines == self.at:
                raise KeyboardInterrupt
        return self.on_line


def source_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


def make_cache(ops, kind, config):
    if kind == "PagedCache":
        return ops.hf.PagedCache(config, budget=14 * 4 * 1024)
    if kind == "OffloadedCache":
        return ops.hf.OffloadedCache(config, 2**14)
    return ops.hf.CompressedCache(
        config, 8, ops.SnapKVPress(window_size=2), chunk_size=4, adaptive=True, protect_first=1
    )


@pytest.mark.parametrize("kind", ["PagedCache", "OffloadedCache", "CompressedCache"])
def test_our_loop_at_random_lines(ops, kind, small_pages):
    model = models.tiny("gemma2", "cpu")
    options = {"max_new_tokens": 4, "prefill_chunk_size": 9} | speculation("lookup")

    def generate(cache):
        return run(ops, model, batch_of(ROWS), **options, **{CACHE: cache}).sequences

    plain = model.generate(**batch_of(ROWS), max_new_tokens=4)
    expected = generate(make_cache(ops, kind, model.config))
    assert torch.equal(expected, plain) == (kind != "CompressedCache")
    cache = make_cache(ops, kind, model.config)
    with Interrupter(ops) as counter:
        generate(cache)
    for line in random.Random(0).sample(range(1, counter.lines), TRIALS):
        cache = make_cache(ops, kind, model.config)
        with pytest.raises(KeyboardInterrupt), Interrupter(ops, line):
            generate(cache)
        assert torch.equal(generate(cache), expected), f"after an interrupt at line {line}"
    assert torch.equal(model.generate(**batch_of(ROWS), max_new_tokens=4), plain) and torch.is_grad_enabled()


@pytest.mark.parametrize("kind", ["OffloadedCache", "CompressedCache"])
def test_a_forward_pass_at_random_lines(ops, kind):
    """Unless the pass has been committed, other tokens can follow in its place."""
    model = models.tiny("gemma2", "cpu", num_hidden_layers=3)
    model.set_attn_implementation(ops.hf.register())
    start = make_cache(ops, kind, model.config)
    model(IDS[:, :13], **{CACHE: start})
    expected = model(IDS[:, 40:46], **{CACHE: copy.deepcopy(start)}).logits
    whole = copy.deepcopy(start)
    with Interrupter(ops) as counter:
        model(IDS[:, 13:24], **{CACHE: whole})
    expected = {13: expected, 24: model(IDS[:, 40:46], **{CACHE: whole}).logits}
    for line in random.Random(0).sample(range(1, counter.lines), 2 * TRIALS):
        cache = copy.deepcopy(start)
        with pytest.raises(KeyboardInterrupt), Interrupter(ops, line):
            model(IDS[:, 13:24], **{CACHE: cache})
        held = cache.get_seq_length()
        assert torch.equal(model(IDS[:, 40:46], **{CACHE: cache}).logits, expected[held]), f"at line {line}"


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("tokens", [8, 12], ids=["within the budget", "beyond it"])
def test_every_line_of_an_eviction(ops, adaptive, tokens):
    model = models.tiny("llama", "cpu", num_hidden_layers=1)
    model.set_attn_implementation(ops.hf.register())
    start = ops.hf.CompressedCache(model.config, 8, chunk_size=4, adaptive=adaptive, protect_first=1, protect_last=0)
    model(IDS[:1, :13], **{CACHE: start})
    expected = model(IDS[:1, 40:42], **{CACHE: copy.deepcopy(start)}).logits

    def read(cache, at=None):
        with Interrupter(ops, at, ["_engine.stores.head_tokens"]) as counter:
            model(IDS[:1, 13 : 13 + tokens], **{CACHE: cache})
        return counter.lines

    for line in range(1, read(copy.deepcopy(start)) + 1):
        cache = copy.deepcopy(start)
        with pytest.raises(KeyboardInterrupt):
            read(cache, line)
        assert torch.equal(model(IDS[:1, 40:42], **{CACHE: cache}).logits, expected), f"at line {line}"


@pytest.mark.parametrize("kind", ["OffloadedCache", "CompressedCache"])
def test_a_pass_that_was_committed_is_not_read_twice(ops, kind):
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation(ops.hf.register())
    cache = make_cache(ops, kind, model.config)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model.generate(IDS, max_new_tokens=2, **{CACHE: cache})
    with pytest.raises(ValueError, match="holds 60 tokens"):
        model.generate(IDS, max_new_tokens=2, **{CACHE: cache})
    assert cache.get_seq_length() == 60


@pytest.mark.parametrize("kind", ["PagedCache", "OffloadedCache", "CompressedCache"])
def test_a_copy_of_a_cache_on_a_model_with_other_attention(ops, kind):
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation("sdpa")
    cache = make_cache(ops, kind, model.config)
    run(ops, model, {"input_ids": IDS[:, :20]}, max_new_tokens=1, **{CACHE: cache})
    twin = copy.deepcopy(cache)
    first, second = (run(ops, model, {"input_ids": IDS}, max_new_tokens=4, **{CACHE: each}) for each in (twin, cache))
    assert torch.equal(first.sequences, second.sequences)


def test_cropping_sliding_layers(ops):
    model = models.tiny("gemma3_text", "cpu")
    model.set_attn_implementation(ops.hf.register())
    ids = IDS.repeat(1, 6)
    expected = model(ids).logits
    cache = ops.hf.OffloadedCache(model.config)
    model(ids, **{CACHE: cache})
    with pytest.raises(NotImplementedError, match="can give back 256 tokens, not 300"):
        cache.crop(-300)
    cache.crop(-40)
    torch.testing.assert_close(model(ids[:, -40:], **{CACHE: cache}).logits, expected[:, -40:], rtol=1e-3, atol=1e-3)


def test_a_cache_for_fewer_layers_stores_nothing(ops):
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation(ops.hf.register())
    cache = ops.hf.OffloadedCache(transformers.LlamaConfig(num_hidden_layers=1, attn_implementation=ops.hf.register()))
    with pytest.raises(ValueError, match="made for 1 layers, and the model has 2"):
        model(IDS, **{CACHE: cache})
    assert cache.get_seq_length() == 0
