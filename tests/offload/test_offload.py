"""Attention over KV in host memory."""

import importlib
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from batches import Batch, filled, ints, poison

BEST = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def stacked(batch):
    return torch.stack(batch.q), torch.stack(batch.k).cpu(), torch.stack(batch.v).cpu()


def offloaded(ops, batch, tail=0, **options):
    q, k, v = stacked(batch)
    if tail:
        options |= {"k_tail": k[:, -tail:].to(q.device), "v_tail": v[:, -tail:].to(q.device)}
        k, v = k[:, :-tail], v[:, :-tail]
    out = poison((*q.shape[:3], v.shape[3]), options.pop("out_dtype", q.dtype), q.device)
    return [x.flatten(0, 1) for x in ops.offloaded_attention(q, k, v, out=out, return_lse=True, **options)]


@pytest.fixture
def copied(ops, monkeypatch):
    """The token count of each chunk that is copied."""
    stager, counts = importlib.import_module(f"{ops.__name__}._offload.staging").Stager, []
    fill = stager._fill
    monkeypatch.setattr(stager, "_fill", lambda *a: (counts.append(sum(k.shape[1] for k, _ in a[1])), fill(*a))[1])
    return counts


@pytest.mark.kernels_ci
@pytest.mark.parametrize("sizes", [(16, 8), (8, 16), (7, 13), (99, 99)], ids=str)
def test_chunked_prefill_with_any_chunk_sizes(ops, device, sizes):
    batch = Batch(device, [(24, 29)], (2, 1))
    out = ops.chunked_prefill_causal(batch.q[0], batch.k[0].cpu(), batch.v[0].cpu(), *sizes)
    reference.check(out, None, *batch.q, *batch.k, *batch.v, visible=reference.band(24, 29, right=0))


def test_every_option_at_once(ops, device):
    batch = Batch(device, [(20, 50)] * 2, dims=(32, 16))
    options = {"causal": True, "window": 25, "softcap": 2.0, "sinks": batch.randn(4), "scale": 0.4}
    batch.check(offloaded(ops, batch, tail=11, q_chunk_size=16, kv_chunk_size=17, **options), **options)


def test_no_chunking_changes_the_answer(ops):
    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.data())
    def check(data):
        queries, keys = data.draw(st.integers(1, 400)), data.draw(st.integers(1, 400))
        batch = Batch(BEST, [(queries, keys)] * data.draw(st.integers(1, 2)))
        options = {"causal": data.draw(st.booleans()), "window": data.draw(st.none() | st.integers(1, 300))}
        sizes = {name: data.draw(st.integers(30, 400)) for name in ("q_chunk_size", "kv_chunk_size")}
        batch.check(offloaded(ops, batch, data.draw(st.integers(0, keys)), **options, **sizes), **options)

    check()


def test_fp8_on_the_host_and_an_unscaled_tail(ops, device):
    batch, tail = Batch(device, [(3, 40)], kv_dtype=torch.float8_e4m3fn), Batch(device, [(3, 3)], seed=1)
    scales = torch.tensor([0.5, 2.0], device=device)
    options = {"k_tail": tail.k[0], "v_tail": tail.v[0], "k_scale": scales, "v_scale": 3.0, "return_lse": True}
    result = ops.offloaded_attention(batch.q[0], batch.k[0].cpu(), batch.v[0].cpu(), kv_chunk_size=16, **options)
    k, v = torch.cat([batch.k[0].float() * scales[:, None], *tail.k]), torch.cat([batch.v[0].float() * 3, *tail.v])
    reference.check(*result, batch.q[0], k, v)


def test_left_padding_that_holds_nan(ops, device):
    batch = Batch(device, [(4, 40), (4, 9), (4, 0)])
    k, v = (poison((3, 40, 2, 32), torch.float16, "cpu") for _ in range(2))
    for row, length in enumerate(batch.kv_lens):
        k[row, 40 - length :], v[row, 40 - length :] = batch.k[row], batch.v[row]
    options = {"causal": True, "kv_starts": ints([0, 31, 40], device), "kv_chunk_size": 16, "return_lse": True}
    batch.check([x.flatten(0, 1) for x in ops.offloaded_attention(torch.stack(batch.q), k, v, **options)], True)


@pytest.mark.parametrize("keys, expected", [(3, 0.75), (0, 0)])
def test_a_sink_counts_once(ops, device, keys, expected):
    v, sinks = filled([1] * keys, "cpu"), torch.zeros(1, device=device)
    out, lse = ops.offloaded_attention(filled([0], device), v, v, sinks=sinks, kv_chunk_size=1, return_lse=True)
    assert (out == expected).all() and lse.exp().item() == pytest.approx(keys + 1)


def test_partial_results_are_not_rounded(ops):
    """In bf16, a running mean of 1 would never notice one more key of 2."""
    v = filled([1] * 256 + [2] * 64, "cpu", dtype=torch.bfloat16)
    out = ops.offloaded_attention(filled([0], BEST, dtype=v.dtype), v, v, kv_chunk_size=1)
    assert (out == torch.tensor(1.2, dtype=v.dtype)).all()


