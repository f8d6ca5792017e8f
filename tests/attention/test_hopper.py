"""The Gluon kernel, which runs only on an H100 or H200."""

import functools
import importlib
import math

import pytest
import torch

import reference
from batches import Batch, filled, ints, poison, running_sum, tree_words

GPU = torch.device("cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
    ),
]


@pytest.fixture(autouse=True)
def only_the_hopper_kernel(ops, monkeypatch):
    launch = importlib.import_module(f"{ops.__name__}._attention.launch.portable")
    portable = launch._launch

    def only_for_short_sequences(call, card, tiles, most_queries):
        assert most_queries < launch.UNBOUNDED, "the portable kernel was chosen"
        portable(call, card, tiles, most_queries)

    monkeypatch.setattr(launch, "_launch", only_for_short_sequences)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "queries, keys", [(64, 1), (127, 127), (128, 128), (129, 129), (65, 1000), (700, 130), (1111, 1500)]
)
def test_lengths(ops, dtype, causal, queries, keys):
    batch = Batch(GPU, [(queries, keys)] * 3, (10, 2), (128, 128), dtype)
    result = ops.attention(*map(torch.stack, (batch.q, batch.k, batch.v)), causal=causal, return_lse=True)
    batch.check([x.flatten(0, 1) for x in result], causal)


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("causal", [False, True])
def test_ragged_batch(ops, layout, causal):
    lengths = [(300, 300), (1, 513), (0, 40), (129, 0), (64, 191), (200, 65), (128, 256), (63, 63)]
    batch = Batch(GPU, lengths, (4, 2), (128, 128), torch.bfloat16)
    batch.check(getattr(batch, layout)(ops, causal=causal, scale=0.5, num_splits=1), causal, scale=0.5)


def test_sinks_and_an_fp32_output(ops):
    batch = Batch(GPU, [(300, 200), (129, 0), (64, 191)], (4, 2), (128, 128), torch.bfloat16)
    sinks = 4 + batch.randn(4)
    batch.check(batch.packed(ops, causal=True, sinks=sinks, out_dtype=torch.float32), True, sinks=sinks)


