"""Fusion changes no result and fails no call, whatever is done to the model before or after the engine is built."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import models
from generation import prompts, run

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def check(ops, model, inputs=None):
    """Returns what was fused, after comparing the logits with those without fusion."""
    inputs = inputs or prompts()
    out, expected = (run(ops, model, inputs, max_new_tokens=3, output_logits=True, fuse=each) for each in (True, False))
    torch.testing.assert_close(out.logits, expected.logits, atol=2e-4, rtol=1e-4)
    return out.stats.fused


def embedded(model, dtype):
    inputs = prompts()
    return {"inputs_embeds": model.model.embed_tokens(inputs.pop("input_ids")).to(dtype), **inputs}


@pytest.mark.parametrize(("family", "changes"), [("qwen2", {}), ("phi3", {}), ("qwen3_moe", MOE)])
def test_an_idle_engine_lets_go_of_weights_that_were_converted(ops, family, changes):
    model = models.tiny(family, "cpu", **changes)
    assert "layer" in run(ops, model, prompts(), max_new_tokens=2).stats.fused.values()
    storages = {name: weakref.ref(weight.untyped_storage()) for name, weight in model.named_parameters()}
    model.half()
    assert [name for name, storage in storages.items() if storage() is not None] == []


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("gemma3_text", {}), ("phi3", {}), ("qwen3_moe", MOE)])
def test_ordinary_calls_take_the_fusion_in_every_pass(ops, monkeypatch, passes, family, changes):
    model = models.tiny(family, "cpu", **changes).requires_grad_(True)
    run(ops, model, prompts(), max_new_tokens=1)
    linears = mock.Mock(wraps=ops.fused.linears)
    monkeypatch.setattr(ops.fused, "linears", linears)
    passes.clear()
    run(ops, model, prompts(), max_new_tokens=4, prompt_lookup_num_tokens=2)
    run(ops, model, embedded(model, torch.float32), max_new_tokens=2)
    run(ops, model, prompts(), max_new_tokens=2, **{models.CACHE: ops.hf.OffloadedCache(model.config)})
    assert len(passes) >= 6
    assert linears.call_count == len(passes) * model.config.num_hidden_layers
    assert all(call.kwargs["norm"] is not None for call in linears.call_args_list)


def test_embeddings_of_a_narrower_dtype(ops):
    model = models.tiny("llama", "cpu")
    assert "layer" in check(ops, model, embedded(model, torch.bfloat16)).values()


def test_a_hook_that_changes_a_dtype(ops):
    model = models.tiny("llama", "cpu")
    model.model.rotary_emb.register_forward_hook(lambda module, args, out: (out[0], out[1].bfloat16()))
    assert "layer" in check(ops, model).values()


def test_a_hook_that_adds_an_argument_of_attention(ops):
    model = models.tiny("llama", "cpu")
    layer = model.model.layers[0]
    layer.register_forward_pre_hook(lambda module, args, kwargs: (args, kwargs | {"softcap": 0.5}), with_kwargs=True)
    assert "attention" in check(ops, model).values()


def test_a_patch_of_every_linear_map_is_kept(ops, monkeypatch):
    forward = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x).clamp(-4, 4))
    assert set(check(ops, models.tiny("llama", "cpu")).values()) == {"norm"}


def test_a_bias_that_broadcasts(ops, recwarn):
    model = models.tiny("llama", "cpu")
    model.lm_head.bias = nn.Parameter(torch.ones(1))
    assert "lm_head" not in check(ops, model)
    assert not [each for each in recwarn if "fusing" in str(each.message)]


def test_a_fusion_that_raises_is_dropped_with_a_warning(ops, monkeypatch):
    monkeypatch.setattr(ops.fused, "gated_linear", mock.Mock(side_effect=RuntimeError("no such kernel")))
    with pytest.warns(UserWarning, match="as it is, since fusing it raised RuntimeError: no such kernel"):
        assert set(check(ops, models.tiny("llama", "cpu")).values()) == {"attention", "norm", "linear"}


def test_no_graph_outlives_a_weight_that_is_transposed_in_place(ops, place):
    model = models.tiny("llama", place)
    inputs = prompts(place)
    before = run(ops, model, inputs, max_new_tokens=6).sequences
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = weight.data.t()
    expected = model.generate(**inputs, max_new_tokens=6)
    assert not torch.equal(expected, before)
    assert torch.equal(run(ops, model, inputs, max_new_tokens=6).sequences, expected)
