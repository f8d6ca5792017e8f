"""The order of copies and kernels, and the memory that offloading takes."""

import importlib

import pytest
import torch

import models
from batches import Batch, filled

GPU = torch.device("cuda")
STALL_CYCLES = 10**8
pytestmark = pytest.mark.gpu


@pytest.fixture(params=["compute", "copy"])
def stall(request, ops):
    """Holds one of the two streams up for some 50 ms. The test runs on a stream that is not the default."""
    staging = importlib.import_module(f"{ops.__name__}._offload.staging")
    compute = torch.cuda.Stream()
    stream = compute if request.param == "compute" else staging.copy_stream(compute.device)

    def sleep(cycles=STALL_CYCLES):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)

    with torch.cuda.stream(compute):
        yield sleep
    torch.cuda.synchronize()


@pytest.fixture
def stall_each_launch(ops, stall, monkeypatch):
    stream = importlib.import_module(f"{ops.__name__}._offload.stream")
    launch = stream._launch
    monkeypatch.setattr(stream, "_launch", lambda *arguments: (stall(STALL_CYCLES // 20), launch(*arguments)))


def mean(ops, v):
    return ops.offloaded_attention(torch.zeros(1, 1, 16, dtype=v.dtype, device=GPU), v, v, kv_chunk_size=16)


def ramp(pinned):
    """Nine chunks, which go round the buffers three times. Their mean is 5."""
    v = filled([value for value in range(1, 10) for _ in range(16)], "cpu")
    return v.pin_memory() if pinned else v


@pytest.mark.parametrize("pinned", [False, True])
def test_back_to_back_calls_on_a_source_that_is_rewritten(ops, stall, stall_each_launch, pinned):
    v, results = ramp(pinned), []
    mean(ops, v)
    for _ in range(3):
        stall()
        results.append(mean(ops, v))
        v += 10
    assert [result.unique().tolist() for result in results] == [[5], [15], [25]]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("rows, tail", [(1, 0), (2, 300), (1, 2400)])
def test_a_prompt_whose_chunks_grow(ops, stall, stall_each_launch, monkeypatch, pinned, rows, tail):
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._offload.stream"), "FIRST_CHUNK_BYTES", 1)
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._offload.staging"), "BOUNCE_BYTES", 2**14)
    batch = Batch(GPU, [(1100, 2500)] * rows)
    q, k, v = (torch.stack(x) for x in (batch.q, batch.k, batch.v))
    host = [x[:, : 2500 - tail].cpu() for x in (k, v)]
    host = [x.pin_memory() if pinned else x for x in host]
    options = {"k_tail": k[:, 2500 - tail :], "v_tail": v[:, 2500 - tail :], "kv_chunk_size": 640}
    stall()
    result = ops.offloaded_attention(q, *host, causal=True, return_lse=True, **options)
    batch.check([x.flatten(0, 1) for x in result], True)


@pytest.mark.parametrize("dense", [False, True])
def test_waits_for_a_pending_write_to_the_host(ops, stall, dense):
    memory, ones = torch.zeros(64, 1, 32).half().pin_memory(), torch.ones(64, 1, 32, device=GPU).half()
    v = memory.view(128, 1, 16) if dense else memory[..., :16]
    mean(ops, v)
    torch.cuda._sleep(STALL_CYCLES)
    memory.copy_(ones, non_blocking=True)
    assert (mean(ops, v) == 1).all()


def test_a_call_that_raises_halfway_leaves_nothing_behind(ops, stall, monkeypatch):
    stream, v = importlib.import_module(f"{ops.__name__}._offload.stream"), ramp(True)
    mean(ops, v)
    launch, outcomes = stream._launch, iter([True, True, False])

    def fail_third(*arguments):
        if not next(outcomes, True):
            raise KeyboardInterrupt
        launch(*arguments)

    monkeypatch.setattr(stream, "_launch", fail_third)
    stall()
    with pytest.raises(KeyboardInterrupt):
        mean(ops, v)
    neighbours = [torch.zeros(size, dtype=torch.uint8, device=GPU) for size in range(512, 8192, 512)]
    assert (mean(ops, v + 1) == 6).all() and not any(x.any() for x in neighbours)


@pytest.mark.parametrize("cache_budget", [0, 40_000])
def test_the_cache_under_a_stall(ops, stall, stall_each_launch, cache_budget):
    model = models.tiny("llama", GPU)
    ids = torch.randint(1, models.VOCABULARY, (2, 700), generator=torch.Generator().manual_seed(0)).to(GPU)
    expected = model(ids).logits
    model.set_attn_implementation(ops.hf.register())
    cache, logits = ops.hf.OffloadedCache(model.config, cache_budget, workspace=600_000), []
    for chunk in ids.split([400, 1, 296, 1, 1, 1], 1):
        stall()
        logits.append(model(chunk, **{models.CACHE: cache}).logits)
    torch.testing.assert_close(torch.cat(logits, 1), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sinks, window", [(False, None), (True, None), (True, 500)])
def test_runs_on_the_hopper_kernel(ops, monkeypatch, causal, sinks, window):
    launch = importlib.import_module(f"{ops.__name__}._attention.launch.portable")
    portable = launch._launch

    def only_for_a_few_queries(call, *rest):
        assert call.queries.tokens < 64, "the portable kernel was chosen"
        portable(call, *rest)

    monkeypatch.setattr(launch, "_launch", only_for_a_few_queries)
    batch = Batch(GPU, [(1100, 1400)] * 2, (32, 8), (128, 128), torch.bfloat16)
    options = {"causal": causal, "window": window, "sinks": 5 + batch.randn(32) if sinks else None}
    q, k, v = torch.stack(batch.q), torch.stack(batch.k).cpu(), torch.stack(batch.v).cpu()
    result = ops.offloaded_attention(q, k, v, q_chunk_size=640, kv_chunk_size=384, return_lse=True, **options)
    batch.check([x.flatten(0, 1) for x in result], **options)


@pytest.mark.parametrize("queries, keys", [(1, 2**17), (2**13, 2**13), (2**13, 2**16), (2**16, 2**16)])
@pytest.mark.parametrize("budget", [2**24, 2**27, 2**30])
def test_gpu_memory_stays_within_the_budget(ops, queries, keys, budget):
    q, v = torch.zeros(queries, 32, 128, dtype=torch.bfloat16, device=GPU), torch.ones(keys, 8, 128).bfloat16()
    out = torch.empty_like(q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.offloaded_attention(q, v, v, causal=True, budget=budget, out=out)
    assert torch.cuda.max_memory_allocated() - before <= budget and (out == 1).all()


def test_blocks_of_several_sizes_reserve_no_more_than_the_budget(ops):
    q, v = torch.zeros(2**17, 32, 128, dtype=torch.bfloat16, device=GPU), torch.ones(2**17, 8, 128).bfloat16()
    out = torch.empty_like(q)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    ops.offloaded_attention(q, v, v, causal=True, out=out)
    assert torch.cuda.memory_reserved() - before <= 2**30 and (out == 1).all()


def test_the_cache_stays_within_its_workspace_over_two_turns(ops):
    config, workspace = models.transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=8), 2**27
    config._attn_implementation = ops.hf.register()
    cache = ops.hf.OffloadedCache(config, workspace=workspace)
    attend = models.transformers.AttentionInterface()["infer_ops"]
    q, kv = (torch.ones(1, 8192, heads, 128, dtype=torch.bfloat16, device=GPU).transpose(1, 2) for heads in (32, 8))
    before = torch.cuda.memory_allocated()
    for count in 8192, 8192, 1, 1, 8192, 1:
        torch.cuda.reset_peak_memory_stats()
        new = kv[:, :, :count]
        out = attend(None, q[:, :, :count], *cache.update(new, new, 0), None)[0]
        assert torch.cuda.max_memory_allocated() - before - out.nbytes <= workspace and (out == 1).all()
        del out


def test_capture_is_refused(ops):
    q, v = filled([0], GPU), ramp(True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cannot capture"):
        ops.offloaded_attention(q + 1, v, v)


def test_host_memory_follows_the_tokens_and_kernels_read_it(ops):
    pages = importlib.import_module(f"{ops.__name__}._offload.pages")
    k = torch.randn(1, 17039, 8, 128, device=GPU).bfloat16()  # 1.04 times a power of two, with its values
    host = pages.HostTensors([k, k])
    for first in range(0, 17039, 4001):
        host.write(first, [k[:, first : first + 4001]] * 2)
    assert host.capacity < 1.13 * 17039 and all(piece.is_pinned() for piece, _ in host.pieces(17039))
    host.order_reads()
    assert torch.equal(host.mapped()[1][:, :17039], k)