@pytest.mark.parametrize("options", [{}, {"num_splits": 1}, {"batch_invariant": True}], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_rows_outside_every_sequence_have_no_sink(ops, dim, options):
    batch = Batch(GPU, [(300, 200), (129, 0), (2, 70)], (4, 2), (dim, dim), torch.bfloat16)
    sinks = 4 + batch.randn(4)
    q = torch.cat([poison((5, 4, dim), torch.bfloat16, GPU), *batch.q, poison((140, 4, dim), torch.bfloat16, GPU)])
    sums = running_sum(batch.q_lens, GPU, start=5)
    out, lse = ops.paged_attention(q, *batch.pages(16), cu_seqlens_q=sums, sinks=sinks, return_lse=True, **options)
    batch.check((out[5:-140], lse[5:-140]), True, sinks=sinks)
    for padding in slice(0, 5), slice(-140, None):
        assert (out[padding] == 0).all() and (lse[padding] == -torch.inf).all()


@pytest.mark.parametrize("lengths", [[(128, 300)] * 6, [(120, 300), (128, 400), (2, 70), (0, 9), (127, 127)] * 2])
def test_even_slots_clear_the_rows_outside_every_sequence(ops, lengths):
    """A wrapper's plan knows the longest sequence, if its running sum is on the host."""
    batch = Batch(GPU, lengths, (4, 2), (128, 128), torch.bfloat16)
    q = torch.cat([poison((5, 4, 128), torch.bfloat16, GPU), *batch.q, poison((300, 4, 128), torch.bfloat16, GPU)])
    wrapper = ops.compat.flashinfer.BatchPrefillWithRaggedKVCacheWrapper(torch.empty(1, device=GPU))
    sums = running_sum(batch.q_lens, "cpu", start=5), running_sum(batch.kv_lens, "cpu")
    wrapper.plan(*sums, 4, 2, 128, causal=True, q_data_type=torch.bfloat16)
    with importlib.import_module(f"{ops.__name__}._runtime.driver").record() as tape:
        out, lse = wrapper.run(q, torch.cat(batch.k), torch.cat(batch.v), return_lse=True)
    assert tape.launches[0].arguments["sequence_slots"] == 1
    batch.check((out[5:-300], lse[5:-300] * math.log(2)), True)
    for padding in slice(0, 5), slice(-300, None):
        assert (out[padding] == 0).all() and (lse[padding] == -torch.inf).all()


RAGGED = [(300, 1300), (1, 513), (0, 40), (129, 0), (64, 191), (200, 65), (128, 256), (63, 63)]


@pytest.mark.parametrize("dims", [(64, 64), (80, 80), (96, 96), (192, 128), (256, 256), (512, 512)], ids=str)
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_head_dims(ops, dims, layout):
    batch = Batch(GPU, RAGGED, (4, 2), dims, torch.bfloat16)
    for causal in False, True:
        batch.check(getattr(batch, layout)(ops, causal=causal, num_splits=1), causal)


@pytest.mark.parametrize("dim", [96, 512])
def test_padded_and_split_values_with_a_carry(ops, dim):
    batch = Batch(GPU, [(300, 700)], (4, 2), (dim, dim), torch.bfloat16)
    frame = poison((300, 4, dim + 16), torch.float32, GPU)
    options = {"causal": True, "kv_chunk_size": 384, "out": frame[..., :dim], "return_lse": True}
    batch.check(ops.offloaded_attention(batch.q[0], batch.k[0].cpu(), batch.v[0].cpu(), **options), True)
    assert frame[..., dim:].isnan().all()


@pytest.mark.parametrize("layout, dim, heads", [("packed", 128, 1), ("padded", 64, 4), ("paged", 256, 1)])
def test_masks(ops, layout, dim, heads):
    batch = Batch(GPU, RAGGED, (4, 2), (dim, dim), torch.bfloat16)
    mask, each, spoiled = batch.mask_in_blocks(heads)
    batch.check(getattr(spoiled, layout)(ops, mask=mask, num_splits=1), each=each)
    result = getattr(spoiled, layout)(ops, mask=mask, causal=True, window=500, num_splits=1)
    batch.check(result, each=functools.partial(each, left=499, right=0))


def test_trees_among_prompts(ops):
    batch = Batch(GPU, [(700, 1300), (40, 300), (64, 64)], (4, 2), (128, 128))
    words = [[0] * 700, *(tree_words([node // 2 - 1 for node in range(count)]) for count in (40, 64))]

    def each(index, queries, keys):
        visible = reference.band(queries, keys, right=0)
        if queries <= 64:
            visible[:, -queries:] = (torch.tensor(words[index])[:, None] >> torch.arange(queries)) & 1 != 0
        return {"visible": visible}

    tree_mask = torch.tensor(sum(words, []), device=GPU)
    batch.check(batch.paged(ops, causal=True, tree_mask=tree_mask), each=each)


@pytest.mark.parametrize("skip_prefix", [False, True])
def test_extend_under_a_custom_mask(ops, skip_prefix):
    batch = Batch(GPU, [(300, 1300), (130, 513), (200, 200)], (4, 2), (128, 128))
    masks = [
        (batch.randn(n, m) > 0) & reference.band(n, m, right=0).to(GPU)
        for n, m in zip(batch.q_lens, batch.kv_lens, strict=True)
    ]
    cached = [m - n for n, m in zip(batch.q_lens, batch.kv_lens, strict=True)]
    pools = [torch.cat([x[:count] for x, count in zip(own, cached, strict=True)]) for own in (batch.k, batch.v)]
    fresh = [torch.cat([x[count:] for x, count in zip(own, cached, strict=True)]) for own in (batch.k, batch.v)]
    q = torch.cat(batch.q)
    out = torch.empty_like(q)
    spans = running_sum(batch.q_lens, GPU), running_sum(cached, GPU), torch.arange(sum(cached), device=GPU)
    mask = torch.cat([each.flatten() for each in masks]), True, running_sum([each.numel() for each in masks], GPU)
    ops.extend_attention_fwd(q, *fresh, out, *pools, *spans, *mask, 300, skip_prefix_custom_mask=skip_prefix)
    for index, own in enumerate(out.split(batch.q_lens)):
        masks[index][:, : cached[index]] |= skip_prefix
        reference.check(own, None, batch.q[index], batch.k[index], batch.v[index], visible=masks[index].cpu())


@pytest.mark.parametrize("page_size", [1, 24, 256])
def test_pages(ops, page_size):
    batch = Batch(GPU, RAGGED, (4, 2), (128, 128))
    for causal in False, True:
        batch.check(batch.paged(ops, page_size, causal, num_splits=1), causal)


@pytest.mark.parametrize("page_size", [16, 128])
def test_pages_outside_the_pool_read_as_zeros(ops, page_size):
    batch = Batch(GPU, [(128, 512)], (4, 2), (128, 128))
    k, v, table, lengths = batch.pages(page_size)
    table = table.long()
    table[0, 1], table[0, 2] = -1, 2**32 + 1
    batch.k[0][page_size : 3 * page_size] = batch.v[0][page_size : 3 * page_size] = 0
    batch.check([x[0] for x in ops.paged_attention(batch.q[0][None], k, v, table, lengths, return_lse=True)], True)


@pytest.mark.parametrize(
    "layout, dim, cap", [("padded", 128, None), ("paged", 128, None), ("paged", 256, 3.0), ("packed", 64, 50.0)]
)
def test_windows_with_a_cap_and_sinks(ops, layout, dim, cap):
    batch = Batch(GPU, RAGGED, (4, 2), (dim, dim))
    options = {"softcap": cap, "sinks": batch.randn(4)}
    for causal, window in (True, 1), (True, 128), (True, 500), (False, 70), (False, 5000):
        batch.check(
            getattr(batch, layout)(ops, causal=causal, window=window, num_splits=1, **options),
            causal,
            window,
            **options,
        )


@pytest.mark.parametrize("kind", ["blocks", "chunks", "any"])
@pytest.mark.parametrize("dim, page_size", [(128, None), (128, 128), (64, 16), (256, 128)])
def test_key_ranges(ops, kind, dim, page_size):
    batch = Batch(GPU, RAGGED, (4, 2), (dim, dim), torch.bfloat16)
    ranges, each = batch.key_ranges(kind)
    run = functools.partial(batch.paged, page_size=page_size) if page_size else batch.packed
    batch.check(run(ops, key_ranges=ranges, num_splits=1), each=each)
    result = run(ops, causal=True, window=500, key_ranges=ranges, num_splits=1)
    batch.check(result, each=functools.partial(each, left=499, right=0))


@pytest.mark.parametrize("layout, dim, cap", [("packed", 128, None), ("paged", 64, 3.0)])
def test_alibi(ops, layout, dim, cap):
    batch = Batch(GPU, RAGGED, (4, 2), (dim, dim))
    slopes = batch.randn(len(RAGGED), 4).abs() / 30

    def each(index, queries, keys):
        distance = torch.arange(keys)[None, :] - torch.arange(keys - queries, keys)[:, None]
        return {"bias": -slopes[index, :, None, None].cpu() * distance.abs()}

    for causal in False, True:
        result = getattr(batch, layout)(ops, causal=causal, alibi_slopes=slopes, softcap=cap, num_splits=1)
        batch.check(result, causal, softcap=cap, each=each)


@pytest.mark.parametrize("layout", ["padded", "paged"])
def test_keys_before_every_window_are_not_read(ops, layout):
    batch = Batch(GPU, [(200, 1000), (130, 777)], (4, 2), (128, 128))
    options = {"causal": True, "window": 100, "sinks": batch.randn(4), "num_splits": 1}
    expected = getattr(batch, layout)(ops, **options)
    for q, k, v in zip(batch.q, batch.k, batch.v, strict=True):
        k[: -len(q) - 99] = v[: -len(q) - 99] = torch.nan
    assert all(map(torch.equal, getattr(batch, layout)(ops, **options), expected))


@pytest.mark.parametrize("window", [None, 150])
def test_extend_reads_the_pool_and_then_the_fresh_keys(ops, window):
    batch = Batch(GPU, [(300, 1300), (1, 513), (0, 40), (200, 200), (128, 256)], (4, 2), (128, 128))
    k, v, table, _ = batch.pages(1)
    spans = [
        own[:keys].split([keys - new, new]) for own, new, keys in zip(table, batch.q_lens, batch.kv_lens, strict=True)
    ]
    cached, fresh = (torch.cat(parts) for parts in zip(*spans, strict=True))
    q = torch.cat([*batch.q, batch.q[0]])  # the last 300 belong to no request
    fresh_k, fresh_v = (torch.cat([x[fresh, 0], poison((300, 2, 128), q.dtype, GPU)]) for x in (k, v))
    k[fresh], v[fresh], out = torch.nan, torch.nan, torch.full_like(q, 7)
    sums = running_sum(batch.q_lens, GPU), running_sum([len(own) for own, _ in spans], GPU)
    reach = {"sliding_window_size": window - 1} if window else {}
    ops.extend_attention_fwd(q, fresh_k, fresh_v, out, k[:, 0], v[:, 0], *sums, cached, None, True, None, 300, **reach)
    for index, own in enumerate(out[:-300].split(batch.q_lens)):
        visible = reference.band(len(own), batch.kv_lens[index], window and window - 1, 0)
        reference.check(own, None, batch.q[index], batch.k[index], batch.v[index], visible=visible)
    assert (out[-300:] == 7).all()


@pytest.mark.parametrize("scratch_pages", [4, 40, 4096])
@pytest.mark.parametrize("layout", ["packed", "padded", "paged"])
def test_fp8_is_expanded(ops, monkeypatch, layout, scratch_pages):
    layouts = importlib.import_module(f"{ops.__name__}._attention.layouts")
    tuning = functools.partial(layouts.Tuning, expand_bytes=scratch_pages * 2**17)
    monkeypatch.setattr(layouts, "Tuning", tuning)
    batch = Batch(GPU, [(900, 1300), (700, 700), (0, 40), (600, 513)], (4, 2), (128, 128), kv_dtype=torch.float8_e4m3fn)
    options = {"k_scale": torch.tensor([0.5, 2.0], device=GPU), "v_scale": 4.0, "sinks": batch.randn(4)}
    for window in None, 300:
        result = getattr(batch, layout)(ops, causal=True, window=window, num_splits=1, **options)
        batch.check(result, True, window, **options)


def test_prefill_among_decodes(ops):
    batch = Batch(GPU, [(1, 1900), (16, 300), (17, 300), (700, 1300), (0, 9), (1, 0), (4, 77)], (4, 2), (128, 128))
    batch.check(batch.paged(ops, causal=True), True)


def test_one_sequence_whose_length_is_on_the_device(ops):
    batch = Batch(GPU, [(1500, 1700)], (32, 8), (128, 128))
    batch.check(batch.padded(ops, causal=True), True)
    batch.check(batch.packed(ops, causal=True), True)


def test_several_sections_of_heads(ops):
    batch = Batch(GPU, [(1000, 12000)], (14, 7), (128, 128))
    batch.check(batch.packed(ops, causal=True), True)


def test_nan_in_a_neighbouring_sequence_stays_there(ops):
    v = filled([1] * 100 + [torch.nan] * 100 + [2] * 100, GPU, dim=128)
    sums = ints([0, 100, 200, 300], GPU)
    out = ops.attention(torch.zeros_like(v), v, v, cu_seqlens_q=sums, cu_seqlens_k=sums)
    torch.testing.assert_close(out, v, rtol=0, atol=0, equal_nan=True)


def test_views_of_a_fused_projection_and_a_guarded_output(ops):
    qkv = Batch(GPU, []).randn(2, 8, 200, 128).half().transpose(1, 2)
    q, k, v = qkv.split([4, 2, 2], 2)
    frame = poison((2, 300, 6, 128), torch.float16, GPU)
    out = ops.attention(q, k, v, causal=True, out=frame[:, 20:220, 1:5])
    for index in range(2):
        reference.check(out[index], None, q[index], k[index], v[index], visible=reference.band(200, 200, right=0))
    assert frame.isnan().sum() == frame.numel() - out.numel()


def test_clipped_tiles_of_tensors_that_start_their_allocation(ops):
    torch.cuda.empty_cache()
    q, v = (torch.ones(tokens, 8, 128, dtype=torch.float16, device=GPU) for tokens in (2**17 + 1, 2**15 + 1))
    out = ops.attention(q, v, v, causal=True)
    assert not out[: -len(v)].any() and (out[-len(v) :] == 1).all()


def test_repeated_runs_give_the_same_bits(ops):
    batch = Batch(GPU, [(4096, 4096)], (32, 8), (128, 128), torch.bfloat16)
    first, *others = (ops.attention(*batch.q, *batch.k, *batch.v, causal=True) for _ in range(50))
    assert all(torch.equal(first, other) for other in others)
    pages = batch.pages(1)
    assert all(torch.equal(first, ops.paged_attention(batch.q[0][None], *pages)[0]) for _ in range(50))


def test_a_padded_transformers_batch(ops):
    import models

    model = models.tiny("llama", GPU, head_dim=128, initializer_range=0.05).half()
    ids = torch.randint(1, models.VOCABULARY, (2, 300), generator=torch.Generator().manual_seed(0)).to(GPU)
    real = torch.arange(300, device=GPU) >= ints([[0], [117]], GPU)
    expected = model(ids, attention_mask=real.long()).logits
    model.set_attn_implementation(ops.hf.register())
    torch.testing.assert_close(model(ids, attention_mask=real.long()).logits[real], expected[real], rtol=0, atol=5e-3)


@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_an_invariant_window_reads_no_key_before_it(ops, layout):
    """Its blocks start at multiples of 128, and so before the window."""
    batch = Batch(GPU, [(200, 1000), (64, 733), (300, 300)], (4, 2), (128, 128), torch.bfloat16)
    options = {"causal": True, "window": 129, "batch_invariant": True, "num_splits": 1}
    expected = getattr(batch, layout)(ops, **options)
    batch.check(expected, True, window=129)
    for k, v, queries in zip(batch.k, batch.v, batch.q_lens, strict=True):
        unseen = max(len(k) - queries - 128, 0)
        k[:unseen] = v[:unseen] = torch.nan
    assert all(map(torch.equal, getattr(batch, layout)(ops, **options), expected))
