"""Each private name of transformers, PEFT and torch that `_models/private.py` uses still means what it did."""

import copy
import functools
import importlib
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import kernels
import pytest
import torch

import models
from models import CACHE, transformers

IDS = torch.arange(1, 9).view(2, 4)


@pytest.fixture
def private(ops):
    return importlib.import_module(f"{ops.__name__}._models.private")


@pytest.fixture
def model():
    return models.tiny("llama", "cpu")


@pytest.fixture
def with_adapters(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model, config)
    adapted.add_adapter("other", copy.deepcopy(config))
    return adapted.eval()


def given_to_a_loop(model, **options):
    """The keywords that `generate` passes to a decoding function."""
    given = {}

    def loop(model, input_ids, **arguments):
        given.update(arguments)

    model.generate(IDS, max_new_tokens=2, custom_generate=loop, **options)
    return given


def test_every_name_is_used_in_this_file(private):
    source = inspect.getsource(private)
    names = re.findall(r"^(?:def|class) ([a-zA-Z]\w*)", source, re.MULTILINE)
    names += re.findall(r"^([a-z]\w*) = ", source, re.MULTILINE)
    tests = Path(__file__).read_text("utf-8")
    assert len(names) > 20
    assert [name for name in names if f"private.{name}" not in tests] == []


def test_positions_count_the_real_tokens(private, model):
    mask = torch.tensor([[0, 1, 1, 1]])
    assert private.position_ids_for(model, mask, {"attention_mask": mask})[0, 1:].tolist() == [0, 1, 2]


def test_trees(private):
    tree = {"pair": (1, "two"), "list": [3]}
    assert private.tree_leaves(tree) == [1, "two", 3]
    assert private.tree_map(str, tree) == {"pair": ("1", "two"), "list": ["3"]}
    assert private.tree_map_only(int, lambda number: -number, tree) == {"pair": (-1, "two"), "list": [-3]}


def test_the_attention_name_is_set_on_one_config_alone(private, model):
    model.set_attn_implementation("sdpa")
    assert private.attention_name(model.config) == "sdpa"
    config = transformers.LlavaConfig(attn_implementation="eager")
    private.set_attention_name(config, "sdpa")
    assert private.attention_name(config) == "sdpa"
    assert private.attention_name(config.text_config) == "eager"


def test_which_classes_look_their_attention_up(private, model):
    layer = model.model.layers[0]
    source = sys.modules[type(layer).__module__]
    assert private.uses_attention_interface(type(layer.self_attn))
    assert not private.uses_attention_interface(type(layer))
    assert private.global_names(type(layer.self_attn))["apply_rotary_pos_emb"] is source.apply_rotary_pos_emb
    assert private.eager_attention_of(type(layer.self_attn)) is source.eager_attention_forward
    assert private.eager_attention_of(type(layer)) is None
    assert not private.has_own_attention(model.config)
    assert private.has_own_attention(models.tiny("bloom", "cpu").config)


def test_a_model_is_seen_before_it_reads_its_table_of_attention_classes(private, monkeypatch):
    source = sys.modules[transformers.BloomModel.__module__]
    monkeypatch.setattr(source, "BLOOM_ATTENTION_CLASSES", {}, raising=False)
    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "get_correct_attn_implementation", base.get_correct_attn_implementation)
    private.refuse_unloadable_models("eager", mock.Mock(side_effect=NotImplementedError))
    models.tiny("llama", "cpu")
    with pytest.raises(NotImplementedError):
        models.tiny("bloom", "cpu")


def test_mask_terms(private):
    masking = transformers.masking_utils
    one_sided = dict(private.mask_terms(masking.sliding_window_causal_mask_function(3)))
    assert one_sided == {"sliding_window_overlay": {"sliding_window": 3}, "causal_mask_function": {}}
    two_sided = dict(private.mask_terms(masking.sliding_window_bidirectional_mask_function(3)))
    assert two_sided["sliding_window_bidirectional_overlay"] == {"sliding_window": 3}
    assert "bidirectional_mask_function" in two_sided
    ((maker, captured),) = private.mask_terms(masking.packed_sequence_mask_function(IDS))
    assert maker == "packed_sequence_mask_function"
    assert captured["packed_sequence_mask"] is IDS
    with_blocks = masking.or_masks(masking.causal_mask_function, masking.blockwise_overlay(IDS))
    assert dict(private.mask_terms(with_blocks))["blockwise_overlay"]["block_sequence_ids"] is IDS
    with_window = masking.or_masks(masking.causal_mask_function, masking.sliding_window_overlay(3))
    assert [maker for maker, _ in private.mask_terms(with_window)] == ["or_masks"]
    assert private.mask_terms(lambda *indices: True) == [("", {})]


