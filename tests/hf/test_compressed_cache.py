"""`hf.CompressedCache`, against a model whose attention hides what a plain simulation has evicted."""

import copy
import math

import pytest
import torch

import models
import reference
from models import CACHE, transformers
from syncs import counting_syncs

BEST = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.randint(1, models.VOCABULARY, (3, 120), generator=torch.Generator().manual_seed(0)).to(BEST)
BUDGET, CHUNK = 24, 10


def simulate(k, adaptive):
    """Evicts by key norm from `k [T, Hkv, D]`. Returns what each query sees, [Hkv, T, T], and what is left."""
    norms, heads = k.norm(dim=2).tolist(), range(k.shape[1])
    alive, visible = [[] for _ in heads], torch.zeros(k.shape[1], len(k), len(k), dtype=torch.bool)
    for token in range(len(k)):
        for head in heads:
            alive[head].append(token)
            visible[head, token, alive[head]] = True
        if sum(map(len, alive)) == len(heads) * (BUDGET + CHUNK):
            ranked = [sorted((not 2 <= j <= token - 3, -norms[j][h], j, h) for j in alive[h])[::-1] for h in heads]
            least = math.ceil(BUDGET / 5) if adaptive else BUDGET
            rest = sorted((entry for own in ranked for entry in own[least:]), reverse=True)
            kept = [entry for own in ranked for entry in own[:least]] + rest[: len(heads) * (BUDGET - least)]
            alive = [sorted(j for *_, j, h in kept if h == head) for head in heads]
    return visible, alive


def simulated(family, ids, adaptive):
    model, left = tiny(family), {}

    def attend(module, q, k, v, mask, scaling, sliding_window=None, softcap=None, s_aux=None, **_):
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        if sliding_window:
            visible = reference.band(len(q), len(q), sliding_window - 1, 0)
        else:
            visible, left[module.layer_idx] = simulate(k, adaptive)
            visible = visible.repeat_interleave(2, 0)
        out, _ = reference.attend(q, k, v, scale=scaling, visible=visible, softcap=softcap, sinks=s_aux)
        return out[None].float(), None

    transformers.AttentionInterface.register("simulated", attend)
    model.config._attn_implementation = "simulated"
    return model(ids, use_cache=False).logits, left


def tiny(family, attention="eager"):
    """Key norms depend on the position, or equal tokens would tie in the first layer."""
    model = models.tiny(family, BEST)
    rotate = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: tuple(
        part * (1 + 0.1 * (position_ids * 1.7).sin()[..., None]) for part in rotate(x, position_ids)
    )
    model.set_attn_implementation(attention)
    return model


def feed(model, cache, ids, sizes, mask=None):
    logits, end = [], 0
    for part in ids.split(sizes, 1):
        end += part.shape[1]
        positions = None if mask is None else (mask.cumsum(1) - 1).clamp_min(0)[:, end - part.shape[1] : end]
        options = {"attention_mask": None if mask is None else mask[:, :end], "position_ids": positions, CACHE: cache}
        logits.append(model(part, **options).logits)
    return torch.cat(logits, 1)


def listed(positions):
    return [[position for position in head if position >= 0] for head in positions.tolist()]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("adaptive", [False, True])
def test_later_tokens_see_only_what_was_kept_however_they_are_fed(ops, family, adaptive):
    model, (expected, left) = tiny(family, ops.hf.register()), simulated(family, IDS[:1], adaptive)
    options = {"chunk_size": CHUNK, "adaptive": adaptive, "protect_first": 2, "protect_last": 3}
    for sizes in 120, [50, 37] + [1] * 33:
        cache = ops.hf.CompressedCache(model.config, BUDGET, ops.KnormPress(), **options)
        torch.testing.assert_close(feed(model, cache, IDS[:1], sizes), expected, rtol=1e-3, atol=1e-3)
        assert {layer: listed(cache.kept_positions(layer)[0]) for layer in left} == left
    assert cache.get_seq_length() == 120 and any(len(a) != len(b) for a, b in left.values()) == adaptive
    assert cache.device_bytes <= len(left) * 2 * (BUDGET + CHUNK + 32) * 2 * 32 * 4


