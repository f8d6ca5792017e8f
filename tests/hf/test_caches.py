"""What holds for both of our transformers caches."""

import pytest
import torch

import models
from models import CACHE

BEST = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.randint(1, models.VOCABULARY, (2, 60), generator=torch.Generator().manual_seed(0)).to(BEST)


@pytest.fixture(params=["offloaded", "compressed"])
def make(ops, request):
    """A model and a cache for it that holds only some of the tokens on the device."""

    def make(family="llama", **changes):
        model = models.tiny(family, BEST, **changes)
        model.set_attn_implementation(ops.hf.register())
        if request.param == "offloaded":
            return model, ops.hf.OffloadedCache(model.config, 3 * 2**15)
        return model, ops.hf.CompressedCache(model.config, 24, ops.StreamingLLMPress(), chunk_size=10)

    return make


def logits(model, cache, ids=IDS):
    return model(ids, **{CACHE: cache}).logits


def test_reset_empties_sliding_layers_too(make):
    model, cache = make("gemma2")
    expected = logits(model, cache)
    cache.reset()
    assert torch.equal(logits(model, cache), expected)


def test_in_and_out_of_inference_mode_with_weights_that_require_gradients(make):
    expected, (model, cache) = logits(*make()), make()
    with torch.inference_mode():
        logits(model.requires_grad_(), cache, IDS[:, :20])
    later = torch.cat([logits(model, cache, part) for part in IDS[:, 20:].split([1, 39], 1)], 1)
    torch.testing.assert_close(later, expected[:, 20:], rtol=1e-3, atol=1e-3)
    with pytest.raises(NotImplementedError, match="forward only"):
        later.sum().backward()


def test_under_autocast(make):
    expected, (model, cache) = logits(*make()), make()
    with torch.autocast(BEST, torch.float16):
        result = torch.cat([logits(model, cache, part) for part in IDS.split([59, 1], 1)], 1)
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=0.05)


def test_a_refused_call_stores_nothing(make):
    model, cache = make()
    with pytest.raises((ValueError, NotImplementedError), match="mask"):
        model(IDS, attention_mask=torch.zeros(2, 1, 60, 7, device=BEST), **{CACHE: cache})
    assert torch.equal(logits(model, cache), logits(*make()))


def test_a_window_that_is_never_filled_is_full_attention(make):
    model, cache = make("mistral", sliding_window=4096, max_position_embeddings=4096)
    torch.testing.assert_close(logits(model, cache), logits(*make()), rtol=1e-3, atol=1e-3)
    assert cache.device_bytes > 0
    with pytest.warns(UserWarning, match="saves nothing"):
        make("mistral")
