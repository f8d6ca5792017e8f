"""Presses score with the queries of the model's real attention call, and only for the thread that asked."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import models
from models import CACHE, transformers

IDS = torch.randint(1, models.VOCABULARY, (2, 48), generator=torch.Generator().manual_seed(0))
FAMILIES = ["cohere2", "lfm2", "gpt_oss", "phi", "deepseek_v3", "gpt2", "gpt_neox", "doge"]


def last_scores(model, press, **options):
    """Of the last layer, which has full attention in all these models."""
    seen = []
    score = press.score
    press.score = lambda *arguments: (seen.append(score(*arguments)), seen[-1])[1]
    with press(model):
        model(IDS, **options)
    return seen[-1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("attention", ["eager", "ours"])
def test_scores_are_the_weights_of_eager_attention(ops, family, attention):
    model = models.tiny(family, "cpu")
    weights = model(IDS, output_attentions=True).attentions[-1]
    model.set_attn_implementation(ops.hf.register() if attention == "ours" else attention)

    tova = last_scores(model, ops.TOVAPress(0.5))
    torch.testing.assert_close(tova[:, 0, :-1], weights[:, :, -1, :-1].mean(1), rtol=2e-3, atol=1e-6)
    snap = last_scores(model, ops.SnapKVPress(0.5, window_size=4, kernel_size=1))
    by_group = weights[:, :, -4:, :-4].unflatten(1, (snap.shape[1], -1)).mean((2, 3))
    torch.testing.assert_close(snap[..., :-4], by_group, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("family", ["cohere2", "phi", "deepseek_v3"])
def test_expected_attention_has_the_layers_own_queries(ops, family):
    """With one future position and no spread, it is the attention of the mean query at that position."""
    model = models.tiny(
        family, "cpu", num_hidden_layers=1, **{"layer_types": ["full_attention"]} if family == "cohere2" else {}
    )
    calls = []

    def note(module, query, key, value, mask, scaling, **_):
        calls.append((query * scaling, key))
        return value.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[3]), None

    press = ops.ExpectedAttentionPress(0.5, n_future_positions=1, n_sink=0, use_covariance=False, use_vnorm=False)
    scores = last_scores(model, press)
    transformers.AttentionInterface.register("noted", note)
    model.config._attn_implementation = "noted"
    model(IDS)
    model(IDS, position_ids=torch.full((1, 48), 48))
    (_, keys), (queries, _) = calls
    keys = keys.repeat_interleave(4 // keys.shape[1], 1)
    expected = (queries.mean(2, keepdim=True) @ keys.mT)[:, :, 0].softmax(2)
    torch.testing.assert_close(scores, expected.unflatten(1, (scores.shape[1], -1)).mean(2), rtol=1e-3, atol=1e-6)


def test_a_score_that_other_code_calls_has_the_real_queries_too(ops):
    model = models.tiny("phi", "cpu")
    attention = model.model.layers[1].self_attn
    calls = []
    with attention.register_forward_hook(lambda *call: calls.append(call[2]), with_kwargs=True):
        layer = model(IDS)[CACHE].layers[1]
    (kwargs,) = calls
    scores = ops.TOVAPress(0.5).score(attention, kwargs["hidden_states"], layer.keys, layer.values, None, kwargs)
    torch.testing.assert_close(scores, last_scores(model, ops.TOVAPress(0.5)))
    assert layer.keys.shape[2] == 48


def test_a_model_that_takes_positions_from_the_cache_gets_the_uncompressed_ones(ops):
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "init_std": 0.2}
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=64, encoder_layers=2, **sizes)).eval()
    model.set_attn_implementation("eager")
    visible = torch.ones(48, 48, dtype=torch.bool).tril()
    visible[40:, 4:34] = False
    expected = model(IDS, attention_mask=torch.where(visible, 0.0, -1e30)[None, None]).logits[:, 40:]
    with ops.StreamingLLMPress(0.75)(model):
        cache = transformers.DynamicCache()
        model(IDS[:, :40], **{CACHE: cache})
        torch.testing.assert_close(model(IDS[:, 40:], **{CACHE: cache}).logits, expected, rtol=5e-4, atol=5e-4)


def held_tokens(model):
    return model(IDS)[CACHE].layers[0].keys.shape[2]


def test_a_block_acts_only_in_its_own_thread(ops):
    model = models.tiny("llama", "cpu")
    plain = model.generate(IDS, max_new_tokens=6)
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as later:
        earlier.submit(int).result()
        with ops.KnormPress(0.75)(model):
            assert not torch.equal(model.generate(IDS, max_new_tokens=6), plain)
            assert torch.equal(earlier.submit(model.generate, IDS, max_new_tokens=6).result(), plain)
            with pytest.warns(UserWarning, match="only in the thread that entered"):
                assert later.submit(held_tokens, model).result() == 48


def test_two_threads_have_their_own_presses_and_may_leave_in_any_order(ops):
    model = models.tiny("llama", "cpu")
    before = [(sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    lookup = transformers.AttentionInterface.get_interface
    has_entered, may_go_on = threading.Event(), threading.Event()

    def other():
        with ops.KnormPress(0.5)(model):
            has_entered.set()
            may_go_on.wait(60)
            return held_tokens(model)

    with ThreadPoolExecutor(1) as pool:
        with ops.KnormPress(0.75)(model):
            future = pool.submit(other)
            has_entered.wait(60)
            assert held_tokens(model) == 12
        may_go_on.set()
        assert future.result() == 24
    assert before == [(sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    assert transformers.AttentionInterface.get_interface is lookup
