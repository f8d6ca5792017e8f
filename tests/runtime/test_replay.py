"""A call that is like an earlier one repeats its launches. It must start exactly what a first call would."""

import concurrent.futures
import importlib
import types
import weakref

import pytest
import torch

from batches import Batch, ints

GPU = torch.device("cuda")


@pytest.fixture
def cache(ops):
    return importlib.import_module(f"{ops.__name__}._runtime.launch_cache")


@pytest.fixture
def card(ops, monkeypatch):
    """A card for CPU tensors that only notes what is started on it, and whether that was a repeat."""
    pytest.importorskip("triton")
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    started = []

    def plain(x):
        return tuple(map(plain, x)) if isinstance(x, tuple) else x.data_ptr() if isinstance(x, torch.Tensor) else x

    def launch(kernel, programs, device, /, **arguments):

        def repeat(programs, y, z, stream, function, metadata, *rest):
            started.append((True, kernel, programs, rest[3:]))

        started.append((False, kernel, programs, tuple(plain(arguments[name]) for name in kernel.arg_names)))
        if driver.this_thread.tape is not None:
            compiled = types.SimpleNamespace(run=repeat, function=0, packed_metadata=())
            driver.this_thread.tape.launches.append(driver.Launch(kernel, programs, arguments, compiled))

    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._runtime.dispatch"), "uses_triton", lambda _: True)
    monkeypatch.setattr(driver, "allocate", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    monkeypatch.setattr(driver, "launch", launch)
    monkeypatch.setattr(driver, "current_stream", lambda tensor: 0)
    return started


def decode(batch=3, dtype=torch.float16):
    k, v = torch.zeros(2, 9, 16, 2, 32, dtype=dtype)
    return torch.zeros(batch, 4, 32, dtype=dtype), k, v, ints([[0] * 999] * batch, "cpu"), ints([5] * batch, "cpu")


def test_a_repeat_has_the_arguments_of_a_first_call(ops, cache, card):
    earlier = decode()
    ops.paged_attention(*earlier, return_lse=True)
    inputs, runs = decode(), []
    for is_repeat in True, False:
        card.clear()
        results = ops.paged_attention(*inputs, return_lse=True)
        assert len(card) == 3 and {entry[0] for entry in card} == {is_repeat}
        assert [x.shape for x in results] == [(3, 4, 32), (3, 4)]
        names = {x.data_ptr(): f"tensor {index}" for index, x in enumerate((*inputs, *results))}

        def rename(x, names=names):
            if isinstance(x, tuple):
                return tuple(map(rename, x))
            return (
                names.setdefault(x, f"scratch {len(names)}") if isinstance(x, int) and x > 2**20 and x % 8 == 0 else x
            )

        runs.append([rename(entry[1:]) for entry in card])
        assert len(names) == 10
        cache.entries.clear()
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v, table, lens: (*decode(4), {}),
        lambda q, k, v, table, lens: (*decode(dtype=torch.bfloat16), {}),
        lambda q, k, v, table, lens: (q.transpose(0, 1).contiguous().transpose(0, 1), k, v, table, lens, {}),
        lambda q, k, v, table, lens: (q.new_zeros(q.numel() + 1)[1:].view_as(q), k, v, table, lens, {}),
        lambda q, k, v, table, lens: (q, k, k, table, lens, {}),
        lambda q, k, v, table, lens: (q, k, v, table, lens.long(), {}),
        lambda q, k, v, table, lens: (q, k, v, table, lens, {"window": 3}),
        lambda q, k, v, table, lens: (q, k, v, table, lens, {"scale": 0.5}),
    ],
    ids="batch dtype strides alignment aliasing indices option value".split(),
)
def test_any_other_call_is_no_repeat(ops, card, change):
    ops.paged_attention(*decode(), scale=0.25)
    *inputs, options = change(*decode())
    card.clear()
    ops.paged_attention(*inputs, **{"scale": 0.25} | options)
    assert card and not any(entry[0] for entry in card)


def test_a_repeat_still_checks_and_copies(ops, card, monkeypatch):
    q, k, v, table, lens = decode()
    ops.paged_attention(q, k, v, table, lens, window=1)
    with pytest.raises(TypeError, match="window must be an integer"):
        ops.paged_attention(q, k, v, table, lens, window=True)
    assert ops.paged_attention(q.clone().requires_grad_(), k, v, table, lens, window=1).requires_grad

    spaced = ints([[5, 0]] * 3, "cpu")[:, 0]
    for _ in range(2):
        card.clear()
        ops.paged_attention(q, k, v, table, spaced)
        assert not any(spaced.data_ptr() in entry[3] for entry in card)

    apart, (together, beside) = torch.zeros_like(q), torch.zeros(2, *q.shape, dtype=q.dtype)
    for _ in range(2):
        version = apart._version
        ops.paged_attention(q, k, v, table, lens, out=apart)
        assert apart._version > version
    card.clear()
    ops.paged_attention(together, k, v, table, lens, out=beside)
    assert str(beside.data_ptr()) not in str([entry[3] for entry in card])

    monkeypatch.setenv("INFER_OPS_DEBUG", "1")
    with pytest.raises(ValueError, match=r"kv_lens\[0\]"):
        ops.paged_attention(q, k, v, table, -lens, window=1)


