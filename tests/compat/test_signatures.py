"""Compares the drop-ins' signatures with the originals'. `make test-originals` downloads those, and runs this.

The originals are read as text from their archives, since importing them needs a GPU and their compiled parts.
"""

import ast
import functools
import inspect
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

FOLDER = os.environ.get("INFER_OPS_ORIGINALS")
needs_originals = pytest.mark.skipif(FOLDER is None, reason="`make test-originals` runs it")

FLASHINFER = "activation cascade decode page prefill rope sampling utils".split()
SGLANG = "sglang/kernels/ops/attention/"
# Each module of `compat`: its original's archive, and the files there that define its names.
SOURCES = {
    **{f"flashinfer.{name}": ("flashinfer_python", [f"flashinfer/{name}.py"]) for name in FLASHINFER},
    "flashinfer.mla": ("flashinfer_python", [f"flashinfer/mla/_batch_mla/_{x}.py" for x in ("wrapper", "contracts")]),
    "flashinfer.norm": ("flashinfer_python", ["flashinfer/norm/__init__.py"]),
    "flashinfer.quantization": ("flashinfer_python", ["flashinfer/quantization/packbits.py"]),
    "flash_attn.flash_attn_interface": ("flash_attn", ["flash_attn/flash_attn_interface.py"]),
    "flash_attn.bert_padding": ("flash_attn", ["flash_attn/bert_padding.py"]),
    "flash_attn.layers.rotary": ("flash_attn", ["flash_attn/layers/rotary.py"]),
    "flash_attn_3": ("flash_attn", ["hopper/flash_attn_interface.py"]),
    "vllm_flash_attn": ("vllm", ["vllm/vllm_flash_attn/flash_attn_interface.py"]),
    "sglang": ("sglang", [SGLANG + "extend_attention.py", SGLANG + "decode_attention.py"]),
    "sgl_kernel": ("sglang", [f"sglang/kernels/ops/speculative/{name}.py" for name in ("sampling", "tree")]),
}
# In the originals these are assigned or imported, and have no signature in the text.
ASSIGNED = {"has_flashinfer_jit_cache", "index_first_axis", "single_prefill_with_kv_cache_return_lse"}
# They compile or choose the original's own kernels.
MISSING_METHODS = {"prewarm_paged_kv_stride_variant", "resolved_backend", "use_tensor_cores"}
# vLLM calls these by keyword. Its scheduler lacks an argument in the middle of FlashAttention-3's.
BY_KEYWORD = {"vllm_flash_attn.get_scheduler_metadata"}
CONSTANTS = {"torch": torch, "DEFAULT_FA_VERSION": 2}


@functools.cache
def source(project, path):
    (archive,) = Path(FOLDER).glob(f"{project}-*")
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            return ast.parse(wheel.read(path))
    with tarfile.open(archive) as sources:
        return ast.parse(sources.extractfile(f"{archive.name.removesuffix('.tar.gz')}/{path}").read())


def definitions(node):
    """The last of each name, which follows any overloads."""
    return {each.name: each for each in node.body if isinstance(each, (ast.FunctionDef, ast.ClassDef))}


def parameters(function):
    """The positional names in order, and each name's default, or `empty`."""
    given = function.args
    positional = [each.arg for each in given.posonlyargs + given.args]
    nodes = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    values = [inspect.Parameter.empty if node is None else eval(ast.unparse(node), CONSTANTS) for node in nodes]
    defaults = dict(zip(positional + [each.arg for each in given.kwonlyargs], values, strict=True))
    defaults.pop("cls", None)
    return [name for name in positional if name != "cls"], defaults


