"""`hf.KVPressTextGenerationPipeline`, against a press's block around a plain greedy loop."""

import pytest
import torch

import models
from generation import text
from models import CACHE, transformers

BEST = "cuda" if torch.cuda.is_available() else "cpu"
TEMPLATE = "w1 {{ messages[0].content }} w2{% if enable_thinking %} w3{% endif %}"


def words(count, seed=0):
    return "".join(f" w{token}" for token in text(count, seed))


CONTEXT = words(30)
QUESTIONS = [words(5, 1), words(2, 2), words(5, 3)]


def make(ops, family="llama", template=TEMPLATE, device=BEST, **changes):
    tokenizer = models.word_tokenizer()
    tokenizer.chat_template = template
    model = models.tiny(family, device, **changes)
    return ops.hf.KVPressTextGenerationPipeline(model=model, tokenizer=tokenizer, device=device)


def expected(pipe, press, question, ending=" w2", context=f"w1{CONTEXT}", count=5):
    model = pipe.model
    cache = transformers.DynamicCache(config=model.config)
    tokens, answer = pipe.tokenizer.encode(question + ending), []
    with press(model):
        model(torch.tensor([pipe.tokenizer.encode(context)], device=model.device), **{CACHE: cache})
        while len(answer) < count and model.generation_config.eos_token_id not in answer:
            tokens = [int(model(torch.tensor([tokens], device=model.device), **{CACHE: cache}).logits[0, -1].argmax())]
            answer += tokens
    return pipe.tokenizer.decode(answer)


@pytest.mark.parametrize("family, batches", [("llama", [3]), ("gemma2", [2, 1]), ("qwen3_5_text", [2, 1])])
def test_the_context_is_read_once_and_the_questions_together(ops, place, family, batches, passes):
    pipe, press = make(ops, family, device=place), ops.AdaKVPress(ops.SnapKVPress(0.5, 3))
    result = pipe(CONTEXT, questions=QUESTIONS, answer_prefix=" w9", press=press, max_new_tokens=5)
    assert result == {"answers": [expected(pipe, press, question, " w2 w9") for question in QUESTIONS]}
    first, *later = [rows for rows in passes if rows[0] > 1]
    assert first == [31] and [len(rows) for rows in later] == batches and max(map(max, later)) == 7


@pytest.mark.parametrize("kv_format", [None, "int4"])
def test_a_saved_document_answers_without_being_read_again(ops, kv_format, tmp_path, passes):
    pipe = make(ops)
    press = ops.KVzipPress(0.5, tokenizer=pipe.tokenizer)
    cache = ops.hf.CompressedCache(pipe.model.config, press=press, kv_format=kv_format)
    first = pipe(CONTEXT, questions=QUESTIONS, cache=cache, max_new_tokens=5)
    assert first == pipe(CONTEXT, questions=QUESTIONS, press=ops.KVzipPress(0.5), kv_format=kv_format, max_new_tokens=5)
    cache.save(tmp_path / "document")
    loaded = ops.hf.load_cache(tmp_path / "document", pipe.model.config)
    passes.clear()
    for question, answer in zip(QUESTIONS, first["answers"], strict=True):
        assert pipe(CONTEXT, question=question, cache=loaded, max_new_tokens=5) == {"answer": answer}
    assert max(map(max, passes)) == 6 and loaded.get_seq_length() == 31
    for other in words(30, 5), words(29):
        with pytest.raises(ValueError, match="holds another text"):
            pipe(other, cache=loaded)


def test_a_cache_with_a_budget(ops):
    pipe = make(ops)
    cache = ops.hf.CompressedCache(pipe.model.config, 16, chunk_size=15, protect_first=0, protect_last=0)
    answers = pipe(CONTEXT, questions=QUESTIONS, cache=cache, max_new_tokens=5)["answers"]
    assert answers == [expected(pipe, ops.KeyDiffPress(0.48), question) for question in QUESTIONS]


def test_presses_that_decode_and_transformers_cache(ops):
    pipe = make(ops)
    press = ops.PrefillDecodingPress(ops.KeyDiffPress(0.3), ops.DecodingPress(ops.KeyDiffPress(), 2, 8))
    answers = pipe(CONTEXT, questions=QUESTIONS, press=press, max_new_tokens=5)["answers"]
    assert answers == [expected(pipe, press, question) for question in QUESTIONS]
    cache = transformers.DynamicCache()
    others = pipe(CONTEXT, questions=QUESTIONS, press=press.prefilling_press, cache=cache, max_new_tokens=5)["answers"]
    assert others != answers and cache.get_seq_length() == 21