def test_the_wrapper_sees_each_layers_attention_while_it_is_installed(private, model):
    wrap = mock.Mock(side_effect=lambda attend: attend)
    with private.AttentionWrapper(wrap).installed():
        model(IDS)
    model(IDS)
    assert wrap.call_count == 2


def test_the_usual_arguments_reach_a_decoding_function(private, model, monkeypatch):
    mixin = transformers.GenerationMixin
    monkeypatch.setattr(mixin, "_extract_generation_mode_kwargs", mixin._extract_generation_mode_kwargs)

    def loop(model, input_ids, streamer=None, draft_model=None, **_):
        return streamer, draft_model

    private.pass_usual_arguments_to(loop)
    streamer = mock.Mock()
    given = model.generate(IDS, max_new_tokens=2, custom_generate=loop, streamer=streamer, assistant_model=model)
    assert given == (streamer, model)


def test_special_tokens(private, model):
    config = given_to_a_loop(model, eos_token_id=[9, 11], pad_token_id=12)["generation_config"]
    assert private.special_tokens(config) == ([9, 11], [12])


def test_a_mask_of_ones_is_passed_on_or_leaves_its_width(private, model):
    given = given_to_a_loop(model, attention_mask=torch.ones_like(IDS))
    if given.get("attention_mask") is None:
        assert private.dropped_mask_width(given["generation_config"]) == 4
    else:
        assert private.dropped_mask_width(given["generation_config"]) is None


def test_a_callers_cache_is_told_from_the_default_one(private, model):
    assert private.is_callers_cache(given_to_a_loop(model, **{CACHE: transformers.DynamicCache()})[CACHE])
    assert not private.is_callers_cache(given_to_a_loop(model)[CACHE])


def test_transformers_loop_takes_what_a_decoding_function_is_given(private, model):
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **arguments):
        settings = logits_processor, stopping_criteria, generation_config
        return private.run_transformers_loop(model, input_ids, *settings, **arguments)

    expected = model.generate(IDS, max_new_tokens=3)
    assert torch.equal(model.generate(IDS, max_new_tokens=3, custom_generate=loop), expected)


def test_a_class_with_its_own_preparation(private, model):
    assert not private.overrides_preparation(model)
    assert private.overrides_preparation(models.tiny("phi3", "cpu"))


def test_which_models_get_no_positions_from_generate(private, model):
    config = transformers.WhisperConfig(d_model=12, decoder_layers=1, decoder_ffn_dim=8)
    whisper = transformers.WhisperForCausalLM(config)
    assert private.chooses_own_positions(whisper)
    assert given_to_a_loop(whisper).get("position_ids") is None
    assert not private.chooses_own_positions(model)
    assert not private.chooses_own_positions(models.tiny("phi3", "cpu"))


@pytest.mark.parametrize("name", ["prepare_inputs_for_generation", "_update_model_kwargs_for_generation"])
def test_a_replaced_method_is_named(private, model, name):
    assert private.foreign_override(model) is None
    original = getattr(model, name)
    setattr(model, name, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs)))
    assert private.foreign_override(model) == name


def test_unwrapped(ops, private, model):
    forward = model.forward
    assert private.unwrapped(torch.compile(forward, backend="eager")) == forward
    with ops.KnormPress()(model):
        assert model.forward != forward
        assert private.unwrapped(model.forward) == forward


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize("takes_kwargs", [True, False])
def test_hooks_are_read_and_carried_over(private, is_before, takes_kwargs):
    module = torch.nn.Identity()
    register = module.register_forward_pre_hook if is_before else module.register_forward_hook
    function = mock.Mock(return_value=None)
    handle = register(function, with_kwargs=takes_kwargs)
    (hook,) = private.user_hooks(module)
    assert hook == private.Hook(function, handle.id, {handle.id: function}, is_before, takes_kwargs)

    other = torch.nn.Identity()
    private.add_hook(other, hook, function)
    module(1)
    other(1)
    first, second = function.call_args_list
    assert first.args[1:] == second.args[1:]
    handle.remove()
    assert hook.key not in hook.table