def test_keys_that_no_query_sees_are_not_copied(ops, copied):
    batch = Batch(BEST, [(10, 1000)])
    batch.check(offloaded(ops, batch, causal=True, window=91, kv_chunk_size=64), True, 91)
    assert sum(copied) == 100
    copied.clear()
    offloaded(ops, Batch(BEST, [(512, 512)]), causal=True, q_chunk_size=128)
    assert copied == [512, 384, 256, 128]


def test_the_first_chunks_of_a_long_prompt_are_small(ops, copied, monkeypatch):
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._offload.stream"), "FIRST_CHUNK_BYTES", 1)
    batch = Batch(BEST, [(1100, 1100)])
    batch.check(offloaded(ops, batch, causal=True), True)
    assert copied == [128, 256, 384, 332]


@pytest.mark.parametrize("layout", ["memory-mapped", "heads first", "tokens first", "fused", "strided dim"])
def test_host_layouts(ops, tmp_path, layout):
    batch = Batch(BEST, [(5, 70)] * 2)
    q, k, v = stacked(batch)
    if layout == "memory-mapped":
        np.save(tmp_path / "kv.npy", torch.stack([k, v]).numpy())
        k, v = torch.from_numpy(np.load(tmp_path / "kv.npy", mmap_mode="c"))
    elif layout == "fused":
        k, v = torch.cat([k, v], 2).split(2, 2)
    else:
        dims = {"heads first": (1, 2), "tokens first": (0, 1), "strided dim": (2, 3)}[layout]
        k, v = (x.transpose(*dims).contiguous().transpose(*dims) for x in (k, v))
    for place in [lambda x: x, torch.Tensor.pin_memory][: 1 + q.is_cuda]:
        result = ops.offloaded_attention(q, place(k), place(v), kv_chunk_size=32, return_lse=True)
        batch.check([x.flatten(0, 1) for x in result])


def test_the_least_budget_is_named_and_works(ops, copied):
    batch = Batch(BEST, [(200, 300)] * 2)
    with pytest.raises(ValueError, match=r"budget must be at least \d+ bytes for these shapes, got 1000") as caught:
        offloaded(ops, batch, budget=1000)
    least = int(re.search(r"\d+", str(caught.value))[0])
    with pytest.raises(ValueError, match=f"at least {least} bytes"):
        offloaded(ops, batch, budget=least - 1)
    batch.check(offloaded(ops, batch, budget=least, causal=True), True)
    assert max(copied) == 128


def test_the_output_may_replace_the_queries(ops):
    batch = Batch(BEST, [(300, 300)])
    q, k, v = stacked(batch)
    result = ops.offloaded_attention(q, k, v, causal=True, kv_chunk_size=128, out=q, return_lse=True)
    batch.check([x[0] for x in result], True)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
def test_empty_dimensions(ops, shape):
    kv = torch.ones(shape[0], shape[2], 1, 16)
    out, lse = ops.offloaded_attention(torch.ones(*shape[:2], 2, 16, device=BEST), kv, kv, return_lse=True)
    assert out.shape == (*shape[:2], 2, 16) and not out.any() and lse.isneginf().all()


def test_compiles_as_one_graph_and_refuses_gradients(ops):
    q, k, v = stacked(Batch(BEST, [(9, 40)]))

    def run(q):
        return ops.offloaded_attention(q, k, v, causal=True, kv_chunk_size=16, return_lse=True)

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(q), run(q), rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="forward only"):
        run(q.requires_grad_())[0].sum().backward()


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"k": torch.ones(2, 9, 1, 16, device="meta")}, ValueError, "k must be on cpu, got meta"),
        ({"k": torch.ones(3, 9, 1, 16), "v": torch.ones(3, 9, 1, 16)}, ValueError, "one row for each of q's"),
        ({"v": torch.ones(2, 8, 1, 16)}, ValueError, "may differ only in head dim"),
        ({"k_tail": torch.ones(2, 1, 1, 16)}, ValueError, "v_tail is None"),
        ({"k_tail": torch.ones(2, 1, 2, 16), "v_tail": torch.ones(2, 1, 1, 16)}, ValueError, "k_tail must have shape"),
        ({"kv_chunk_size": 0}, ValueError, "kv_chunk_size must be at least 1"),
        ({"budget": 1e9}, TypeError, "budget must be an integer"),
    ],
)
def test_bad_arguments(ops, change, error, message):
    arguments = {"q": torch.ones(2, 3, 2, 16), "k": torch.ones(2, 9, 1, 16), "v": torch.ones(2, 9, 1, 16)}
    with pytest.raises(error, match=message):
        ops.offloaded_attention(**arguments | change)


def test_four_chunks_of_queries_share_each_copy_of_the_keys(ops, monkeypatch):
    stager, copied = importlib.import_module(f"{ops.__name__}._offload.staging").Stager, []
    fill = stager._fill
    monkeypatch.setattr(stager, "_fill", lambda *a: (copied.append(sum(k.shape[1] for k, _ in a[1])), fill(*a))[1])
    q, k, v = (torch.randn(1024, heads, 16) for heads in (8, 1, 1))
    out = ops.chunked_prefill_causal(q, k, v, 128, 128)
    reference.check(out, None, q, k, v, visible=reference.band(1024, 1024, right=0))
    assert sum(copied) == 512 + 1024
