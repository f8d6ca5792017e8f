"""Under `hf.register()`, whatever would change eager attention's result is honoured, or refused by name."""

import sys

import pytest
import torch

import models
from batches import running_sum
from models import transformers

IDS = torch.randint(1, models.VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(0))


def assert_same_under_register(ops, model, run):
    expected = run(model)
    model.set_attn_implementation(ops.hf.register())
    torch.testing.assert_close(run(model), expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("family", ["nllb-moe", "pegasus_x"])
def test_causality_comes_from_the_mask_and_not_from_a_modules_flag(ops, family):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "num_experts": 2, "block_size": 4}
    config = transformers.AutoConfig.for_model(family, vocab_size=models.VOCABULARY, init_std=0.2, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    ids = IDS[:, :10].clamp_min(2)
    assert_same_under_register(ops, model, lambda model: model(ids, decoder_input_ids=ids).last_hidden_state)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_model_that_slices_its_mask(ops, cache):
    mask = (torch.arange(14) >= torch.tensor([[0], [5]])).long()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}

    def run(model):
        return model.generate(IDS, attention_mask=mask, cache_implementation=cache, **options).logits

    assert_same_under_register(ops, models.tiny("gemma4_text", "cpu"), run)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_mask_that_a_hook_edits(ops, in_place):
    def hide_second_key(module, args, kwargs):
        mask = kwargs["attention_mask"] if in_place else kwargs["attention_mask"].clone()
        mask[..., 2:, 1] = torch.finfo(mask.dtype).min
        return args, kwargs | {"attention_mask": mask}

    model = models.tiny("llama", "cpu")
    plain = model(IDS).logits
    model.model.layers[0].register_forward_pre_hook(hide_second_key, with_kwargs=True)
    assert not torch.allclose(model(IDS).logits, plain, atol=0.01)
    assert_same_under_register(ops, model, lambda model: model(IDS).logits)


@pytest.mark.parametrize(
    "rows, boundaries",
    [
        (["11111111111000"], [5, 6]),
        (["11111111111000"], [5, 6, 3]),
        (["00011111111111"], [8, 6]),
        (["11011111111000"], [5, 6, 3]),
        (["11111111111000", "00111111111111"], [5, 9, 6, 8]),
    ],
    ids=["padding outside", "padding inside", "left", "a gap", "two rows"],
)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sequence_boundaries_hold_beside_padding(ops, family, rows, boundaries):
    model = models.tiny(family, "cpu")
    real = torch.tensor([[digit == "1" for digit in row] for row in rows])
    ids = IDS[: len(rows)]
    positions = torch.arange(14).expand_as(ids)
    expected = []
    for text in torch.arange(sum(boundaries)).split(boundaries):
        own_ids, own_real, own_positions = (x.flatten()[text][None] for x in (ids, real, positions))
        expected.append(model(own_ids, own_real.long(), own_positions).logits[own_real])
    model.set_attn_implementation(ops.hf.register())
    sums = running_sum(boundaries, "cpu")
    logits = model(ids, real.long(), positions, cu_seq_lens_q=sums, cu_seq_lens_k=sums).logits[real]
    torch.testing.assert_close(logits, torch.cat(expected), rtol=2e-4, atol=2e-4)


def test_sequence_boundaries_beside_a_static_cache_are_refused(ops):
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation(ops.hf.register())
    sums = running_sum([5, 9], "cpu")
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q"):
        model(IDS[:1], None, None, transformers.StaticCache(model.config, 32), cu_seq_lens_q=sums, cu_seq_lens_k=sums)


def test_attention_weights_that_the_config_asks_for_are_refused(ops):
    model = models.tiny("llama", "cpu", output_attentions=True)
    model.set_attn_implementation(ops.hf.register())
    with pytest.raises(NotImplementedError, match='output_attentions needs attn_implementation="eager"'):
        model(IDS)
    assert model(IDS, output_attentions=False).attentions is None


def test_an_unknown_tensor_is_refused_and_a_harmless_one_is_not(ops):
    model = models.tiny("llama", "cpu")
    assert_same_under_register(ops, model, lambda model: model(IDS, token_type_ids=IDS * 0).logits)
    with pytest.raises(NotImplementedError, match=r"cannot serve llama.*\(key_weights\).*sdpa"):
        model(IDS, key_weights=torch.ones(14))


def test_an_eager_function_that_does_more_than_a_softmax_is_refused(ops, monkeypatch):
    """As a model with its own code may have. Nothing in its call says so."""
    source = sys.modules[transformers.LlamaModel.__module__]
    eager = source.eager_attention_forward
    monkeypatch.setattr(
        source, "eager_attention_forward", lambda module, q, *a, **k: eager(module, q.clamp(-1, 1), *a, **k)
    )
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation(ops.hf.register())
    with pytest.raises(NotImplementedError, match="eager attention is more than a softmax"):
        model(IDS)


def test_a_model_with_a_table_of_attention_classes_is_refused_as_it_loads(ops, monkeypatch):
    """Its constructor would fail with a KeyError, as GPT-J's does on transformers 5.17."""
    monkeypatch.setattr(sys.modules[transformers.BloomModel.__module__], "BLOOM_ATTENTION_CLASSES", {}, raising=False)
    config = transformers.BloomConfig(vocab_size=models.VOCABULARY, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(NotImplementedError, match="bloom models compute attention themselves"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation=ops.hf.register())


def test_text_needs_no_mask_in_a_model_that_adds_image_blocks(ops):
    masking = transformers.masking_utils

    def described(block_ids):
        function = masking.or_masks(masking.causal_mask_function, masking.blockwise_overlay(torch.tensor([block_ids])))
        return transformers.AttentionMaskInterface()[ops.hf.register()](1, 3, 3, mask_function=function).visibility

    text = described([-1, -1, -1])
    assert text.causal
    assert text.mask is None
    assert described([-1, 0, 0]).key_ranges.tolist() == [[[0, 1], [0, 3], [0, 3]]]


def test_the_attention_function_can_be_called_without_a_module(ops):
    attend = models.transformers.AttentionInterface()[ops.hf.register()]
    q, k, v = torch.randn(3, 1, 2, 5, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(attend(None, q, k, v, None)[0], expected.transpose(1, 2))
