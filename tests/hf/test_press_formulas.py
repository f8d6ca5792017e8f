"""What each press keeps, against its paper's rule in plain terms. And scorers from other libraries."""

import dataclasses
import importlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import models
from generation import batch_of, run, text
from models import CACHE

BEST = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 30
ROW = text(TOKENS)
SCORES = torch.rand(2, TOKENS, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1.0], [3.0]])


@dataclasses.dataclass
class Foreign:
    """No base class of ours. Its scores are given, and the second head's are larger."""

    compression_ratio: float = 0.6
    models: int = 0

    def post_init_from_model(self, model):
        self.models += 1

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        assert hidden_states.shape[1] == kwargs["position_embeddings"][0].shape[1] == keys.shape[2]
        assert module.rotary_emb is not None
        return SCORES[None, :, : keys.shape[2]].to(keys.device)


@pytest.fixture(scope="module")
def model():
    return models.tiny("llama", BEST, pad_token_id=None)  # unknown words would have a state of zeros


def kept(ops, model, press, layer=1, row=ROW, **options):
    cache = ops.hf.CompressedCache(model.config, press=press, **options)
    run(ops, model, batch_of([row], BEST), max_new_tokens=1, **{CACHE: cache})
    return [{place for place in head if place >= 0} for head in cache.kept_positions(layer)[0].tolist()]


def top(scores, count, first=frozenset()):
    ranked = [place for place in scores.argsort(descending=True).tolist() if place not in first]
    return set(first) | set(ranked[: count - len(first)])


def projected_values(model, row, layer):
    """`[Hkv, group, n, hidden]`"""
    values = model(torch.tensor([row], device=BEST))[CACHE].layers[layer].values[0]
    weight = model.model.layers[layer].self_attn.o_proj.weight.view(-1, 2, 2, 32)
    return torch.einsum("knd,okgd->kgno", values, weight).cpu()


