"""Page size, split count, chunk size and batch order do not change the answer."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from batches import Batch

SEEDED = settings(
    max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
LENGTHS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 140)), min_size=1, max_size=4)
WINDOWS = st.none() | st.integers(1, 100)


def assert_same(ours, theirs):
    torch.testing.assert_close(tuple(ours), tuple(theirs), rtol=1e-5, atol=1e-5)


def make(device, lengths):
    return Batch(device, lengths, heads=(2, 1), dims=(16, 16), dtype=torch.float32)


@SEEDED
@given(LENGTHS, st.sampled_from([1, 7, 64]), st.integers(1, 4), st.booleans(), WINDOWS)
def test_page_size_and_splits(ops, device, lengths, page_size, splits, causal, window):
    batch, options = make(device, lengths), {"causal": causal, "window": window}
    result = batch.paged(ops, page_size, num_splits=splits, **options)
    assert_same(result, batch.packed(ops, num_splits=1, **options))
    batch.check(result, **options)


@SEEDED
@given(LENGTHS.flatmap(lambda lengths: st.tuples(st.just(lengths), st.permutations(range(len(lengths))))))
def test_batch_order(ops, device, case):
    lengths, order = case
    batch = make(device, lengths)
    expected = [torch.cat([x.split(batch.q_lens)[index] for index in order]) for x in batch.packed(ops, causal=True)]
    for name in "q", "k", "v", "q_lens", "kv_lens":
        setattr(batch, name, [getattr(batch, name)[index] for index in order])
    assert_same(batch.packed(ops, causal=True), expected)


@SEEDED
@given(st.integers(1, 70), st.integers(12, 40), WINDOWS)
def test_chunked_prefill(ops, device, tokens, chunk, window):
    batch, options = make(device, [(tokens, tokens)]), {"causal": True, "window": window, "return_lse": True}
    (q,), (k,), (v,) = batch.q, batch.k, batch.v
    ends = [(start, start + chunk) for start in range(0, tokens, chunk)]
    parts = [ops.attention(q[start:end], k[:end], v[:end], **options) for start, end in ends]
    assert_same(map(torch.cat, zip(*parts, strict=True)), ops.attention(q, k, v, **options))
