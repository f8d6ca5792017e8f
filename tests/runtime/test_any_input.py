"""Hands every public tensor function its arguments in other forms. Each form works, or the error names the argument."""

import inspect

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import calls

each_function = pytest.mark.parametrize("name", calls.CALLS)

WRITTEN = "o_extend", "lse_extend", "k_cache", "v_cache", "v", "s", "conv_cache", "state_cache"
# These count only for a function that returns nothing.
OVERWRITTEN = "o", "input", "residual", "q", "k", "query", "key", "paged_kv_cache", "ckv_cache", "kpe_cache"
BIT_MASKS = "tree_mask", "allowed_tokens"
# Accepted for an original's sake, and never read.
IGNORED = """deterministic is_deterministic force_v2_prefill bf16_dot use_fp16_qk_reduction use_tensor_cores
max_len_extend max_seqlen_q max_seqlen_k max_seqlen sm_margin fa_version max_kv_splits use_pdl
stop_at_request_splits""".split()


def run(ops, name, change=lambda key, value: value, **replaced):
    """The results, and the arguments that a call may write."""
    arguments = {key: change(key, value) for key, value in calls.arguments(ops, name).items()} | replaced
    results = calls.function(ops, name)(**arguments)
    written = WRITTEN if results is not None else WRITTEN + OVERWRITTEN
    return [x for x in tree_leaves([results, *map(arguments.get, written)]) if x is not None]


def of_type(ops, name, kind):
    ignored = [*IGNORED, "kv_last_page_len"] if "append_paged" in name else IGNORED
    return {key: x for key, x in calls.arguments(ops, name).items() if type(x) is kind and key not in ignored}


def everywhere(ops, kind):
    found = [(name, *argument) for name in calls.CALLS for argument in of_type(ops, name, kind).items()]
    assert found
    return found


def assert_same(results, expected):
    assert results
    torch.testing.assert_close(results, expected, check_dtype=False, check_device=False, atol=1e-4, rtol=1e-4)


def as_view(key, value):
    """Every other element of a larger tensor. A cache keeps its rows dense, as flash-attn's must."""
    if not isinstance(value, torch.Tensor):
        return value
    axis = -2 if key.endswith("_cache") else -1
    return torch.stack([torch.zeros_like(value), value], axis).select(axis, 1)


def as_int64(key, value):
    return value.long() if getattr(value, "dtype", None) == torch.int32 and key not in BIT_MASKS else value


def as_numpy(key, value):
    return {bool: np.bool_, int: np.int32, float: np.float32}.get(type(value), lambda same: same)(value)


def in_reverse_order(key, value):
    """The same values, with the first dimension densest in memory."""
    if not isinstance(value, torch.Tensor) or key.endswith("_cache"):
        return value
    order = range(value.dim())[::-1]
    return value.permute(*order).contiguous().permute(*order)


def test_no_function_is_left_out(ops):
    modules = ["", "fused.", "scores.", "compat.sglang.", calls.FLASHINFER, calls.FLASHINFER + "sampling."]
    names = {
        prefix + key for prefix in modules for key in (calls.function(ops, prefix[:-1]) if prefix else ops).__all__
    }
    called = {calls.function(ops, name) for name in calls.CALLS}
    functions = {name for name in names if inspect.isfunction(calls.function(ops, name))}
    functions -= {name for name in functions if calls.function(ops, name) in called}
    # These need a process group, return nothing, and take lists of tensors.
    others = {"sharded_attention", "warmup", "fused.linears"}
    # These take no floats, or give only fp8.
    others |= {calls.FLASHINFER + name for name in ("fast_decode_plan", "packbits", "segment_packbits")}
    others |= {calls.FLASHINFER + name for name in ("rmsnorm_quant", "fused_add_rmsnorm_quant")}
    assert functions - others == {calls.FLASHINFER + "single_prefill_with_kv_cache_return_lse"}


@each_function
def test_other_forms_give_the_same_result(ops, name):
    expected = run(ops, name)
    for form in as_view, as_int64, as_numpy, in_reverse_order:
        assert_same(run(ops, name, form), expected)


@pytest.mark.parametrize("name", ["merge_attention", "extend_attention_fwd", "unpad", "compress_kv", "verify"])
def test_the_kernels_take_all_forms_at_once(ops, monkeypatch, name, device):
    def change(key, value):
        value = value.to(device) if isinstance(value, torch.Tensor) else value
        return as_view(key, as_int64(key, as_numpy(key, value)))

    results = run(ops, name, change)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert_same(results, run(ops, name))


@each_function
def test_an_empty_batch(ops, name):
    arguments = calls.emptied(name, calls.arguments(ops, name))
    results = run(ops, name, **arguments)
    assert [x.dtype for x in results] == [x.dtype for x in run(ops, name)]
    assert (
        name == "write_kv" or "append_paged" in name or name.endswith("decode_with_kv_cache") or results[0].numel() == 0
    )


