"""What people do with `generate`: processors, scores, embeddings, pipelines, presses, hooks and long positions."""

import copy
import functools
import json
from unittest import mock

import pytest
import torch

import models
from generation import KINDS, alone, batch_of, prompts, run, speculation, text
from models import CACHE, transformers

SCORES = {"output_scores": True, "output_logits": True}
LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 16,
        "long_factor": [1.0 + index for index in range(16)],
        "original_max_position_embeddings": 16,
    },
    "hidden_size": 128,
}


@pytest.fixture(scope="module")
def model():
    return models.tiny("llama", "cpu")


def assert_same_tokens(ops, model, inputs, ours=None, **options):
    options = {"max_new_tokens": 10} | options
    expected = model.generate(**inputs, **options)
    out = run(ops, model, inputs, **options, **ours or {})
    assert torch.equal(out.sequences, expected)
    return out


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(0, 64, 2))},
        {"sequence_bias": [[[5], 2.0]]},
        {"forced_eos_token_id": 7},
        {"guidance_scale": 3.0},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 1, len(ids)]},
        {"logits_processor": [lambda ids, scores: scores.roll(int(ids[0, -1]), 1)]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_logits_processors(ops, model, options):
    out = assert_same_tokens(ops, model, prompts(), speculation("lookup"), **options)
    assert not torch.equal(out.sequences, model.generate(**prompts(), max_new_tokens=10))


def test_scores_and_logits_while_rows_end(ops, model):
    eos = int(model.generate(**prompts(), max_new_tokens=3)[1, -1])
    options = {"max_new_tokens": 8, "eos_token_id": eos, "min_new_tokens": 2, "return_dict_in_generate": True} | SCORES
    expected = model.generate(**prompts(), **options)
    out = model.generate(**prompts(), **options, custom_generate=ops.hf.generate)
    assert torch.equal(out.sequences, expected.sequences) and (out.sequences[1, -4:] == 0).all()
    is_live = out.sequences[:, 9:].T != 0
    for name in "scores", "logits":
        ours, theirs = torch.stack(out[name]), torch.stack(expected[name])
        torch.testing.assert_close(ours[is_live], theirs[is_live], rtol=1e-4, atol=1e-4)
    logprobs = [model.compute_transition_scores(x.sequences, x.scores, normalize_logits=True).T[is_live] for x in (out, expected)]
    torch.testing.assert_close(*logprobs, rtol=1e-4, atol=1e-4)


def test_asking_for_scores_changes_no_sampled_token(ops, model):
    options = {"do_sample": True, "temperature": 1.5, "top_k": 12, "max_new_tokens": 12}
    assert torch.equal(
        run(ops, model, prompts(), **options).sequences, run(ops, model, prompts(), **options, **SCORES)[0]
    )


def test_structured_output_with_xgrammar_keeps_the_graph(ops, place):
    xgrammar = pytest.importorskip("xgrammar")
    from xgrammar.contrib.hf import LogitsProcessor

    words = ["<pad>", "<eos>", *'{}[]":, 0123456789abcdefghijklmnopqrstuvwxyz']
    words += [f"<{index}>" for index in range(models.VOCABULARY - len(words))]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(words, stop_token_ids=[1]), max_threads=1)
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    grammar = compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)
    model = models.tiny("llama", place)
    options = {"max_new_tokens": 20, "eos_token_id": 1, "logits_processor": [LogitsProcessor(grammar)]}
    with torch.compiler.set_stance("force_eager"):  # xgrammar would compile its mask
        out = run(ops, model, prompts(place), **options)
    for row in out.sequences[:, 9:].tolist():
        assert isinstance(json.loads("".join(words[token] for token in row if token > 1))["ok"], bool)
    assert out.stats.replays >= out.stats.steps - 3 > 0


@pytest.mark.parametrize("cache", [None, "PagedCache", "OffloadedCache"])
def test_embeddings_as_the_prompt(ops, cache):
    model = models.tiny("llama", "cpu")
    ours = {"prefill_chunk_size": 4} | ({CACHE: getattr(ops.hf, cache)(model.config)} if cache else {})
    for seed in 0, 1:  # another prompt of the same length must not meet the first one's pages
        embeds = torch.randn(3, 9, 32, generator=torch.Generator().manual_seed(seed))
        assert_same_tokens(ops, model, {"inputs_embeds": embeds, "attention_mask": prompts()["attention_mask"]}, ours)
    assert_same_tokens(ops, model, {"inputs_embeds": embeds, **prompts()}, ours | speculation("lookup"))


def test_positions_of_the_callers_own(ops, model):
    inputs = batch_of([text(9)] * 2) | {"position_ids": torch.stack([torch.arange(9), 3 * torch.arange(9)])}
    out = assert_same_tokens(ops, model, inputs)
    assert not torch.equal(out.sequences[0], out.sequences[1])


def test_the_text_generation_pipeline(ops, model):
    pipeline = transformers.pipeline("text-generation", model, tokenizer=models.word_tokenizer(), device="cpu")
    options = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True}
    assert pipeline("w3 w4 w5", custom_generate=ops.hf.generate, **options) == pipeline("w3 w4 w5", **options)
    out = run(ops, model, prompts(), max_new_tokens=2)
    assert out["stats"] is out.stats and "stats" in out and copy.deepcopy(out).stats == out.stats


def test_a_press_around_the_call_compresses(ops, model):
    inputs = batch_of([text(40)])
    with ops.KnormPress(0.75)(model), pytest.warns(UserWarning, match="own, slower loop for a press"):
        out = assert_same_tokens(ops, model, inputs)
        with pytest.raises(NotImplementedError, match="a press around generate_many"):
            ops.hf.generate_many(model, [text(40)], max_new_tokens=2)
    assert not torch.equal(out.sequences, assert_same_tokens(ops, model, inputs).sequences)


