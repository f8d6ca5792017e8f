"""`hf.generate` honours the generation config, or refuses it by name."""

import functools
import importlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import models
from generation import KINDS, prompts, run, speculation
from models import CACHE, transformers

SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.05}


@pytest.fixture(scope="module")
def model():
    return models.tiny("llama", "cpu")


@pytest.fixture(scope="module")
def greedy(model):
    return model.generate(**prompts(), max_new_tokens=12)[:, 9:]


def stop_at(*tokens):
    return [lambda ids, scores: torch.isin(ids[:, -1], torch.tensor(tokens))]


@pytest.mark.parametrize("kind", KINDS)
def test_stopping_and_streaming(ops, model, greedy, kind):
    early, late = greedy[:, 2].tolist(), greedy[:, 6].tolist()
    cases = [
        {"eos_token_id": [early[0], late[1]], "pad_token_id": 63},
        {"eos_token_id": early, "min_new_tokens": 5},
        {"eos_token_id": early, "min_length": 12},
        {"eos_token_id": late[2], "stopping_criteria": stop_at(early[0], late[1])},
        {"stopping_criteria": stop_at(early[0], *late[1:])},
        {"stopping_criteria": [transformers.MaxLengthCriteria(13)]},
        {"max_time": 1e-9},
    ]
    for options in cases:
        ours, theirs = mock.Mock(), mock.Mock()
        out = run(ops, model, prompts(), max_length=21, streamer=ours, **options, **speculation(kind))
        expected = model.generate(**prompts(), max_length=21, streamer=theirs, **options)
        assert torch.equal(out.sequences, expected) and not torch.equal(expected[:, 9:], greedy), options
        assert str(ours.mock_calls) == str(theirs.mock_calls)


@pytest.mark.parametrize("kind", KINDS)
def test_stop_strings(ops, model, greedy, kind):
    tokenizer = models.word_tokenizer()
    options = {"max_new_tokens": 12, "stop_strings": [f"w{token}" for token in greedy[:, 4]], "tokenizer": tokenizer}
    out = run(ops, model, prompts(), **options, **speculation(kind))
    assert torch.equal(out.sequences, model.generate(**prompts(), **options)) and out.sequences.shape[1] <= 14


@pytest.mark.parametrize("kind", KINDS)
def test_repetition_penalty(ops, model, kind):
    inputs, options = prompts(lengths=(9, 9)), {"max_new_tokens": 16, "repetition_penalty": 3.0}
    expected = model.generate(**inputs, **options)
    assert torch.equal(run(ops, model, inputs, **options, **speculation(kind)).sequences, expected)
    assert not torch.equal(expected, model.generate(**inputs, max_new_tokens=16))


