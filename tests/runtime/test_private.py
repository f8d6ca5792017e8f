"""Each private name of torch, Triton and Python that the runtime uses still does what its public equivalent does."""

import gc
import importlib
import re
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture
def private(ops):
    return importlib.import_module(f"{ops.__name__}._runtime.private")


def test_dispatch_modes_are_counted(private):
    assert private.active_dispatch_modes() == 0
    with TorchDispatchMode():
        assert private.active_dispatch_modes() == 1


def test_tensors_are_copied_in_pairs(private):
    targets = [torch.zeros(1), torch.zeros(2)]
    private.copy_each(targets, [torch.ones(1), torch.full((2,), 2.0)])
    assert torch.cat(targets).tolist() == [1, 2, 2]


def test_the_environment_is_seen_as_it_changes(private, monkeypatch):
    name = private.encode_for_environment("INFER_OPS_TEST")
    assert name not in private.environment
    monkeypatch.setenv("INFER_OPS_TEST", "1")
    assert private.environment[name] == private.encode_for_environment("1")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_a_cuda_build_has_the_gpu_functions(private):
    assert callable(private.current_gpu)
    assert callable(private.current_stream_handle)
    assert callable(private.empty_strided_on_gpu)


@pytest.mark.gpu
def test_the_gpu_functions_equal_the_public_ones(private):
    assert private.current_gpu() == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream_handle(private.current_gpu()) == stream.cuda_stream
    tensor = private.empty_strided_on_gpu((2, 3), (1, 2), torch.int8)
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cuda) == ((2, 3), (1, 2), torch.int8, True)


@pytest.mark.gpu
def test_a_starter_runs_a_compiled_kernel(ops, private):
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    cache = torch.zeros(4, 1, 16, device="cuda")
    with driver.record() as tape:
        ops.write_kv(torch.ones(1, 1, 16, device="cuda"), None, cache, None, torch.tensor([2], device="cuda"))
    cache.zero_()
    (launch,) = tape.launches
    private.load(launch.compiled)
    start, leading = private.starter(launch.compiled)
    arguments = [launch.arguments[name] for name in launch.kernel.arg_names]
    start(launch.programs, 1, 1, torch.cuda.current_stream().cuda_stream, *leading, *arguments)
    assert cache.sum((1, 2)).tolist() == [0, 0, 16, 0]


@pytest.mark.gpu
def test_launches_share_a_variant_if_they_share_a_compiled_kernel(ops, private):
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    with driver.record() as tape:
        for rows, dtype in (2, torch.float32), (3, torch.float32), (2, torch.float16):
            ops.sample(torch.zeros(rows, 4096, dtype=dtype, device="cuda"), 0.0)
    variants = [private.variant(each.kernel, each.arguments, torch.cuda.current_device()) for each in tape.launches]
    compiled = [id(each.compiled) for each in tape.launches]
    pairs = set(zip(variants, compiled, strict=True))
    assert len(pairs) == len(set(variants)) == len(set(compiled)) < len(tape.launches)


def test_a_kernel_that_is_started_directly_outlives_tritons_cache(private):
    pytest.importorskip("triton")
    compiled = type("Compiled", (), {"run": print, "function": 0, "packed_metadata": ()})()
    reference = weakref.ref(compiled)
    private.starter(compiled)
    del compiled
    gc.collect()
    assert reference() is not None


def test_the_interpreter_has_the_methods_that_we_mend(private):
    pytest.importorskip("triton")
    builder_class, _ = private.interpreter_classes()
    assert callable(builder_class.create_splat) and callable(builder_class.create_dot)


def test_no_other_file_uses_a_private_name_of_torch_or_triton(build_dir):
    pattern = re.compile(r"\b(?:torch|triton)(?:\.\w+)*\._[A-Za-z]\w*|triton\.runtime")
    files = [file for file in build_dir.rglob("*.py") if file.name not in ("private.py", "versions.py")]
    assert {file.name: found for file in files if (found := pattern.findall(file.read_text("utf-8")))} == {}
