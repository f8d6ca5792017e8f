"""Gated DeltaNet, gated attention, shared keys, layer inputs and experts of other kinds are fused, and stay right."""

import importlib
import types
import weakref
from unittest import mock

import pytest
import torch

import models
from generation import prompts, run

GEMMA_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 64}
GEMMA_MOE |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
MODELS = {
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", models.FAMILIES["qwen3_next"] | {"num_experts": 6}),
    "qwen3_next": ("qwen3_next", {"num_experts": 6}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 6, "initializer_range": 0.7}),  # so that the clamps bite
    "gemma4": ("gemma4_text", {}),
    "gemma4_moe": ("gemma4_text", GEMMA_MOE),
}
STEPS = {"max_new_tokens": 4, "output_logits": True}


def tiny(name, device="cpu"):
    family, changes = MODELS[name]
    return models.tiny(family, device, **changes)


def unsettle(model):
    """Gives values to what starts as ones."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("scalar", "scale", "norm_1.weight", "norm_2.weight")):
            tensor.copy_(0.5 + torch.rand(tensor.shape))


def check(ops, model, inputs=None, **options):
    """Returns what was fused in each layer, after comparing the logits with transformers'."""
    inputs = inputs or prompts(model.device)
    expected = model.generate(**inputs, return_dict_in_generate=True, **STEPS)
    out = run(ops, model, inputs, **STEPS, **options)
    torch.testing.assert_close(out.logits, expected.logits, atol=2e-4, rtol=1e-4)
    return {name.removeprefix("model.layers."): kind for name, kind in out.stats.fused.items() if ".layers." in name}


def whole(model):
    return {str(index): "layer" for index in range(model.config.num_hidden_layers)}


@pytest.mark.parametrize("name", MODELS)
def test_whole_layers_are_fused_whatever_their_weights_then_become(ops, place, name):
    model = tiny(name, place)
    assert check(ops, model) == whole(model)
    unsettle(model)
    assert check(ops, model, prompts(place, [70, 5])) == whole(model)


@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss", "gemma4"])
def test_on_the_kernels(ops, device, name):
    family, changes = MODELS[name]
    model = models.tiny(family, device, **changes | {"num_attention_heads": 2, "num_key_value_heads": 1})
    unsettle(model)
    with mock.patch.dict(STEPS, max_new_tokens=2):
        assert check(ops, model, prompts(device, [2])) == whole(model)


@pytest.mark.parametrize("name", MODELS)
def test_in_bf16_with_grouped_experts_and_then_let_go(ops, name):
    model = tiny(name).bfloat16()
    model.set_experts_implementation("grouped_mm" if "moe" in name or name == "gpt_oss" else "eager")
    fused = run(ops, model, prompts(), max_new_tokens=2).stats.fused
    assert list(fused.values()).count("layer") == model.config.num_hidden_layers
    storages = {name: weakref.ref(weight.untyped_storage()) for name, weight in model.named_parameters()}
    model.float()
    assert [name for name, storage in storages.items() if storage() is not None] == []


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_prompts_steps_and_drafts_all_take_the_fusion(ops, monkeypatch, passes, name):
    model = tiny(name)
    inputs = prompts(lengths=[12])
    expected = model.generate(**inputs, max_new_tokens=12)
    run(ops, model, inputs, max_new_tokens=1)
    gated_linear = mock.Mock(wraps=ops.fused.gated_linear)
    monkeypatch.setattr(ops.fused, "gated_linear", gated_linear)
    passes.clear()
    assert torch.equal(run(ops, model, inputs, max_new_tokens=12).sequences, expected)
    out = run(ops, model, inputs, max_new_tokens=12, prompt_lookup_num_tokens=3)
    assert torch.equal(out.sequences, expected)
    assert out.stats.drafted > 0
    assert gated_linear.call_count == len(passes) * model.config.num_hidden_layers


