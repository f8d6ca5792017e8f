"""`compress_kv`, checked by position against a sort in plain Python."""

import math

import pytest
import torch

from batches import Batch, ints, raw

INF, NAN = math.inf, math.nan


def best(scores, keep, protected=()):
    order = sorted(range(len(scores)), key=lambda j: (j not in protected, j not in protected and rank(scores[j]), j))
    return sorted(order[:keep])


def rank(score):
    return (math.isnan(score), 0 if math.isnan(score) else -score)


def kept(ops, scores, keep, **options):
    k = scores.new_zeros(scores.shape[0], scores.shape[2], scores.shape[1], 1)
    return ops.compress_kv(k, k, scores, keep, **options).positions.tolist()


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    "scores, keep, options, expected",
    [
        ([1, 5, 2, 9], 2, {}, [1, 3]),
        ([512] * 16, 4, {"protect_last": 4}, [12, 13, 14, 15]),
        ([0, INF, INF, -1], 2, {"protect_first": 1, "protect_last": 1}, [0, 3]),
        ([NAN, -INF, -0.0, 0.0, -0.0], 2, {}, [2, 3]),
        ([NAN, -INF, NAN, -1], 3, {}, [0, 1, 3]),
        ([3, 1], 4, {}, [0, 1, -1, -1]),
        ([3, 1], 0, {}, []),
        ([], 1, {}, [-1]),
    ],
)
def test_small_cases(ops, device, scores, keep, options, expected):
    assert kept(ops, torch.tensor([[scores]], dtype=torch.bfloat16, device=device), keep, **options) == [[expected]]


