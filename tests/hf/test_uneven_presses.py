"""Every press in a block and in `hf.CompressedCache`, against a model whose attention hides what the press dropped."""

import copy
import importlib
import os

import pytest
import torch

import models
import reference
from generation import batch_of, engine, run, speculation, text
from models import CACHE, transformers

BEST = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = [text(40), text(27, 1)]
LOGITS = {"max_new_tokens": 4, "output_logits": True}
PRESSES = {
    "AdaKV": lambda ops: ops.AdaKVPress(ops.SnapKVPress(0.6, 3, 3)),
    "AdaKV of expected attention": lambda ops: ops.AdaKVPress(ops.ExpectedAttentionPress(0.6)),
    "CriticalKV": lambda ops: ops.CriticalKVPress(ops.SnapKVPress(0.6, 3, 3)),
    "CriticalAdaKV": lambda ops: ops.CriticalAdaKVPress(ops.SnapKVPress(0.6, 3, 3)),
    "PyramidKV": lambda ops: ops.PyramidKVPress(0.6, 3, 3, beta=2),
    "PerLayer": lambda ops: ops.PerLayerCompressionPress(ops.KeyDiffPress(), [0.0, 0.7]),
    "ObservedAttention": lambda ops: ops.ObservedAttentionPress(0.6),
    "Chunk": lambda ops: ops.ChunkPress(ops.SnapKVPress(0.6, 2, 3), 15),
    "ChunkKV": lambda ops: ops.ChunkKVPress(ops.KeyDiffPress(0.6), 6),
    "Block": lambda ops: ops.BlockPress(ops.KeyDiffPress(0.6), 8),
    "Composed": lambda ops: ops.ComposedPress([ops.TOVAPress(0.3), ops.AdaKVPress(ops.KeyDiffPress(0.4))]),
    "PrefillDecoding": lambda ops: ops.PrefillDecodingPress(ops.KVzipPress(0.6, tokenizer=models.word_tokenizer())),
    "KVzip": lambda ops: ops.KVzipPress(0.6, True, 2, True, 16, tokenizer=models.word_tokenizer()),
}


def pressed(ops, model, press, rows=ROWS, kv_format=None, **options):
    cache = ops.hf.CompressedCache(model.config, press=press, kv_format=kv_format)
    return run(ops, model, batch_of(rows, model.device), **LOGITS | options, **{CACHE: cache}), cache


