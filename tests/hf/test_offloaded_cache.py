"""`hf.OffloadedCache` gives the logits of transformers' own cache."""

import copy
import importlib

import pytest
import torch

import models
from models import CACHE, transformers

BEST = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.randint(1, models.VOCABULARY, (3, 150), generator=torch.Generator().manual_seed(0)).to(BEST)
TOKEN_BYTES = 3 * 2 * 2 * 32 * 4  # of the three rows' keys and values in one layer
SOME = 3 * 50 * TOKEN_BYTES  # 50 tokens for each of two layers, and the spare share


@pytest.fixture(autouse=True)
def small_pages(ops, monkeypatch):
    pages = importlib.import_module(f"{ops.__name__}._offload.pages")
    monkeypatch.setattr(pages, "LEAST_GROWTH_BYTES", 1)
    monkeypatch.setattr(pages, "RESERVED_TIMES", 4)


def ours(ops, family="llama"):
    model = models.tiny(family, BEST)
    model.set_attn_implementation(ops.hf.register())
    return model


def compare(ops, family, budget, ids=IDS, **options):
    options |= {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, model = models.tiny(family, BEST).generate(ids, **options), ours(ops, family)
    cache = ops.hf.OffloadedCache(model.config, budget, workspace=900_000)
    result = model.generate(ids, **options, **{CACHE: cache})
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, rtol=5e-4, atol=5e-4)
    return cache


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("budget", [0, SOME, 2**30])
def test_generate_with_chunked_prefill_and_left_padding(ops, family, budget):
    mask = (torch.arange(150) >= torch.tensor([[0], [61], [149]])).to(BEST).long()
    cache = compare(ops, family, budget, attention_mask=mask, prefill_chunk_size=64)
    assert cache.device_bytes <= budget and (cache.host_bytes == 0) == (budget == 2**30)


def test_padding_with_gaps(ops):
    compare(ops, "llama", SOME, attention_mask=(IDS % 5 != 0).long().index_fill(1, torch.tensor(149, device=BEST), 1))


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_decoding_that_reorders_or_crops(ops, options):
    ids = IDS[:1, :20].repeat(1, 4)
    compare(ops, "llama", SOME // 3, ids, attention_mask=torch.ones_like(ids), **options)


def first_host_keys(cache):
    return cache._store.layers[0].contents.tensors.host.pieces(1)[0][0]


def test_what_is_stored_stays_where_it_is_and_is_read_once_a_pass(ops, monkeypatch):
    model, events = ours(ops), []
    cache = ops.hf.OffloadedCache(model.config, SOME)
    model(IDS[:, :100], **{CACHE: cache})
    address = first_host_keys(cache).data_ptr()
    stager = importlib.import_module(f"{ops.__name__}._offload.staging").Stager
    fill = stager._fill
    monkeypatch.setattr(stager, "_fill", lambda *a: (events.append(sum(k.shape[1] for k, _ in a[1])), fill(*a))[1])
    model.model.layers[1].register_forward_pre_hook(lambda *_: events.append("layer 1"))
    model(IDS[:, 100:], **{CACHE: cache})
    # Layer 1's 50 host tokens set off before it starts, and layer 0's, now 100, for the next pass.
    assert events == [50, "layer 1", 100] and first_host_keys(cache).data_ptr() == address
    assert cache.device_bytes == 2 * 50 * TOKEN_BYTES
    assert 100 * TOKEN_BYTES <= cache.host_bytes / 2 < 120 * TOKEN_BYTES


def test_buffers_follow_the_text_and_decoding_needs_none(ops):
    model, ids = ours(ops), IDS.repeat(1, 4)
    cache, logits, sizes = ops.hf.OffloadedCache(model.config), [], []
    for chunk in ids.split([60, 1, 1, 537, 1], 1):
        logits.append(model(chunk, **{CACHE: cache}).logits)
        sizes.append(cache.link.stager and cache.link.stager.chunk_bytes // TOKEN_BYTES)
    assert sizes == [64, None, None, 1024, None]
    torch.testing.assert_close(torch.cat(logits, 1), model(ids).logits, rtol=5e-4, atol=5e-4)


def test_copy_crop_and_reset(ops):
    model = ours(ops)
    expected, cache = model(IDS).logits, ops.hf.OffloadedCache(model.config, SOME)

    def check(cache, first):
        logits = model(IDS[:, first:], **{CACHE: cache}).logits
        torch.testing.assert_close(logits, expected[:, first:], rtol=5e-4, atol=5e-4)

    model(IDS[:, :120], **{CACHE: cache})
    twin = copy.deepcopy(cache)
    assert first_host_keys(twin).is_pinned() == (BEST == "cuda")
    check(twin, 120)
    for kept in 120, 30:
        model(IDS.flip(1)[:, :30], **{CACHE: cache})
        cache.crop(kept - cache.get_seq_length())
        check(cache, kept)
    cache.reset()
    assert cache.host_bytes == cache.device_bytes == 0
    check(cache, 0)


def test_misuse_is_named(ops):
    eager, model = models.tiny("llama", BEST), ours(ops)
    with pytest.raises(ValueError, match=r"needs attn_implementation=ops.hf.register\(\), got 'eager'"):
        eager(IDS, **{CACHE: ops.hf.OffloadedCache(eager.config)})
    with pytest.raises(ValueError, match=r"workspace must be at least \d+ bytes"):
        model(IDS, **{CACHE: ops.hf.OffloadedCache(model.config, workspace=1000)})
    with pytest.raises(TypeError, match=r"model.config\), got LlamaForCausalLM"):
        ops.hf.OffloadedCache(model)
    with pytest.raises(NotImplementedError, match="decoder-only"):
        ops.hf.OffloadedCache(transformers.T5Config())
    cache = ops.hf.OffloadedCache(model.config)
    model(IDS, **{CACHE: cache})
    with pytest.raises(ValueError, match="the rows and heads that the cache holds"):
        model(IDS[:2], **{CACHE: cache})
    assert cache.get_seq_length() == 150
    keys, _ = cache.update(*torch.zeros(2, 3, 2, 1, 32, device=BEST), 0)
    with pytest.raises(NotImplementedError, match=r"outside attention \(transpose\)"):
        keys.transpose(1, 2)
