"""The engine replaces the modules that it recognises by fused ops, and no others."""

import collections
import copy
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import models
from generation import prompts, run

MOE = {"num_experts": 6, "num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FULLY_FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": MOE | {"norm_topk_prob": True},
    "mixtral": MOE,
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "glm4": {},
    "gpt_oss": {"num_local_experts": 6},
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 24},
}
WHOLE = {"model.layers.0": "layer", "model.layers.1": "layer", "model.norm": "norm", "lm_head": "linear"}
STEPS = {"max_new_tokens": 3, "output_logits": True}


def check(ops, model, inputs=None, **options):
    """Returns what was fused, after comparing the logits with transformers'."""
    inputs = inputs or prompts(model.device)
    expected = model.generate(**inputs, return_dict_in_generate=True, **STEPS)
    out = run(ops, model, inputs, **STEPS, **options)
    torch.testing.assert_close(out.logits, expected.logits, atol=2e-4, rtol=1e-4)
    return out.stats.fused


def within(fused, layer):
    prefix = f"model.layers.{layer}."
    return {name.removeprefix(prefix): kind for name, kind in fused.items() if name.startswith(prefix)}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.mark.parametrize("family", FULLY_FUSED)
def test_families_that_are_fully_fused(ops, where, family):
    model = models.tiny(family, where, **FULLY_FUSED[family])
    assert check(ops, model) == WHOLE
    assert check(ops, model, prompts(where, [5])) == WHOLE


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_experts_are_fused_whichever_way_transformers_runs_them(ops, where, implementation):
    model = models.tiny("qwen3_moe", where, **MOE).bfloat16()
    model.set_experts_implementation(implementation)
    assert run(ops, model, prompts(where), max_new_tokens=2).stats.fused == WHOLE


def test_a_fused_model_on_the_kernels(ops, device):
    model = models.tiny("qwen3_moe", device, **MOE, mlp_only_layers=[0])
    assert check(ops, model, prompts(device, [4])) == WHOLE
    assert check(ops, model, prompts(device, [2, 2])) == WHOLE


def test_other_defaults_of_torch_change_nothing(ops, where):
    model = models.tiny("qwen3_moe", where, **MOE)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device(where):
            out = run(ops, model, {"input_ids": torch.tensor([[1, 2]])}, max_new_tokens=2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert out.stats.fused == WHOLE


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("granite", {"residual_multiplier": 0.5}, {"attention": 1, "mlp": 1, "norm": 2}),
        ("cohere2", {}, {"attention": 1, "mlp": 1}),
        ("olmo", {"clip_qkv": 1e4}, {"linear": 4, "mlp": 1}),
        ("olmo2", {}, {"linear": 4, "mlp": 1, "norm": 4}),
        ("ministral3", {}, {"linear": 4, "mlp": 1, "norm": 2}),  # it scales the queries, but only at far positions
    ],
)
def test_other_families_are_fused_in_part(ops, where, family, changes, expected):
    fused = check(ops, models.tiny(family, where, **changes))
    assert collections.Counter(within(fused, 0).values()) == expected


def test_fusion_can_be_turned_off(ops):
    model = models.tiny("llama", "cpu")
    assert check(ops, model, fuse=False) == {}
    assert check(ops, model) == WHOLE
    assert check(ops, model, fuse=False) == {}
    completions = [ops.hf.generate_many(model, [[1, 2]], max_new_tokens=4, fuse=each) for each in (False, True)]
    assert completions[0][0].tokens == completions[1][0].tokens


def test_stats_still_unpack_to_five(ops):
    stats = run(ops, models.tiny("llama", "cpu"), prompts(), max_new_tokens=2).stats
    assert len(stats) == 5
    assert copy.deepcopy(stats).fused == WHOLE


def test_a_hooked_module_runs_as_it_is(ops):
    model = models.tiny("llama", "cpu")
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, out: out * 2)
    fused = check(ops, model)
    assert fused["model.layers.1"] == "layer"
    assert within(fused, 0) == {
        "input_layernorm": "norm",
        "self_attn": "attention",
        "post_attention_layernorm": "norm",
        "mlp.gate_proj": "linear",
        "mlp.down_proj": "linear",
    }


def test_a_patched_forward_is_still_called(ops):
    model = models.tiny("llama", "cpu")
    mlp = model.model.layers[0].mlp
    seen = []

    def forward(self, x):
        seen.append(x.shape[1])
        return type(self).forward(self, x)

    mlp.forward = types.MethodType(forward, mlp)
    assert "mlp" not in within(check(ops, model), 0)
    seen.clear()
    run(ops, model, prompts(lengths=[7]), max_new_tokens=2)
    assert seen == [7, 1]


def test_a_lora_layer_runs_as_it_is(ops):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    fused = within(check(ops, peft.get_peft_model(models.tiny("llama", "cpu"), config).eval()), 0)
    assert fused["mlp"] == "mlp"
    assert fused["self_attn.k_proj"] == "linear"
    assert not [name for name in fused if name == "self_attn" or "q_proj" in name]


