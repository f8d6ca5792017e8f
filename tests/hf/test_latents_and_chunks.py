"""Latent attention (MLA) and chunked attention in our loop, beside transformers' own."""

import importlib
from unittest import mock

import pytest
import torch

import models
from generation import KINDS, alone, batch_of, engine, prompts, run, speculation, text

LOGITS = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
REAL_LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "num_hidden_layers": 1}


def assert_same_logits(ops, model, inputs, **options):
    out = model.generate(**inputs, **LOGITS, custom_generate=ops.hf.generate, **options)
    torch.testing.assert_close(out.logits, model.generate(**inputs, **LOGITS).logits, atol=1e-3, rtol=0)
    return out


@pytest.fixture
def calls(ops):
    """The records of the calls to attention."""
    core = importlib.import_module(f"{ops.__name__}._attention")
    with mock.patch.object(core, "attend", wraps=core.attend) as attend:
        yield lambda: [call.args[0] for call in attend.call_args_list]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text"])
def test_graphs_chunks_and_drafts(ops, place, small_pages, family, kind):
    model, inputs = models.tiny(family, place), prompts(place, (13, 3, 6, 9, 2))
    out = run(ops, model, inputs, max_new_tokens=12, prefill_chunk_size=7, **speculation(kind, family, place))
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=12))
    assert out.stats.replays >= 2


def test_only_latents_are_kept(ops, small_pages):
    model = models.tiny("deepseek_v3", "cpu")
    out = assert_same_logits(ops, model, batch_of([text(10)]))
    layers, tokens, floats = 2, 16, 16 + 8
    assert out.stats.kv_bytes == layers * tokens * floats * 4


@pytest.mark.parametrize("worth_expanding", [1, 100])
def test_later_chunks_expand_the_latents_or_absorb_the_maps(ops, small_pages, calls, monkeypatch, worth_expanding):
    monkeypatch.setattr(engine(ops, "stores.latent"), "WORTH_EXPANDING", worth_expanding)
    assert_same_logits(ops, models.tiny("deepseek_v3", "cpu"), prompts(lengths=(13, 3, 6)), prefill_chunk_size=5)
    kv_heads = {call.kv.heads for call in calls()[2:] if call.queries.is_packed}
    assert kv_heads == {4} if worth_expanding == 1 else 1 in kv_heads


def test_rows_that_share_a_prefix_of_latents(ops, small_pages):
    model, rows = models.tiny("deepseek_v3", "cpu"), [text(13) + text(3, seed) for seed in (1, 2, 3)]
    assert_same_logits(ops, model, batch_of(rows))


def test_a_decode_step_suits_the_latent_kernel(ops, calls):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = models.tiny("deepseek_v3", device, **REAL_LATENTS).bfloat16(), prompts(device)
    ours = run(ops, model, inputs, max_new_tokens=2, output_logits=True, disable_compile=True)
    call = calls()[-1]
    assert (call.queries.dim, call.kv.heads, call.kv.v_dim, call.kv.values_in_keys) == (576, 1, 512, True)
    routing = importlib.import_module(f"{ops.__name__}._attention.routing")
    assert call.features <= routing.LATENT.features
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert routing.choose(call, routing.driver.card(model.device)) is routing.LATENT

    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    step = {"input_ids": ours.sequences[:, :-1], "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}
    theirs = model(**step).logits[:, -1].float()
    exact = model.float()(**step).logits[:, -1]
    assert (ours.logits[1] - exact).norm() <= 2 * (theirs - exact).norm()


def test_a_watched_projection_keeps_keys_and_values(ops, calls):
    model = models.tiny("deepseek_v3", "cpu")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, out: out.tanh())
    assert_same_logits(ops, model, prompts())
    assert [call.kv.heads for call in calls()[-2:]] == [4, 1]


def test_llama_4_scales_queries_by_their_column_in_the_batch(ops, small_pages):
    """Padding counts there, so pages from a padded row do not serve the same tokens alone."""
    model = models.tiny("llama4_text", "cpu", floor_scale=4, attn_scale=1.0)
    cache = {models.CACHE: ops.hf.PagedCache(model.config)}
    rows = [text(14), text(9, 1)]
    assert_same_logits(ops, model, batch_of(rows), prefill_chunk_size=5, **cache)
    assert_same_logits(ops, model, batch_of(rows[1:]), **cache)
    completions = ops.hf.generate_many(model, rows, max_new_tokens=5, progress=False)
    assert [each.tokens for each in completions] == [alone(model, row, 5) for row in rows]


@pytest.mark.parametrize("kv_format", ["fp8", "int4"])
def test_latents_in_fp8(ops, kv_format, tmp_path):
    model, inputs = models.tiny("deepseek_v3", "cpu"), batch_of([text(20)])
    cache = ops.hf.PagedCache(model.config, kv_format=kv_format)
    run(ops, model, batch_of([text(20)[:9]]), max_new_tokens=1, **{models.CACHE: cache})
    cache.save(tmp_path / "cache")
    loaded = ops.hf.load_cache(tmp_path / "cache", model.config)
    assert loaded.device_bytes == 2 * 128 * (16 + 8)
    ours = run(ops, model, inputs, max_new_tokens=4, output_logits=True, **{models.CACHE: loaded})

    exact = model(ours.sequences[:, :-1]).logits[0, -4:]
    attention = type(model.model.layers[0].self_attn)
    expand = attention.expand_kv
    with mock.patch.object(attention, "expand_kv", lambda self, *parts: expand(self, *map(in_fp8, parts))):
        rounded = model(ours.sequences[:, :-1]).logits[0, -4:]
    assert (torch.cat(ours.logits) - rounded).norm() < 0.15 * (rounded - exact).norm()


def in_fp8(tensor):
    return tensor.to(torch.float8_e4m3fn).float()


def test_a_cache_that_was_saved_with_whole_keys_goes_on_with_them(ops, passes, tmp_path):
    model = models.tiny("deepseek_v3", "cpu")
    cache = ops.hf.PagedCache(model.config)
    probe = importlib.import_module(f"{ops.__name__}._models.probe").ProbePass
    with mock.patch.object(probe, "with_latents", lambda self, layers: layers):
        run(ops, model, batch_of([text(20)]), max_new_tokens=1, **{models.CACHE: cache})
    cache.save(tmp_path / "cache")
    ops.hf.release(model)
    passes.clear()
    loaded = ops.hf.load_cache(tmp_path / "cache", model.config)
    assert_same_logits(ops, model, batch_of([text(20) + text(3, 1)]), **{models.CACHE: loaded})
    assert passes[0] == [3]


def test_chunks_in_a_4_bit_cache(ops):
    """A chunk this short is not sealed, and the full layer's tokens are all in its open page."""
    model = models.tiny("llama4_text", "cpu")
    cache = ops.hf.PagedCache(model.config, kv_format="int4")
    assert_same_logits(ops, model, prompts(lengths=(13, 3, 6)), prefill_chunk_size=7, **{models.CACHE: cache})


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text"])
def test_on_the_kernels_over_poisoned_pages(ops, device, small_pages, poisoned_pages, family):
    model = models.tiny(family, device)
    assert_same_logits(ops, model, prompts(device, (11, 3)), prefill_chunk_size=8, fuse=False)
