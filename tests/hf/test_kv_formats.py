"""`kv_format` on the three caches, against a model whose attention rounds its keys and values in a plain simulation."""

import copy
import importlib

import pytest
import torch

import models
import reference
from generation import batch_of, run, speculation, text
from models import CACHE, transformers

BEST = "cuda" if torch.cuda.is_available() else "cpu"
PAGE = 128
KINDS = ["PagedCache", "OffloadedCache", "CompressedCache"]
FORMATS = ["fp8", "int4"]
LONG_WINDOW = {"sliding_window": 300}


def make_cache(ops, kind, config, kv_format):
    if kind == "CompressedCache":
        return ops.hf.CompressedCache(config, 1000, kv_format=kv_format)
    budget = {"budget": 2**16} if kind == "OffloadedCache" else {}
    return getattr(ops.hf, kind)(config, **budget, kv_format=kv_format)


def simulated(ops, model, tokens, prompt_length, kind, kv_format, chunk):
    """The logits from the prompt's last token on. A prompt's chunk sees itself exactly, and a new token its page."""
    int4 = importlib.import_module(f"{ops.__name__}._kv.formats.int4")
    position = torch.arange(len(tokens))
    step_start = torch.where(position < prompt_length, position // chunk * chunk, position)
    is_exact = position >= (step_start // PAGE * PAGE)[:, None]
    in_own_chunk = (position >= step_start[:, None]) & (position < prompt_length)[:, None]

    def attend(module, q, k, v, mask, scaling, sliding_window=None, softcap=None, s_aux=None, **_):
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        visible = reference.band(len(q), len(q), sliding_window and sliding_window - 1, 0)
        is_plain = sliding_window and (kind != "PagedCache" or (kv_format == "int4" and sliding_window <= 256))
        if kv_format == "fp8" and not is_plain:
            k, v = (torch.cat([x, x.to(torch.float8_e4m3fn).float()]) for x in (k, v))
            sees_exactly = in_own_chunk & bool(sliding_window or kind == "OffloadedCache")
            visible = torch.cat([visible & sees_exactly, visible & ~sees_exactly], 1)
        elif kv_format == "int4" and not is_plain:
            full = len(k) // PAGE * PAGE
            pages = [x[:full].unflatten(0, (-1, PAGE)) for x in (k, v)]
            sealed = int4.decode(int4.encode(*pages, stable=kind == "CompressedCache"), k.shape[2], v.shape[2])
            k, v = (torch.cat([exact, own.flatten(0, 1)]) for exact, own in zip((k, v), sealed, strict=True))
            visible = torch.cat([visible & is_exact, (visible & ~is_exact)[:, :full]], 1)
        out, _ = reference.attend(q, k, v, scale=scaling, visible=visible, softcap=softcap, sinks=s_aux)
        return out[None].float(), None

    transformers.AttentionInterface.register("simulated", attend)
    twin = copy.deepcopy(model)
    twin.config._attn_implementation = "simulated"
    return twin(torch.tensor([tokens], device=model.device), use_cache=False).logits[0, prompt_length - 1 :]


def assert_simulated(ops, model, out, row, kind, kv_format, chunk, index=0):
    """Rounding is not continuous, so the bound is a share of what the format itself changes."""
    logits = torch.stack(out.logits)[:, index]
    tokens = row + out.sequences[index, -len(logits) : -1].tolist()
    expected, exact = (simulated(ops, model, tokens, len(row), kind, each, chunk) for each in (kv_format, None))
    assert (logits - expected).norm() < 0.15 * (expected - exact).norm()


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family, changes", [("llama", {}), ("gemma2", LONG_WINDOW), ("gpt_oss", {})])
def test_logits_are_those_of_the_stored_numbers(ops, place, family, changes, kind, kv_format):
    model, row = models.tiny(family, place, **changes), text(378)
    cache = make_cache(ops, kind, model.config, kv_format)
    options = {"max_new_tokens": 10, "output_logits": True, "prefill_chunk_size": 200, CACHE: cache}
    out = run(ops, model, batch_of([row], place), **options)
    assert_simulated(ops, model, out, row, kind, kv_format, 200)
    assert cache.kv_format == kv_format and out.stats.replays >= 7


def test_layers_that_share_keys_and_rows_of_unequal_length(ops, place):
    model, rows = models.tiny("gemma4_text", place), [text(254), text(125, seed=1), text(300, seed=2)]
    cache = ops.hf.PagedCache(model.config, kv_format="int4")
    out = run(ops, model, batch_of(rows, place), max_new_tokens=8, output_logits=True, **{CACHE: cache})
    for index, row in enumerate(rows):
        assert_simulated(ops, model, out, row, "PagedCache", "int4", 1000, index)


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_over_the_end_of_a_page_change_no_token(ops, place, kind, kv_format):
    model = models.tiny("llama", place)
    inputs = batch_of([[1 + token % 5 for token in text(length)] for length in (250, 247)], place)
    plain, drafted = (
        run(ops, model, inputs, max_new_tokens=20, **options, **{CACHE: make_cache(ops, kind, model.config, kv_format)})
        for options in ({}, speculation("assistant", device=place))
    )
    assert torch.equal(drafted.sequences, plain.sequences) and 0 < drafted.stats.accepted < drafted.stats.drafted


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_or_copied_cache_goes_on_like_the_original(ops, kind, kv_format, tmp_path, passes):
    model, rows = models.tiny("gemma2", BEST), [text(300), text(280, seed=1)]
    model.model.layers[1].self_attn.v_proj.weight *= 1000  # so that fp8 needs a scale
    cache = make_cache(ops, kind, model.config, kv_format)
    run(ops, model, batch_of(rows, BEST), max_new_tokens=1, **{CACHE: cache})
    cache.save(tmp_path / "cache")
    caches = ops.hf.load_cache(tmp_path / "cache", model.config), copy.deepcopy(cache), cache
    inputs = batch_of([row + text(100, seed=2) for row in rows], BEST)
    logits = []
    for each in caches:
        passes.clear()
        logits.append(run(ops, model, inputs, max_new_tokens=3, output_logits=True, **{CACHE: each}).logits)
        assert each.kv_format == kv_format and max(passes[0]) < 100 + PAGE
    torch.testing.assert_close(logits[:2], [logits[2]] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("factor", [2.0**-13, 2.0**13])
@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_values_of_any_size_need_no_calibration(ops, place, kind, kv_format, factor):
    model, inputs = models.tiny("llama", place), batch_of([text(200)], place)

    def second_logits(kv_format):
        cache = make_cache(ops, kind, model.config, kv_format)
        return run(ops, model, inputs, max_new_tokens=4, output_logits=True, **{CACHE: cache}).logits[1]

    usual = second_logits(kv_format)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight *= factor
        layer.self_attn.o_proj.weight /= factor
    assert (second_logits(kv_format) - usual).norm() < 0.1 * usual.norm()


def test_samples_of_one_prompt_share_its_sealed_pages_and_copy_its_open_one(ops, passes):
    model, row = models.tiny("llama", BEST), text(1000)
    cache = ops.hf.PagedCache(model.config, kv_format="int4")
    options = {"do_sample": True, "max_new_tokens": 4, "num_return_sequences": 3, "output_logits": True}
    out = run(ops, model, batch_of([row], BEST), **options, **{CACHE: cache})
    assert passes[:2] == [[1000], [1, 1]]
    sealed, open_pages = (len(pool.references) + len(pool.cached) for pool in cache._store.pages.pools)
    assert sealed <= 7 + 3 and open_pages == 0 and len(out.sequences.unique(dim=0)) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_takes_less_memory(ops, kind):
    model = models.tiny("llama", BEST, head_dim=128, num_hidden_layers=1, num_attention_heads=2).bfloat16()
    sizes = {}
    for kv_format in None, *FORMATS:
        cache = make_cache(ops, kind, model.config, kv_format)
        if kind == "CompressedCache":
            cache = ops.hf.CompressedCache(model.config, 3200, kv_format=kv_format)
        run(ops, model, batch_of([text(4000)], BEST), max_new_tokens=1, **{CACHE: cache})
        sizes[kv_format] = cache.device_bytes + getattr(cache, "host_bytes", 0)
    assert sizes["fp8"] < 0.52 * sizes[None] and sizes["int4"] < 0.35 * sizes[None]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kv_format", ["int8", "FP8", torch.float8_e4m3fn, False])
def test_an_unknown_format_is_named(ops, kind, kv_format):
    with pytest.raises(ValueError, match=r"kv_format must be one of \(None, 'fp8', 'int4'\)"):
        make_cache(ops, kind, models.tiny("llama", "cpu").config, kv_format)
