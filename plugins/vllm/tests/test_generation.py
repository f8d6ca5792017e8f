"""vLLM in this process, against transformers."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

import infer_ops
from engines import FOLLOW_UPS, OPTIONS, PAGE_SIZE, PROMPTS, VOCABULARY, check_generation, engine, save_model


@pytest.mark.parametrize(
    "family, features",
    [
        ("llama", set()),
        ("gemma2", {"window", "softcap"}),
        ("granite_swa", {"window", "sinks"}),
        ("bloom", {"alibi_slopes"}),
        ("llama4_text", set()),  # attention in chunks
        ("gemma4_text", {"window"}),  # shared KV, and two head dims
    ],
)
def test_mixed_batches_and_cached_prefixes(tmp_path, family, features):
    model = save_model(tmp_path, family)
    with engine(tmp_path) as llm:
        check_generation(llm, model, PROMPTS)
        follow_ups = check_generation(llm, model, FOLLOW_UPS)
        (calls,) = llm.collective_rpc("attention_calls")
    assert min(result.num_cached_tokens for result in follow_ups) >= 2 * PAGE_SIZE
    assert calls.keys() == features | {"mixed", "4 heads", "torch.float32"}


def drafted_and_accepted(llm):
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    return [metrics[f"vllm:spec_decode_num_{name}_tokens"].value for name in ("draft", "accepted")]


def test_rejected_drafts_leave_no_trace(tmp_path):
    model = save_model(tmp_path, "llama")
    every_token = list(range(VOCABULARY))  # so that each new token has an n-gram to draft from
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 1}
    with engine(tmp_path, speculative_config=ngram, disable_log_stats=False) as llm:
        check_generation(llm, model, [every_token])
        drafted, accepted = drafted_and_accepted(llm)
    assert accepted < drafted


def test_a_model_accepts_all_of_its_own_drafts(tmp_path):
    model = save_model(tmp_path, "llama")
    itself = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    itself["attention_backend"] = "CUSTOM"
    with engine(tmp_path, speculative_config=itself, disable_log_stats=False) as llm:
        check_generation(llm, model, PROMPTS[:2])
        drafted, accepted = drafted_and_accepted(llm)
    assert accepted == drafted > 0


# So small that large keys and values are clamped. Leaving them out would then change the tokens.
K_SCALE = torch.tensor([0.002, 0.003])
V_SCALE = torch.tensor(0.0025)


def rounded_to_fp8(tensor, scale):
    scale = scale.reshape(-1, 1, 1)
    return (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def attend_to_fp8(module, query, key, value, *args, **options):
    key = rounded_to_fp8(key, K_SCALE)
    value = rounded_to_fp8(value, V_SCALE)
    return sdpa_attention_forward(module, query, key, value, *args, **options)


def set_scales(worker):
    """As a calibrated checkpoint does. It has none for the layers that only read another's cache."""
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        if layer.kv_sharing_target_layer_name is None:
            layer._k_scale = K_SCALE
            layer._v_scale = V_SCALE


def test_a_shared_fp8_cache_is_read_with_its_writers_scales(tmp_path):
    model = save_model(tmp_path, "gemma4_text")
    transformers.AttentionInterface.register("fp8", attend_to_fp8)
    transformers.AttentionMaskInterface.register("fp8", sdpa_mask)
    model.set_attn_implementation("fp8")
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        llm.collective_rpc(set_scales)
        # The last bit of a key may decide which way it is rounded, and fp8's steps are 6% or more.
        check_generation(llm, model, PROMPTS[:2], tolerance=0.05)
        (calls,) = llm.collective_rpc("attention_calls")
    assert "torch.float8_e4m3fn" in calls


def step_to_capture(worker):
    """What vLLM gives a layer while it captures a full graph."""
    runner = worker.model_runner
    requests = OPTIONS["max_num_seqs"]
    parts = (runner.model_state, runner.input_buffers, runner.block_tables, runner.attn_groups, runner.kv_cache_config)
    steps, _ = prepare_inputs_to_capture(requests, OPTIONS["max_num_batched_tokens"], *parts, full_cudagraph=True)
    return next(iter(steps.values()))


def test_the_step_of_a_capture_serves_every_later_batch(tmp_path, monkeypatch):
    """A graph keeps the tensors of its capture. Here every call gets those in place of its own."""
    model = save_model(tmp_path, "llama")
    with engine(tmp_path) as llm, monkeypatch.context() as patch:
        (captured,) = llm.collective_rpc(step_to_capture)
        attend = infer_ops.paged_attention

        def replay(q, k_cache, v_cache, page_table, kv_lens, cu_seqlens_q, **options):
            options["cu_seqlens_q"] = captured.query_start_loc
            return attend(q, k_cache, v_cache, captured.block_table, captured.seq_lens, **options)

        patch.setattr(infer_ops, "paged_attention", replay)
        check_generation(llm, model, PROMPTS)


def test_batch_invariance_reaches_every_call(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM would replace some of torch's ops for good. Its RMS norm would be interpreted too, but Bloom has none.
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)
    model = save_model(tmp_path, "bloom")
    with engine(tmp_path) as llm:
        check_generation(llm, model, PROMPTS[:2])
        (calls,) = llm.collective_rpc("attention_calls")
    assert calls["batch_invariant"] == calls["4 heads"]
