"""The vLLM back end's own calls, on vLLM's cache layouts, without vLLM. On a GPU they run inside CUDA graphs.

plugins/vllm/tests has the tests in the real vLLM.
"""

import dataclasses
import importlib
import sys
from pathlib import Path

import pytest
import torch

import reference
from vllm_runner import HEAD_DIM, HEADS, KV_HEADS, LAYOUTS, PAGE_SIZE, REQUESTS, Runner

PLUGIN = Path(__file__).resolve().parents[2] / "plugins" / "vllm"
CPU = torch.device("cpu")
SCALE = 0.2
SLOPES = [2.0 ** -(head + 2) for head in range(HEADS)]

on_the_twins_and_in_graphs = pytest.mark.parametrize(
    "device", ["eager", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def plugin(ops, monkeypatch):
    """Imported where there is no vLLM, and where `infer_ops` is the package under test."""
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.setitem(sys.modules, "infer_ops", ops)
    monkeypatch.setitem(sys.modules, "vllm", None)
    yield importlib.import_module("infer_ops_vllm")
    for name in ("infer_ops_vllm", "infer_ops_vllm.calls"):
        sys.modules.pop(name, None)


@pytest.fixture
def calls(plugin):
    return importlib.import_module("infer_ops_vllm.calls")


def make_layer(calls, **options):
    return calls.Layer(HEADS, KV_HEADS, HEAD_DIM, SCALE, **options)


def as_stored(tensor, fp8, scale):
    if fp8 is None:
        return tensor
    scale = scale.cpu().reshape(-1, 1)
    return (tensor.float() / scale).to(fp8).float() * scale


def check(runner, request, out):
    """`out` has the rows of the request's last tokens."""
    layer = runner.layer
    q, k, v = runner.split(request.qkv[: request.computed].bfloat16())
    k = as_stored(k, layer.fp8, runner.scales.k)
    v = as_stored(v, layer.fp8, runner.scales.v)
    left = None if layer.window is None else layer.window - 1
    visible = reference.band(len(out), len(k), left, 0)
    bias = None
    if layer.alibi_slopes is not None:
        distance = torch.arange(len(k) - len(out), len(k))[:, None] - torch.arange(len(k))
        bias = -torch.tensor(layer.alibi_slopes)[:, None, None] * distance
    options = {"scale": SCALE, "visible": visible, "softcap": layer.softcap, "bias": bias, "sinks": layer.sinks}
    reference.check(out, None, q[-len(out) :].to(runner.device), k, v, **options)


def run_and_check(runner, batch, replay=None):
    for (request, _), out in zip(batch, runner.run(batch, replay), strict=True):
        check(runner, request, out)


def options_of(case, calls, device):
    """Those of the layer, and those of the runner."""
    if case == "plain":
        return {}, {"layout": "LBNHC"}
    if case == "scoring":
        sinks = torch.nn.Parameter(torch.linspace(0, 3, HEADS, device=device), requires_grad=False)
        return {"window": 20, "softcap": 2.0, "sinks": sinks, "alibi_slopes": SLOPES}, {"layout": "LBHNC"}
    scales = calls.Scales(torch.tensor([2.0**-5, 2.0**-3], device=device), torch.tensor(2.0**-4, device=device))
    return {"fp8": torch.float8_e4m3fn}, {"layout": "BLHNC", "scales": scales}


@on_the_twins_and_in_graphs
@pytest.mark.parametrize("case", ["plain", "scoring", "fp8"])
def test_two_graphs_serve_every_batch(calls, device, case):
    layer_options, runner_options = options_of(case, calls, device)
    chunk = 1100 if device.type == "cuda" else 40  # on an H100, enough for the prefill kernel
    runner = Runner(calls, make_layer(calls, **layer_options), device, [2 * chunk + 9, 40, 60, 9], **runner_options)
    mixed = runner.capture(chunk + 40)
    decode = runner.capture(REQUESTS)
    long, short, follow_up, late = runner.requests

    run_and_check(runner, [(short, 19), (long, chunk)], mixed)
    follow_up.share_prefix(long, pages=2)
    run_and_check(runner, [(short, 1), (long, chunk), (follow_up, 21)], mixed)
    run_and_check(runner, [(long, 1), (follow_up, 1), (short, 1)], decode)
    assert not runner.out[3].any()  # the padding

    # Three drafts each. `long` rejects them all, so other tokens take their slots.
    run_and_check(runner, [(long, 4), (short, 4), (late, 2), (follow_up, 4)], mixed)
    long.computed -= 3
    long.qkv[long.computed :].normal_()
    run_and_check(runner, [(request, 1) for request in runner.requests], decode)
    run_and_check(runner, [(late, 1)], decode)


@on_the_twins_and_in_graphs
def test_invariant_bits_are_the_same_in_any_graph_and_in_none(calls, device):
    length = 700 if device.type == "cuda" else 24
    layer = make_layer(calls, batch_invariant=True)
    alone = Runner(calls, layer, device, [length, 9])
    (whole,) = alone.run([(alone.requests[0], length)])
    check(alone, alone.requests[0], whole)

    runner = Runner(calls, layer, device, [length, 9], layout="LBHNC")
    mixed = runner.capture(length)
    decode = runner.capture(REQUESTS)
    request, other = runner.requests
    _, chunk = runner.run([(other, 5), (request, length - 5)], mixed)
    verified, _ = runner.run([(request, 4), (other, 1)], mixed)
    _, decoded = runner.run([(other, 1), (request, 1)], decode)
    assert torch.equal(torch.cat([chunk, verified, decoded]), whole)


def test_the_kernels_take_a_padded_step(calls, device):
    """In the interpreter too, which is too slow for the longer tests."""
    layer_options, runner_options = options_of("fp8", calls, device)
    runner = Runner(calls, make_layer(calls, **layer_options), device, [18, 2], **runner_options)
    runner.table = runner.table[:, :8]
    replay = runner.capture(20)
    run_and_check(runner, [(runner.requests[0], 17), (runner.requests[1], 1)], replay)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_used_in_place(calls, layout):
    """With values that are narrower than the keys, and the table cut to the batch."""
    runner = Runner(calls, make_layer(calls), CPU, [40, 5], layout, v_dim=32)
    first, second = runner.requests
    run_and_check(runner, [(first, 32), (second, 4)])
    run_and_check(runner, [(second, 1), (first, 2)])
    _, k, v = runner.split(first.qkv.bfloat16())
    assert torch.equal(runner.cache[first.pages[2], :, 1], torch.cat([k[33], v[33]], -1))


def test_a_layer_reads_the_cache_that_another_wrote(calls):
    scales = calls.Scales(torch.tensor(0.5), torch.tensor(0.25))
    runner = Runner(calls, make_layer(calls, fp8=torch.float8_e5m2), CPU, [20], scales=scales)
    (request,) = runner.requests
    runner.run([(request, 20)])

    runner.layer = dataclasses.replace(runner.layer, softcap=1.0)
    q, _, _ = runner.split(runner.qkv)
    runner.layer.attend(q, runner.cache, calls.Step(runner.starts, runner.lengths, runner.table), runner.out, scales)
    check(runner, request, runner.out)


def test_tokens_after_the_last_slot_are_not_written(calls):
    cache = torch.zeros(1, KV_HEADS, PAGE_SIZE, 2 * HEAD_DIM)
    k = torch.ones(4, KV_HEADS, HEAD_DIM)
    make_layer(calls).write(k, k, cache, torch.tensor([5, -1]))
    assert cache[0, 0, :, 0].nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("queries, keys, width", [(2, 16, 1), (2, 17, 2), (9, 65, 8), (9, 1600, 100), (1, 17, 100)])
def test_only_a_prefill_narrows_the_table(calls, queries, keys, width):
    table = torch.zeros(3, 100)
    used = calls.used_columns(table, PAGE_SIZE, queries, keys)
    assert used.shape == (3, width)
    assert used.data_ptr() == table.data_ptr()


def test_the_limit_on_head_dims_is_that_of_attention(calls):
    calls.Layer(1, 1, calls.MAX_HEAD_DIM, SCALE).warm_up(16, PAGE_SIZE, torch.bfloat16, CPU)
    with pytest.raises(ValueError, match="head dim must be"):
        calls.Layer(1, 1, calls.MAX_HEAD_DIM + 1, SCALE).warm_up(16, PAGE_SIZE, torch.bfloat16, CPU)


def test_an_unsuitable_vllm_still_starts(plugin):
    with pytest.warns(UserWarning, match="needs vLLM 0.35 or later"):
        plugin.register()
    assert "infer_ops_vllm.calls" not in sys.modules
