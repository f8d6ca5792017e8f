"""A call that is like an earlier one repeats its launches. It must start exactly what a first call would."""

import gc
import importlib
import types
import weakref

import pytest
import torch

from batches import Batch, ints

GPU = torch.device("cuda")


@pytest.fixture
def replay(ops):
    module = importlib.import_module(f"{ops.__name__}._runtime.replay")
    module.scripts.clear()
    yield module
    module.scripts.clear()


@pytest.fixture
def card(ops, replay, monkeypatch):
    """A card for CPU tensors that only notes what is started on it, and whether that was a repeat."""
    pytest.importorskip("triton")
    runtime, started = replay.driver, []

    def plain(x):
        return tuple(map(plain, x)) if isinstance(x, tuple) else x.data_ptr() if isinstance(x, torch.Tensor) else x

    def launch(kernel, programs, device, *arguments, **options):
        def repeat(programs, y, z, stream, function, metadata, *rest):
            started.append((True, kernel, programs, rest[3:]))

        started.append((False, kernel, programs, plain(arguments)))
        if runtime.recorder.tape is not None:
            compiled = types.SimpleNamespace(run=repeat, function=0, packed_metadata=())
            runtime.recorder.tape.launches.append(runtime.Launch(kernel, programs, arguments, options, compiled))

    monkeypatch.setattr(
        importlib.import_module(f"{ops.__name__}._runtime.dispatch"), "uses_triton", lambda tensor: True
    )
    monkeypatch.setattr(runtime, "allocate", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    monkeypatch.setattr(runtime, "launch", launch)
    monkeypatch.setattr(runtime, "current_stream", lambda tensor: 0)
    return started


def decode(batch=3, dtype=torch.float16):
    k, v = torch.zeros(2, 9, 16, 2, 32, dtype=dtype)
    return torch.zeros(batch, 4, 32, dtype=dtype), k, v, ints([[0] * 999] * batch, "cpu"), ints([5] * batch, "cpu")


def test_a_kernel_that_is_started_directly_outlives_tritons_cache(replay):
    pytest.importorskip("triton")
    compiled = type("Compiled", (), {"run": print, "function": 0, "packed_metadata": ()})()
    reference = weakref.ref(compiled)
    replay.driver.starter(compiled)
    del compiled
    gc.collect()
    assert reference() is not None


def test_a_repeat_has_the_arguments_of_a_first_call(ops, replay, card):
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
        replay.scripts.clear()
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


def test_scripts_are_bounded(ops, replay, card, monkeypatch):
    monkeypatch.setattr(replay, "MAX_SCRIPTS", 4)
    for window in range(1, 12):
        ops.paged_attention(*decode(), window=window)
        assert 0 < len(replay.scripts) <= 4


@pytest.mark.gpu
def test_repeats_on_new_tensors_and_another_stream(ops, replay):
    for seed in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            batch = Batch(GPU, [(1, 30000), (1, 5), (1, 900)], (32, 8), (128, 128), torch.bfloat16, seed=seed)
            k, v, table, lengths = batch.pages(16)
            slots = table[range(3), (lengths - 1) // 16] * 16 + (lengths - 1) % 16
            k.flatten(0, 1)[slots], v.flatten(0, 1)[slots] = 0, 0
            ops.write_kv(*(torch.stack([x[-1] for x in part]) for part in (batch.k, batch.v)), k, v, slots)
            batch.check(ops.paged_attention(torch.cat(batch.q), k, v, table, lengths, return_lse=True), causal=True)
        assert len(replay.scripts) == 2 and all(replay.scripts.values())