@each_function
def test_a_wrong_kind_of_tensor_is_named(ops, name):
    for key, value in of_type(ops, name, torch.Tensor).items():
        wrong = [value.tolist(), value.numpy(), value.to(torch.complex64)]
        for other in wrong if key in ("x", "tokens", "input_ids") else [*wrong, value.to_sparse()]:
            with pytest.raises(TypeError, match=rf"\b{key}\b"):
                run(ops, name, **{key: other})


@each_function
def test_a_tensor_on_another_device_is_named(ops, name):
    """All tensors but one are on the meta device."""
    tensors = of_type(ops, name, torch.Tensor)
    on_host = {"k", "v", "k_cpu", "v_cpu"} if calls.CALLS[name] is calls.offloaded else set()
    moved = {key: value.to("meta") for key, value in tensors.items() if key not in on_host}
    assert run(ops, name, **moved)[0].is_meta
    for key in moved if len(moved) > 1 else ():
        with pytest.raises(ValueError, match=r"must be on (meta|cpu)"):
            run(ops, name, **moved | {key: tensors[key]})


def test_heads_before_tokens_are_refused(ops):
    """Where the shapes can tell: here queries, keys and heads all differ in number."""
    for name, key, value in everywhere(ops, torch.Tensor):
        if key in ("q", "q_extend", "k_cache", "k_buffer", "target_logits") and value.dim() > 2:
            with pytest.raises(ValueError, match=r"must .*(got|Heads)|may differ"):
                run(ops, name, **{key: value.transpose(-3, -2)})


def test_indices_out_of_range_stay_inside_the_tensors(ops):
    for name, key, value in everywhere(ops, torch.Tensor):
        if value.dtype in (torch.int32, torch.int64):
            shapes = [[x.shape for x in run(ops, name, **{key: x})] for x in (value, value + 10**6, -value - 5)]
            assert shapes[0] == shapes[1] == shapes[2], f"{key} of {name}"


def test_a_wrong_number_is_named(ops):
    for name, key, value in everywhere(ops, float) + everywhere(ops, int):
        wrong_values = ["1", torch.ones(7, 7)]
        if key != "value":  # `pad` may fill with these
            wrong_values += [np.nan, np.inf]
        if isinstance(value, float):
            wrong_values.append(10**400)
        for wrong in wrong_values:
            with pytest.raises((TypeError, ValueError), match=rf"\b{key}\b"):
                run(ops, name, **{key: wrong})


def test_a_wrong_flag_is_named(ops):
    for name, key, _ in everywhere(ops, bool):
        with pytest.raises(TypeError, match=f"{key} must be True or False"):
            run(ops, name, **{key: torch.tensor([True, False])})
        with pytest.warns(UserWarning, match=f"{key} should be True or False, got 'False', which counts as True"):
            results = run(ops, name, **{key: "False"})
        assert_same(results, run(ops, name, **{key: True}))


def test_flashinfer_takes_any_soft_cap(ops):
    name = calls.FLASHINFER + "single_prefill_with_kv_cache"
    assert_same(run(ops, name, logits_soft_cap=1e300), run(ops, name, logits_soft_cap=None))
    assert_same(run(ops, name, logits_soft_cap=1e-300), run(ops, name, sm_scale=0.0))


def test_flashinfer_counters_may_be_columns(ops):
    name = calls.FLASHINFER + "sampling.chain_speculative_sampling"
    counter = calls.ints([1], [2])
    run(ops, name, maybe_output_accepted_token_num=counter)
    assert counter[:, 0].tolist() == run(ops, name)[1].tolist() != [1, 2]


def test_a_press_takes_any_seed(ops):
    keys = torch.ones(1, 2, 9, 4)
    scores = [ops.RandomPress(seed=seed).score(None, None, keys, keys, None, {}) for seed in (np.int8(3), 2**64 + 3, 4)]
    assert torch.equal(scores[0], scores[1]) and not torch.equal(scores[0], scores[2])


def test_a_press_holds_python_values(ops):
    """A window of `np.uint8(8)` would be negated to 248."""
    one = np.uint8(1)
    scorer = ops.KnormPress()
    presses = [
        ops.StreamingLLMPress(0.5, one),
        ops.SnapKVPress(0.5, one, one),
        ops.ExpectedAttentionPress(0.5, one, one, np.True_, np.False_, np.float32(1)),
        ops.BlockPress(scorer, one),
        ops.DecodingPress(scorer, one, one, one),
    ]
    assert {type(value) for press in presses for value in vars(press).values()} == {float, int, bool, type(scorer)}
