"""Equal prefixes are computed and stored once, within a call and, in a `PagedCache`, from one call to the next."""

import copy

import pytest
import torch

import models
from generation import KINDS, alone, batch_of, engine, run, speculation, text
from models import CACHE

BEST = "cuda" if torch.cuda.is_available() else "cpu"
DOCUMENT = text(30)
QUESTIONS = [[60 + index, *text(3 + index, seed=index + 1)] for index in range(4)]
PAGE_BYTES = 4 * 2 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, heads, dim, fp32
FAMILIES = ["llama", "gemma2", "gpt_oss", "gemma4_text"]

pytestmark = pytest.mark.usefixtures("small_pages")


def answers(ops, model, rows, count=6, **options):
    out = run(ops, model, batch_of(rows, model.device), max_new_tokens=count, **options)
    tokens = out.sequences[:, -count:].tolist()
    assert tokens == [alone(model, row, count) for row in rows]
    return tokens, out.stats


def prompt_tokens(passes, stats):
    read = sum(map(sum, passes[: len(passes) - stats.steps]))
    passes.clear()
    return read


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("chunk", [7, 99])
def test_a_prefix_is_read_once_in_a_call(ops, family, chunk, passes):
    rows = [DOCUMENT + question for question in QUESTIONS] + [text(11, seed=9)]
    _, stats = answers(ops, models.tiny(family, BEST), rows, prefill_chunk_size=chunk)
    assert prompt_tokens(passes, stats) == len(DOCUMENT) + sum(map(len, QUESTIONS)) + 11


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_rows_that_share_a_prefix_attend_to_it_as_a_group(ops, place, family, kind, monkeypatch):
    attend = engine(ops, "stores.paged_attend")
    grouped, runs = attend.over_shared_prefixes, []
    monkeypatch.setattr(attend, "over_shared_prefixes", lambda *a: (runs.append(len(a[2]["run_lens"])), grouped(*a))[1])
    rows = [DOCUMENT + QUESTIONS[0], text(9, seed=7), DOCUMENT + QUESTIONS[1], DOCUMENT[:13], DOCUMENT + QUESTIONS[0]]
    answers(ops, models.tiny(family, place), rows, 9, **speculation(kind, family, place))
    assert runs


def test_the_best_of_many_stores_its_prompt_once(ops, passes):
    model = models.tiny("llama", BEST)
    options = {"do_sample": True, "max_new_tokens": 4, "num_return_sequences": 8}
    out = run(ops, model, batch_of([text(41)], BEST), **options)
    assert prompt_tokens(passes, out.stats) == 41 + 7 and len(out.sequences.unique(dim=0)) == 8
    assert out.stats.kv_bytes == (10 + 8 * 2) * PAGE_BYTES


def test_sliding_layers_keep_only_their_window(ops):
    _, stats = answers(ops, models.tiny("mistral", BEST), [text(100)], 40, prefill_chunk_size=50)
    assert stats.kv_bytes <= 4 * PAGE_BYTES


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_and_questions_on_one_document(ops, family, passes):
    model = models.tiny(family, BEST)
    options = {CACHE: ops.hf.PagedCache(model.config)}
    chat = DOCUMENT + QUESTIONS[0]
    (reply,), stats = answers(ops, model, [chat], **options)
    assert prompt_tokens(passes, stats) == len(chat)
    _, stats = answers(ops, model, [chat + reply + QUESTIONS[1]], **options)
    assert prompt_tokens(passes, stats) == 1 + len(QUESTIONS[1])
    _, stats = answers(ops, model, [DOCUMENT + QUESTIONS[2], DOCUMENT + QUESTIONS[3]], **options)
    assert prompt_tokens(passes, stats) == len(QUESTIONS[2]) + len(QUESTIONS[3])
    _, stats = answers(ops, model, [chat], **{CACHE: copy.deepcopy(options[CACHE])})
    assert prompt_tokens(passes, stats) == 1
    answers(ops, model, [DOCUMENT[:9] + QUESTIONS[0]], **options)  # sliding layers no longer hold this far back


def test_past_its_budget_the_least_recently_used_pages_go(ops, passes):
    model = models.tiny("llama", BEST)
    cache = ops.hf.PagedCache(model.config, budget=13 * PAGE_BYTES)
    first, second, third, long = ([60 + index, *text(length, index)] for index, length in enumerate([18, 18, 18, 80]))

    def read(row):
        count = prompt_tokens(passes, answers(ops, model, [row], 2, **{CACHE: cache})[1])
        assert 0 < cache.device_bytes <= cache.budget
        return count

    assert [read(row) for row in (first, second, first, third, first)] == [19, 19, 1, 19, 1]
    assert read(second) > 1
    assert [read(long), read(long)] == [81, 81 - 13 * 4]  # while it runs, one request may go past the budget
    cache.reset()
    assert cache.device_bytes == 0


def test_a_paged_cache_names_the_loop_that_it_needs(ops):
    model = models.tiny("llama", BEST)
    with pytest.raises(NotImplementedError, match="only with custom_generate=ops.hf.generate"):
        model.generate(**batch_of([DOCUMENT], BEST), max_new_tokens=2, **{CACHE: ops.hf.PagedCache(model.config)})
