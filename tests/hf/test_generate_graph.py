"""The steps of `hf.generate` as CUDA graphs: on a GPU, and on a stand-in that has a graph's limits."""

import contextlib
import functools
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import models
from generation import KINDS, module, prompts, run, speculation

EVERYTHING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "eos_token_id": 5, "min_new_tokens": 9}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
aten = torch.ops.aten


class Tape(TorchDispatchMode):
    """Records ops with their very tensors, and replays them without the Python around them. It warns of syncs."""

    def __init__(self):
        super().__init__()
        self.calls, self.has_run = [], True  # unlike a capture, recording runs the ops

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        masked = op is aten.index.Tensor and any(index is not None and index.dtype == torch.bool for index in args[1])
        if masked or op.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.lift_fresh, aten.isin):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        call = functools.partial(op, *args, **kwargs or {})
        self.calls.append((call, result := call()))
        return result

    def replay(self):
        for call, result in [] if self.has_run else self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.has_run = False


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, ops, monkeypatch):
    """A device on which steps are captured."""
    if request.param == "gpu":
        return "cuda"
    graph = module(ops, "graph")
    cuda = mock.Mock(CUDAGraph=Tape, graph=lambda tape, **_: tape, stream=lambda _: Tape())
    cuda.device = contextlib.nullcontext
    monkeypatch.setattr(graph, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(graph, "_side_stream", mock.Mock())
    on_cuda = torch.device("cuda")
    monkeypatch.setattr(module(ops, "loop"), "Replayer", lambda step, _, may: graph.Replayer(step, on_cuda, may))
    return "cpu"


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", KINDS)
def test_replays_give_the_eager_tokens(ops, place, kind, options):
    model, passes = models.tiny("llama", place), []
    options = options | speculation(kind, device=place) | {"max_new_tokens": 20}
    eager = run(ops, model, prompts(place), disable_compile=True, **options)
    with model.register_forward_hook(lambda *_: passes.append(1)):
        out = run(ops, model, prompts(place), **options)
    assert torch.equal(out.sequences, eager.sequences) and out.stats._replace(replays=0) == eager.stats
    # Python ran the model for the prompt, the warm-up and the capture.
    assert len(passes) == 3 and out.stats.replays == out.stats.steps - 1 >= 3


def test_a_grown_cache_gets_a_new_graph(ops, place, monkeypatch):
    monkeypatch.setattr(module(ops, "loop"), "FIRST_ROOM", 5)
    model, inputs = models.tiny("gemma2", place), prompts(place, (120, 3))
    out = run(ops, model, inputs, max_new_tokens=18)
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=18))
    assert (out.stats.steps, out.stats.replays) == (17, 14)


def test_a_criterion_stops_a_row_between_replays(ops, place):
    model, inputs = models.tiny("llama", place), prompts(place)
    criteria = [lambda ids, scores: torch.tensor([ids.shape[1] > 13, False, False], device=place)]
    options = {"max_new_tokens": 10, "eos_token_id": 63, "stopping_criteria": criteria}
    with torch.inference_mode():
        out = run(ops, model, inputs, **options)
    assert torch.equal(out.sequences, model.generate(**inputs, **options)) and out.stats.replays


@pytest.mark.parametrize("family, changes", [("llama", DYNAMIC_ROPE), ("gpt_oss", {})], ids=["rope", "experts"])
def test_a_model_that_syncs_runs_eagerly(ops, place, family, changes):
    model, inputs = models.tiny(family, place, **changes), prompts(place)
    out = run(ops, model, inputs, max_new_tokens=5)
    assert torch.equal(out.sequences, model.generate(**inputs, max_new_tokens=5)) and out.stats.replays == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "lookup"])
def test_a_step_syncs_once(ops, kind):
    model, syncs = models.tiny("llama", "cuda"), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        streamer = mock.Mock(
            put=lambda _: syncs.append(sum("called a synchronizing" in str(x.message) for x in caught))
        )
        torch.cuda.set_sync_debug_mode("warn")
        try:
            out = run(ops, model, prompts("cuda"), max_new_tokens=24, streamer=streamer, **speculation(kind))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert out.stats.replays and max(torch.tensor(syncs[-10:]).diff()) == 1


@pytest.mark.gpu
def test_long_prompts_in_bf16(ops):
    """On Hopper, these chunks run the Gluon kernel."""
    model = models.tiny("llama", "cuda", head_dim=128, initializer_range=0.1).bfloat16()
    inputs = prompts("cuda", (1500, 300, 700))
    out = run(ops, model, inputs, max_new_tokens=12, prefill_chunk_size=1024)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
    logits = model.float()(out.sequences, mask, (mask.cumsum(1) - 1).clamp_min(0)).logits[:, -13:-1]
    # Each token is fp32's first choice, or so close that bf16 may prefer it.
    assert (logits.amax(2) - logits.gather(2, out.sequences[:, -12:, None])[..., 0] < 0.1).all()
    assert out.stats.replays == 10
