"""`with press(model):`"""

import dataclasses

import pytest
import torch

import models
from models import CACHE, transformers

BEST = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.randint(1, models.VOCABULARY, (2, 48), generator=torch.Generator().manual_seed(0)).to(BEST)
SCORERS = {
    "KnormPress": {},
    "KeyDiffPress": {},
    "StreamingLLMPress": {"n_sink": 2},
    "SnapKVPress": {"window_size": 4, "kernel_size": 3},
    "TOVAPress": {},
    "ExpectedAttentionPress": {"n_sink": 2, "n_future_positions": 8},
    "RandomPress": {"seed": 1},
}


def filled(model, ids, **options):
    cache = transformers.DynamicCache(config=model.config)
    model(ids, **{CACHE: cache}, **options)
    return cache


def kept_positions(model, press, ids=IDS):
    """[layers, B, Hkv, kept], found by looking each kept key up among the uncompressed ones."""
    whole = filled(model, ids)
    with press(model):
        cache = filled(model, ids)
    found = []
    for old, new in zip(whole.layers, cache.layers, strict=True):
        same = (new.keys[:, :, :, None] == old.keys[:, :, None]).all(4)
        assert (same.sum(3) == 1).all()
        found.append(same.int().argmax(3))
        assert torch.equal(new.values, old.values.take_along_dim(found[-1][..., None], 2))
    return torch.stack(found)


def scores_of(model, press):
    seen, score = [], press.score
    press.score = lambda *arguments: (seen.append(score(*arguments)), seen[-1])[1]
    with press(model):
        filled(model, IDS)
    return torch.stack(seen)


def test_a_users_press_keeps_the_same_positions_at_every_block_size(ops):
    @dataclasses.dataclass
    class TiedPress(ops.ScorerPress):
        levels: int = 3

        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            return (hidden_states[..., 0] * self.levels).round()[:, None].expand(keys.shape[:3])

    model = models.tiny("llama", BEST)
    for press in TiedPress(0.6, levels=2), ops.KnormPress(0.6):
        expected = scores_of(model, press).sort(descending=True, stable=True).indices[..., :19].sort().values
        assert torch.equal(kept_positions(model, press), expected)
        for size in 1, 7, 128:
            assert torch.equal(kept_positions(model, ops.BlockPress(press, size)), expected)


def test_streaming_keeps_its_sinks_under_a_block_press(ops):
    press = ops.BlockPress(ops.StreamingLLMPress(), 5)
    press.compression_ratio = 0.75
    assert (kept_positions(models.tiny("llama", BEST), press).cpu() == torch.tensor([0, 1, 2, 3, *range(40, 48)])).all()


@pytest.mark.parametrize("family", ["llama", "qwen3", "olmo2", "phi3"])
def test_attention_scores_are_those_of_eager_attention(ops, family):
    model = models.tiny(family, BEST)
    weights = torch.stack(model(IDS, output_attentions=True).attentions)
    tova, snap = scores_of(model, ops.TOVAPress(0.5)), scores_of(model, ops.SnapKVPress(0.5, 4, 3))
    torch.testing.assert_close(tova[:, :, 0, :-1], weights[..., -1, :-1].mean(2), rtol=1e-3, atol=1e-6)
    window = torch.nn.functional.pad(weights[..., -4:, :-4].unflatten(2, (2, 2)).mean((3, 4)), (1, 1))
    torch.testing.assert_close(snap[..., :-4], window.unfold(-1, 3, 1).mean(-1), rtol=1e-3, atol=1e-6)
    assert (tova.argmax(-1) == 47).all() and (snap[..., -4:].amin(-1) > snap[..., :-4].amax(-1)).all()


