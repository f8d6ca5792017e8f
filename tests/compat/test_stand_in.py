"""`compat.stand_in`, and imports of submodules under an original's name."""

import importlib
import importlib.metadata
import os
import subprocess
import sys

import pytest

NAMES = ("flashinfer", "flash_attn", "flash_attn_interface")
WORKER = """
import torch
from flash_attn.layers.rotary import apply_rotary_emb
from flash_attn_interface import flash_attn_func
from flashinfer.sampling import top_k_sampling_from_probs
import flashinfer.decode

assert flashinfer.decode.fast_decode_plan is flashinfer.fast_decode_plan
print(top_k_sampling_from_probs(torch.tensor([[0.2, 0.7, 0.1]]), 1).item(), flash_attn_func.__module__)
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """Hides any installed original for the test, and leaves no stand-in behind."""

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in NAMES}

    originals = forget()
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    yield
    forget()
    sys.modules.update(originals)


def test_submodules_are_our_own_modules(ops):
    ops.compat.stand_in("flashinfer", "flash_attn")
    assert importlib.import_module("flashinfer.sampling") is ops.compat.flashinfer.sampling
    assert importlib.import_module("flash_attn.layers.rotary") is ops.compat.flash_attn.layers.rotary
    assert ops.compat.flashinfer.sampling.__spec__.name.startswith(ops.__name__)
    assert importlib.metadata.version("flashinfer-python") == ops.compat.flashinfer.__version__
    with pytest.raises(ModuleNotFoundError, match="flashinfer.comm"):
        importlib.import_module("flashinfer.comm")


def test_flashinfers_warm_up_has_nothing_to_build(ops):
    ops.compat.stand_in("flashinfer")
    import flashinfer
    from flashinfer.jit.attention import gen_batch_mla_module
    from flashinfer.jit.core import build_jit_specs

    specs = [gen_batch_mla_module("fa3", 512, 64), flashinfer.decode.gen_batch_decode_module(128)]
    specs += [flashinfer.activation.gen_act_and_mul_module("silu"), flashinfer.page.gen_page_module()]
    assert all(isinstance(spec, flashinfer.jit.JitSpec) for spec in specs)
    assert build_jit_specs(specs, verbose=False) is None
    with pytest.raises(NotImplementedError, match="no compiled batch_mla module"):
        specs[0].build_and_load()


def test_names_that_only_let_flashinfers_tests_load_never_pretend_to_work(ops):
    ops.compat.stand_in("flashinfer")
    from flashinfer import _top_p_renorm_specialized, gemm
    from flashinfer.cuda_utils import checkCudaErrors
    from flashinfer.cutile.cutile_common import is_cuda_tile_available
    from flashinfer.jit.attention.modules import _gen_batch_attention_primary_module
    from flashinfer.jit.core import gen_jit_spec

    assert not is_cuda_tile_available()
    assert not hasattr(ops.compat.flashinfer, "bmm_fp8")
    assert not hasattr(_top_p_renorm_specialized, "top_p_renorm_probs_specialized")
    builders = gen_jit_spec, _gen_batch_attention_primary_module
    for refusing in gemm.bmm_fp8, gemm.SegmentGEMMWrapper, checkCudaErrors, *builders:
        with pytest.raises(NotImplementedError, match="not supported"):
            refusing("anything")


def test_an_entry_in_sys_modules_also_gives_submodules(ops):
    sys.modules["flashinfer"] = ops.compat.flashinfer
    assert importlib.import_module("flashinfer.prefill") is ops.compat.flashinfer.prefill


def test_a_new_process_gets_the_drop_ins(ops):
    ops.compat.stand_in(*NAMES)
    printed = subprocess.run([sys.executable, "-c", WORKER], check=True, capture_output=True, text=True).stdout
    assert printed == f"1 {ops.compat.flash_attn_3.__name__}\n"


def test_a_folder_of_the_callers_comes_first_and_once(ops, tmp_path):
    for _ in range(2):
        assert ops.compat.stand_in("flash_attn", folder=tmp_path) == tmp_path
    for entries in sys.path, os.environ["PYTHONPATH"].split(os.pathsep):
        assert entries.index(str(tmp_path)) == 0 and entries.count(str(tmp_path)) == 1


def test_a_refused_folder_is_left_as_it_was(ops, tmp_path):
    (tmp_path / "flashinfer.py").write_text("mine = 1")
    with pytest.raises(FileExistsError, match="another flashinfer"):
        ops.compat.stand_in("flash_attn", "flashinfer", folder=tmp_path)
    assert os.listdir(tmp_path) == ["flashinfer.py"]
    assert "flash_attn" not in sys.modules


def test_refusals(ops):
    with pytest.raises(ValueError, match="names must be one of"):
        ops.compat.stand_in("xformers")
    sys.modules["flash_attn"] = os
    with pytest.raises(RuntimeError, match="flash_attn is already imported"):
        ops.compat.stand_in("flashinfer", "flash_attn")
    assert "flashinfer" not in sys.modules
