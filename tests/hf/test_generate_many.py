"""`hf.generate_many` continues each prompt as if it were alone, whatever the schedule and the memory."""

import importlib
from unittest import mock

import pytest
import torch

import models
from generation import KINDS, alone, batch_of, engine, run, speculation, text

BEST = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = [text(9)[: index % 10] + text(3 + 2 * index, seed=index + 1) for index in range(9)]
LIMITS = [3 + (7 * index) % 13 for index in range(9)]
PAGE_BYTES = 4 * 2 * 2 * 2 * 32 * 4


def many(ops, model, rows=ROWS, **options):
    return ops.hf.generate_many(model, rows, **{"max_new_tokens": LIMITS, "progress": False} | options)


@pytest.fixture
def little_memory(ops, small_pages, monkeypatch):
    """Room for about two of the longer requests."""
    allocator = engine(ops, "stores.allocator").PageAllocator
    monkeypatch.setattr(allocator, "_limit", lambda self: 16 * PAGE_BYTES)
    monkeypatch.setattr(engine(ops, "stores.paged"), "FIRST_ROOM", 1)
    scheduler = engine(ops, "scheduler").PagedScheduler
    set_aside = scheduler._set_aside
    with mock.patch.object(scheduler, "_set_aside", autospec=True, side_effect=set_aside) as spy:
        yield spy


def test_tokens_logprobs_and_reasons(ops, passes, capsys):
    model = models.tiny("llama", BEST)
    eos = alone(model, ROWS[1], 4)[-1]
    done = many(ops, model, eos_token_id=eos, progress=True)
    assert "9/9" in capsys.readouterr().err
    for row, limit, each in zip(ROWS, LIMITS, done, strict=True):
        assert each.tokens == alone(model, row, limit, eos_token_id=eos)
        assert each.finish_reason == ("stop" if each.tokens[-1] == eos else "length")
        logits = model(torch.tensor([row + each.tokens], device=BEST)).logits[0, len(row) - 1 : -1]
        expected = logits.log_softmax(1)[range(len(each.tokens)), each.tokens]
        assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert {each.finish_reason for each in done} == {"stop", "length"}
    assert len(passes[-1]) < 3  # rows that have ended leave the batch


def test_each_prompt_has_its_own_options(ops):
    model = models.tiny("llama", BEST)
    first = alone(model, ROWS[0], 1)
    options = {
        "repetition_penalty": [1.0, 5.0, 1.0, 1.0, 1.0],
        "min_new_tokens": [0, 1, 4, 1, 1],
        "temperature": [0, 0, 0, 9.0, 0],
        "top_k": [0, 0, 0, 1, 0],
        "presence_penalty": [0, 0, 0, 0, 99.0],
    }
    done = [each.tokens for each in many(ops, model, [ROWS[0]] * 5, max_new_tokens=14, eos_token_id=first, **options)]
    assert done[0] == first
    assert done[1] == alone(model, ROWS[0], 14, eos_token_id=first, min_new_tokens=1, repetition_penalty=5.0)
    assert done[2] == alone(model, ROWS[0], 14, eos_token_id=first, min_new_tokens=4)
    assert done[3] == alone(model, ROWS[0], 14, eos_token_id=first, min_new_tokens=1)
    assert len(set(done[4])) == len(done[4])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_seeded_request_does_not_depend_on_the_schedule(ops, family, kind, little_memory, monkeypatch):
    model = models.tiny(family, BEST)
    options = {"temperature": 1.0, "top_p": 0.9, "frequency_penalty": 0.3}
    expected = [
        many(ops, model, [row], max_new_tokens=limit, seed=5 + index, **options)[0].tokens
        for index, (row, limit) in enumerate(zip(ROWS, LIMITS, strict=True))
    ]
    monkeypatch.setattr(engine(ops, "scheduler"), "MAX_ROWS", 5)
    done = many(ops, model, seed=5, prefill_chunk_size=16, **options, **speculation(kind, family, BEST))
    assert [each.tokens for each in done] == expected and little_memory.called


@pytest.mark.parametrize("watcher", ["none", "criterion", "processor"])
def test_a_batch_that_does_not_fit_is_still_one_batch(ops, watcher, little_memory, monkeypatch):
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}.hf._generate.transcript"), "MOST_AHEAD", 3)
    model, inputs = models.tiny("llama", BEST), batch_of(ROWS, BEST)
    options = {
        "none": {"max_new_tokens": 12},
        "criterion": {"max_new_tokens": 10**9, "stopping_criteria": [lambda ids, _: ids[:, 0] < ids.shape[1] - 38]},
        "processor": {"max_new_tokens": 6, "logits_processor": [lambda ids, scores: scores - scores.roll(1, 0)]},
    }[watcher]
    out = run(ops, model, inputs, **options)
    assert torch.equal(out.sequences, model.generate(**inputs, **options))
    assert little_memory.called and out.stats.kv_bytes <= 24 * PAGE_BYTES