def test_expected_attention_follows_its_formula(ops):
    model = models.tiny("llama", BEST)
    layer, cache = model.model.layers[0], filled(model, IDS).layers[0]
    q = layer.self_attn.q_proj(layer.input_layernorm(model.model.embed_tokens(IDS)))[0, 2:].view(46, 4, 32)
    cos, sin = (x[0].mean(0) for x in model.model.rotary_emb(q, torch.arange(48, 56, device=BEST)[None]))
    rotation, expected = cos.diag() + sin[:16].diag(-16) - sin[:16].diag(16), []
    for head in range(4):
        k, mean, spread = cache.keys[0, head // 2, 2:], q[:, head].mean(0), q[:, head].T.cov(correction=0)
        logits = k @ rotation @ mean / 32**0.5 + (k @ rotation @ spread @ rotation.T @ k.T).diag() / 64
        expected.append((logits.softmax(0) + 0.1) * cache.values[0, head // 2, 2:].norm(dim=1))
    scores = scores_of(model, ops.ExpectedAttentionPress(0.5, 8, 2, epsilon=0.1))[0, 0]
    torch.testing.assert_close(scores[:, 2:], torch.stack(expected).view(2, 2, 46).mean(1), rtol=1e-3, atol=1e-5)
    assert scores[:, :2].isposinf().all()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("attention", ["eager", "ours"])
def test_later_tokens_get_their_uncompressed_positions(ops, family, attention):
    """The same as hiding the removed tokens from the later ones, in the layers that have full attention."""
    model, seen = models.tiny(family, BEST), torch.ones(48, 48, dtype=torch.bool, device=BEST).tril()
    masks = {"sliding_attention": seen.triu(1 - models.WINDOW), "full_attention": seen.clone()}
    masks["full_attention"][40:, 4:34] = False
    masks = {kind: torch.where(mask, 0, -1e30)[None, None] for kind, mask in masks.items()}
    expected = model(IDS, attention_mask=masks if family == "gemma2" else masks["full_attention"]).logits
    model.set_attn_implementation(ops.hf.register() if attention == "ours" else attention)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with ops.StreamingLLMPress(0.75)(model):
        cache = filled(model, IDS[:, :40])
        assert cache.layers[1].keys.shape[2] == 10
        logits = [model(part, **{CACHE: cache}).logits for part in IDS[:, 40:44].split([3, 1], 1)]
        continued = model.generate(IDS, attention_mask=torch.ones_like(IDS), **options, **{CACHE: cache})
        fresh = model.generate(IDS[:, :40], attention_mask=torch.ones_like(IDS[:, :40]), **options)
        stepped = model(fresh.sequences[:, 40:42], **{CACHE: filled(model, IDS[:, :40])}).logits
    torch.testing.assert_close(torch.cat(logits, 1), expected[:, 40:44], rtol=5e-4, atol=5e-4)
    torch.testing.assert_close(continued.logits[0], expected[:, -1], rtol=5e-4, atol=5e-4)
    torch.testing.assert_close(torch.stack(fresh.logits[1:], 1), stepped, rtol=5e-4, atol=5e-4)


@pytest.mark.parametrize("name", [*SCORERS, "DecodingPress"])
def test_a_padded_row_equals_its_solo_run(ops, name):
    model, mask = models.tiny("llama", BEST), torch.ones_like(IDS)
    mask[1, :21] = 0
    press = ops.DecodingPress(ops.SnapKVPress(0, 2, 3), 2, 30) if name not in SCORERS else None
    press = press or getattr(ops, name)(0.5, **SCORERS[name])
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with press(model):
        together = torch.stack(model.generate(IDS, attention_mask=mask, **options).logits)
        for row, ids in enumerate([IDS[:1], IDS[1:, 21:]]):
            alone = torch.stack(model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits)
            torch.testing.assert_close(together[:, row], alone[:, 0], rtol=5e-4, atol=5e-4)


def test_decoding_press_cuts_to_its_target_and_starts_each_prompt_anew(ops):
    model, base = models.tiny("llama", BEST), ops.ExpectedAttentionPress(0.25)
    with ops.DecodingPress(base, compression_interval=3, target_size=7)(model):
        cache = transformers.DynamicCache()
        for _ in range(2):
            lengths = []
            for part in IDS[:, :41].split([29, 1, 1, 1, 1, 7, 1], 1):
                model(part, **{CACHE: cache})
                lengths.append(cache.get_seq_length())
            assert lengths == [29, 30, 31, 7, 8, 7, 8] and base.compression_ratio == 0.25
            cache = transformers.DynamicCache()


@pytest.mark.parametrize("decoding", [False, True])
def test_what_is_known_about_a_row_moves_with_it(ops, decoding):
    model, mask, rows = models.tiny("llama", BEST), torch.ones_like(IDS), torch.tensor([1, 1, 0], device=BEST)
    mask[1, :21] = 0
    press = ops.DecodingPress(ops.SnapKVPress(0, 4, 3), 3, 16) if decoding else ops.KnormPress(0.5)

    def last_logits(move):
        cache, ids, real = transformers.DynamicCache(), IDS, mask
        for first, end in (0, 40), (40, 41), (41, 42), (42, 43), (43, 48):
            if first == 42 and move:
                cache.reorder_cache(rows)
                ids, real = IDS[rows], mask[rows]
            logits = model(ids[:, first:end], attention_mask=real[:, :end], **{CACHE: cache}).logits
        return logits

    with press(model):
        torch.testing.assert_close(last_logits(True), last_logits(False)[rows], rtol=5e-4, atol=5e-4)


def test_a_reset_cache_forgets_its_compression(ops):
    model, press = models.tiny("llama", BEST), ops.KnormPress(0.5)
    with press(model):
        cache = filled(model, IDS)
    cache.reset()
    model(IDS[:, :40], **{CACHE: cache})
    with press(model):
        logits = model(IDS[:, 40:], **{CACHE: cache}).logits
    torch.testing.assert_close(logits, model(IDS).logits[:, 40:], rtol=5e-4, atol=5e-4)


def test_looking_ahead_does_not_change_a_dynamic_rotary_embedding(ops):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = models.tiny("llama", BEST, max_position_embeddings=32, rope_parameters=rope)
    expected = model(IDS).logits
    with ops.ExpectedAttentionPress(0.5)(model):
        model(IDS)
    assert torch.equal(model(IDS).logits, expected)


def test_a_model_that_drops_a_short_cache_sees_the_whole_length(ops):
    model, fed = models.tiny("phi3", BEST, original_max_position_embeddings=32), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].shape[1]))
    with ops.KnormPress(0.5)(model):
        model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=3)
    assert fed == [48, 1, 1]