@pytest.mark.parametrize("alpha, least", [(0, 0), (0.01, 1), (0.5, 6), (1, 12)])
def test_adakv(ops, model, alpha, least):
    safe = {head * TOKENS + place for head in (0, 1) for place in top(SCORES[head], least)}
    chosen = top(SCORES.flatten(), 24, safe)
    expected = [{place % TOKENS for place in chosen if place // TOKENS == head} for head in (0, 1)]
    scorer = Foreign()
    assert kept(ops, model, ops.AdaKVPress(scorer, alpha)) == expected and scorer.models == 1


@pytest.mark.parametrize("epsilon, first_stage", [(0.0, 0.25), (5.0, 0.25), (5.0, 0.75)])
def test_critical_kv(ops, model, epsilon, first_stage):
    weighted = (SCORES + epsilon) * projected_values(model, ROW, 1).abs().sum(3).mean(1)
    shared = [len(head) for head in kept(ops, model, ops.AdaKVPress(Foreign(), 0.3))]
    assert shared[0] < 12
    for press, budgets, safe in [
        (ops.CriticalKVPress(Foreign(), epsilon, first_stage), [12, 12], 0),
        (ops.CriticalAdaKVPress(Foreign(), 0.3, epsilon, first_stage), shared, 3),
    ]:
        certain = [top(SCORES[head], max(int(budgets[head] * first_stage), safe)) for head in (0, 1)]
        assert kept(ops, model, press) == [top(weighted[head], budgets[head], certain[head]) for head in (0, 1)]


def test_budgets_by_layer(ops, model):
    for press, counts in [
        (ops.PyramidKVPress(0.6, 2, beta=3), [20, 4]),
        (ops.PyramidKVPress(0.2, 2, beta=3), [28, 20]),  # the first layer has no room for more
        (ops.PyramidKVPress(0.6, 5, beta=3), [12, 12]),  # the last would not hold its window
        (ops.PerLayerCompressionPress(Foreign(), [0.5, 0.8]), [15, 5]),
    ]:
        assert [len(kept(ops, model, press, layer)[0]) for layer in (0, 1)] == counts
    assert press.compression_ratio == 0.65 and press.press.compression_ratio == 0.6


def test_observed_attention(ops, model, monkeypatch):
    monkeypatch.setattr(ops.presses._queries, "PLAIN_QUERIES", 7)
    ids = torch.tensor([ROW], device=BEST)
    weights = model(ids, output_attentions=True).attentions[1][0].sum(1).view(2, 2, TOKENS).mean(1).cpu()
    expected = [top(head / torch.arange(TOKENS, 0, -1), 12) for head in weights]
    assert kept(ops, model, ops.ObservedAttentionPress(0.6)) == expected
    with ops.ObservedAttentionPress(0.6)(model):
        keys = model(ids)[CACHE].layers[1].keys[0, 0]
    assert torch.equal(keys, model(ids)[CACHE].layers[1].keys[0, 0, sorted(expected[0])])


def test_chunks_and_composition(ops, model):
    """`Foreign` scores by the place among the keys that it is shown."""
    chunks = [(0, 13, 5), (13, 13, 5), (26, 4, 1)]
    expected = [{first + place for first, size, count in chunks for place in top(own[:size], count)} for own in SCORES]
    assert kept(ops, model, ops.ChunkPress(Foreign(), 13)) == expected

    chosen = top(torch.stack([chunk.mean() for chunk in SCORES.split(4, 1)]), 3)
    assert kept(ops, model, ops.ChunkKVPress(Foreign(), 4)) == [{n for n in range(TOKENS) if n // 4 in chosen}] * 2

    both = ops.ComposedPress([Foreign(), ops.StreamingLLMPress(0.5, n_sink=0)])
    assert kept(ops, model, both) == [set(sorted(top(own, 12))[6:]) for own in SCORES]
    assert both.compression_ratio == pytest.approx(0.8)


@pytest.mark.parametrize("layerwise, plus", [(False, False), (True, True)])
def test_kvzip(ops, model, layerwise, plus, monkeypatch):
    monkeypatch.setattr(ops.presses._kvzip, "SCORED_QUERIES", 9)
    tokenizer = models.word_tokenizer()
    requests = ops.presses._kvzip.FIRST_REQUEST, ops.presses._kvzip.LATER_REQUEST
    scores = torch.zeros(2, 2, TOKENS)
    for chunk, request, cue in (range(20), requests[0], []), (range(20, 30), requests[1], ROW[12:20]):
        ids = ROW + tokenizer.encode(request) + cue + ROW[chunk.start : chunk.stop]
        out = model(torch.tensor([ids], device=BEST), output_attentions=True, output_hidden_states=True)
        seen = [*range(min(2, chunk.start)), *chunk, *range(TOKENS, len(ids))]
        for number, layer in enumerate(model.model.layers):
            weights = out.attentions[number][0, :, TOKENS:].unflatten(0, (2, 2)).cpu()
            weights = weights[..., chunk] / weights[..., seen].sum(3, keepdim=True)
            if plus:
                weights /= layer.input_layernorm(out.hidden_states[number])[0, TOKENS:].norm(dim=1, keepdim=True).cpu()
                weights *= projected_values(model, ROW, number).norm(dim=3)[:, :, None, chunk]
            scores[number, :, chunk] = weights.amax((1, 2))
    scores[..., :2] = torch.inf
    groups = scores.view(2 if layerwise else 1, -1)
    is_kept = (groups >= groups.topk(groups.shape[1] // 2).values[:, -1:]).view(2, 2, TOKENS)
    press = ops.KVzipPress(0.5, layerwise, 2, plus, 20, tokenizer=tokenizer)
    for layer in 0, 1:
        assert kept(ops, model, press, layer) == [set(head.nonzero()[:, 0].tolist()) for head in is_kept[layer]]


@pytest.mark.parametrize("name", ["KnormPress", "StreamingLLMPress"])
def test_a_block_press_scores_a_tokenwise_scorer_once(ops, model, name):
    class Counting(getattr(ops, name)):
        scored = 0

        def score(self, module, hidden_states, keys, *rest):
            self.scored += keys.shape[2]
            return super().score(module, hidden_states, keys, *rest)

    class Declared(Counting):
        is_tokenwise = True

    slow, quick, own = Counting(0.5), Declared(0.5), getattr(ops, name)(0.5)
    results = [kept(ops, model, ops.BlockPress(scorer, 2)) for scorer in (slow, quick, own)]
    assert results[0] == results[1] == results[2] and own.is_tokenwise
    assert quick.scored == 2 * TOKENS < slow.scored


def test_a_foreign_scorer_serves_wherever_ours_do(ops, model, tmp_path):
    expected = [top(own, 12) for own in SCORES]
    for press in Foreign(), ops.KeyRerotationPress(Foreign()), ops.PrefillDecodingPress(Foreign()):
        assert kept(ops, model, press) == expected

    class Bare:
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            return keys[..., 0]

    assert kept(ops, model, Bare(), budget=10, chunk_size=20) != kept(ops, model, None, budget=10, chunk_size=20)
    with ops.DecodingPress(Bare(), 1, 7)(model):
        out = model.generate(**batch_of([ROW], BEST), max_new_tokens=2, return_dict_in_generate=True)
    assert out[CACHE].get_seq_length() == 7
    with pytest.raises(NotImplementedError, match="neither hidden states nor.*Leave out budget"):
        kept(ops, model, Foreign(), budget=10)
    ops.hf.CompressedCache(model.config, press=ops.AdaKVPress(Foreign())).save(tmp_path / "cache")
    with pytest.raises(ValueError, match="Foreign: pass one as press="):
        ops.hf.load_cache(tmp_path / "cache", model.config)


def test_a_users_compress_works_in_the_cache(ops, model):
    class Halve(ops.BasePress):
        def compress(self, module, hidden_states, keys, values, attentions, kwargs):
            return keys[:, :, ::2], values[:, :, ::2] * 2

    options = {"max_new_tokens": 3, "output_logits": True}
    cache = ops.hf.CompressedCache(model.config, press=Halve())
    out = run(ops, model, batch_of([ROW], BEST), **options, **{CACHE: cache})
    with Halve()(model):
        expected = model.generate(**batch_of([ROW], BEST), **options, return_dict_in_generate=True)
    torch.testing.assert_close(out.logits, expected.logits, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="does not tell the positions"):
        cache.kept_positions(0)


def test_what_cannot_be_mixed_with_kvpress_says_so(ops, model):
    class Pyramid(Foreign):
        def compress(self, *arguments):
            return arguments[2:4]

    with pytest.raises(NotImplementedError, match="has its own compress"):
        ops.ComposedPress([Pyramid()])
    with pytest.raises(TypeError, match="one of infer-ops' presses, or an object with a score method"):
        ops.PrefillDecodingPress(object())
    with pytest.raises(NotImplementedError, match="cannot work inside kvpress's wrappers"):
        ops.KnormPress().forward_hook(model, [], {}, [])
    keys = torch.zeros(1, 2, TOKENS, 4)
    with pytest.raises(NotImplementedError, match="`compress` cannot return"):
        scorer = Foreign()
        scorer.score = lambda *_: SCORES[None]
        ops.AdaKVPress(scorer).compress(None, None, keys, keys, None, {})

    def enter(press):
        with press(model):
            pass

    in_pipeline = eval("lambda press: enter(press)", {"__name__": "kvpress.pipeline", "enter": enter})
    in_pipeline(ops.KnormPress(0.5))
    for press in ops.DecodingPress(ops.KnormPress()), ops.AdaKVPress(ops.KnormPress()), ops.PyramidKVPress():
        with pytest.raises(NotImplementedError, match="cannot work in kvpress's pipeline"):
            in_pipeline(press)


def test_our_loop_runs_once_kvpress_has_wrapped_every_attention_function(ops, model, monkeypatch):
    expected = kept(ops, model, ops.KnormPress(0.5))
    functions = models.transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    attend = functions["infer_ops_generate"]

    def by_position(*tensors, dropout, **others):
        return attend(*tensors, dropout, **others)

    monkeypatch.setattr(functions, "_local_mapping", {"infer_ops_generate": by_position})
    ops.hf.release(model)
    assert kept(ops, model, ops.KnormPress(0.5)) == expected


def test_kvzip_scores_the_start_of_a_prompt_that_is_no_chat(ops, model):
    plain, chat = models.word_tokenizer(), models.word_tokenizer()
    chat.chat_template = "w0 " * 12 + "{{ messages[0].content }}"
    first, second = (kept(ops, model, ops.KVzipPress(0.5, tokenizer=each)) for each in (plain, chat))
    assert first == second


def test_a_block_press_after_another_scores_with_the_prompts_last_queries(ops, model):
    first, second = ops.KeyDiffPress(0.3), ops.SnapKVPress(0.5, 3, 3)
    presses = ops.ComposedPress([first, ops.BlockPress(second, TOKENS // 2)]), ops.ComposedPress([first, second])
    assert kept(ops, model, presses[0]) == kept(ops, model, presses[1])
    keys = []
    for press in presses:
        with press(model):
            keys.append(model(torch.tensor([ROW], device=BEST))[CACHE].layers[1].keys)
    assert torch.equal(*keys)


def test_threads_that_share_a_scorer_each_see_their_own_ratio(ops):
    at_ratio = importlib.import_module(f"{ops.__name__}.presses._scoring").at_ratio
    scorer = Foreign()

    def seen(ratio):
        with at_ratio(scorer, ratio):
            time.sleep(0.05)
            return scorer.compression_ratio

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(seen, [0.1, 0.2, 0.3])) == [0.1, 0.2, 0.3]
    assert scorer.compression_ratio == 0.6
