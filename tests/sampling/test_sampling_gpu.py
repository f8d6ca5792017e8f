"""What only a GPU shows of sampling: graphs, syncs and large sizes."""

import pytest
import torch

from sampling_reference import randn

pytestmark = pytest.mark.gpu


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_replays_follow_the_offset_on_the_device(ops):
    logits = torch.zeros(1, 1024, device="cuda")
    offset = torch.zeros(1, dtype=torch.int64, device="cuda")
    graph, token = captured(lambda: ops.sample(logits, seed=1, offset=offset))
    replayed = []
    for _ in range(100):
        graph.replay()
        replayed.append(token.item())
        offset += 1
    assert len(set(replayed)) > 88
    assert replayed == ops.sample(logits.expand(100, -1), seed=1, offset=torch.arange(100, device="cuda")).tolist()


def test_unseeded_replays_differ(ops):
    logits = torch.zeros(8, 1024, device="cuda")
    graph, tokens = captured(lambda: ops.sample(logits, top_p=0.9))
    assert len({tuple((graph.replay(), tokens)[1].tolist()) for _ in range(5)}) == 5


def test_one_graph_serves_changing_options_and_nothing_syncs(ops):
    target = randn("cuda", 6, 4, 32000)
    draft = target[:, :3] * 0.9
    drafts = target[:, :3].argmax(2)
    values = torch.rand(5, 6, device="cuda")
    options = dict(zip(("temperature", "top_p", "min_p", "presence_penalty"), values, strict=False))
    options |= {"top_k": torch.zeros(6, dtype=torch.int32, device="cuda"), "output_tokens": drafts.clone()}

    def step():
        details = ops.sample(target[:, 0], **options, seed=2, return_details=True, top_n=3)
        return (
            ops.filter_logits(target[:, 0], **options),
            *details,
            *ops.verify(target, draft, drafts, **options, seed=2),
        )

    graph, results = captured(step)
    values.copy_(torch.tensor([[0, 1, 2, 9, 9, 1], [1, 1, 0.9, 0.4, 1, 0], [0] * 6, [0, 3, 0, 1, 0, 1], [0] * 6]))
    options["top_k"].copy_(torch.tensor([0, 5, 0, 0, 9000, 1]))
    drafts[1, 1:] = -1
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_more_rows_than_a_grid_axis_holds(ops):
    best = torch.arange(65536 + 3, device="cuda") % 251
    logits = torch.nn.functional.one_hot(best, 256) * 99.0
    assert torch.equal(ops.sample(logits, top_k=2), best)
    assert torch.equal(ops.verify(logits[:, None].expand(-1, 2, -1), logits[:, None], best[:, None])[1][:, 1], best)


def test_logits_beyond_32_bit_offsets(ops):
    logits = torch.zeros(8200, 262144, dtype=torch.bfloat16, device="cuda")
    best = torch.arange(8200, device="cuda") * 31
    logits.scatter_(1, best[:, None], 99.0)
    assert torch.equal(ops.sample(logits, top_k=1), best) and torch.equal(ops.sample(logits, 0.0), best)
