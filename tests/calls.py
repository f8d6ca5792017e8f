"""One small, valid call of each public tensor function, with as many of its options as go together."""

import functools
import inspect

import torch

VOCABULARY = 40
FLASHINFER = "compat.flashinfer."


def function(ops, name):
    return functools.reduce(getattr, name.split("."), ops)


def arguments(ops, name):
    """The same values at each call, on the CPU, by keyword and with the defaults filled in."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        given = CALLS[name]()
    parameters = inspect.signature(function(ops, name)).parameters
    defaults = {key: each.default for key, each in parameters.items() if each.default is not each.empty}
    return defaults | {key: value for key, value in given.items() if key in parameters}


def emptied(name, given):
    """The arguments without their sequences; for one request, without its tokens. Pools and heads stay."""
    kept = "k_cache", "v_cache", "k_buffer", "v_buffer", "rotary_cos", "rotary_sin", "cos", "sin"
    kept += "weight", "bias", "gate_weight", "gate_bias", "up_weight", "up_bias", "gate_up", "down"
    kept += "gate_up_bias", "down_bias", "expert_scales", "conv_weight", "conv_bias", "a_log", "dt_bias", "norm_weight"
    kept += "conv_cache", "state_cache", "cos_sin_cache", "paged_kv_cache", "ckv_cache", "kpe_cache"
    kept += "gemma", "beta"
    per_head = "sinks", "s_aux", "alibi_slopes", "k_scale", "scale_q", "scale_k", "scale_v"
    result = given | {key: 0 for key in given if key in ("token_num", "nnz")}
    for key, value in given.items():
        if not isinstance(value, torch.Tensor) or key in kept + per_head:
            continue
        if key.startswith("cu_seqlens") or key.endswith("indptr"):
            result[key] = value[:1]
        elif name == "merge_attention":
            result[key] = value[:, :0]
        elif key == "custom_mask" and value.dim() == 2:
            result[key] = value[:0, :0]
        elif value.dim() != 2 or key not in ("q", "mask"):
            result[key] = value[:0]
    return result


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def qkv(*batch, names=("q", "k", "v"), queries=3, keys=6):
    shapes = (queries, 4, 16), (keys, 2, 16), (keys, 2, 16)
    return {name: torch.randn(*batch, *shape) for name, shape in zip(names, shapes, strict=True)}


def attention():
    options = {"causal": True, "scale": 0.25, "window": 5, "softcap": 2.0, "sinks": torch.randn(4), "return_lse": True}
    spans = {"kv_starts": ints(1, 0), "kv_lens": ints(4, 6), "mask": torch.rand(3, 6) > 0.2}
    scales = {"k_scale": torch.rand(2) + 1, "v_scale": 0.5, "alibi_slopes": torch.rand(4), "num_splits": 2}
    spans["key_ranges"] = ints([[0, 6], [1, 3], [2, 9]], [[1, 5], [0, 4], [3, 6]])
    return qkv(2) | options | spans | scales


def paged():
    cache = {"k_cache": torch.randn(5, 4, 2, 16), "v_cache": torch.randn(5, 4, 2, 16)}
    return attention() | cache | {"page_table": ints([4, 1], [0, 2]), "slots": ints(range(6), range(9, 15))}


def extend():
    fresh = qkv(names=("q_extend", "k_extend", "v_extend"), queries=3, keys=3)
    cache = {"k_buffer": torch.randn(6, 2, 16), "v_buffer": torch.randn(6, 2, 16), "kv_indices": ints(5, 0, 2)}
    spans = {"qo_indptr": ints(0, 2, 3), "kv_indptr": ints(0, 1, 3), "max_len_extend": 2, "is_causal": True}
    mask = {"custom_mask": torch.rand(9) > 0.3, "mask_indptr": ints(0, 6, 9), "window_kv_offsets": ints(0, 0)}
    options = {"sm_scale": 0.25, "logit_cap": 2.0, "k_scale": 0.5, "v_scale": 2.0, "sliding_window_size": 2}
    results = {"o_extend": torch.zeros(3, 4, 16), "lse_extend": torch.zeros(3, 4)}
    return fresh | cache | spans | mask | options | results | {"sinks": torch.randn(4)}


def flash(**changes):
    options = {"softmax_scale": 0.25, "causal": True, "softcap": 2.0, "return_attn_probs": True}
    return qkv(2) | options | {"alibi_slopes": torch.rand(4), "s_aux": torch.randn(4)} | changes


def flash_packed():
    spans = {"cu_seqlens_q": ints(0, 2, 3), "cu_seqlens_k": ints(0, 2, 6), "seqused_k": ints(2, 3)}
    return flash(**qkv(), **spans, max_seqlen_q=2, max_seqlen_k=4)


def flash_cached():
    cache = {"k_cache": torch.randn(3, 8, 2, 16), "v_cache": torch.randn(3, 8, 2, 16), "cache_batch_idx": ints(2, 0)}
    rotary = {"rotary_cos": torch.rand(8, 4), "rotary_sin": torch.rand(8, 4), "return_softmax_lse": True}
    return flash(**qkv(2, keys=3), **cache, **rotary, cache_seqlens=ints(2, 4), cache_leftpad=ints(1, 0))


def single(**changes):
    options = {"causal": True, "sm_scale": 0.25, "window_left": 4, "logits_soft_cap": 2.0, "return_lse": True}
    rope = {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 64.0, "rope_scale": 2.0}
    scales = {"scale_q": torch.rand(4), "scale_k": torch.rand(2), "scale_v": torch.rand(2), "q_scale": 2.0}
    return qkv() | options | rope | scales | {"k_scale": 0.5, "custom_mask": torch.rand(3, 6) > 0.2} | changes


def flash_stacked(*batch):
    return (
        flash_packed()
        | qkv(*batch)
        | {
            "kv": torch.randn(*batch, 6, 2, 2, 16),
            "qkv": torch.randn(*batch, 3, 3, 4, 16),
            "cu_seqlens": ints(0, 2, 3),
            "max_seqlen": 2,
        }
    )


def decode():
    given = extend()
    scratch = dict.fromkeys(["attn_logits", "attn_lse", "num_kv_splits"]) | {"max_kv_splits": 8}
    return given | scratch | {"q": torch.randn(2, 4, 16), "o": torch.zeros(2, 4, 16)}


def flashinfer_rope():
    places = {"pos_ids": ints(5, 0, 2), "positions": ints(5, 0, 2), "indptr": ints(0, 2, 3), "offsets": ints(4, 1)}
    flat = {"query": torch.randn(3, 64), "key": torch.randn(3, 32), "head_size": 16, "cos_sin_cache": torch.rand(6, 8)}
    return qkv(keys=3) | places | flat | {"rotary_dim": 8, "rope_scale": 2.0}


def flashinfer_pages():
    pages = {"kv_indices": ints(2, 0, 3), "kv_indptr": ints(0, 2, 3), "kv_last_page_len": ints(1, 2), "page_size": 4}
    places = {"batch_indices": ints(0, 0, 1), "positions": ints(3, 4, 1), "append_indptr": ints(0, 2, 3), "nnz": 3}
    shapes = {"append_key": (3, 2, 8), "append_value": (3, 2, 8), "paged_kv_cache": (4, 2, 4, 2, 8)}
    shapes |= {"append_ckv": (3, 8), "append_kpe": (3, 2), "ckv_cache": (4, 4, 8), "kpe_cache": (4, 4, 2)}
    return pages | places | {"seq_lens": ints(5, 2)} | {name: torch.randn(shape) for name, shape in shapes.items()}


def states(*shape):
    values = {name: torch.randn(*shape, 4, 8) for name in ("v", "v_a", "v_b", "v_other", "outs")}
    lses = {name: torch.randn(*shape, 4) for name in ("s", "s_a", "s_b", "s_other", "lses")}
    return values | lses | {"mask": torch.tensor([True, False, True])}


def padding():
    batch = {"x": torch.randn(2, 5, 3), "tokens": torch.randn(6, 3), "input_ids": torch.arange(10).view(2, 5)}
    return batch | {"lengths": ints(2, 4), "seq_lens": ints(2, 4), "token_num": 6, "width": 5, "value": 2.0}


def compression():
    choice = {"scores": torch.randn(2, 2, 6), "keep": 3, "counts": ints(3, 2), "protected": torch.rand(2, 2, 6) > 0.8}
    return attention() | choice | {"protect_first": 1, "lse": torch.rand(2, 3, 4)}


def sampling():
    logits = torch.randn(2, VOCABULARY)
    target = torch.randn(2, 3, VOCABULARY)
    drafts = {"draft_logits": target[:, :2] + torch.rand(2, 2, VOCABULARY), "draft_tokens": target[:, :2].argmax(2)}
    tree = {"tree_tokens": ints([0, 1, 2], [3, 4, 5]), "tree_mask": torch.tensor([[1, 3, 5]])}
    filters = {"temperature": torch.tensor([0.5, 1.0]), "top_k": ints(9, 20), "top_p": 0.75, "min_p": 2.0**-6}
    history = {"prompt_tokens": ints([1, 2], [3, -1]), "output_tokens": ints([4, 4], [5, -1])}
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "allowed_tokens": ints([-2, -1], [-3, -1])}
    options = {"seed": 7, "offset": ints(1, 2), "return_details": True, "top_n": 2, "return_valid": True}
    return {"logits": logits, "target_logits": target} | drafts | tree | filters | history | penalties | options


def probabilities():
    given = sampling()
    names = {"probs": "logits", "draft_probs": "draft_logits", "target_probs": "target_logits"}
    rows = {name: given[source].softmax(-1) for name, source in names.items()}
    more = {
        "indices": ints(1, 0, 1),
        "batch_invariant": None,
        "offset": 3,
        "maybe_output_accepted_token_num": ints(1, 2),
    }
    return given | rows | more | {"draft_token_ids": given["draft_tokens"]}


def offloaded():
    given = attention() | {"q_chunk_size": 2, "kv_chunk_size": 4}
    return given | {"k_cpu": given["k"], "v_cpu": given["v"]} | qkv(2, names=("q", "k_tail", "v_tail"), keys=3)


def fused_rows():
    rows = {name: torch.randn(3, 8) for name in ("x", "residual", "gate", "up", "logits")}
    return rows | {"weight": torch.randn(8), "eps": 0.25, "zero_centered": True, "k": 2, "expert_scales": torch.rand(8)}


def flashinfer_rows():
    return fused_rows() | {"input": torch.randn(3, 8), "gemma": torch.randn(8), "beta": torch.randn(8)}


def fused_products():
    matrices = {name: torch.randn(8, 8) for name in ("weight", "gate_weight", "up_weight")}
    biases = {name: torch.randn(8) for name in ("bias", "gate_bias", "up_bias")}
    return fused_rows() | matrices | biases | {"gate": torch.randn(3, 1)}


def fused_rope():
    angles = {"cos": torch.rand(6, 4), "sin": torch.rand(6, 4), "rotary_dim": 8, "interleaved": True}
    return paged() | qkv(2, queries=6) | angles | {"k_scale": 2.0}


def fused_experts():
    choice = {"indices": ints([0, 1], [3, 1], [2, 0]), "weights": torch.rand(3, 2)}
    shapes = {"gate_up": (4, 12, 8), "down": (4, 8, 6), "gate_up_bias": (4, 12), "down_bias": (4, 8)}
    gating = {"interleaved": True, "limit": 2.0, "up_offset": 1.0}
    return fused_rows() | choice | gating | {name: torch.randn(shape) for name, shape in shapes.items()}


def fused_delta_net():
    shapes = {
        "q": (2, 3, 2, 4),
        "k": (2, 3, 2, 4),
        "v": (2, 3, 4, 5),
        "z": (2, 3, 4, 5),
        "a": (2, 3, 4),
        "b": (2, 3, 4),
    }
    shapes |= {"conv_weight": (36, 4), "conv_bias": (36,), "a_log": (4,), "dt_bias": (4,), "norm_weight": (5,)}
    shapes |= {"conv_cache": (4, 36, 4), "state_cache": (4, 4, 4, 5)}
    slots = {"state_slots": ints(2, 0), "next_slots": ints([-1, 3, 2], [1, -1, 0])}
    return slots | {name: torch.randn(shape) for name, shape in shapes.items()}


FUSED_ROWS = "rms_norm", "add_rms_norm", "activation", "gated_activation", "top_k_routing"
SAMPLERS = """softmax top_k_mask_logits top_k_renorm_probs top_p_renorm_probs sampling_from_logits sampling_from_probs
top_k_sampling_from_probs top_p_sampling_from_probs min_p_sampling_from_probs top_k_top_p_sampling_from_logits
top_k_top_p_sampling_from_probs chain_speculative_sampling""".split()
ROTATIONS = "rope rope_pos_ids llama31_rope llama31_rope_pos_ids rope_with_cos_sin_cache".split()
ROW_FUNCTIONS = "rmsnorm gemma_rmsnorm fused_add_rmsnorm gemma_fused_add_rmsnorm layernorm".split()
ROW_FUNCTIONS += "silu_and_mul gelu_and_mul gelu_tanh_and_mul".split()
PAGE_FUNCTIONS = "get_seq_lens get_batch_indices_positions append_paged_kv_cache append_paged_mla_kv_cache".split()

CALLS = {
    "attention": attention,
    "paged_attention": paged,
    "write_kv": paged,
    "merge_attention": lambda: states(2, 3),
    "extend_attention_fwd": extend,
    "offloaded_attention": offloaded,
    "chunked_prefill_causal": offloaded,
    "flash_attn_func": flash,
    "flash_attn_varlen_func": flash_packed,
    "flash_attn_with_kvcache": flash_cached,
    **dict.fromkeys(["flash_attn_qkvpacked_func", "flash_attn_kvpacked_func"], lambda: flash_stacked(2)),
    **dict.fromkeys(["flash_attn_varlen_qkvpacked_func", "flash_attn_varlen_kvpacked_func"], flash_stacked),
    "compat.flash_attn_3.flash_attn_func": lambda: flash(qv=torch.randn(2, 3, 4, 16), attention_chunk=4),
    "compat.flash_attn_3.flash_attn_varlen_func": lambda: flash_packed() | {"seqused_q": ints(1, 1)},
    "compat.flash_attn_3.flash_attn_with_kvcache": lambda: flash_cached() | {"rotary_seqlens": ints(1, 3)},
    "compat.vllm_flash_attn.flash_attn_varlen_func": lambda: flash_packed() | {"return_attn_probs": None},
    "compat.sglang.extend_attention_fwd": extend,
    "compat.sglang.decode_attention_fwd": decode,
    **{FLASHINFER + name: flashinfer_rows for name in ROW_FUNCTIONS},
    **{f"{FLASHINFER}apply_{name}{ending}": flashinfer_rope for name in ROTATIONS for ending in ("", "_inplace")},
    **{FLASHINFER + name: flashinfer_pages for name in PAGE_FUNCTIONS},
    FLASHINFER + "single_prefill_with_kv_cache": single,
    FLASHINFER + "single_decode_with_kv_cache": lambda: single(q=torch.randn(4, 16)),
    FLASHINFER + "merge_state": lambda: states(3),
    FLASHINFER + "merge_state_in_place": lambda: states(3),
    FLASHINFER + "merge_states": lambda: states(3, 2),
    **dict.fromkeys(["get_padding_offset", "unpad", "pad"], padding),
    **dict.fromkeys(["compress_kv", "scores.key_norm", "scores.key_difference", "scores.attention_mass"], compression),
    **dict.fromkeys(["filter_logits", "sample", "verify", "verify_tree"], sampling),
    **{f"fused.{name}": fused_rows for name in FUSED_ROWS},
    **dict.fromkeys(["fused.linear", "fused.gated_linear"], fused_products),
    **dict.fromkeys(["fused.rope", "fused.rope_and_write_kv"], fused_rope),
    "fused.experts": fused_experts,
    "fused.gated_delta_net": fused_delta_net,
    **{f"{FLASHINFER}sampling.{name}": probabilities for name in SAMPLERS},
}