@pytest.mark.parametrize("option", [{"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.3}])
def test_tokens_follow_transformers_distribution(ops, model, option):
    inputs, options = prompts(lengths=(1,)), {"do_sample": True, "max_new_tokens": 1, "top_k": 0} | option
    scores = model.generate(**inputs, **options, output_scores=True, return_dict_in_generate=True).scores
    expected = 400 * scores[0][0].softmax(0)
    counts = run(ops, model, inputs, num_return_sequences=400, **options).sequences[:, 1].bincount(minlength=64)
    assert not counts[expected == 0].any() and ((counts - expected).abs() <= 4 * expected.sqrt() + 1).all()


def test_a_seed_fixes_the_tokens_with_speculation_or_without(ops, model):
    def sample(seed, kind="plain"):
        return run(ops, model, prompts(), seed, max_new_tokens=16, **SAMPLING, **speculation(kind))

    plain, lookup, assisted = (sample(1, kind) for kind in KINDS)
    assert torch.equal(plain.sequences, lookup.sequences) and torch.equal(plain.sequences, assisted.sequences)
    assert lookup.stats.drafted and assisted.stats.accepted and not torch.equal(plain.sequences, sample(2).sequences)


def test_each_token_has_noise_of_its_own(ops, model):
    out = run(ops, model, prompts(lengths=(2,)), max_new_tokens=16, do_sample=True, temperature=1e6, top_k=0)
    assert len(out.sequences[0, 2:].unique()) > 8


def test_a_plain_call_returns_the_tokens(ops, model):
    ids = prompts(lengths=(5,))["input_ids"]
    with pytest.warns(UserWarning, match="max_length"):
        assert torch.equal(model.generate(ids.int(), custom_generate=ops.hf.generate), model.generate(ids))


def test_only_our_function_is_given_the_usual_arguments(ops, model):
    streamer, given = mock.Mock(), {}
    model.generate(**prompts(), max_new_tokens=1, streamer=streamer, custom_generate=functools.partial(ops.hf.generate))
    streamer.end.assert_called_once()
    model.generate(
        **prompts(), max_new_tokens=1, mine=1, custom_generate=lambda *_, mine, **__: given.update(mine=mine)
    )
    assert given == {"mine": 1}


def test_threads_share_a_model(ops, model, greedy):
    with ThreadPoolExecutor(3) as pool:
        outs = list(pool.map(lambda inputs: run(ops, model, inputs, max_new_tokens=12), [prompts()] * 3))
    assert all(torch.equal(out.sequences[:, 9:], greedy) for out in outs)
    assert model.config._attn_implementation == "eager"


def test_autocast(ops, model, greedy):
    with torch.autocast("cpu", torch.bfloat16):
        half = run(ops, model, prompts(), max_new_tokens=2)
    assert 2 * half.stats.kv_bytes == run(ops, model, prompts(), max_new_tokens=2).stats.kv_bytes
    assert (half.sequences[:, 9] == greedy[:, 0]).sum() >= 2


def test_the_attention_is_restored_after_an_error(ops, model):
    with model.lm_head.register_forward_hook(mock.Mock(side_effect=KeyError)), pytest.raises(KeyError):
        run(ops, model, prompts(), max_new_tokens=2)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"penalty_alpha": 0.5},
        {"output_hidden_states": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"synced_gpus": True},
        {CACHE: transformers.DynamicCache()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_are_refused_by_name(ops, model, options):
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        run(ops, model, prompts(), max_new_tokens=2, **options)


def test_combinations_are_refused_by_name(ops, model):
    lookup = speculation("lookup")
    cases = [
        (model, {CACHE: ops.hf.OffloadedCache(model.config)}, "padding on the right"),
        (model, {"assistant_model": model, **lookup}, "together with assistant_model"),
        (model, {"assistant_model": model, "num_assistant_tokens_schedule": "heuristic"}, "schedule"),
        (model, {"assistant_model": models.tiny("llama", "meta")}, "more than one device"),
        (models.tiny("llama", "cpu", attention_dropout=0.1).train(), {}, "dropout"),
        (models.tiny("bloom", "cpu"), {}, "attention interface"),
        (models.tiny("mpt", "cpu"), {}, "mpt, which does not attend through"),
        (model, {"assistant_model": models.tiny("mpt", "cpu")}, "mpt, which does not attend through"),
        (models.tiny("gpt2", "cpu").train(), {}, r"dropout.*model.eval\(\)"),
        (models.tiny("gpt2", "cpu"), {"token_type_ids": torch.zeros(3, 9, dtype=torch.int64)}, "token_type_ids"),
    ]
    for each, options, cause in cases:
        with pytest.raises(NotImplementedError, match=cause):
            run(ops, each, prompts(side="right"), max_new_tokens=2, **options)


def test_bad_values_name_their_cause(ops, model):
    for name, value in ("prefill_chunk_size", 0), ("prompt_lookup_num_tokens", 256), ("max_matching_ngram_size", 1.5):
        with pytest.raises(ValueError, match=f"{name} must be an integer"):
            run(ops, model, prompts(), max_new_tokens=2, **{name: value})
    with pytest.raises(ValueError, match="row 1 has none"):
        run(ops, model, prompts(lengths=(3, 0)), max_new_tokens=2)
    inputs = prompts()
    shallow = models.tiny("llama", "cpu", num_hidden_layers=1)
    cases = [
        (TypeError, "max_new_tokens must be an integer, got 4.0", inputs, {"max_new_tokens": 4.0}),
        (TypeError, "input_ids must have dtype", inputs | {"input_ids": inputs["input_ids"] + 0.5}, {}),
        (ValueError, "token ids from 0 to 63, got 7", inputs | {"input_ids": inputs["input_ids"] + 60}, {}),
        (ValueError, r"attention_mask must .* got \[3, 5\]", inputs | {"attention_mask": torch.ones(3, 5)}, {}),
        (ValueError, "made for 1 layers, and the model has 2", inputs, {CACHE: ops.hf.OffloadedCache(shallow.config)}),
    ]
    for error, message, given, options in cases:
        with pytest.raises(error, match=message):
            run(ops, model, given, **{"max_new_tokens": 2} | options)
        assert CACHE not in options or options[CACHE].get_seq_length() == 0


def test_a_cache_of_unknown_text_must_be_shorter_than_the_prompt(ops):
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation(ops.hf.register())
    cache = ops.hf.OffloadedCache(model.config)
    model.generate(**prompts(), max_new_tokens=2, **{CACHE: cache})
    with pytest.raises(ValueError, match="the cache's 10 tokens"):
        run(ops, model, prompts(), max_new_tokens=2, **{CACHE: cache})


def test_a_field_of_the_config_that_we_do_not_know_is_refused(ops, model, monkeypatch):
    settings = importlib.import_module(f"{ops.__name__}.hf._generate.settings")
    assert {"num_beams", "output_attentions", "cache_implementation"} <= set(settings.OTHER_FIELDS)
    monkeypatch.setattr(settings, "OTHER_FIELDS", [*settings.OTHER_FIELDS, "length_penalty"])
    with pytest.raises(NotImplementedError, match="length_penalty=2"):
        run(ops, model, prompts(), max_new_tokens=2, length_penalty=2.0)