def test_the_hooks_of_transformers_and_torch_are_not_the_users(private, model):
    model(IDS, output_hidden_states=True)
    assert private.user_hooks(model.model.layers[0]) == []
    (hook,) = private.user_hooks(torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)))
    assert hook.is_torchs_own


@pytest.mark.parametrize("register", ["register_module_forward_hook", "register_module_forward_pre_hook"])
def test_global_hooks(private, register):
    with getattr(torch.nn.modules.module, register)(print):
        assert private.has_global_hooks()
    assert not private.has_global_hooks()


def test_a_detached_copy_runs_no_hook_and_no_compiled_call(private):
    module = torch.nn.ReLU()
    fail = mock.Mock(side_effect=AssertionError)
    module.register_forward_pre_hook(fail)
    module.register_forward_hook(fail)
    module.compile(backend=fail)
    private.detach_copy(module)
    assert not any(callable(value) for value in vars(module).values())
    assert module(torch.tensor(-1.0)) == 0


def test_versions_grow_with_a_change_in_place(private):
    tensor = torch.zeros(2)
    (before,) = private.versions([tensor])
    tensor[0] = 1
    assert private.versions([tensor]) == [before + 1]


def test_the_adapter_names_of_a_call(private, with_adapters):
    seen = []

    def look(*_):
        seen.append((private.adapter_names(with_adapters), private.has_offset_adapter(with_adapters)))

    with_adapters.get_input_embeddings().register_forward_hook(look)
    with_adapters(IDS, adapter_names=["other", "__base__"])
    with_adapters(IDS)
    assert seen == [(["other", "__base__"], False), (None, False)]


def test_an_adapter_that_starts_at_an_offset(private, model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], alora_invocation_tokens=[2, 3], task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model, config).eval()
    seen = []
    adapted.get_input_embeddings().register_forward_hook(lambda *_: seen.append(private.has_offset_adapter(adapted)))
    adapted(IDS)
    assert seen == [True]


def test_adapter_settings_follow_pefts_switches(private, with_adapters):
    default = copy.deepcopy(private.adapter_settings(with_adapters))
    with with_adapters.disable_adapter():
        assert private.adapter_settings(with_adapters) != default
    assert private.adapter_settings(with_adapters) == default
    with_adapters.set_adapter("other")
    assert private.adapter_settings(with_adapters) != default


def test_the_adapter_switch_does_what_adapter_names_does(private, with_adapters):
    expected = {name: with_adapters(IDS, adapter_names=[name] * 2).logits for name in ("other", "__base__")}
    expected[None] = with_adapters(IDS).logits
    switch = private.AdapterSwitch(with_adapters.modules())
    for name, logits in expected.items():
        switch.activate(name)
        torch.testing.assert_close(with_adapters(IDS).logits, logits)


def test_adapter_layers_are_told_from_those_that_they_wrap(private, with_adapters):
    names = [name for name, module in with_adapters.named_modules() if private.is_adapter_layer(module)]
    assert [name.rpartition(".")[2] for name in names] == ["v_proj", "v_proj"]


def test_the_compiler_runs_a_constant_function_and_does_not_trace_it(private):
    @private.constant_when_compiled
    def length():
        return len(Path(__file__).read_bytes())

    compiled = torch.compile(lambda x: x + length(), fullgraph=True, backend="eager")
    assert torch.equal(compiled(IDS), IDS + length())


def test_the_function_inside_a_marked_layer(private):
    def double(x):
        return 2 * x

    layer = kernels.use_kernel_forward_from_hub("double")(double)
    assert private.marked_function(type(layer)) is double
    assert private.marked_function(torch.nn.Linear) is None


@pytest.mark.parametrize("family, expected", [("jamba", True), ("granitemoehybrid", False), ("qwen3_next", False)])
def test_mamba_1_is_told_from_other_recurrent_layers(private, family, expected):
    assert any(map(private.is_mamba_1, models.tiny(family, "cpu").modules())) == expected
