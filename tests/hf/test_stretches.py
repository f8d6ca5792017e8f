"""The offloaded and the compressed cache in our loop: graphs, drafts, and every kind of model."""

import copy
import importlib
import os

import pytest
import torch

import models
from generation import KINDS, batch_of, engine, prompts, run, speculation, text
from models import CACHE

CACHES = ["OffloadedCache", "CompressedCache"]
FAMILIES = ["gemma2", "qwen3_5_text", "falcon_h1", "gemma4_text", "llama4_text", "deepseek_v3"]
LOGITS = {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def short_stretches(ops, monkeypatch):
    monkeypatch.setattr(engine(ops, "stores.decoding"), "STRETCH", 8)
    monkeypatch.setattr(engine(ops, "stores.decoding"), "LEAST_ROOM", 1)


def exact_cache(ops, kind, config, **options):
    """The offloaded one has its first few tokens on the device."""
    return getattr(ops.hf, kind)(config, 2**13 if kind == "OffloadedCache" else 400, **options)


def evicting_cache(ops, config, press="KeyDiffPress", **options):
    scorer = ops.SnapKVPress(window_size=3) if press == "SnapKVPress" else getattr(ops, press)()
    return ops.hf.CompressedCache(config, 10, scorer, **{"chunk_size": 5, "protect_first": 1} | options)


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_model_in_chunks_and_graphs_and_after_saving(ops, place, short_stretches, family, kind, tmp_path):
    model, inputs = models.tiny(family, place), prompts(place, (13, 1, 6))
    expected = model.generate(**inputs, max_new_tokens=16, **LOGITS)
    cache = exact_cache(ops, kind, model.config)
    first = run(ops, model, inputs, max_new_tokens=12, prefill_chunk_size=5, **{CACHE: cache})
    assert torch.equal(first.sequences, expected.sequences[:, :25]) and first.stats.replays >= 9
    assert cache.get_seq_length() == 24

    cache.save(tmp_path / "cache")
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
    options = {"max_new_tokens": 4, "output_logits": True, CACHE: ops.hf.load_cache(tmp_path / "cache", model.config)}
    second = run(ops, model, {"input_ids": first.sequences, "attention_mask": mask}, **options)
    torch.testing.assert_close(second.logits, expected.logits[12:], atol=1e-3, rtol=0)
    assert second.stats.steps == 3


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "llama4_text"])
def test_drafts_with_rows_that_end_early(ops, place, short_stretches, family, kind):
    model, inputs = models.tiny(family, place), prompts(place, (9, 3))
    plain = model.generate(**inputs, max_new_tokens=20)
    options = {"max_new_tokens": 20, "eos_token_id": int(plain[0, 15]), "pad_token_id": 0}
    expected = model.generate(**inputs, **options)
    texts = []
    for drafts in {}, {"assistant_model": model, "num_assistant_tokens": 3}, speculation("assistant", family, place):
        cache = exact_cache(ops, kind, model.config)
        out = run(ops, model, inputs, **options, **drafts, **{CACHE: cache})
        assert torch.equal(out.sequences, expected) and bool(out.stats.accepted) == bool(drafts)
        assert cache.get_seq_length() == expected.shape[1] - 1
        texts.append(cache._store.export())
    last_keys = [own[max(name for name in own if name.endswith(".k"))] for own in texts]
    torch.testing.assert_close(last_keys[1:], last_keys[:1] * 2, atol=1e-3, rtol=0)


@pytest.mark.parametrize("how", KINDS)
@pytest.mark.parametrize("press, adaptive", [("KeyDiffPress", False), ("SnapKVPress", True)])
def test_evictions_between_replays_are_those_of_transformers_loop(ops, place, press, adaptive, how):
    model, inputs = models.tiny("llama", place), batch_of([text(17), text(9, 1)], place)
    model.set_attn_implementation(ops.hf.register())
    ours, theirs = (evicting_cache(ops, model.config, press, adaptive=adaptive) for _ in range(2))
    out = run(ops, model, inputs, max_new_tokens=24, **speculation(how, device=place), **{CACHE: ours})
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=24, **{CACHE: theirs}))
    assert torch.equal(ours.kept_positions(1), theirs.kept_positions(1)) and out.stats.replays >= out.stats.steps - 2