class Int8Linear(nn.Linear):
    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.weight = nn.Parameter((linear.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.T.float() / 100


def centred(self, x):
    return type(self).__base__.forward(self, x - x.mean(-1, keepdim=True))


def of_another_epsilon(self, x):
    return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3)


def clamped(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e3)) * self.up_proj(x))


def added(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x))


def scaled_by_a_buffer(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * self.one


def swapped(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def with_forward(model, name, forward):
    """Gives a module of the first layer another class of the same name."""
    module = model.model.layers[0].get_submodule(name)
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return module


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("input_layernorm", centred),
        ("input_layernorm", of_another_epsilon),
        ("mlp", clamped),
        ("mlp", added),
        ("mlp", scaled_by_a_buffer),
    ],
)
def test_a_familiar_name_with_other_arithmetic_is_not_fused(ops, name, forward):
    model = models.tiny("llama", "cpu")
    module = with_forward(model, name, forward)
    if forward is scaled_by_a_buffer:
        module.one = nn.Buffer(torch.ones(()))
    fused = within(check(ops, model), 0)
    assert name not in fused
    assert fused["self_attn"] == "attention"


def test_roles_are_found_by_use_and_not_by_name(ops):
    model = models.tiny("llama", "cpu")
    with_forward(model, "mlp", swapped)
    assert check(ops, model) == WHOLE


def test_a_quantised_module_runs_as_it_is(ops):
    model = models.tiny("llama", "cpu")
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Int8Linear(mlp.down_proj)
    assert {"mlp", "mlp.down_proj"}.isdisjoint(within(check(ops, model), 0))


def test_a_fusion_that_gives_another_result_is_dropped(ops, monkeypatch):
    right = ops.fused.gated_linear
    monkeypatch.setattr(ops.fused, "gated_linear", lambda *args, **options: right(*args, **options) * 1.2)
    assert set(check(ops, models.tiny("llama", "cpu")).values()) == {"attention", "norm", "linear"}


def test_weights_are_shared_and_not_kept_alive(ops):
    model = models.tiny("phi3", "cpu")
    check(ops, model)
    for weight in model.parameters():
        weight.mul_(0.5)
    assert check(ops, model) == WHOLE

    storage = weakref.ref(model.model.layers[0].self_attn.qkv_proj.weight.untyped_storage())
    gc.disable()
    try:
        del model, weight
        assert storage() is None
    finally:
        gc.enable()


def test_fusing_draws_nothing_from_the_users_generator(ops):
    model = models.tiny("qwen3_moe", "cpu", **MOE)
    run(ops, model, prompts(), seed=5, max_new_tokens=1)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(5).get_state())


def bf16_errors(ops, model, tokens, rows):
    """How far our bf16 logits and transformers' are from the fp32 ones of the same weights.

    The error along one text varies by a fifth by chance, so it takes many texts, which run `rows` at a time.
    """
    narrow = copy.deepcopy(model)
    for weight, copied in zip(model.parameters(), narrow.parameters(), strict=True):
        copied.data = copied.data.bfloat16()
        weight.data = copied.data.float()
    steps = slice(tokens.shape[1] - 1, -1)
    ours = []
    theirs = []
    for batch in tokens.split(rows):
        inputs = {"input_ids": batch, "attention_mask": torch.ones_like(batch)}
        out = run(ops, narrow, inputs, max_new_tokens=24, min_new_tokens=24, output_logits=True)
        assert "layer" in out.stats.fused.values()
        with torch.no_grad():
            exact = model(out.sequences).logits[:, steps]
            theirs.append(narrow(out.sequences).logits[:, steps] - exact)
        ours.append(torch.stack(out.logits, dim=1) - exact)
    return float(torch.cat(ours).norm()), float(torch.cat(theirs).norm())


ON_GPU = [pytest.param("cuda", rows, marks=pytest.mark.gpu) for rows in (1, 4, 32)]


@pytest.mark.parametrize(("device_name", "rows"), [("cpu", 32), *ON_GPU])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3", "qwen3_5_text", "gemma4_text"])
def test_bf16_logits_are_no_further_from_fp32_than_transformers_own(ops, family, device_name, rows):
    model = models.tiny(family, device_name, hidden_size=128, intermediate_size=256, initializer_range=0.08)
    ours, theirs = bf16_errors(ops, model, torch.randint(1, 64, (32, 20)).to(device_name), rows)
    assert ours <= theirs


@pytest.mark.model
@pytest.mark.parametrize(("device_name", "rows"), ON_GPU)
def test_bf16_logits_of_a_real_model(ops, device_name, rows):
    name = models.real_model()
    model = models.transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device_name)
    tokenizer = models.transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"In the year {1000 + 31 * row}, the people of the valley" for row in range(32)]
    ours, theirs = bf16_errors(ops, model, tokenizer(texts, return_tensors="pt").input_ids.to(device_name), rows)
    assert ours <= theirs
