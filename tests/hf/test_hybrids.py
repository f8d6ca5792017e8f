"""Models with recurrent or convolutional layers in our loop, beside transformers' own."""

import copy
import importlib
import random

import pytest
import torch

import models
from generation import KINDS, alone, batch_of, engine, prompts, run, speculation, text

FAMILIES = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1", "jamba"]
LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def many(ops, model, rows, count=4, **options):
    return [each.tokens for each in ops.hf.generate_many(model, rows, max_new_tokens=count, progress=False, **options)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_whole_and_in_chunks(ops, family):
    model, inputs = models.tiny(family, "cpu"), prompts(lengths=(13, 1, 6))
    expected = model.generate(**inputs, max_new_tokens=5, **LOGITS)
    for chunk in None, 5:
        out = run(ops, model, inputs, max_new_tokens=5, output_logits=True, prefill_chunk_size=chunk)
        torch.testing.assert_close(out.logits, expected.logits, atol=1e-3, rtol=0)
        assert torch.equal(out.sequences, expected.sequences)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_graphs_and_drafts(ops, place, family, kind):
    """The assistant is a hybrid too, so its state is taken back as well."""
    model, inputs = models.tiny(family, place), prompts(place, (9, 3, 6, 8, 2))  # five rows are padded to six
    out = run(ops, model, inputs, max_new_tokens=14, **speculation(kind, family, place))
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=14))
    assert out.stats.replays >= 2
    if kind == "assistant":
        assert 0 < out.stats.accepted < out.stats.drafted


def test_an_equal_assistant_is_always_right(ops):
    model = models.tiny("qwen3_5_text", "cpu")
    out = run(ops, model, prompts(), max_new_tokens=13, assistant_model=models.tiny("qwen3_5_text", "cpu"))
    assert out.stats.accepted == out.stats.drafted > 20


@pytest.mark.parametrize("family", ["qwen3_5_text", "jamba"])
def test_a_shared_prefix_is_read_once(ops, small_pages, passes, family):
    model, start = models.tiny(family, "cpu"), text(21)
    rows = [start + text(3, 1), start + text(5, 2), start[:10] + text(4, 3), start + text(3, 1)]
    assert many(ops, model, rows, 1) == [alone(model, row, 1) for row in rows]
    assert sum(map(sum, passes)) == 21 + 3 + 5 + 4 + 1
    assert many(ops, model, rows) == [alone(model, row, 4) for row in rows]


def test_a_bias_that_padding_would_feed_into_the_state(ops):
    model = models.tiny("lfm2", "cpu", conv_bias=True)
    rows = [text(9), text(1, 1), text(2, 2)]
    ours = run(ops, model, batch_of(rows), max_new_tokens=2, output_logits=True)
    for index, row in enumerate(rows):
        expected = model.generate(**batch_of([row]), max_new_tokens=2, **LOGITS)
        torch.testing.assert_close(torch.stack(ours.logits)[:, index], torch.cat(expected.logits), atol=1e-3, rtol=0)


def test_rows_wait_for_slots_of_state(ops, small_pages, passes, monkeypatch):
    model, rows = models.tiny("qwen3_5_text", "cpu"), [text(5 + seed, seed) for seed in range(6)]
    whole = run(ops, model, batch_of(rows), max_new_tokens=6)
    ops.hf.release(model)
    passes.clear()
    monkeypatch.setattr(engine(ops, "stores.memory"), "spare_bytes", lambda device: whole.stats.kv_bytes // 2)
    out = run(ops, model, batch_of(rows), max_new_tokens=6)
    assert torch.equal(out.sequences, whole.sequences)
    assert 1 < max(map(len, passes)) < 6 and out.stats.kv_bytes <= whole.stats.kv_bytes // 2


@pytest.mark.parametrize("kind, failing_step", [("plain", 1), ("plain", 3), ("assistant", 6)])
def test_a_step_that_runs_out_of_memory_leaves_the_state_as_it_was(ops, monkeypatch, kind, failing_step):
    """The assistant's four steps come second to fifth. It is then asked for the same drafts again."""
    model, inputs = models.tiny("qwen3_5_text", "cpu"), prompts()
    sampler = engine(ops, "sampler").Sampler
    pick, calls = sampler.pick, []

    def fail_once(*arguments):
        calls.append(1)
        if len(calls) == failing_step:
            raise torch.OutOfMemoryError
        return pick(*arguments)

    monkeypatch.setattr(sampler, "pick", fail_once)
    out = run(ops, model, inputs, max_new_tokens=6, **speculation(kind, "qwen3_5_text"))
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=6))


