"""`hf.generate` gives the tokens of transformers' own loop."""

from array import array

import pytest
import torch

import models
from generation import KINDS, engine, prompts, run, speculation
from models import CACHE, transformers


@pytest.fixture(scope="module")
def model():
    return models.tiny("llama", "cpu")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2", "gpt_oss"])
def test_greedy_tokens(ops, family, kind):
    model, inputs = models.tiny(family, "cpu"), prompts()
    out = run(ops, model, inputs, max_new_tokens=14, prefill_chunk_size=5, **speculation(kind, family))
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=14))
    assert model.config._attn_implementation == "eager"
    assert (out.stats.drafted > 0) == (kind != "plain")
    if kind == "assistant":
        assert 0 < out.stats.accepted < out.stats.drafted and out.stats.steps < 13


@pytest.mark.parametrize("family, kind", [("llama", "plain"), ("gpt_oss", "lookup")])
def test_on_each_back_end(ops, device, family, kind):
    model, inputs = models.tiny(family, device, num_hidden_layers=1), prompts(device, (6, 2))
    with torch.inference_mode():
        out = run(ops, model, inputs, max_new_tokens=3, **speculation(kind))
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=3))


@pytest.mark.parametrize(
    "family, changes",
    [
        ("gpt2", {"n_positions": 16}),  # learned positions, which end before the last drafts
        ("phimoe", {"sliding_window": 4, "num_local_experts": 2}),  # only its mask tells of its window
    ],
)
def test_other_architectures(ops, family, changes):
    model, inputs = models.tiny(family, "cpu", **changes), prompts()
    out = run(ops, model, inputs, max_new_tokens=8, prompt_lookup_num_tokens=4)
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=8))


def test_text_in_a_multimodal_model(ops):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=models.SIZES | {"sliding_window": 4}, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    out = run(ops, model, prompts(), max_new_tokens=6)
    assert torch.equal(out.sequences, model.generate(**prompts(), max_new_tokens=6))


@pytest.mark.parametrize("chunk", [1, 9, 12, 100])
def test_chunks_of_real_tokens_with_logits_for_the_last_ones(ops, model, chunk):
    seen, inputs = [], prompts()
    with (
        model.model.embed_tokens.register_forward_hook(lambda _, ids, out: seen.append(out.shape[:2].numel())),
        model.lm_head.register_forward_hook(lambda _, hidden, out: seen.append(out.shape[:2].numel())),
    ):
        out = run(ops, model, inputs, max_new_tokens=1, prefill_chunk_size=chunk)
    assert sum(seen[::2]) == 18 and max(seen[::2]) == min(chunk, 18) and sum(seen[1::2]) == 3
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=1))


def test_padding_on_the_right(ops, model):
    left = prompts()
    right = {name: torch.stack([x[row].roll(n) for row, n in enumerate((9, 3, 6))]) for name, x in left.items()}
    new = run(ops, model, right, max_new_tokens=5).sequences[:, 9:]
    assert torch.equal(new, model.generate(**left, max_new_tokens=5)[:, 9:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_cache_grows(ops, family, kind, small_pages, monkeypatch):
    monkeypatch.setattr(engine(ops, "stores.paged"), "FIRST_ROOM", 2)
    model = models.tiny(family, "cpu")
    out = run(ops, model, prompts(), max_new_tokens=24, **speculation(kind, family))
    assert torch.equal(out.sequences, model.generate(**prompts(), max_new_tokens=24))


def test_memory_follows_the_tokens_and_not_their_limit(ops, model):
    inputs = prompts(lengths=(300, 5))
    first = model.generate(**inputs, max_new_tokens=1)[:, -1].tolist()
    out = run(ops, model, inputs, max_new_tokens=10**12, eos_token_id=first)
    page_bytes = 128 * 2 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, heads, dim, fp32
    assert out.sequences.shape == (2, 301) and out.stats.kv_bytes == (11 + 9) * page_bytes


def test_an_assistant_that_is_always_right(ops, model):
    options = {"do_sample": True, "repetition_penalty": 1.5, "max_new_tokens": 13}
    stats = run(ops, model, prompts(), assistant_model=model, **options).stats
    assert (stats.steps, stats.drafted, stats.accepted) == (2, 30, 30)


def test_prompt_lookup_takes_the_longest_and_then_the_latest_match(ops):
    rows = [[1, 2, 3, 4, 5, 2, 6, 1, 2], [7, 1, 8, 9, 1, 3, 4, 5, 1], [1, 2, 3, 4, 5, 6, 7, 6, 7], [*range(1, 10)]]
    rows.append([256, 0, 5, 1])  # the bytes of the last token also stand astride the first two
    requests = [engine(ops, "request").Request(array("q", row), max_new_tokens=9) for row in rows]
    drafts = engine(ops, "drafters").PromptLookup(3, ngram=2).propose(requests)
    assert drafts == [(3, 4, 5), (3, 4, 5), (6, 7, 6), (), ()]


@pytest.mark.parametrize(
    "family, kind", [("gemma2", "plain"), ("gemma2", "lookup"), ("llama", "lookup"), ("llama", "assistant")]
)
def test_an_offloaded_cache_over_two_turns(ops, family, kind):
    model, inputs = models.tiny(family, "cpu"), prompts()
    cache = ops.hf.OffloadedCache(model.config)
    for _ in range(2):
        out = run(ops, model, inputs, max_new_tokens=7, prefill_chunk_size=4, **{CACHE: cache}, **speculation(kind))
        assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=7))
        assert out[CACHE] is cache and cache.host_bytes
        assert 1 <= out.sequences.shape[1] - cache.get_seq_length() <= (1 if kind == "plain" else 4)
        assert kind != "assistant" or out.stats.accepted > 0
        inputs = {
            "input_ids": out.sequences,
            "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1),
        }


