"""`compat.flashinfer`: FlashInfer's arguments, and its base-2 LSE."""

import math

import numpy as np
import pytest
import torch

import reference
from batches import Batch, filled

LN2 = math.log(2)
QUERIES, KEYS = 5, 21
CAUSAL = reference.band(QUERIES, KEYS, right=0)
MASK = torch.rand(QUERIES, KEYS, generator=torch.Generator().manual_seed(0)) < 0.6
MASK[2] = False


@pytest.fixture
def flashinfer(ops):
    return ops.compat.flashinfer


def inputs(device, queries=QUERIES, keys=KEYS, **options):
    batch = Batch(device, [(queries, keys)], **options)
    return batch.q[0], batch.k[0], batch.v[0]


def check(result, q, k, v, **options):
    reference.check(result[0], result[1] * LN2, q, k, v, **options)


def rope(x, first, theta=1e4, scale=1.0):
    """Channels m and m + D/2 as one complex number, turned in fp64."""
    half = x.shape[2] // 2
    pair = torch.arange(half, dtype=torch.float64, device=x.device)
    position = torch.arange(first, first + len(x), dtype=torch.float64, device=x.device)
    angle = position[:, None, None] * theta ** (-pair / half) / scale
    turned = torch.complex(x[..., :half].double(), x[..., half:].double()) * torch.exp(1j * angle)
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"backend": "fa3", "use_fp16_qk_reduction": True, "logits_soft_cap": 0.0}, {}),
        ({"causal": True}, {"visible": CAUSAL}),
        ({"causal": True, "window_left": 0}, {"visible": reference.band(QUERIES, KEYS, 0, 0)}),
        ({"window_left": 3}, {"visible": reference.band(QUERIES, KEYS, 3)}),
        ({"sm_scale": 0.0}, {"scale": 0.0}),
        ({"sm_scale": 0.1, "k_scale": 3.0, "logits_soft_cap": 1.5}, {"scale": 0.3, "softcap": 1.5}),
    ],
    ids=["hints", "causal", "window 0", "one-sided window", "scale 0", "scales inside the cap"],
)
def test_prefill(flashinfer, device, given, meant):
    q, k, v = inputs(device)
    check(flashinfer.single_prefill_with_kv_cache(q, k, v, return_lse=True, **given), q, k, v, **meant)


def test_layout_value_scale_and_output_dtype(flashinfer, device):
    q, k, v = inputs(device, dims=(32, 16))
    by_head = k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()
    out = flashinfer.single_prefill_with_kv_cache(q, *by_head, kv_layout="HND", v_scale=4.0, o_dtype=torch.float32)
    assert out.dtype == torch.float32
    reference.check(out, None, q, k, v * 4)


def test_causal_rows_before_the_first_key_are_empty(flashinfer, device):
    q, k, v = inputs(device, keys=3)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, causal=True)
    check(result, q, k, v, visible=reference.band(QUERIES, 3, right=0))
    assert result[1][:2].isneginf().all()


@pytest.mark.parametrize("packed", [False, True])
def test_a_mask_replaces_causal_and_meets_the_window(flashinfer, device, packed):
    q, k, v = inputs(device)
    masks = {"custom_mask": MASK.to(device)}
    if packed:
        bits = torch.from_numpy(np.packbits(MASK.numpy().ravel(), bitorder="little"))
        masks = {"custom_mask": ~MASK.to(device), "packed_custom_mask": bits.to(device)}
    result = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, causal=True, window_left=9, **masks)
    check(result, q, k, v, visible=MASK & reference.band(QUERIES, KEYS, 9))


@pytest.mark.parametrize("options", [{}, {"theta": 50.0, "scale": 4.0}])
def test_rope(flashinfer, device, options):
    q, k, v = inputs(device, dtype=torch.float32)
    given = {f"rope_{name}": value for name, value in options.items()}
    result = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, pos_encoding_mode="ROPE_LLAMA", **given)
    check(result, rope(q, KEYS - QUERIES, **options).float(), rope(k, 0, **options), v)


def test_rope_is_as_accurate_far_from_the_start(flashinfer):
    q, k, v = inputs("cpu", 1, 200_000, heads=(1, 1), dims=(8, 8), dtype=torch.float32)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, pos_encoding_mode="ROPE_LLAMA", window_left=7)
    check(result, rope(q, 7).float(), rope(k[-8:], 0), v[-8:])


def test_rope_on_an_fp8_cache(flashinfer):
    q, k, v = inputs("cpu", dtype=torch.float32, kv_dtype=torch.float8_e4m3fn)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, pos_encoding_mode="ROPE_LLAMA")
    check(result, rope(q, KEYS - QUERIES).float(), rope(k, 0), v)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_alibi_counts_from_the_query_index(flashinfer, device, cap):
    q, k, v = inputs(device, heads=(6, 2))
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3])
    bias = slopes[:, None, None] * (torch.arange(KEYS) - torch.arange(QUERIES)[:, None])
    if cap:  # the bias goes inside the cap, and the reference has no such order
        products = torch.einsum("thd,shd->hts", q.double(), k.double().repeat_interleave(3, 1)).cpu() * 32**-0.5
        bias = cap * torch.tanh((products + bias) / cap)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, pos_encoding_mode="ALIBI", logits_soft_cap=cap)
    check(result, q, k, v, bias=bias, scale=0.0 if cap else None)


