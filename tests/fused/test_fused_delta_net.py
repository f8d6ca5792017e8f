"""Gated DeltaNet, against its definition in float64."""

import itertools
import math

import pytest
import torch

from fused_reference import ACTIVATIONS, DTYPES, assert_near, randn, rms_norm

TOKENWISE = "q", "k", "v", "z", "a", "b"
CACHES = "conv_cache", "state_cache"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def case(like, tokens, slots, live, k_heads=1, heads=2, k_dim=12, v_dim=20, taps=4, history=4):
    """The tensors of tokens are slices of one, as `linears` returns them. Slots that are not `live` hold NaN."""
    device, _ = like
    widths = [k_heads * k_dim] * 2 + [heads * v_dim] * 2 + [heads] * 2
    q, k, v, z, a, b = randn(*tokens, sum(widths), like=like).split(widths, dim=-1)
    channels = sum(widths[:3])
    given = {"q": q.unflatten(-1, (k_heads, k_dim)), "k": k.unflatten(-1, (k_heads, k_dim)), "a": a, "b": b}
    given |= {"v": v.unflatten(-1, (heads, v_dim)), "z": z.unflatten(-1, (heads, v_dim))}
    given["conv_weight"] = randn(channels, taps, like=like)
    given["a_log"] = randn(heads, like=(device, torch.float32), scale=0.5) - 1
    given["dt_bias"] = randn(heads, like=like)
    given["norm_weight"] = randn(v_dim, like=like)
    given["conv_cache"] = randn(slots, channels, history, like=like)
    given["state_cache"] = randn(slots, heads, k_dim, v_dim, like=(device, torch.float32))
    for name, slot in itertools.product(CACHES, set(range(slots)) - set(live)):
        given[name][slot] = math.nan
    return given


