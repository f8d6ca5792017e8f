"""`kernelize` puts our layers on the modules that transformers marks, and each still gives transformers' result."""

import copy
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping

import models
from generation import prompts, run
from models import transformers

ACTIVATIONS = {
    "SiLU": "silu",
    "GeLU": "gelu",
    "GeluTanh": "gelu_pytorch_tanh",
    "NewGELU": "gelu_new",
    "FastGELU": "gelu_fast",
    "QuickGELU": "quick_gelu",
}
NAMES = ["RMSNorm", "RMSNormZeroCentered", "rotary_pos_emb", *ACTIVATIONS]

pytestmark = [
    pytest.mark.skipif(not transformers.utils.is_kernels_available(), reason="transformers needs another `kernels`"),
    pytest.mark.filterwarnings("ignore:(?s).*No kernel mapping found"),
]


@pytest.fixture
def kernelized(repo_id):
    """Functions are marked once for all models, so they get their own code back afterwards."""
    swapped = []

    def swap(module, device):
        kind = "rocm" if torch.version.hip and device.type == "cuda" else device.type
        layers = {
            name: LayerRepository(repo_id, layer_name=name, revision="v1", trust_remote_code=True) for name in NAMES
        }
        swapped.append((module, kind))
        with use_kernel_mapping({name: {kind: layer} for name, layer in layers.items()}, inherit_mapping=False):
            return kernelize(module, mode=Mode.INFERENCE, device=kind)

    yield swap
    with use_kernel_mapping({}, inherit_mapping=False):
        for module, kind in swapped:
            kernelize(module, mode=Mode.INFERENCE, device=kind)


def marked(layer):
    """Every class or function of transformers' models that carries this mark, after its Python module."""
    pattern = re.compile(rf'@use_kernel_\w+_from_hub\("{layer}"\)\n(?:class|def) (\w+)')
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in pattern.findall(path.read_text()):
            try:
                source = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            except ImportError:  # it needs a library for audio or images
                continue
            yield source, getattr(source, name)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(ops, kernelized, device, name):
    module = transformers.activations.ACT2FN[ACTIVATIONS[name]]
    x = 3 * torch.randn(2, 3, 40, device=device)
    swapped = kernelized(copy.deepcopy(module), device)
    assert swapped.forward.__func__ is getattr(ops.layers, name).forward
    torch.testing.assert_close(swapped(x), module(x))


def test_a_whole_model(ops, kernelized, device, monkeypatch):
    model = models.tiny("qwen3", device)
    inputs = prompts(device, [5, 3])
    expected = model(**inputs).logits
    called = set()
    for name in "rms_norm", "rope", "activation":
        function = getattr(ops.fused, name)
        monkeypatch.setattr(
            ops.fused, name, lambda *args, f=function, **options: called.add(f.__name__) or f(*args, **options)
        )
    torch.testing.assert_close(kernelized(model, device)(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    assert called == {"rms_norm", "rope", "activation"}


def test_the_engine_runs_a_kernelized_model(ops, kernelized):
    model = models.tiny("qwen3", "cpu")
    expected = model.generate(**prompts(), max_new_tokens=3)
    out = run(ops, kernelized(model, torch.device("cpu")), prompts(), max_new_tokens=3)
    assert torch.equal(out.sequences, expected)
    assert out.stats.fused["model.layers.0.mlp"] == "mlp"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_marked_rotation_is_replaced_only_if_it_is_the_usual_one(ops, direction, dynamic):
    def rotate(q, k, cos, sin, unsqueeze_dim=1):
        partners = [torch.cat([-x[..., 4:], x[..., :4]], dim=-1) * direction for x in (q, k)]
        return q * cos + partners[0] * sin, k * cos + partners[1] * sin

    marked_function = use_kernel_forward_from_hub("rotary_pos_emb")(rotate)
    arguments = *torch.randn(2, 1, 2, 3, 8), *torch.randn(2, 1, 3, 8)
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    layer = torch.compile(ops.layers.rotary_pos_emb.forward, fullgraph=direction == 1, dynamic=dynamic, backend=backend)
    torch.testing.assert_close(layer(marked_function, *arguments), rotate(*arguments))
    assert any("rope" in target for target in targets) == (direction == 1)


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "cos_shape", "unsqueeze_dim", "k_dtype", "is_fused"),
    [
        ((2, 3, 3, 8), (2, 3, 3, 8), (3, 8), 1, torch.float32, True),
        ((2, 4, 3, 8), (2, 2, 3, 8), (3, 8), 0, torch.float32, True),
        ((2, 3, 4, 8), (2, 3, 2, 8), (1, 3, 8), -2, torch.float32, True),
        ((3, 4, 8), (3, 2, 8), (3, 8), 1, torch.float32, True),
        ((2, 4, 3, 8), (2, 2, 3, 8), (2, 1, 8), 1, torch.float32, False),
        ((1, 4, 3, 8), (1, 2, 3, 8), (2, 3, 8), 1, torch.float32, False),
        ((2, 2, 4, 3, 8), (2, 2, 4, 3, 8), (2, 3, 8), 1, torch.float32, False),
        ((2, 4, 3, 8), (2, 2, 3, 8), (2, 3, 8), 1, torch.bfloat16, False),
    ],
)
def test_a_rotation_broadcasts_as_transformers_does(
    ops, monkeypatch, q_shape, k_shape, cos_shape, unsqueeze_dim, k_dtype, is_fused
):
    function = importlib.import_module("transformers.models.llama.modeling_llama").apply_rotary_pos_emb
    arguments = torch.randn(q_shape), torch.randn(k_shape).to(k_dtype), *torch.randn(2, *cos_shape), unsqueeze_dim
    rope = mock.Mock(wraps=ops.fused.rope)
    monkeypatch.setattr(ops.fused, "rope", rope)
    torch.testing.assert_close(ops.layers.rotary_pos_emb.forward(function, *arguments), function(*arguments))
    assert rope.called == is_fused


@pytest.mark.sweep
@pytest.mark.parametrize("layer", ["RMSNorm", "RMSNormZeroCentered"])
def test_every_marked_norm(ops, layer):
    x = torch.randn(2, 3, 16) * torch.tensor([1e-3, 1.0, 50.0])[:, None]
    classes = [each for _, each in marked(layer) if "config" not in inspect.signature(each).parameters]
    if layer == "RMSNormZeroCentered" and not classes:
        pytest.skip("this release of transformers marks none")
    assert classes
    for each in classes:
        module = each(16).requires_grad_(False)
        module.weight.normal_()
        result = getattr(ops.layers, layer).forward(module, x)
        torch.testing.assert_close(result, module(x), msg=each.__name__)


@pytest.mark.sweep
def test_every_marked_rotary_embedding(ops):
    q, k = torch.randn(2, 5, 3, 16), torch.randn(2, 1, 3, 16)
    functions = list(marked("rotary_pos_emb"))
    assert functions
    for source, function in functions:
        has_an_angle_for_each_pair = "_apply_rotary_emb" in vars(source)
        cos, sin = torch.randn(2, 2, 3, 8 if has_an_angle_for_each_pair else 16)
        result = ops.layers.rotary_pos_emb.forward(function, q, k, cos, sin)
        torch.testing.assert_close(result, function(q, k, cos, sin), msg=source.__name__)