def test_one_graph_serves_all_stretches_of_a_compressed_cache(ops, place, monkeypatch):
    graphs, captures = engine(ops, "graphs"), []
    capture = graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    model = models.tiny("llama", place)
    run(ops, model, batch_of([text(17)], place), max_new_tokens=30, **{CACHE: evicting_cache(ops, model.config)})
    assert len(captures) == 1


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("kv_format", [None, "int4"])
def test_padding_with_gaps(ops, place, kind, kv_format):
    """Hidden tokens are changed, so the result may change only by what they add to the ranges of a page."""
    model, ids = models.tiny("gemma2", place), torch.tensor([text(140), text(140, 1)], device=place)
    mask = (torch.arange(140, device=place) % torch.tensor([[7], [2]], device=place) != 0).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    cache = exact_cache(ops, kind, model.config, kv_format=kv_format)
    out = run(ops, model, inputs, max_new_tokens=4, prefill_chunk_size=130, output_logits=True, **{CACHE: cache})
    mask = torch.nn.functional.pad(mask, (0, 3), value=1)
    step = {"input_ids": out.sequences[:, :-1], "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
    expected, unmasked = (model(**step, attention_mask=each).logits[:, -4:] for each in (mask, torch.ones_like(mask)))
    error = (torch.stack(out.logits, 1) - expected).norm()
    assert error < (0.2 if kv_format else 1e-3) * (unmasked - expected).norm()


@pytest.mark.parametrize("kind, kv_format", [(CACHES[0], "fp8"), (CACHES[0], "int4"), (CACHES[1], "int4")])
def test_the_kernels_read_what_pytorch_does(ops, device, kind, kv_format, monkeypatch):
    if device.type == "cpu" and os.environ["TRITON_INTERPRET"] == "0":
        pytest.skip("this is the reference")

    def logits(device):
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "num_local_experts": 2}
        model = models.tiny("gpt_oss", device, layer_types=["full_attention"], **sizes)
        cache = ops.hf.OffloadedCache(model.config, 2**15, kv_format=kv_format)
        if kind == "CompressedCache":
            cache = ops.hf.CompressedCache(
                model.config, 140, ops.StreamingLLMPress(), chunk_size=130, kv_format=kv_format
            )
        options = {"max_new_tokens": 2, "prefill_chunk_size": 136, "output_logits": True, "fuse": False, CACHE: cache}
        return run(ops, model, batch_of([text(274), text(200, 1)], device), **options).logits

    ours = logits(device)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    expected = torch.cat(logits("cpu"))
    assert (torch.cat(ours).cpu() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("kv_format", [None, "fp8", "int4"])
def test_a_device_that_cannot_read_the_hosts_memory(ops, kv_format, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = models.tiny("llama", device), batch_of([text(700), text(400, 1)], device)

    def logits():
        cache = ops.hf.OffloadedCache(model.config, 2**17, workspace=1_200_000, kv_format=kv_format)
        return run(
            ops, model, inputs, max_new_tokens=3, prefill_chunk_size=345, output_logits=True, **{CACHE: cache}
        ).logits

    expected = torch.cat(logits())
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._offload.pinned"), "can_map", lambda device: False)
    assert (torch.cat(logits()) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("kv_format", [None, "int4"])
def test_only_latents_are_kept(ops, kind, kv_format):
    model = models.tiny("deepseek_v3", "cpu")
    cache = exact_cache(ops, kind, model.config, kv_format=kv_format)
    run(ops, model, batch_of([text(30)]), max_new_tokens=3, **{CACHE: cache})
    stored = cache._store.export()
    assert stored["1.k"].nbytes == 32 * (16 + 8) * (1 if kv_format else 4) and stored["1.v"].nbytes == 0


@pytest.mark.parametrize("press", ["KeyDiffPress", "SnapKVPress"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "qwen3_5_text"])
def test_evicting_from_other_kinds_of_model_equals_each_row_alone(ops, family, press):
    model, rows = models.tiny(family, "cpu"), [text(14), text(6, 1)]
    options = {"max_new_tokens": 14, "output_logits": True}
    cache = evicting_cache(ops, model.config, press)
    together = torch.stack(run(ops, model, batch_of(rows), **options, **{CACHE: cache}).logits, 1)
    for row, logits in zip(rows, together, strict=True):
        alone = run(ops, model, batch_of([row]), **options, **{CACHE: evicting_cache(ops, model.config, press)})
        torch.testing.assert_close(logits, torch.cat(alone.logits), atol=1e-3, rtol=0)
    assert not torch.allclose(logits, torch.cat(run(ops, model, batch_of([row]), **options).logits), atol=1e-2)


@pytest.mark.parametrize("adaptive", [False, True])
def test_many_evictions_in_4_bits_keep_the_right_tokens_and_add_little_error(ops, adaptive):
    model = models.tiny("llama", "cpu", num_hidden_layers=1)
    model.set_attn_implementation(ops.hf.register())
    ids = torch.tensor([text(1500)])
    press = ops.RandomPress(seed=0)
    options = {"chunk_size": 50, "adaptive": adaptive, "protect_first": 128}
    plain, small = (
        ops.hf.CompressedCache(model.config, 300, press, **options, kv_format=own) for own in (None, "int4")
    )
    errors = []
    for part in ids.split([340, 1160], 1):
        stored = []
        for cache in plain, small:
            model(part, **{CACHE: cache})
            stored.append(torch.cat(cache._store.layers[0].pages.read(0, 140), 3))
        assert torch.equal(small.kept_positions(0), plain.kept_positions(0))
        errors.append((stored[1] - stored[0]).norm() / stored[0].norm())
    assert errors[0] < 0.15 and errors[1] < 1.2 * errors[0]


@pytest.mark.parametrize("kind", CACHES)
def test_a_failed_pass_in_4_bits_is_undone_and_rows_can_be_chosen(ops, kind):
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation(ops.hf.register())
    ids = torch.tensor([text(600), text(600, 1)])
    cache = ops.hf.OffloadedCache(model.config, 2**16, kv_format="int4")
    if kind == "CompressedCache":
        cache = ops.hf.CompressedCache(model.config, 150, adaptive=True, kv_format="int4")
    model(ids[:, :300], **{CACHE: cache})
    expected = model(ids[:, 590:], **{CACHE: copy.deepcopy(cache)}).logits
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[:, 300:], **{CACHE: cache})
    cache.batch_select_indices(torch.tensor([1, 1, 0]))
    torch.testing.assert_close(
        model(ids[[1, 1, 0], 590:], **{CACHE: cache}).logits, expected[[1, 1, 0]], atol=1e-4, rtol=0
    )


def test_cropping_4_bit_pages(ops):
    """Up to a page comes back exactly. Further back, the rest of a sealed page is unsealed."""
    model = models.tiny("llama", "cpu", num_hidden_layers=1)
    model.set_attn_implementation(ops.hf.register())
    ids = torch.tensor([text(400)])
    cache = ops.hf.OffloadedCache(model.config, kv_format="int4")
    model(ids, **{CACHE: cache})
    for kept, least, most in (300, 0, 1e-5), (200, 1e-3, 0.2):
        cache.crop(kept - cache.get_seq_length())
        fresh = ops.hf.OffloadedCache(model.config, kv_format="int4")
        model(ids[:, :kept], **{CACHE: fresh})
        ours, expected = (model(ids[:, -1:], **{CACHE: each}).logits for each in (cache, fresh))
        assert least <= (ours - expected).norm() / expected.norm() < most


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text"])
def test_transformers_own_loop_names_ours(ops, family, kind):
    model = models.tiny(family, "cpu")
    model.set_attn_implementation(ops.hf.register())
    with pytest.raises(NotImplementedError, match="custom_generate=ops.hf.generate"):
        model.generate(**prompts(), max_new_tokens=2, **{CACHE: exact_cache(ops, kind, model.config)})


def test_a_hybrid_that_meets_another_text_starts_again(ops):
    model = models.tiny("qwen3_5_text", "cpu")
    cache = ops.hf.OffloadedCache(model.config)
    for row in text(12), text(12)[:9] + text(5, 1):
        out = run(ops, model, batch_of([row]), max_new_tokens=3, **{CACHE: cache})
        assert torch.equal(out.sequences, model.generate(**batch_of([row]), max_new_tokens=3))
    with pytest.raises(NotImplementedError, match="recurrent layers cannot give tokens back"):
        cache.crop(-1)