def test_under_autocast(ops):
    model = models.tiny("llama", BEST)
    with torch.autocast(BEST, torch.bfloat16), ops.SnapKVPress(0.5, 4)(model):
        assert filled(model, IDS).get_seq_length() == 24


def test_the_model_is_left_as_it_was_even_after_an_error(ops):
    model = models.tiny("llama", BEST)

    def state():
        return [(sorted(vars(x)), len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()]

    before = state()
    with pytest.raises(NotImplementedError, match="ScorerPress must define score"), ops.ScorerPress(0.5)(model):
        model(IDS)
    assert state() == before and filled(model, IDS).get_seq_length() == 48
    with ops.KnormPress(0.999)(model):
        assert filled(model, IDS).get_seq_length() == 1


def test_what_is_unsupported_is_named(ops):
    model, hybrid, press = models.tiny("llama", BEST), models.tiny("gemma2", BEST), ops.KnormPress(0.5)
    with press(model), press(hybrid):
        with pytest.raises(NotImplementedError, match="needs a DynamicCache, got StaticCache"):
            model(IDS, **{CACHE: transformers.StaticCache(model.config, 64)})
        with pytest.raises(ValueError, match=r"pass DynamicCache\(config=model.config\)"):
            hybrid(IDS, **{CACHE: transformers.DynamicCache()})
        with pytest.raises(NotImplementedError, match="use hf.CompressedCache"):
            hybrid(IDS, attention_mask=IDS > 9)
        cache = filled(model, IDS)
        with pytest.raises(NotImplementedError, match="cannot be cropped"):
            cache.crop(-1)
        for option in {"prefill_chunk_size": 8}, {"assistant_model": hybrid}, {"prompt_lookup_num_tokens": 2}:
            with pytest.raises(NotImplementedError, match=f"does not go with {next(iter(option))}"):
                model.generate(IDS[:1], max_new_tokens=2, **option)
        uneven = filled(model, IDS)
        uneven.layers[1].keys = uneven.layers[1].keys[:, :, 1:]
        with pytest.raises(NotImplementedError, match=r"equally long; got \[23, 24\]"):
            model(IDS, **{CACHE: uneven})
        with pytest.raises(ValueError, match="do not nest"), press(model):
            pass
    with pytest.warns(UserWarning, match="is used outside"):
        model(IDS, **{CACHE: cache})
    with pytest.raises(NotImplementedError, match="cannot serve bloom, which does not attend through"):
        press(models.tiny("bloom", BEST)).__enter__()
    with press(model), pytest.raises(NotImplementedError, match="use_cache=False"):
        model.generate(IDS, max_new_tokens=2, use_cache=False)
    with press(model), pytest.raises(NotImplementedError, match="continuous batching"):
        model.generate_batch(IDS.tolist())
    with pytest.warns(UserWarning, match="the press does nothing"), press(models.tiny("mistral", BEST)):
        pass
    with pytest.raises(ValueError, match="compression_ratio must be at least 0 and below 1, got 1"):
        ops.KnormPress(1)