@pytest.mark.parametrize("press", ["SnapKVPress", "TOVAPress", "KeyDiffPress", "RandomPress"])
@pytest.mark.parametrize("padding, adaptive", [("left", True), ("right", False), ("gaps", False)])
def test_each_padded_row_equals_its_solo_run(ops, press, padding, adaptive):
    model, column = tiny("llama", ops.hf.register()), torch.arange(90, device=BEST)
    mask = column >= torch.tensor([[0], [23], [85]], device=BEST)
    mask = {"left": mask, "right": mask.flip(1), "gaps": mask & (column % 7 != 3)}[padding]
    options = {"SnapKVPress": {"window_size": 13}, "RandomPress": {"seed": 1}}.get(press, {})

    def make():
        scorer = getattr(ops, press)(**options)
        return ops.hf.CompressedCache(model.config, BUDGET, scorer, chunk_size=CHUNK, adaptive=adaptive)

    together = feed(model, cache := make(), IDS[:, :90], [16, 45, 26, 1, 1, 1], mask.long())
    for row in range(3):
        alone = feed(model, solo := make(), IDS[row, :90][mask[row]][None], 90)
        torch.testing.assert_close(together[row, mask[row]], alone[0], rtol=1e-3, atol=1e-3)
        assert listed(cache.kept_positions(1)[row]) == listed(solo.kept_positions(1)[0])


@pytest.mark.parametrize("name", ["SnapKVPress", "TOVAPress"])
def test_a_first_eviction_keeps_what_the_press_would(ops, name):
    model, press = tiny("llama", ops.hf.register()), getattr(ops, name)(0.25)
    cache = ops.hf.CompressedCache(model.config, 90, press, chunk_size=30, protect_first=0, protect_last=0)
    feed(model, cache, IDS, [70, 49, 1])
    whole = feed(model, plain := transformers.DynamicCache(), IDS, 120)
    with press(model):
        torch.testing.assert_close(feed(model, pressed := transformers.DynamicCache(), IDS, 120), whole)
    kept = plain.layers[1].keys.take_along_dim(cache.kept_positions(1).long()[..., None], 2)
    assert torch.equal(kept, pressed.layers[1].keys)


@pytest.mark.parametrize("options", [{"prefill_chunk_size": 50}, {"num_beams": 2}], ids=str)
def test_generate_under_a_large_budget_is_exact(ops, options):
    model = tiny("llama", ops.hf.register())
    mask = (torch.arange(120) >= torch.tensor([[0], [61], [119]])).to(BEST).long()
    options = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False, **options}
    cache = ops.hf.CompressedCache(model.config, 120)
    expected = model.generate(IDS, **options, **{CACHE: transformers.DynamicCache()})
    assert torch.equal(model.generate(IDS, **options, **{CACHE: cache}), expected)


def test_copy_reorder_and_reset(ops):
    model = tiny("llama", ops.hf.register())
    cache = ops.hf.CompressedCache(model.config, BUDGET, ops.SnapKVPress(window_size=13), adaptive=True)
    expected = feed(model, cache, IDS, 120)
    cache.reset()
    assert cache.device_bytes == 0
    feed(model, cache, IDS[:, :70], 70)
    twin, rows = copy.deepcopy(cache), torch.tensor([2, 0, 0, 1], device=BEST)
    twin.batch_select_indices(rows)
    torch.testing.assert_close(feed(model, twin, IDS[rows, 70:], 50), expected[rows, 70:], rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(feed(model, cache, IDS[:, 70:], 50), expected[:, 70:], rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2 * CHUNK, 4 * CHUNK])
def test_evictions_do_not_sync(ops, tokens):
    model = tiny("llama", ops.hf.register())

    def syncs(budget):
        cache = ops.hf.CompressedCache(model.config, budget, chunk_size=CHUNK)
        feed(model, cache, IDS[:, :40], 40)
        with counting_syncs() as count:
            model(IDS[:, 40 : 40 + tokens], **{CACHE: cache}).logits.sum().item()
        return count()

    assert syncs(BUDGET) == syncs(1000) > 0


def test_misuse_is_named(ops):
    model = tiny("llama", ops.hf.register())
    with pytest.raises(ValueError, match=r"budget must cover protect_first and protect_last, 4 \+ 0; got 3"):
        ops.hf.CompressedCache(model.config, 3)
    with pytest.raises(TypeError, match="press must be a ScorerPress, got BlockPress"):
        ops.hf.CompressedCache(model.config, 9, ops.BlockPress(ops.KnormPress()))
    with pytest.raises(NotImplementedError, match="needs hidden states"):
        ops.hf.CompressedCache(model.config, 9, ops.ExpectedAttentionPress())
    cache = ops.hf.CompressedCache(model.config, 9)
    with pytest.raises(NotImplementedError, match="padding as its only mask"):
        model(IDS, attention_mask=torch.zeros(3, 1, 120, 120, device=BEST), **{CACHE: cache})
    assert cache.get_seq_length() == 0
    with pytest.raises(NotImplementedError, match="cannot take tokens back"):
        cache.crop(-1)


def test_kept_positions_names_a_layer_that_is_not_there(ops):
    cache = ops.hf.CompressedCache(transformers.LlamaConfig(num_hidden_layers=2), 64)
    with pytest.raises(ValueError, match="layer_idx must be at most 1, got 9"):
        cache.kept_positions(9)