def faults(ours, theirs, newer=(), by_keyword=False):
    """How a call of the original could fail or mean something else here. `newer` is what our `**newer` takes."""
    own = inspect.signature(ours).parameters
    order, defaults = parameters(theirs)
    found = []
    if "newer" in own:
        order = [name for name in order if name in own]
    own_order = [name for name, each in own.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    takes_anything = "kwargs" in own
    if own_order[: len(order)] != order and not by_keyword and not takes_anything:
        found.append(f"the order is {own_order}, not {order}")
    for name, default in defaults.items():
        if name not in own:
            if not takes_anything and not ("newer" in own and name in newer):
                found.append(f"{name} is missing")
        elif default is not inspect.Parameter.empty and own[name].default != default:
            found.append(f"{name} defaults to {own[name].default!r}, not {default!r}")
    for name, each in own.items():
        is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_required and name not in defaults and not theirs.args.kwarg:
            found.append(f"{name} is required only here")
    return found


def newer_keywords(ops):
    options = ops.compat._flash.options
    return {*inspect.signature(options.read).parameters, *options.HINTS, *options.UNSUPPORTED}


def class_faults(ours, theirs):
    methods = definitions(theirs)
    for name, method in methods.items():
        if name in MISSING_METHODS or (name.startswith("_") and name != "__init__"):
            continue
        if not hasattr(ours, name):
            yield f"{name} is missing"
        elif not isinstance(getattr(ours, name), property):
            yield from (f"{name}: {fault}" for fault in faults(getattr(ours, name), method))
    if "_plan_impl" in methods:  # it names what the decode wrapper's `plan` takes as `**kwargs`
        yield from (f"plan: {fault}" for fault in faults(ours.plan, methods["_plan_impl"]))


@needs_originals
@pytest.mark.parametrize("module_name", SOURCES)
def test_every_call_of_the_original_means_the_same_here(ops, module_name):
    project, paths = SOURCES[module_name]
    originals = {name: node for path in paths for name, node in definitions(source(project, path)).items()}
    module = functools.reduce(getattr, module_name.split("."), ops.compat)
    found = {}
    for name in set(module.__all__) - ASSIGNED:
        ours = getattr(module, name)
        if inspect.isclass(ours):
            found[name] = list(class_faults(ours, originals[name]))
        else:
            found[name] = faults(ours, originals[name], newer_keywords(ops), f"{module_name}.{name}" in BY_KEYWORD)
    assert found
    assert {name: each for name, each in found.items() if each} == {}


@needs_originals
@pytest.mark.parametrize("name", ["flash_attn_varlen_func", "flash_attn_with_kvcache"])
def test_the_keywords_of_every_fork_reach_us(ops, name):
    forks = [SOURCES[module] for module in ("flash_attn_3", "vllm_flash_attn")]
    forks.append(("sglang", [SGLANG + "flash_attention.py"]))
    wanted = {}
    for project, (path,) in forks:
        original = definitions(source(project, path)).get(name)
        wanted[project] = set(parameters(original)[1]) if original else set()

    def taken(function):
        return {*inspect.signature(function).parameters, *newer_keywords(ops)}

    assert wanted["sglang"] - taken(getattr(ops.compat.flash_attn_3, name)) == set()
    assert set().union(*wanted.values()) - taken(getattr(ops, name)) == set()


@needs_originals
def test_our_names_are_at_flashinfers_top_level_if_they_are_at_the_originals(ops):
    tree = source("flashinfer_python", "flashinfer/__init__.py")
    theirs = {
        each.asname or each.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for each in node.names
    }
    flashinfer = ops.compat.flashinfer
    modules = {name for name in flashinfer.__all__ if inspect.ismodule(getattr(flashinfer, name))}
    offered = {name for module in modules for name in getattr(flashinfer, module).__all__}
    assert set(flashinfer.__all__) - modules == offered & theirs


@pytest.mark.parametrize(
    ("ours", "fault"),
    [
        (lambda a, b=1, more=0, *, c=2: None, None),
        (lambda b=1, a=0, *, c=2: None, "the order"),
        (lambda a, b=1: None, "c is missing"),
        (lambda a, b=2, *, c=2: None, "b defaults to 2"),
        (lambda a, b=1, *, c=2, d: None, "d is required"),
    ],
)
def test_the_comparison_notices_each_kind_of_difference(ours, fault):
    found = faults(ours, ast.parse("def f(a, b=1, *, c=2): pass").body[0])
    assert [each[: len(fault or "")] for each in found] == ([fault] if fault else [])