def test_fp8_queries_with_a_scale_for_each_head(flashinfer, device):
    q, k, v = inputs(device, dtype=torch.float8_e4m3fn)
    scales = [torch.tensor(x, device=device) for x in ([0.5, 1.0, 2.0, 0.25], [0.5, 2.0], [4.0, 0.125])]
    wide = [x.half() * scale[:, None].half() for x, scale in zip((q, k, v), scales, strict=True)]
    check(flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, *scales, torch.float16), *wide)


def test_an_fp8_result_saturates(flashinfer):
    q, k, v = (filled(x, "cpu").to(torch.float8_e4m3fn) for x in ([0], [0, 0], [2, 4]))
    for scale, expected in (2.0, 6), (1000.0, 448):
        out = flashinfer.single_prefill_with_kv_cache(q, k, v, v_scale=scale)
        assert out.dtype == q.dtype and (out.float() == expected).all()


def test_decode(flashinfer, device):
    q, k, v = inputs(device, queries=1, dtype=torch.float32)
    reference.check(flashinfer.single_decode_with_kv_cache(q[0], k, v)[None], None, q, k, v)
    out, lse = flashinfer.single_decode_with_kv_cache(
        q[0],
        k.transpose(0, 1),
        v.transpose(0, 1),
        "HND",
        "ROPE_LLAMA",
        True,
        2.0,
        0.75,
        4.0,
        6,
        2.5,
        0.2,
        3.0,
        70.0,
        True,
    )
    turned = rope(q, KEYS - 1, 70.0, 3.0).float(), rope(k, 0, 70.0, 3.0)
    check((out[None], lse[None]), *turned, v * 4, scale=0.3, softcap=2.5, visible=reference.band(1, KEYS, 6))


def test_states_merge_in_base_2(flashinfer, device):
    q = filled([0], device)
    three, one = (
        flashinfer.single_prefill_with_kv_cache_return_lse(q, filled(v, device), filled(v, device))
        for v in ([1, 1, 1], [0])
    )
    out, lse = flashinfer.merge_state(*three, *one)
    assert out.dtype == torch.float16 and (out == 0.75).all()
    assert lse.item() == pytest.approx(2.0, abs=1e-5)


def test_merge_states_along_the_second_dimension(flashinfer, device):
    q, k, v = inputs(device)
    parts = [
        flashinfer.single_prefill_with_kv_cache_return_lse(q, *kv) for kv in zip(k.split(8), v.split(8), strict=True)
    ]
    outs, lses = (torch.stack(x, 1) for x in zip(*parts, strict=True))
    check(flashinfer.merge_states(outs, lses), q, k, v)
    out, lse = flashinfer.merge_states(outs[:, :0], lses[:, :0])
    assert out.shape == q.shape and (out == 0).all() and lse.isneginf().all()


@pytest.mark.parametrize("rows", [None, [True, False, True, True, False]])
def test_merge_in_place(flashinfer, device, rows):
    q, k, v = inputs(device)
    state, other = (flashinfer.single_prefill_with_kv_cache_return_lse(q, k[x], v[x]) for x in (slice(8), slice(8, 21)))
    mask = None if rows is None else torch.tensor(rows, device=device)
    assert flashinfer.merge_state_in_place(*state, *other, mask) is None
    check(state, q, k, v, visible=None if rows is None else torch.tensor(rows)[:, None] | (torch.arange(KEYS) < 8))


def test_compiles_as_one_graph(flashinfer):
    def run(q, k, v):
        a = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, pos_encoding_mode="ALIBI", custom_mask=MASK)
        b = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, v, pos_encoding_mode="ROPE_LLAMA", causal=True)
        flashinfer.merge_state_in_place(*a, *b)
        both = [torch.stack(x, 1) for x in zip(flashinfer.merge_state(*a, *b), a, strict=True)]
        return flashinfer.merge_states(*both), flashinfer.single_decode_with_kv_cache(q[0], k, v, q_scale=2.0)

    tensors = inputs("cpu")
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(*tensors), run(*tensors))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("kv_cache_sf", (torch.ones(1), torch.ones(1)), NotImplementedError),
        ("kv_layout", "nhd", ValueError),
        ("pos_encoding_mode", "ROPE", ValueError),
        ("custom_mask", MASK.T, ValueError),
        ("custom_mask", MASK.float(), TypeError),
        ("packed_custom_mask", torch.zeros(13, dtype=torch.uint8), ValueError),
        ("scale_q", torch.ones(2), ValueError),
        ("o_dtype", torch.int8, TypeError),
        ("sm_scale", math.nan, ValueError),
        ("window_left", 1.5, TypeError),
    ],
)
def test_bad_prefill_arguments(flashinfer, name, value, error):
    with pytest.raises(error, match=name):
        flashinfer.single_prefill_with_kv_cache(*inputs("cpu"), **{name: value})


def test_bad_states(flashinfer):
    v, s = torch.zeros(3, 2, 8), torch.zeros(3, 2)
    with pytest.raises(TypeError, match="s must have dtype torch.float32"):
        flashinfer.merge_state_in_place(v, s.half(), v, s)
    with pytest.raises(ValueError, match="mask must have 3"):
        flashinfer.merge_state_in_place(v, s, v, s, torch.ones(2, dtype=torch.bool))
    with pytest.raises(ValueError, match="v_b"):
        flashinfer.merge_state(v, s, v[:2], s[:2])
    with pytest.raises(ValueError, match="v must have 4"):
        flashinfer.merge_states(v, s)
