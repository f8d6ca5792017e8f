"""torch.compile, fake tensors and autograd."""

import pytest
import torch
from torch.fx.experimental import _config as shape_config

from batches import Batch, filled, ints


def engine_step(ops, q, new, k, v, slots, table, lengths):
    """Every core op in one function."""
    ops.write_kv(new, new, k, v, slots, v_scale=2.0)
    cached = ops.paged_attention(q, k, v, table, lengths, window=30, v_scale=2.0, return_lse=True)
    own = ops.attention(q, new, new, causal=True, return_lse=True)
    pair = ops.merge_attention([cached[0], own[0]], [cached[1], own[1]])
    out = torch.empty_like(q)
    sums = torch.arange(len(q) + 1, device=q.device)
    ops.extend_attention_fwd(q, new, new, out, k.flatten(0, 1), v.flatten(0, 1), sums, sums, slots, None, True, None, 1)
    return ops.merge_attention([pair[0], out, out], [pair[1], own[1], cached[1]])


def step_arguments(device, lengths):
    batch = Batch(device, [(1, length) for length in lengths])
    k, v, table, lengths = batch.pages(16)
    return torch.cat(batch.q), batch.randn(len(table), 2, 32).half(), k, v, table[:, 0] * 16, table, lengths


@shape_config.patch(use_duck_shape=False)
def test_compiles_as_one_graph_with_dynamic_sizes(ops, device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(engine_step, fullgraph=True, dynamic=True, backend=backend)
    for attempt, lengths in enumerate([[20, 45, 3], [9, 70, 33, 1, 16, 5, 90]]):
        ours = step_arguments(device, lengths)
        theirs = step_arguments(device, lengths)
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            result = compiled(ops, *ours)
        torch.testing.assert_close((result, ours), (engine_step(ops, *theirs), theirs), rtol=0, atol=0, equal_nan=True)


def test_meta_tensors_give_shapes(ops):
    out, lse = engine_step(ops, *(x.to("meta") for x in step_arguments("cpu", [20, 45])))
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 4, 32), torch.float16, (2, 4), torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("source", ["q", "v", "sinks"])
def test_forward_works_with_autograd_on_and_backward_raises(ops, device, compiled, source):
    inputs = {"q": filled([0], device), "k": filled([1], device), "v": filled([2], device)}
    inputs["sinks"] = torch.zeros(1, device=device)
    inputs[source].requires_grad_()
    torch.compiler.reset()
    attention = torch.compile(ops.attention, fullgraph=True, backend="aot_eager") if compiled else ops.attention
    out = attention(**inputs)
    assert (out == 1).all()
    with pytest.raises(NotImplementedError, match="forward only"):
        (out.sum() + inputs[source].sum()).backward()


def test_backward_raises_through_results_written_in_place_and_merged(ops, device):
    x = filled([1], device).requires_grad_()
    out = filled([0], device)
    sums = ints([0, 1], device)
    ops.extend_attention_fwd(x, x, x, out, x, x, sums, sums, sums[:1], None, True, None, 1)
    for result in out, ops.merge_attention([x, x], [torch.zeros(1, 1, device=device)] * 2)[0]:
        with pytest.raises(NotImplementedError, match="forward only"):
            result.sum().backward()


def test_writes_are_visible_to_autograds_version_check(ops, device):
    cache = filled([1], device)
    weight = filled([1], device).requires_grad_()
    product = (cache * weight).sum()
    ops.write_kv(filled([2], device), None, cache, None, ints([0], device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def sampling_step(ops, target, drafts, top_p, seed):
    """Every sampling op in one function."""
    options = {"top_k": 20, "top_p": top_p, "output_tokens": drafts, "repetition_penalty": 1.5}
    words = torch.tensor([[0b001, 0b011, 0b101]], device=target.device)
    return (
        ops.filter_logits(target[:, 0], **options),
        *ops.sample(target[:, 1], **options, seed=seed, return_details=True, top_n=2),
        *ops.verify(target, target[:, :2], drafts[:, 1:], **options, seed=seed, offset=seed),
        *ops.verify_tree(target, drafts, words, **options, seed=3),
        ops.compat.flashinfer.sampling.sampling_from_logits(target[:, 2], seed=1, offset=2),
    )


def sampling_arguments(device, requests):
    target = Batch(device, []).randn(requests, 3, 300)
    return (
        target,
        target.argmax(2),
        torch.linspace(0.3, 1, requests, device=device),
        torch.arange(requests, device=device),
    )


@shape_config.patch(use_duck_shape=False)
def test_sampling_compiles_as_one_graph_with_dynamic_sizes(ops, device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(sampling_step, fullgraph=True, dynamic=True, backend=backend)
    for attempt, requests in enumerate([2, 3]):
        arguments = sampling_arguments(device, requests)
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            result = compiled(ops, *arguments)
        torch.testing.assert_close(result, sampling_step(ops, *arguments), rtol=0, atol=0)
    unseeded = torch.compile(ops.sample, fullgraph=True, backend=backend)
    flat = torch.zeros(3, 1000, device=device)
    assert not torch.equal(unseeded(flat), unseeded(flat))