def test_scripts_are_bounded(ops, cache, card, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 4)
    for window in range(1, 12):
        ops.paged_attention(*decode(), window=window)
        assert 0 < len(cache.entries) <= 4


@pytest.mark.parametrize("reason", ["debug", "rocm"])
def test_one_switch_turns_every_repeat_off(ops, cache, card, monkeypatch, reason):
    """On ROCm, a kernel that was compiled for a tensor under 2 GiB must not meet a larger one."""
    q, k, v, _, lens = decode()
    sums = ints([0, 1, 2, 3], "cpu")
    calls = [
        lambda: ops.paged_attention(*decode()),
        lambda: ops.extend_attention_fwd(
            q, q[:, :2], q[:, :2], q + 0, k[0], v[0], sums, sums, lens, None, True, None, 1
        ),
    ]
    for call in calls * 2:
        card.clear()
        call()
    assert card and all(entry[0] for entry in card)

    if reason == "debug":
        monkeypatch.setenv("INFER_OPS_DEBUG", "1")
    else:
        monkeypatch.setattr(cache, "_IS_ROCM", True)
    for call in calls * 2:
        card.clear()
        call()
        assert card and not any(entry[0] for entry in card)


@pytest.mark.parametrize("is_rocm", [False, True])
def test_the_switch_covers_launches_by_variant(ops, cache, monkeypatch, is_rocm):
    pytest.importorskip("triton")
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    started = []

    class Kernel:
        fn = None
        arg_names = ["a", "b"]

        def __getitem__(self, grid):
            started.append("through Triton")
            compiled = types.SimpleNamespace(
                run=lambda *rest: started.append(rest[-2:]), function=0, packed_metadata=()
            )
            return lambda **arguments: compiled

    monkeypatch.setattr(cache, "_IS_ROCM", is_rocm)
    monkeypatch.setattr(driver.private, "current_gpu", lambda: 0)
    monkeypatch.setattr(driver.private, "current_stream_handle", lambda gpu: 0)
    monkeypatch.setattr(driver, "bind_context", lambda gpu: None)
    for number in range(2):
        driver.launch(Kernel(), 1, torch.device("cuda:0"), variant="same", b=number, a=7, num_warps=4)
    assert started == ["through Triton", "through Triton" if is_rocm else (7, 1)]


def test_a_name_is_part_of_the_key(ops, cache, card):
    replay = importlib.import_module(f"{ops.__name__}._runtime.replay")
    inputs = decode()
    repeats = []
    for name in "int4", "int4", "fp8":
        card.clear()
        replay.run("attend", (*inputs, name), lambda: ops.paged_attention(*inputs))
        repeats.append(card[0][0])
    assert repeats == [False, True, False]


@pytest.mark.gpu
def test_a_threads_first_use_of_cuda_may_be_a_tma_kernel(ops):
    q = torch.randn(4, 561, 6, 128, dtype=torch.bfloat16, device=GPU)
    expected = ops.attention(q, q, q)
    ops.attention(q, q, q)  # leaves a freed block, so that the thread's allocation needs no call to CUDA either
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(ops.attention, q, q, q).result(), expected)


@pytest.mark.gpu
def test_repeats_on_new_tensors_and_another_stream(ops, cache):
    for seed in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            batch = Batch(GPU, [(1, 30000), (1, 5), (1, 900)], (32, 8), (128, 128), torch.bfloat16, seed=seed)
            k, v, table, lengths = batch.pages(16)
            slots = table[range(3), (lengths - 1) // 16] * 16 + (lengths - 1) % 16
            k.flatten(0, 1)[slots], v.flatten(0, 1)[slots] = 0, 0
            ops.write_kv(*(torch.stack([x[-1] for x in part]) for part in (batch.k, batch.v)), k, v, slots)
            batch.check(ops.paged_attention(torch.cat(batch.q), k, v, table, lengths, return_lse=True), causal=True)
        assert len(cache.entries) == 2 and all(cache.entries.values())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_a_prefill_repeats_on_new_tensors(ops, cache, layout):
    """On Hopper, its descriptors must follow the tensors."""
    batches = [Batch(GPU, [(300, 700), (2, 90)], (4, 2), (128, 128), torch.bfloat16, seed=seed) for seed in range(3)]
    results = [getattr(batch, layout)(ops, causal=True) for batch in batches]
    assert len(cache.entries) == 1 and all(cache.entries.values())
    for batch, result in zip(batches, results, strict=True):
        batch.check(result, causal=True)


def test_a_repeat_moves_a_descriptor_to_its_own_tensor_and_keeps_none_alive(ops, card, monkeypatch):
    replay = importlib.import_module(f"{ops.__name__}._runtime.replay")
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    monkeypatch.setattr(driver, "bind_context", lambda gpu: None)
    kernel = types.SimpleNamespace(arg_names=["source"])

    class Descriptor:
        def __init__(self, base):
            self.base, self.block_shape = base, [4]

    def call(tensor):
        replay.run("copy", [tensor], lambda: driver.launch(kernel, 1, tensor.device, source=Descriptor(tensor)))

    first, second = torch.zeros(8), torch.zeros(8)
    reference = weakref.ref(first)
    call(first)
    call(second)
    is_repeat, _, _, (descriptor,) = card.pop()
    assert is_repeat and descriptor.base is second and descriptor.block_shape == [4]
    card.clear()
    del first
    assert reference() is None