def test_options_of_the_text(ops):
    pipe, whole = make(ops), ops.KnormPress()
    pipe.model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    assert pipe(CONTEXT, enable_thinking=True, max_new_tokens=5)["answer"] == expected(pipe, whole, "", " w2 w3")
    with pytest.warns(UserWarning, match="cut from 31 tokens to 11"):
        [result] = pipe([CONTEXT], max_context_length=11, max_new_tokens=5)
    assert result["answer"] == expected(pipe, whole, "", context=f"w1{words(10)}")

    second = expected(pipe, whole, QUESTIONS[0]).split()[1]
    pipe.model.generation_config.eos_token_id = pipe.tokenizer.convert_tokens_to_ids(second)
    answers = pipe(CONTEXT, questions=QUESTIONS, max_new_tokens=5)["answers"]
    assert answers == [expected(pipe, whole, question) for question in QUESTIONS] and answers[0].endswith(second)

    plain = make(ops, template=None)
    answer = plain(CONTEXT, question=QUESTIONS[0], max_new_tokens=5)["answer"]
    assert answer == expected(plain, whole, QUESTIONS[0], "", CONTEXT)


def test_by_kvpresss_name_and_misuse(ops):
    parts = {"model": models.tiny("llama", BEST), "tokenizer": models.word_tokenizer()}
    assert ops.hf.register_pipeline() == "kv-press-text-generation"
    pipe = transformers.pipeline("kv-press-text-generation", **parts)
    assert type(pipe) is ops.hf.KVPressTextGenerationPipeline and pipe(CONTEXT, questions=[]) == {"answers": []}
    cache = ops.hf.CompressedCache(pipe.model.config, 9)
    for error, message, options in [
        (ValueError, "not both", {"question": "w1", "questions": ["w1"]}),
        (TypeError, "a list of strings", {"questions": "w1"}),
        (TypeError, "must be strings, got int", {"questions": [1]}),
        (ValueError, "at least one token", {"question": ""}),
        (ValueError, "max_new_tokens", {"question": "w1", "max_new_tokens": 0}),
        (ValueError, "its own press", {"question": "w1", "cache": cache, "press": ops.KnormPress(0.5)}),
        (TypeError, "a CompressedCache or a DynamicCache", {"question": "w1", "cache": object()}),
    ]:
        with pytest.raises(error, match=message):
            pipe(CONTEXT, **options)


def test_of_the_models_generation_config_only_the_eos_counts(ops):
    pipe, press = make(ops), ops.KeyDiffPress(0.5)
    fields = {"no_repeat_ngram_size": 1, "forced_eos_token_id": 43, "suppress_tokens": list(range(40))}
    fields |= {"use_cache": False, "cache_implementation": "static", "prefill_chunk_size": 8, "num_beams": 2}
    vars(pipe.model.generation_config).update(fields)
    for cache in None, transformers.DynamicCache():
        result = pipe(CONTEXT, question=QUESTIONS[0], press=press, cache=cache, max_new_tokens=5)
        assert result["answer"] == expected(pipe, press, QUESTIONS[0])


def test_a_document_is_still_known_on_another_day(ops):
    pipe = make(ops, template="w1 {{ strftime_now('w%m') }} w4 w5 {{ messages[0].content }} w2")
    today = pipe.tokenizer.chat_template
    cache = ops.hf.CompressedCache(pipe.model.config, press=ops.KeyDiffPress(0.5))
    pipe.tokenizer.chat_template = today.replace("w%m", "w20 w21")
    first = pipe(CONTEXT, question=QUESTIONS[0], cache=cache, max_new_tokens=5)
    pipe.tokenizer.chat_template = today
    assert pipe(CONTEXT, question=QUESTIONS[0], cache=cache, max_new_tokens=5) == first
    for other in CONTEXT.split(maxsplit=1)[1], words(30, 5):
        with pytest.raises(ValueError, match="holds another text"):
            pipe(other, cache=cache)


def test_a_longer_question_does_not_change_anothers_rotation(ops):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 36, **factors}
    pipe = make(ops, "phi3", hidden_size=128, original_max_position_embeddings=36, rope_parameters=rope)
    together = pipe(CONTEXT, questions=QUESTIONS[:2], max_new_tokens=2)["answers"]
    assert together[1] == expected(pipe, ops.KnormPress(), QUESTIONS[1], count=2)


def test_what_our_loop_refuses_runs_in_transformers_loop(ops):
    pipe, press = make(ops), ops.AdaKVPress(ops.KeyDiffPress(0.5))
    pipe.model.spare = torch.nn.Linear(1, 1, device="meta")
    with pytest.warns(UserWarning, match="slower loop for weights on more than one device"):
        answers = pipe(CONTEXT, questions=QUESTIONS, press=press, max_new_tokens=5)["answers"]
    assert answers == [expected(pipe, press, question) for question in QUESTIONS]
    with pytest.raises(NotImplementedError, match="more than one device"):
        pipe(CONTEXT, press=press, kv_format="fp8")


def test_mamba_1_is_refused_in_transformers_loop(ops):
    with pytest.raises(NotImplementedError, match="forget the context"):
        make(ops, "jamba")(CONTEXT, press=ops.DecodingPress(ops.KnormPress()))