def test_padding_in_the_middle_is_handed_over(ops):
    model, inputs = models.tiny("qwen3_5_text", "cpu"), prompts()
    inputs["attention_mask"][0, 4] = 0
    with pytest.warns(UserWarning, match="on a model with recurrent layers"):
        out = run(ops, model, inputs, max_new_tokens=3)
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=3))


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba2"])
def test_a_cache_continues_a_chat(ops, small_pages, passes, tmp_path, family):
    model = models.tiny(family, "cpu")
    cache, prompt = ops.hf.PagedCache(model.config), text(50)
    (answer,) = many(ops, model, [prompt], cache=cache)
    cache.save(tmp_path / "cache")
    continued = prompt + answer + text(3, 1)
    rewritten = prompt[:-2] + text(5, 2)  # as a chat template may do
    for each in cache, copy.deepcopy(cache), ops.hf.load_cache(tmp_path / "cache", model.config):
        for row, most_read in (continued, 4), (rewritten, 8 + 3):
            passes.clear()
            assert many(ops, model, [row], cache=each) == [alone(model, row, 4)]
            assert passes[0][0] <= most_read


def test_a_cache_learns_where_prompts_part(ops, small_pages, passes):
    model = models.tiny("qwen3_5_text", "cpu")
    cache, read = ops.hf.PagedCache(model.config), []
    for seed in 1, 2, 3:
        row = text(13) + text(40, seed)
        passes.clear()
        assert many(ops, model, [row], cache=cache) == [alone(model, row, 4)]
        read.append(passes[0][0])
    assert read == [53, 53, 40]


def test_snapshots_stay_within_the_budget(ops, small_pages):
    model = models.tiny("qwen3_5_text", "cpu")
    for budget in 0, 30_000:
        cache = ops.hf.PagedCache(model.config, budget=budget)
        for seed in 1, 2, 1:
            rows = [text(12, seed), text(12, seed) + text(9)]
            assert many(ops, model, rows, cache=cache) == [alone(model, row, 4) for row in rows]
            assert cache.device_bytes <= budget


@pytest.mark.parametrize("failing_step", [1, 2, 4])
def test_an_interrupt_leaves_only_true_snapshots(ops, small_pages, monkeypatch, failing_step):
    model, rows = models.tiny("qwen3_5_text", "cpu"), [text(20), text(20) + text(4, 1)]
    cache = ops.hf.PagedCache(model.config)
    view = importlib.import_module(f"{ops.__name__}._models.interface").StorePass
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        attend, calls = view.attend_to_written, []

        def fail(*arguments):  # after the mixer has written its state
            calls.append(1)
            if len(calls) == failing_step:
                raise KeyboardInterrupt
            return attend(*arguments)

        patch.setattr(view, "attend_to_written", fail)
        many(ops, model, rows, cache=cache, prefill_chunk_size=12)
    assert many(ops, model, rows, cache=cache) == [alone(model, row, 4) for row in rows]


@pytest.mark.parametrize("kv_format", ["fp8", "int4"])
def test_a_snapshot_beside_rounded_keys(ops, passes, kv_format):
    model, start = models.tiny("qwen3_5_text", "cpu"), text(170)
    options = {"max_new_tokens": 3, "output_logits": True, "prefill_chunk_size": 128}
    caches = [{models.CACHE: ops.hf.PagedCache(model.config, kv_format=kv_format)} for _ in range(2)]
    from_nothing = run(ops, model, batch_of([start + text(5, 1)]), **options, **caches[0])
    run(ops, model, batch_of([start]), **options, **caches[1])
    passes.clear()
    out = run(ops, model, batch_of([start + text(5, 1)]), **options, **caches[1])
    assert passes[0] == [5 if kv_format == "fp8" else 175 - 128]
    exact = model(out.sequences[:, :-1]).logits[0, -3:]
    error = (torch.cat(out.logits) - exact).norm()
    assert (torch.cat(out.logits) - torch.cat(from_nothing.logits)).norm() < 0.15 * error < 0.15 * 0.3 * exact.norm()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 12))])
def test_random_calls_on_little_memory(ops, small_pages, monkeypatch, seed):
    """Prompts branch off earlier ones, so rows share, wait, are set aside and lose their snapshots in every order."""
    choose = random.Random(seed)
    family = choose.choice(["qwen3_5_text", "lfm2", "falcon_h1"])
    model, cache_budget = models.tiny(family, "cpu"), choose.choice([None, 20_000, 80_000])
    cache = ops.hf.PagedCache(model.config, budget=cache_budget)
    texts = [text(20)]
    for _ in range(5):
        spare = choose.choice([0, 10_000, 60_000, 2**30])
        monkeypatch.setattr(engine(ops, "stores.memory"), "spare_bytes", lambda device, spare=spare: spare)
        rows = [choose.choice(texts)[: choose.randint(1, 40)] + text(choose.randint(0, 9), row) for row in range(4)]
        counts = [choose.randint(1, 9) for _ in rows]
        options = speculation(choose.choice(KINDS), family)
        options |= {"prefill_chunk_size": choose.choice([3, 16, None]), "cache": choose.choice([cache, cache, None])}
        answers = many(ops, model, rows, counts, **options)
        assert answers == [alone(model, row, count) for row, count in zip(rows, counts, strict=True)]
        texts += [row + answer for row, answer in zip(rows, answers, strict=True)]
        assert cache._store is None or not cache._store.states.pool.references
