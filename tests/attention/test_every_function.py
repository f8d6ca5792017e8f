"""What must hold for every function that attends, merges or compresses."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

import calls

FLASHINFER = calls.FLASHINFER
PREFILL = FLASHINFER + "single_prefill_with_kv_cache"
RETURN_RESULTS = [
    "attention",
    "paged_attention",
    "merge_attention",
    "offloaded_attention",
    "chunked_prefill_causal",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    PREFILL,
    FLASHINFER + "single_decode_with_kv_cache",
    FLASHINFER + "merge_state",
    FLASHINFER + "merge_states",
    "compress_kv",
]
OTHERS = [
    "write_kv",
    "extend_attention_fwd",
    "compat.sglang.extend_attention_fwd",
    FLASHINFER + "merge_state_in_place",
    "scores.key_norm",
    "scores.key_difference",
    "scores.attention_mass",
]
# The first of these that a function takes is what its result is computed from.
SOURCES = ("q", "outs", "v_a", "k", "v")
ALWAYS_FP32 = ("lse", "s")


def arguments_in(ops, name, dtype):
    given = calls.arguments(ops, name)
    for key, value in given.items():
        if isinstance(value, torch.Tensor) and value.dtype == torch.float32 and key not in ALWAYS_FP32:
            given[key] = value.to(dtype)
    return given


def first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RETURN_RESULTS)
def test_an_input_may_require_a_gradient(ops, name, dtype):
    function = calls.function(ops, name)
    expected = first(function(**arguments_in(ops, name, dtype)))
    given = arguments_in(ops, name, dtype)
    given[next(key for key in SOURCES if key in given)].requires_grad_()
    out = first(function(**given))
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="forward only"):
        out.sum().backward()


class NoFloat64(TorchFunctionMode):
    """As on MPS, which has no such dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for value in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(value, torch.Tensor) and value.dtype == torch.float64:
                raise AssertionError(f"{function} made a float64 tensor")
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name, options",
    [(name, {}) for name in RETURN_RESULTS + OTHERS]
    + [(PREFILL, {"pos_encoding_mode": mode}) for mode in ("ROPE_LLAMA", "ALIBI")],
    ids=str,
)
def test_the_pytorch_back_end_needs_no_float64(ops, name, options, dtype):
    given = arguments_in(ops, name, dtype) | options
    with NoFloat64():
        calls.function(ops, name)(**given)


def test_that_check_sees_inside_the_back_end(ops, monkeypatch):
    monkeypatch.setattr(ops._attention.eager.logits, "soft_cap", lambda logits, cap: logits.double().float())
    with pytest.raises(AssertionError, match="float64"), NoFloat64():
        ops.attention(**calls.arguments(ops, "attention"))


@pytest.mark.parametrize("start", [-5, 131_000, 2**30 - 9])
def test_rotary_angles_stay_exact_without_float64(ops, start):
    rotary = ops.compat._rotary
    cos, sin = rotary.tables(torch.arange(start, start + 8), rotary.Frequencies(64, 1e4, 0.1))
    frequencies = 1e4 ** (torch.arange(0, 64, 2, dtype=torch.float64) / -64) / 0.1
    angles = torch.arange(start, start + 8, dtype=torch.float64)[:, None] * frequencies
    tolerance = 1e-6 + math.ulp(10.0 * start) * 2
    torch.testing.assert_close(cos.double(), angles.cos(), rtol=0, atol=tolerance)
    torch.testing.assert_close(sin.double(), angles.sin(), rtol=0, atol=tolerance)