def continued(ops, model, cache, text, mask):
    """Asserts that a turn which continues `text` over the cache gives the tokens of one without it."""
    ids = torch.cat([text, torch.full((len(text), 6), 5)], 1)
    inputs = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(mask, (0, ids.shape[1] - 9), value=1)}
    ours = run(ops, model, inputs, max_new_tokens=5, **{CACHE: cache}).sequences
    assert torch.equal(ours, model.generate(**inputs, max_new_tokens=5))


@pytest.mark.parametrize("budget, kind", [(None, "plain"), (None, "assistant"), (99, "plain")])
def test_a_second_turn_after_rows_ended_unevenly(ops, budget, kind):
    model, inputs = models.tiny("llama", "cpu"), prompts()
    cache = ops.hf.OffloadedCache(model.config) if budget is None else ops.hf.CompressedCache(model.config, budget)
    ending = {"eos_token_id": int(model.generate(**inputs, max_new_tokens=2)[0, -1]), "pad_token_id": 0}
    text = run(ops, model, inputs, max_new_tokens=9, **ending, **{CACHE: cache}, **speculation(kind)).sequences
    assert text[0, -4:].eq(0).all() and text[:, -1].any()
    continued(ops, model, cache, text, inputs["attention_mask"])


def test_a_second_turn_after_a_cancelled_one(ops):
    model, inputs, seen = models.tiny("llama", "cpu"), prompts(), []

    def cancel(ids, scores):
        seen[:] = [ids]
        if ids.shape[1] == 11:
            raise InterruptedError
        return torch.zeros(len(ids), dtype=torch.bool)

    cache, options = ops.hf.OffloadedCache(model.config), {"assistant_model": model, "stopping_criteria": [cancel]}
    with pytest.raises(InterruptedError):
        run(ops, model, inputs, max_new_tokens=9, **{CACHE: cache}, **options)
    continued(ops, model, cache, seen[0], inputs["attention_mask"])


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "options", [{"eos_token_id": -1}, {"suppress_tokens": [], "begin_suppress_tokens": []}], ids=str
)
def test_options_that_turn_something_off(ops, options):
    model, inputs = models.tiny("llama", "cpu"), prompts()
    out = run(ops, model, inputs, max_new_tokens=10, **options, **speculation("lookup"))
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=10))


def test_a_compressed_cache(ops):
    model, inputs = models.tiny("llama", "cpu"), prompts(lengths=(30, 17))
    ours, theirs = (ops.hf.CompressedCache(model.config, 8, chunk_size=4) for _ in range(2))
    out = run(ops, model, inputs, max_new_tokens=8, prefill_chunk_size=16, **{CACHE: ours})
    assert not torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=8))
    model.set_attn_implementation(ops.hf.register())
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=8, **{CACHE: theirs}))
    assert out.stats.kv_bytes == ours.device_bytes


@pytest.mark.model
def test_the_real_model(ops):
    name = models.real_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    questions = ["Repeat this: the tide turns at noon, and the ferry leaves at one.", "What is 2 + 2?"]
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=7)
    assert not inputs.attention_mask.all()
    for options in {}, {"prompt_lookup_num_tokens": 3}, {"assistant_model": model, "num_assistant_tokens": 3}:
        out = run(ops, model, inputs, max_new_tokens=7, **options)
        assert torch.equal(out.sequences, expected) and (out.stats.accepted > 0) == bool(options)
