"""What the back end declares to vLLM, and what it refuses."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import infer_ops
import infer_ops_vllm
from engines import PAGE_SIZE, SIZES, WINDOW, engine, save_model
from infer_ops_vllm.backend import InferOpsBackend, InferOpsBuilder, InferOpsImpl

CUSTOM = AttentionBackendEnum.CUSTOM
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "intermediate_size": 64}


@pytest.fixture
def config():
    config = VllmConfig()
    config.kernel_config.enable_jit_warmup = False
    with set_current_vllm_config(config):
        yield config


def test_another_plugins_back_end_is_left_in_place():
    register_backend(CUSTOM, "another.Backend")
    try:
        with pytest.warns(UserWarning, match="already means another.Backend"):
            infer_ops_vllm.register()
        assert CUSTOM.get_path() == "another.Backend"
    finally:
        CUSTOM.clear_override()
        infer_ops_vllm.register()
    assert CUSTOM.get_class() is InferOpsBackend


def test_any_batch_may_be_in_a_graph(config):
    assert InferOpsBuilder.get_cudagraph_support(config, None) is AttentionCGSupport.ALWAYS


@pytest.mark.parametrize(
    "family, changes, options, message",
    [
        ("llama", {"head_dim": 640}, {}, "head_size not supported"),
        ("llama", {}, {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ("llama", {}, {"block_size": 8}, "block_size not supported"),
        ("deepseek_v3", LATENT, {}, "MLA not supported"),
        ("bert", {}, {"runner": "pooling", "max_num_batched_tokens": 128}, "attention type encoder_only not supported"),
    ],
)
def test_an_engine_that_needs_more_does_not_start(tmp_path, family, changes, options, message):
    architecture = {"llama": "LlamaForCausalLM", "deepseek_v3": "DeepseekV3ForCausalLM", "bert": "BertModel"}[family]
    transformers.AutoConfig.for_model(family, architectures=[architecture], **SIZES | changes).save_pretrained(tmp_path)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        with engine(tmp_path, load_format="dummy", **options):
            pass


@pytest.mark.parametrize(
    "options, message",
    [
        ({"attn_type": "encoder_decoder"}, "encoder_decoder attention"),
        ({"kv_cache_dtype": "nvfp4"}, "--kv-cache-dtype nvfp4"),
        ({"kv_cache_dtype": "float16"}, "--kv-cache-dtype float16 with a torch.float32 model"),
        ({"dual_chunk_attention_config": {}}, "the attention option dual_chunk_attention_config"),
    ],
)
def test_a_layer_refuses_what_nobody_asked_about(config, options, message):
    with pytest.raises(NotImplementedError, match=message):
        InferOpsImpl(4, 16, 0.25, **options)


def test_a_reference_window_is_refused(config):
    config.model_config = SimpleNamespace(rswa_window=64)
    with pytest.raises(NotImplementedError, match="R-SWA"):
        InferOpsImpl(4, 16, 0.25)


@pytest.mark.parametrize(
    "name, dtype", [("fp8", torch.float8_e4m3fn), ("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_each_name_for_fp8_has_its_format(config, name, dtype):
    assert InferOpsImpl(4, 16, 0.25, kv_cache_dtype=name).layer.fp8 == dtype


def run_two_tokens(config, use_mm_prefix=True, output_scale=None, **fields):
    """Their values are 0 and 2, and all logits are equal. Returns the first element of each one's result."""
    starts = torch.tensor([0, 2], dtype=torch.int32)
    table = torch.zeros(1, 1, dtype=torch.int32)
    slots = torch.arange(2)
    common = CommonAttentionMetadata(starts, starts, starts[1:], 1, 2, 2, 2, table, slots, **fields)
    builder = InferOpsBuilder(SimpleNamespace(block_size=PAGE_SIZE), [], config, torch.device("cpu"))
    step = builder.build(0, common)

    impl = InferOpsImpl(1, 16, 0.25, logits_soft_cap=0)
    layer = SimpleNamespace(use_mm_prefix=use_mm_prefix)
    q, k, v, out = torch.zeros(4, 2, 1, 16)
    v[1] = 2
    cache = torch.zeros(1, 1, PAGE_SIZE, 32)
    impl.do_kv_cache_update(layer, k, v, cache, slots)
    return impl.forward(layer, q, k, v, cache, step, out, output_scale)[:, 0, 0].tolist()


def test_a_step_says_whether_it_is_causal(config):
    assert run_two_tokens(config) == [0, 1]
    assert run_two_tokens(config, causal=False) == [1, 1]
    with pytest.raises(NotImplementedError, match="only some requests are causal"):
        run_two_tokens(config, causal=torch.tensor([True]))


def test_image_spans_are_refused_where_they_apply(config):
    assert run_two_tokens(config, mm_req_doc_ranges={0: []}) == [0, 1]
    assert run_two_tokens(config, mm_req_doc_ranges={0: [(0, 1)]}, use_mm_prefix=False) == [0, 1]
    with pytest.raises(NotImplementedError, match="among an image's tokens"):
        run_two_tokens(config, mm_req_doc_ranges={0: [(0, 1)]})


def test_a_quantised_output_is_refused(config):
    with pytest.raises(NotImplementedError, match="quantised attention output"):
        run_two_tokens(config, output_scale=torch.ones(1))


def test_start_up_measures_memory_and_warms_up_each_kind_of_layer(tmp_path, monkeypatch):
    save_model(tmp_path, "gemma4_text")
    warmed = set()
    warmup = infer_ops.warmup

    def note(**options):
        warmup(**options)
        warmed.add((options["window"], options["head_dim"], options["page_size"], options["kv_dtype"]))

    def start_as_on_a_gpu(worker):
        runner = worker.model_runner
        runner.profile_run()
        runner.vllm_config.kernel_config.enable_jit_warmup = True
        for groups in runner.attn_groups:
            for group in groups:
                group.create_metadata_builders(runner.vllm_config, runner.device)

    monkeypatch.setattr(infer_ops, "warmup", note)
    with engine(tmp_path, kv_cache_dtype="fp8", dtype="bfloat16") as llm:
        assert not warmed
        llm.collective_rpc(start_as_on_a_gpu)
    assert warmed == {(WINDOW, 16, 2 * PAGE_SIZE, torch.float8_e4m3fn), (None, 32, PAGE_SIZE, torch.float8_e4m3fn)}