def test_a_step_of_a_delta_net_layer_takes_six_launches(ops, device, monkeypatch):
    if not importlib.import_module(f"{ops.__name__}._runtime.dispatch").uses_triton(torch.ones(1, device=device)):
        pytest.skip("the twins launch nothing")
    model = tiny("qwen3_5", device)
    with importlib.import_module(f"{ops.__name__}._runtime.driver").record() as tape:
        run(ops, model, prompts(device, [2]), max_new_tokens=2)
    names = [launch.kernel.fn.__name__ for launch in tape.launches]
    last = max(index for index, name in enumerate(names) if name == "advance")
    assert names[last - 1 : last + 7] == ["linear", "advance", "finish", "linear", "linear", "linear", "linear", "rope"]


@pytest.mark.parametrize(("hooked", "other"), [(0, 2), (2, 0)])
def test_a_fused_block_shares_keys_with_one_that_is_not(ops, hooked, other):
    model = tiny("gemma4")
    model.model.layers[hooked].self_attn.q_proj.register_forward_hook(lambda module, args, out: out * 2)
    fused = check(ops, model)
    assert fused[str(other)] == "layer"
    assert {str(hooked), f"{hooked}.self_attn"}.isdisjoint(fused)


def test_blocks_are_fused_alone_in_a_hooked_layer(ops):
    model = tiny("qwen3_next")
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda module, args, out: out * 2)
    fused = check(ops, model)
    assert [fused[name] for name in ("0.linear_attn", "0.mlp", "1.self_attn")] == ["delta_net", "mixture", "attention"]


def with_forward(module, forward):
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})


def test_a_delta_net_with_another_rule_runs_as_it_is(ops, monkeypatch):
    model = tiny("qwen3_5")
    source = importlib.import_module(type(model).__module__)
    l2norm = source.l2norm
    monkeypatch.setattr(source, "l2norm", lambda *args, **options: 1.1 * l2norm(*args, **options))
    assert {"0", "0.linear_attn"}.isdisjoint(check(ops, model))


def test_a_delta_net_that_keeps_its_state_in_another_way_runs_as_it_is(ops, monkeypatch):
    model = tiny("qwen3_5")
    source = importlib.import_module(type(model).__module__)

    def transposing(rule):
        def changed(*args, initial_state, **options):
            out, state = rule(*args, initial_state=None if initial_state is None else initial_state.mT, **options)
            return out, None if state is None else state.mT

        return changed

    for name in "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule":
        monkeypatch.setattr(source, name, transposing(getattr(source, name)))
    assert {"0", "0.linear_attn"}.isdisjoint(check(ops, model))


def test_a_patched_delta_net_is_still_called(ops):
    model = tiny("qwen3_5")
    block = model.model.layers[0].linear_attn
    block.forward = types.MethodType(lambda self, *args, **kwargs: type(self).forward(self, *args, **kwargs), block)
    assert {"0", "0.linear_attn"}.isdisjoint(check(ops, model))


@pytest.mark.parametrize(
    "gate",
    [
        lambda gate, up: gate.clamp(max=7.0) * torch.sigmoid(1.5 * gate.clamp(max=7.0)) * (up.clamp(-7.0, 7.0) + 1),
        lambda gate, up: gate.clamp(max=7.0) * torch.sigmoid(1.702 * gate.clamp(max=7.0)) * (up + 1),
        lambda gate, up: (gate * torch.sigmoid(1.702 * gate) * (up + 1)).clamp(max=1e9),
    ],
)
def test_experts_with_another_gate_run_as_they_are(ops, gate):
    model = tiny("gpt_oss")
    model.model.layers[0].mlp.experts._apply_gate = lambda both: gate(both[..., ::2], both[..., 1::2])
    fused = check(ops, model)
    assert fused["1"] == "layer"
    assert {"0", "0.mlp", "0.mlp.experts"}.isdisjoint(fused)


def test_a_scalar_of_one_in_another_place_is_not_taken_for_the_layers(ops):
    model = tiny("gemma4")

    def forward(self, hidden_states, *args, **kwargs):
        return type(self).__base__.forward(self, hidden_states, *args, **kwargs) * self.layer_scalar

    with_forward(model.model.layers[0], forward)
    assert "0" not in check(ops, model)