def hiding(family, cache, row, sequence, prompt):
    """The logits of a row's new tokens, from a model that only masks the keys that the cache lacks."""

    def attend(module, q, k, v, mask, scaling, sliding_window=None, softcap=None, s_aux=None, **_):
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        visible = reference.band(len(q), len(q), (sliding_window or len(q)) - 1, 0).cpu()
        if not sliding_window:
            is_kept = (cache.kept_positions(module.layer_idx)[row, :, :, None].cpu() == torch.arange(len(q))).any(1)
            visible = visible.repeat(q.shape[1], 1, 1)
            visible[:, prompt:] &= is_kept.repeat_interleave(q.shape[1] // len(is_kept), 0)[:, None]
        out, _ = reference.attend(q, k, v, scale=scaling, visible=visible, softcap=softcap, sinks=s_aux)
        return out[None].float(), None

    transformers.AttentionInterface.register("hiding", attend)
    model = models.tiny(family, "cpu")
    model.config._attn_implementation = "hiding"
    return model(sequence[sequence.ne(0).int().argmax() : -1][None].cpu(), use_cache=False).logits[0, prompt - 1 :]


def assert_hides_the_rest(family, out, cache, rows=ROWS):
    for number, row in enumerate(rows):
        expected = hiding(family, cache, number, out.sequences[number], len(row))
        torch.testing.assert_close(torch.stack(out.logits)[:, number].cpu(), expected, atol=1e-3, rtol=0)


def counts(cache, layer):
    return (cache.kept_positions(layer) >= 0).sum(2)


@pytest.mark.parametrize("name", PRESSES)
def test_a_padded_batch_in_the_cache_equals_a_block_and_each_row_alone(ops, name):
    model, press = models.tiny("llama", BEST), PRESSES[name](ops)
    out, cache = pressed(ops, model, press, prefill_chunk_size=16)
    assert_hides_the_rest("llama", out, cache)
    assert counts(cache, 1)[0].float().mean() < 0.75 * 43 and out.stats.fused
    with press(model):
        together = model.generate(**batch_of(ROWS, BEST), **LOGITS, return_dict_in_generate=True).logits
        alone = model.generate(**batch_of(ROWS[1:], BEST), **LOGITS, return_dict_in_generate=True).logits
    torch.testing.assert_close(together, out.logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.cat(alone), torch.stack(out.logits)[:, 1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["AdaKV", "CriticalAdaKV", "AdaKV of expected attention", "KVzip"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_5_text", "deepseek_v3"])
def test_other_kinds_of_model(ops, family, name):
    if (family, name) == ("qwen3_5_text", "AdaKV of expected attention"):
        pytest.skip("it has positions on three axes")
    model, press = models.tiny(family, "cpu"), PRESSES[name](ops)
    out, cache = pressed(ops, model, press, ROWS[:1])
    assert_hides_the_rest(family, out, cache, ROWS[:1])
    assert counts(cache, 1).float().mean() == 16 + 3
    if family != "deepseek_v3":  # transformers caches its latents, which all heads share
        with press(model):
            in_block = model.generate(**batch_of(ROWS[:1]), **LOGITS, return_dict_in_generate=True)
        torch.testing.assert_close(in_block.logits, out.logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "falcon_h1"])
def test_latents_shared_keys_and_states_in_a_padded_batch(ops, family):
    model, press = models.tiny(family, "cpu"), ops.AdaKVPress(ops.KeyDiffPress(0.5))
    together, cache = pressed(ops, model, press)
    alone, _ = pressed(ops, model, press, ROWS[1:])
    whole, _ = pressed(ops, model, ops.KeyDiffPress(0.0))
    torch.testing.assert_close(torch.stack(together.logits)[:, 1], torch.cat(alone.logits), atol=1e-3, rtol=0)
    torch.testing.assert_close(whole.logits, run(ops, model, batch_of(ROWS), **LOGITS).logits, atol=1e-3, rtol=0)
    assert counts(cache, 1).float().mean(1).tolist() == [20 + 3, 13 + 3]


@pytest.mark.parametrize("how", ["plain", "assistant"])
def test_graphs_and_drafts_while_the_pages_grow(ops, place, how, monkeypatch):
    monkeypatch.setattr(engine(ops, "stores.decoding"), "STRETCH", 8)
    monkeypatch.setattr(engine(ops, "stores.head_growing"), "LEAST_ROOM", 9)
    model, press = models.tiny("llama", place), PRESSES["AdaKV"](ops)
    options = {"max_new_tokens": 24, "output_logits": False}
    out, cache = pressed(ops, model, press, **options, **speculation(how, device=place))
    assert out.stats.replays >= out.stats.steps - 2 and bool(out.stats.accepted) == (how != "plain")
    for number, row in enumerate(ROWS):
        expected = hiding("llama", cache, number, out.sequences[number], len(row)).argmax(1)
        assert out.sequences[number, 40:].tolist() == expected.tolist()


@pytest.mark.parametrize("kv_format, most_error", [(None, 1e-4), ("fp8", 0.2), ("int4", 0.3)])
def test_each_format_frees_memory_shares_pages_and_is_saved(ops, place, kv_format, most_error, tmp_path, monkeypatch):
    monkeypatch.setattr(engine(ops, "stores.head_growing"), "LEAST_ROOM", 8)
    model = models.tiny("llama", place, initializer_range=0.1)
    press = ops.ComposedPress([ops.PyramidKVPress(0.5, beta=2), ops.AdaKVPress(ops.KeyDiffPress(0.5))])
    rows = [text(1100), text(700, 1)]
    out, cache = pressed(ops, model, press, rows, kv_format, max_new_tokens=6)
    assert out.stats.replays >= 3 and counts(cache, 0).sum() > 2 * counts(cache, 1).sum()
    assert (counts(cache, 0)[:, 0] != counts(cache, 0)[:, 1]).all()
    pages = sum(int(counts(cache, layer).add(8 + 127).div(128).floor().sum()) for layer in (0, 1))
    plain_page = 128 * 2 * 32 * 4
    page = {None: plain_page, "fp8": plain_page // 4, "int4": plain_page // 6}[kv_format]
    assert cache.device_bytes <= pages * page + (8 * plain_page if kv_format == "int4" else 0)

    mask = torch.nn.functional.pad(batch_of(rows, place)["attention_mask"], (0, 6), value=1)
    exact = ops.hf.CompressedCache(model.config, press=press)
    run(ops, model, batch_of(rows, place), max_new_tokens=1, **{CACHE: exact})
    cache.save(tmp_path / "cache")
    loaded = ops.hf.load_cache(tmp_path / "cache", model.config)
    assert loaded._press == press and torch.equal(loaded.kept_positions(0), cache.kept_positions(0).cpu())
    order = [1, 0, 0, 0]
    later = torch.tensor([text(150, seed) for seed in range(4)], device=place)
    inputs = {"input_ids": torch.cat([out.sequences[order], later], 1)}
    inputs["attention_mask"] = torch.nn.functional.pad(mask[order], (0, 150), value=1)
    logits = []
    for each in cache, loaded, exact:
        each.batch_select_indices(torch.tensor(order))
        logits.append(run(ops, model, inputs, max_new_tokens=1, output_logits=True, **{CACHE: each}).logits[0])
    assert (logits[1] - logits[0]).norm() < 0.01 * most_error * logits[0].norm() + 1e-3
    assert (logits[0] - logits[2]).norm() < most_error * logits[2].norm()
    table = cache._store.layers[0].pages.table.unflatten(0, (4, 2))
    assert torch.equal(table[1, :, 0], table[3, :, 0])


def test_rows_that_share_pages_go_their_own_ways_in_transformers_loop(ops):
    model = models.tiny("llama", BEST)
    model.set_attn_implementation(ops.hf.register())
    prompt = text(300)
    _, cache = pressed(ops, model, ops.AdaKVPress(ops.KeyDiffPress(0.1)), [prompt], max_new_tokens=1)
    later = batch_of([text(280, 1), text(100, 2)], BEST)
    mask = torch.nn.functional.pad(later["attention_mask"], (300, 0), value=1)
    inputs = {"input_ids": torch.cat([torch.tensor([prompt] * 2, device=BEST), later["input_ids"]], 1)}
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(later["input_ids"][:1], **{CACHE: cache})
    alone = copy.deepcopy(cache)
    cache.batch_repeat_interleave(2)
    options = LOGITS | {"return_dict_in_generate": True}
    together = model.generate(**inputs, attention_mask=mask, **options, **{CACHE: cache})
    out = model.generate(**batch_of([prompt + text(100, 2)], BEST), **options, **{CACHE: alone})
    torch.testing.assert_close(torch.stack(together.logits)[:, 1], torch.cat(out.logits), atol=1e-3, rtol=0)
    expected = hiding("llama", cache, 0, together.sequences[0], 300)[-4:]
    torch.testing.assert_close(torch.stack(together.logits)[:, 0].cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kv_format", [None, "fp8", "int4"])
def test_the_kernels_read_what_pytorch_does(ops, device, kv_format, monkeypatch):
    if device.type == "cpu" and os.environ["TRITON_INTERPRET"] == "0":
        pytest.skip("this is the reference")

    def logits(device):
        model = models.tiny("llama", device, num_hidden_layers=1, num_attention_heads=2)
        press = ops.AdaKVPress(ops.RandomPress(0.1))
        press.press.score = lambda module, states, keys, *_: torch.arange(300.0, device=keys.device).view(1, 2, 150)
        return torch.cat(pressed(ops, model, press, [text(150)], kv_format, max_new_tokens=2, fuse=False)[0].logits)

    ours = logits(device).cpu()
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert (ours - logits("cpu")).norm() < 0.01 * ours.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["AdaKV", "CriticalAdaKV", "ObservedAttention", "KVzip"])
def test_in_bf16_with_wide_heads(ops, name):
    """These shapes reach the Hopper kernel. The block and the cache may part at near ties, so both keep nearly all."""
    model, press = models.tiny("llama", "cuda", head_dim=128, initializer_range=0.05).bfloat16(), PRESSES[name](ops)
    press.compression_ratio = 0.02
    rows = [text(700), text(500, 1)]
    _, cache = pressed(ops, model, press, rows, max_new_tokens=1)
    longer = batch_of([row + text(200, 2) for row in rows], "cuda")
    ours = run(ops, model, longer, max_new_tokens=1, output_logits=True, **{CACHE: cache}).logits[0]
    with press(model):
        plain = model.generate(**batch_of(rows, "cuda"), max_new_tokens=1, return_dict_in_generate=True)[CACHE]
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True, CACHE: plain}
        expected = model.generate(**longer, **options).logits[0]
    assert counts(cache, 1).sum() == 2 * (686 + 490 + 400) and (ours - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "phi", "cohere", "gemma3_text"])
def test_rerotated_keys_are_those_of_a_text_without_gaps(ops, family):
    """In a first layer, a key depends only on its token and its position."""
    one_layer = {"num_hidden_layers": 1} | ({"layer_types": ["full_attention"]} if family == "gemma3_text" else {})
    model = models.tiny(family, BEST, **one_layer)
    press = ops.KeyRerotationPress(ops.StreamingLLMPress(0.5))
    out, _ = pressed(ops, model, ops.ComposedPress([ops.StreamingLLMPress(0.2), press]), max_new_tokens=2)
    press.compression_ratio = 0.6
    with press(model):
        in_block = model.generate(**batch_of(ROWS, BEST), **LOGITS, return_dict_in_generate=True)
    for number, kept in enumerate([12, 6]):
        ids = ROWS[number][:4] + ROWS[number][-kept:] + [int(out.sequences[number, 40])]
        expected = model(torch.tensor([ids], device=BEST)).logits[0, -1]
        torch.testing.assert_close(out.logits[1][number], expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(in_block.logits[1][number], expected, atol=1e-3, rtol=0)


def test_a_decoding_press_after_uneven_layers(ops):
    model = models.tiny("llama", BEST)
    press = ops.PrefillDecodingPress(PRESSES["PerLayer"](ops), ops.DecodingPress(ops.SnapKVPress(0, 2, 3), 2, 20))
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    with press(model):
        together = model.generate(**batch_of(ROWS, BEST), **options)
        alone = model.generate(**batch_of(ROWS[1:], BEST), **options)
    assert [layer.keys.shape[2] for layer in together[CACHE].layers] == [21, 12 + 5]
    torch.testing.assert_close(torch.stack(together.logits)[:, 1], torch.cat(alone.logits), atol=1e-3, rtol=0)


@pytest.mark.parametrize("alpha", [0.0, 0.2, 1.0])
def test_adakv_under_a_budget(ops, alpha):
    model = models.tiny("llama", BEST)
    press = ops.AdaKVPress(ops.CriticalKVPress(ops.SnapKVPress(0, 2, 3), first_stage_ratio=1), alpha)
    kept = []
    for scorer in press, ops.AdaKVPress(press.press.press, alpha):
        cache = ops.hf.CompressedCache(model.config, 16, scorer, chunk_size=24, protect_first=0, protect_last=0)
        run(ops, model, batch_of(ROWS[:1], BEST), max_new_tokens=1, **{CACHE: cache})
        kept.append(torch.stack([counts(cache, layer)[0] for layer in (0, 1)]))
    assert (kept[1].sum(1) == 32).all() and (kept[1] == 16).all() == (alpha == 1) and (kept[0].sum(1) == 32).all()


def test_misuse_is_named(ops):
    model, ada = models.tiny("llama", BEST), PRESSES["AdaKV"](ops)
    ids = torch.tensor(ROWS[:1], device=BEST)
    with ada(model):
        cache = model(ids)[CACHE]
    with pytest.raises(NotImplementedError, match="different lengths"):
        model(ids, **{CACHE: cache})
    with ops.DecodingPress(ops.KnormPress())(model), pytest.raises(NotImplementedError, match="differ in length"):
        model(ids, **{CACHE: cache})
    with pytest.raises(NotImplementedError, match="must read its whole prompt at once"):
        model(ids, **{CACHE: ops.hf.CompressedCache(model.config, press=ada)})
    with pytest.raises(ValueError, match="no name to load one by"), ops.KVzipPress(0.5)(model):
        model(ids)
    with pytest.raises(NotImplementedError, match="needs input_ids"), PRESSES["KVzip"](ops)(model):
        model(inputs_embeds=model.model.embed_tokens(ids))
    with pytest.raises(ValueError, match="one for each of 2 layers, got 1"):
        pressed(ops, model, ops.PerLayerCompressionPress(ops.KnormPress(), [0.5]))
    with pytest.raises(NotImplementedError, match="KeyRerotationPress needs keys"):
        pressed(ops, models.tiny("deepseek_v3", BEST), ops.KeyRerotationPress(ops.KnormPress(0.5)))
    cache_class = importlib.import_module(f"{ops.__name__}.hf").CompressedCache
    decoding = ops.DecodingPress(ops.KnormPress())
    for error, message, make in [
        (TypeError, "needs a budget, or a press", lambda: cache_class(model.config)),
        (ValueError, "need a budget", lambda: cache_class(model.config, press=ada, adaptive=True)),
        (NotImplementedError, "give it a budget", lambda: cache_class(model.config, press=decoding)),
        (NotImplementedError, "for each layer", lambda: cache_class(model.config, 9, ops.PyramidKVPress())),
        (NotImplementedError, "all the queries", lambda: cache_class(model.config, 9, ops.ObservedAttentionPress())),
        (NotImplementedError, "differ in length", lambda: ops.PrefillDecodingPress(ada, decoding)),
        (NotImplementedError, "differ in length", lambda: ops.DecodingPress(ada)),
        (ValueError, "must come last", lambda: ops.ComposedPress([ada, ops.KnormPress()])),
        (ValueError, "alpha_safeguard must be from 0 to 1", lambda: ops.AdaKVPress(ops.KnormPress(), 2)),
        (ValueError, "compression_ratios must be", lambda: ops.PerLayerCompressionPress(ops.KnormPress(), [1])),
        (TypeError, "no score method", lambda: ops.ChunkPress(ops.KnormPress)),
    ]:
        with pytest.raises(error, match=message):
            make()