def test_steps_shrink_until_their_activations_fit(ops):
    def at_most(tokens):
        def check(module, inputs):
            if inputs[0].shape[:2].numel() > tokens or len(inputs[0]) > 3:
                raise torch.OutOfMemoryError("planted")

        return check

    model = models.tiny("llama", BEST)
    rows = [text(150, seed) for seed in range(5)]
    expected = [alone(model, row, 4) for row in rows]
    with model.model.layers[1].register_forward_pre_hook(at_most(100)):
        assert [each.tokens for each in many(ops, model, rows, max_new_tokens=4)] == expected
    with model.model.layers[1].register_forward_pre_hook(at_most(0)), pytest.raises(torch.OutOfMemoryError):
        many(ops, model, rows, max_new_tokens=4)


def test_a_prompt_that_can_never_fit_names_the_other_caches(ops, small_pages, monkeypatch):
    memory = engine(ops, "stores.memory").PageMemory
    resize = memory.resize

    def small_device(self, capacity):
        if capacity > 5:
            raise torch.OutOfMemoryError("planted")
        resize(self, capacity)

    monkeypatch.setattr(memory, "resize", small_device)
    model = models.tiny("llama", BEST)
    rows = [text(9, seed) for seed in range(4)]
    assert [each.tokens for each in many(ops, model, rows, max_new_tokens=8)] == [alone(model, row, 8) for row in rows]
    with pytest.raises(torch.OutOfMemoryError, match="one sequence of 40 tokens.*OffloadedCache"):
        many(ops, model, [text(40)], max_new_tokens=2)


@pytest.mark.gpu
def test_a_large_batch_on_a_small_share_of_the_card(ops):
    model = models.tiny("llama", "cuda", num_attention_heads=32, num_key_value_heads=32, head_dim=128)
    rows = [text(1000, seed) for seed in range(24)]  # each needs 64 MiB of pages
    expected = [alone(model, row, 4) for row in rows[::8]]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / torch.cuda.mem_get_info()[1])
    try:
        done = many(ops, model, rows, max_new_tokens=4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert [each.tokens for each in done[::8]] == expected


@pytest.mark.parametrize(
    "error, message, rows, options",
    [
        (TypeError, r"prompts\[0\] must be a list of token ids", ["hello"], {}),
        (TypeError, r"prompts\[0\] must be a list of token ids", [1, 2], {}),
        (TypeError, r"prompts\[1\] must be a list of token ids", [[1], [2.5]], {}),
        (ValueError, r"prompts\[1\] is empty", [[1], []], {}),
        (ValueError, r"prompts\[0\] must hold token ids from 0 to 63, got 64", [[64]], {}),
        (
            ValueError,
            "max_new_tokens must be one value, or one for each of the 1 prompts",
            [[1]],
            {"max_new_tokens": [1, 2]},
        ),
        (ValueError, "max_new_tokens must be at least 1", [[1]], {"max_new_tokens": 0}),
        (ValueError, "top_p must be from 0 to 1", [[1], [2]], {"top_p": [0.5, 2]}),
        (ValueError, "no such adapter", [[1]], {"adapter_names": "other"}),
        (TypeError, "cache must be an hf.PagedCache", [[1]], {"cache": {}}),
        (TypeError, "assistant_model must be a transformers model", [[1]], {"assistant_model": "small"}),
    ],
)
def test_bad_input_is_named(ops, error, message, rows, options):
    with pytest.raises(error, match=message):
        many(ops, models.tiny("llama", "cpu"), rows, **{"max_new_tokens": 2} | options)


def test_options_of_unusual_sizes_and_types(ops):
    model = models.tiny("llama", "cpu")
    options = {"max_new_tokens": 6, "temperature": 2.0, "seed": 1}
    expected = many(ops, model, [[1], [2]], top_k=[0, 3], **options)
    assert many(ops, model, [[1], [2]], top_k=[2**40, 3], **options) == expected
    [stopped] = many(ops, model, [[1]], eos_token_id=torch.tensor(expected[0].tokens[:1]), **options)
    assert stopped.tokens == expected[0].tokens[:1] and stopped.finish_reason == "stop"


def test_no_prompts(ops):
    assert many(ops, models.tiny("llama", "cpu"), [], max_new_tokens=2) == []