def test_a_replaced_preparation_is_honoured(ops):
    model = models.tiny("llama", "cpu")
    plain = run(ops, model, prompts(), max_new_tokens=10)
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(prepare)(lambda ids, **more: prepare(ids % 7 + 1, **more))
    with pytest.warns(UserWarning, match="prepare_inputs_for_generation has been replaced"):
        assert not torch.equal(assert_same_tokens(ops, model, prompts()).sequences, plain.sequences)


def test_padding_in_the_middle_counts_towards_a_window(ops):
    inputs = prompts(lengths=(9, 9))
    inputs["attention_mask"][0, 6:8] = 0
    with pytest.warns(UserWarning, match="padding in the middle"):
        assert_same_tokens(ops, models.tiny("mistral", "cpu"), inputs)


def edit_a_row(module, inputs, out):
    out[1] += 1


def edit_later_offsets(module, inputs, out):
    out[:, 6:] += 1


def edit_decode_steps(module, inputs, out):
    return out + 1 if out.shape[1] == 1 else None


@pytest.mark.parametrize("hook", [edit_a_row, edit_later_offsets, edit_decode_steps])
def test_a_hook_that_depends_on_rows_or_offsets(ops, hook):
    model = models.tiny("llama", "cpu")
    model.model.layers[0].mlp.register_forward_hook(hook)
    with pytest.warns(UserWarning, match="a hook whose edit depends on a token's row or offset"):
        assert_same_tokens(ops, model, prompts())
    with pytest.raises(NotImplementedError, match="a hook whose edit"):
        run(ops, model, prompts(), max_new_tokens=4, **{CACHE: ops.hf.PagedCache(model.config)})


@pytest.mark.filterwarnings("error:hf.generate runs")
def test_a_hook_that_treats_all_tokens_alike_stays_in_the_loop_and_is_shown_its_own_module(ops):
    model = models.tiny("llama", "cpu")
    mlp = model.model.layers[0].mlp
    strength = {mlp: 0.5}
    mlp.register_forward_hook(lambda module, inputs, out: out + strength[module])
    first = assert_same_tokens(ops, model, prompts())
    strength[mlp] = -2.0
    assert not torch.equal(assert_same_tokens(ops, model, prompts()).sequences, first.sequences)


def test_the_model_is_untouched_during_a_call(ops):
    model = models.tiny("phi3", "cpu", **LONG_ROPE)

    def state():
        modules = [(dict(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        return modules, dict(vars(model.config)), model.model.rotary_emb.inv_freq.tolist()

    before, seen = state(), []
    run(ops, model, prompts(), max_new_tokens=12, streamer=mock.Mock(put=lambda _: seen.append(state())))
    assert len(seen) == 13 and all(each == before for each in seen)


def long_rope_tokens(model, rows, count):
    """Phi-3 reads everything again at the switch, so each token is that of one pass over all before it."""
    inputs = batch_of(rows)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    for _ in range(count):
        logits = model(ids, mask, (mask.cumsum(1) - 1).clamp_min(0), use_cache=False).logits[:, -1]
        ids = torch.cat([ids, logits.argmax(1, keepdim=True)], 1)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return ids


@pytest.mark.parametrize("lengths, chunk", [([12], 99), ([24], 8), ([12, 12, 24], 32), ([9, 14], 5)])
@pytest.mark.parametrize("how", [*KINDS, "OffloadedCache"])
def test_long_rope(ops, lengths, chunk, how):
    model = models.tiny("phi3", "cpu", **LONG_ROPE)
    rows = [text(length, seed) for seed, length in enumerate(lengths)]
    options = speculation(how, "phi3", **LONG_ROPE) if how in KINDS else {CACHE: ops.hf.OffloadedCache(model.config)}
    out = run(ops, model, batch_of(rows), max_new_tokens=12, prefill_chunk_size=chunk, **options)
    assert torch.equal(out.sequences, long_rope_tokens(model, rows, 12))


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rotary_embedding_that_changes_without_a_restart(ops, kind):
    changes = {"rope_parameters": LONG_ROPE["rope_parameters"], "max_position_embeddings": 64}
    if kind == "dynamic":
        changes = {
            "rope_parameters": {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4},
            "max_position_embeddings": 16,
        }
    model = models.tiny("llama", "cpu", **changes)
    rows = [text(12), text(20, seed=1), text(5, seed=2)]
    for inputs in batch_of(rows), batch_of(rows[::2]):
        assert_same_tokens(ops, copy.deepcopy(model), inputs, {"prefill_chunk_size": 7, **speculation("lookup")})
    done = ops.hf.generate_many(model, rows, max_new_tokens=10, progress=False)
    assert [each.tokens for each in done] == [alone(copy.deepcopy(model), row, 10) for row in rows]


@pytest.mark.parametrize("vocabulary", [48, 80])
def test_an_assistant_whose_vocabulary_is_padded_differently(ops, model, vocabulary):
    assistant = models.tiny("llama", "cpu")
    assistant.resize_token_embeddings(vocabulary, mean_resizing=False)
    out = assert_same_tokens(ops, model, prompts(), {"assistant_model": assistant}, max_new_tokens=16)
    assert out.stats.accepted > 0


def test_an_assistant_whose_context_is_shorter(ops, model):
    assistant = models.tiny("gpt2", "cpu", n_positions=12)
    out = assert_same_tokens(ops, model, prompts(lengths=(14, 3)), {"assistant_model": assistant}, max_new_tokens=16)
    assert out.stats.drafted > 0