def test_exact_across_blocks_with_every_kind_of_tie(ops, device):
    normal = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    rows = normal, normal.bfloat16().float(), normal.sign(), 1 + (normal * 99).round() * 2**-23, normal * 1e-42
    for keep in 1, 3001:
        assert kept(ops, torch.stack(rows)[None].to(device), keep) == [[best(row.tolist(), keep) for row in rows]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape, keep", [((1, 2, 2**20 + 5), 400_001), ((70_000, 1, 9), 4)])
def test_long_and_many_rows(ops, dtype, shape, keep):
    scores = torch.randn(shape, device="cuda").to(dtype)
    k = torch.randn(shape[0], shape[2], shape[1], 16, device="cuda")
    result, expected = ops.compress_kv(k, k, scores, keep), scores.sort(descending=True, stable=True).indices
    expected = expected[..., :keep].sort().values
    assert torch.equal(result.positions.long(), expected)
    assert torch.equal(result.v, k.take_along_dim(expected.transpose(1, 2)[..., None], 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("heads_first", [False, True])
def test_lengths_counts_and_protection(ops, device, dtype, heads_first):
    batch, starts, lengths, counts = Batch(device, []), [0, 7, 2], [40, 9, 0], [[12, 5], [12, 6], [3, 3]]
    k, v = (batch.randn(3, 2, 40, dim).to(dtype).transpose(1, 2) for dim in (24, 5))
    k, v = (x if heads_first else raw(x).contiguous().view(dtype) for x in (k, v))
    scores, protected = batch.randn(3, 2, 40), torch.arange(40, device=device) == 11
    scores[1, :, :7] = scores[1, :, 16:] = 100
    result = ops.compress_kv(
        k, v, scores, 12, counts=ints(counts, device), kv_starts=ints(starts, device), kv_lens=ints(lengths, device),
        protect_first=1, protect_last=2, protected=protected,
    )  # fmt: skip
    assert result.lengths.tolist() == [[12, 5], [9, 6], [0, 0]] and result.freed_pages is None
    assert result.k.transpose(1, 2).is_contiguous() == heads_first
    for row, (start, n) in enumerate(zip(starts, lengths, strict=True)):
        for head, count in enumerate(counts[row]):
            own = best(scores[row, head, start : start + n].tolist(), count, {0, n - 2, n - 1, 11 - start})
            own = [start + position for position in own]
            assert result.positions[row, head].tolist() == own + [-1] * (12 - len(own))
            for new, old in (result.k.float(), k.float()), (result.v.float(), v.float()):
                assert torch.equal(new[row, : len(own), head], old[row, own, head])
                assert not new[row, len(own) :, head].any()


@pytest.mark.parametrize("page_size", [1, 16, 19])
def test_a_paged_cache_is_compacted_in_place(ops, device, page_size):
    batch = Batch(device, [(1, 100), (1, 20), (1, 0), (1, 39)], dims=(32, 16))
    k, v, table, lengths = batch.pages(page_size)
    scores, before = batch.randn(4, 2, 100), (k.clone(), table.clone())
    result = ops.compress_kv(k, v, scores, 33, page_table=table, kv_lens=lengths)
    assert result.k is k and torch.equal(table, before[1]) and result.lengths[:, 0].tolist() == [33, 20, 0, 33]
    untouched = torch.ones(len(k), dtype=torch.bool, device=device)
    for row, length in enumerate(batch.kv_lens):
        first, end = -(-min(length, 33) // page_size), -(-length // page_size)
        expected = [page if first <= index < end else -1 for index, page in enumerate(table[row].tolist())]
        assert result.freed_pages[row].tolist() == expected
        untouched[table[row, :first]] = False
        own = ints([best(head[:length].tolist(), 33) for head in scores[row]], device, torch.int64).T[..., None]
        batch.k[row], batch.v[row] = batch.k[row].take_along_dim(own, 0), batch.v[row].take_along_dim(own, 0)
    torch.testing.assert_close(k[untouched], before[0][untouched], rtol=0, atol=0, equal_nan=True)
    freed = result.freed_pages[result.freed_pages >= 0]
    k[freed] = v[freed] = NAN
    batch.check(ops.paged_attention(torch.cat(batch.q), k, v, table, result.lengths[:, 0], return_lse=True))


def test_compiles_as_one_graph(ops, device):
    def run(k, v, table, lengths):
        scores = ops.scores.key_difference(k, page_table=table, kv_lens=lengths)
        return ops.compress_kv(k, v, scores, 9, page_table=table, kv_lens=lengths), ops.scores.key_norm(k)

    ours, theirs = (Batch(device, [(1, 40), (1, 20)]).pages(16) for _ in range(2))
    torch.compiler.reset()
    result = torch.compile(run, fullgraph=True, backend="aot_eager")(*ours)
    torch.testing.assert_close((result, ours), (run(*theirs), theirs), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_one_graph_serves_changing_lengths(ops):
    k, lengths = torch.randn(2, 5000, 2, 64, device="cuda").half(), ints([5000, 1], "cuda")

    def run():
        return ops.compress_kv(k, k, ops.scores.key_norm(k, kv_lens=lengths), 900, kv_lens=lengths)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    for values in [17, 4000], [2049, 0]:
        lengths.copy_(ints(values, "cuda"))
        graph.replay()
        torch.testing.assert_close(result, run(), rtol=0, atol=0)


@pytest.mark.gpu
def test_pages_past_32_bits(ops):
    pool = torch.zeros(131073, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    pool[131072, 3], paging = 1, {"page_table": ints([[131072]], "cuda"), "kv_lens": ints([16], "cuda")}
    ops.compress_kv(pool, pool, -ops.scores.key_norm(pool, **paging), 1, **paging)
    assert (pool[131072, 0] == 1).all() and not pool[0].any()


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"scores": torch.ones(1, 9, 2)}, ValueError, r"scores must have shape \[1, 2, 9\]"),
        ({"v": torch.ones(1, 8, 2, 4)}, ValueError, r"v must have shape \[1, 9, 2, 4\]"),
        ({"keep": 0.5}, TypeError, "keep must be an integer"),
        ({"protect_first": 2, "protect_last": 2}, ValueError, r"keep must cover the 2 \+ 2 protected keys, got 3"),
        ({"counts": torch.ones(1, 3).int()}, ValueError, r"counts must broadcast to \[1, 2\]"),
        ({"page_table": torch.zeros(1, 1).int()}, ValueError, "page_table needs kv_lens"),
    ],
)
def test_bad_arguments(ops, change, error, message):
    arguments = {"k": torch.ones(1, 9, 2, 4), "v": torch.ones(1, 9, 2, 4), "scores": torch.ones(1, 2, 9), "keep": 3}
    with pytest.raises(error, match=message):
        ops.compress_kv(**arguments | change)