def definition(given, token, window, state):
    """One token's result, and the two states after it."""
    q, k, v, z, a, b = token
    window = torch.cat([window[:, 1:], torch.cat([q.flatten(), k.flatten(), v.flatten()])[:, None]], dim=1)
    taps = given["conv_weight"].shape[-1]
    total = (window[:, -taps:] * given["conv_weight"].flatten(1)).sum(1) + given.get("conv_bias", 0)
    parts = ACTIVATIONS[given.get("activation", "silu")](total).split([q.numel(), k.numel(), v.numel()])
    heads, k_dim, _ = state.shape
    q, k = (each.view(-1, k_dim).repeat_interleave(heads // len(q), dim=0) for each in parts[:2])
    q, k = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    rate = given["a_log"].double().exp() * torch.log1p(torch.exp(a.flatten() + given["dt_bias"]))
    beta = 1 / (1 + torch.exp(-b.flatten()[:, None, None]))
    erase = torch.eye(k_dim, device=q.device) - beta * k[:, :, None] * k[:, None]
    state = torch.exp(-rate)[:, None, None] * erase @ state + beta * k[:, :, None] * parts[2].view(heads, 1, -1)
    read = (q[:, None] @ state)[:, 0] / math.sqrt(k_dim)
    gate = ACTIVATIONS[given.get("gate_activation", "silu")](z.reshape(read.shape))
    return rms_norm(read, given["norm_weight"], given.get("eps", 1e-6)) * gate, window, state


def expected_of(given):
    """The result and the two caches."""
    lead = given["q"].shape[:-2]
    tokens = [given[name].double().flatten(0, len(lead) - 1) for name in TOKENWISE]
    bounds = given["cu_seqlens"].tolist() if len(lead) == 1 else range(0, lead.numel() + 1, lead[1])
    conv_cache, state_cache = (given[name].double() for name in CACHES)
    out = state_cache.new_zeros(lead.numel(), state_cache.shape[1], state_cache.shape[3])
    for slot, (start, end) in zip(given["state_slots"].tolist(), itertools.pairwise(bounds), strict=True):
        if not 0 <= slot < len(state_cache):
            continue
        window = torch.nn.functional.pad(given["conv_cache"][slot].double(), (1, 0))
        state = given["state_cache"][slot].double()
        for index in range(start, end):
            out[index], window, state = definition(given, [each[index] for each in tokens], window, state)
            target = int(given["next_slots"].flatten()[index]) if "next_slots" in given else slot
            if 0 <= target < len(state_cache):
                conv_cache[target] = window[:, 1:]
                state_cache[target] = state
    return out.unflatten(0, lead), conv_cache, state_cache


def check(ops, given, **indices):
    given |= {name: torch.tensor(value, device=given["q"].device) for name, value in indices.items()}
    out, conv_cache, state_cache = expected_of(given)
    assert_near(ops.fused.gated_delta_net(**given), out, given["q"].dtype, roundings=2)
    torch.testing.assert_close(given["conv_cache"].double(), conv_cache, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(given["state_cache"].isnan(), state_cache.isnan())
    assert_near(given["state_cache"].nan_to_num(), state_cache.nan_to_num(), given["state_cache"].dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_token_for_each_row_and_rows_of_padding(ops, device, dtype):
    given = case((device, dtype), (4, 1), slots=4, live=[0, 2])
    for name in TOKENWISE:
        given[name][1] = math.nan
    check(ops, given, state_slots=[2, -1, 0, 4])


@pytest.mark.parametrize(("tokens", "taps", "history"), [(2, 4, 3), (6, 3, 5), (1, 1, 1)])
def test_several_tokens_in_place(ops, device, tokens, taps, history):
    given = case((device, torch.float32), (1, tokens), slots=2, live=[1], taps=taps, history=history)
    check(ops, given, state_slots=[1])


def test_the_state_after_each_token_may_have_its_own_slot(ops, device):
    """The first row overwrites the slot that it reads, at its first token. The second leaves its own alone."""
    given = case((device, torch.float32), (3, 3), slots=7, live=[1, 4])
    check(ops, given, state_slots=[1, 4, -1], next_slots=[[1, 0, 5], [2, -1, 7], [3, 3, 3]])


@pytest.mark.parametrize("next_slots", [{}, {"next_slots": [3, -1, 2, 0, 3, 3]}])
def test_packed_rows(ops, device, next_slots):
    given = case((device, torch.float16), (6,), slots=4, live=[0, 1, 2])
    check(ops, given, state_slots=[2, 1, 0], cu_seqlens=[1, 3, 3, 4], **next_slots)


def test_options_and_layouts(ops, device):
    like = device, torch.float32
    given = case(like, (1, 2), slots=2, live=[1], k_heads=2, heads=6, k_dim=8, v_dim=8)
    given["v"], given["z"] = randn(1, 2, 2, 2, 3, 8, like=like).unbind(3)
    given["a"], given["b"] = randn(1, 2, 2, 2, 3, like=like).unbind(3)
    given["conv_weight"] = given["conv_weight"][:, None]
    given["conv_cache"] = given["conv_cache"].mT.contiguous().mT
    given["state_cache"] = given["state_cache"].mT.half()
    given |= {"conv_bias": randn(80, like=like), "eps": 0.5, "activation": "gelu", "gate_activation": "sigmoid"}
    check(ops, given, state_slots=[1])


def test_a_head_that_takes_several_programs_and_extreme_gates(ops, device):
    given = case((device, torch.float32), (1, 2), slots=1, live=[0], k_dim=128, v_dim=80)
    given["a"][0, :, 0] = torch.tensor([-60.0, 200.0])
    check(ops, given, state_slots=[0])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("state_cache", lambda x: x.mT, "state_cache must have shape"),
        ("state_cache", lambda x: x[:1].expand_as(x), "state_cache is written to"),
        ("conv_cache", lambda x: x[..., :2], "conv_cache must be at least 3"),
        ("conv_cache", lambda x: x[:1], "conv_cache must have shape"),
        ("conv_weight", lambda x: x[1:], "conv_weight must have shape"),
        ("z", lambda x: x[..., :1, :], "z must have shape"),
        ("state_slots", lambda x: x[:1], "state_slots must have 2 entries"),
    ],
)
def test_a_wrong_shape_is_named(ops, name, change, message):
    given = case(("cpu", torch.float32), (2, 1), slots=2, live=[0, 1]) | {"state_slots": torch.arange(2)}
    with pytest.raises(ValueError, match=message):
        ops.fused.gated_delta_net(**given | {name: change(given[name])})


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (1, 5), (64, 1)])
def test_a_real_shape_and_a_chain_of_calls(ops, rows, tokens):
    """Each kernel starts before the last has ended. Replayed as a graph, they must still give the same bits."""
    given = case(("cuda", torch.bfloat16), (rows, tokens), rows + 1, range(rows + 1), 16, 32, 128, 128)
    check(ops, given, state_slots=list(range(rows, 0, -1)))
    start = {name: given[name].clone() for name in CACHES}

    def calls(between=lambda: None):
        for name in CACHES:
            given[name].copy_(start[name])
        out = given["v"]
        for _ in range(6):
            out = ops.fused.gated_delta_net(**given | {"v": out})
            between()
        return [out, *(given[name].clone() for name in CACHES)]

    one_by_one = calls(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chained = calls()
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, chained, one_by_one))
