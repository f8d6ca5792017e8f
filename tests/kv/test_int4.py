"""The 4-bit cache: what it stores, and attention over it, against the fp64 reference on those stored numbers."""

import importlib

import pytest
import torch

import reference
from batches import Batch, ints, running_sum

PAGE = 128


class Cached:
    """A batch's sequences in a 4-bit cache with shuffled pages, whose unused memory is NaN."""

    def __init__(self, ops, batch):
        self.ops, self.batch = ops, batch
        rows, width = len(batch.k), max(batch.kv_lens) // PAGE + 1
        _, heads, dim = batch.k[0].shape
        shape = {"v_head_dim": batch.v[0].shape[2], "dtype": batch.k[0].dtype, "device": batch.device}
        self.cache = ops.int4.allocate(rows * width, 2 * rows, heads, dim, **shape)
        self.cache.sealed.fill_(-1)
        self.cache.open_k.fill_(torch.nan)
        self.cache.open_v.fill_(torch.nan)
        self.table = torch.randperm(rows * width, generator=batch.generator).view(rows, width).to(batch.device)
        self.open_table = torch.randperm(2 * rows, generator=batch.generator).view(rows, 2).int().to(batch.device)
        self.pasts = [keys - queries for queries, keys in zip(batch.q_lens, batch.kv_lens, strict=True)]
        self.write([0] * rows, self.pasts)

    def tables(self, lengths):
        return self.cache, self.table, self.open_table, ints(lengths, self.batch.device)

    def tokens(self, starts, ends):
        spans = list(map(slice, starts, ends))
        return [[own[span] for own, span in zip(x, spans, strict=True)] for x in (self.batch.k, self.batch.v)]

    def write(self, starts, ends):
        k, v = self.tokens(starts, ends)
        sums = running_sum(map(len, k), self.batch.device)
        self.ops.int4.write(torch.cat(k), torch.cat(v), *self.tables(ends), cu_seqlens=sums)

    def stored(self, index, tokens):
        """A sequence's keys and values, with the full pages among its first `tokens` as they are sealed."""
        sealed = self.ops.int4.read(self.cache, self.table[index, : tokens // PAGE])
        exact = self.batch.k[index], self.batch.v[index]
        return [torch.cat([a.flatten(0, 1), b[len(a) * PAGE :].float()]) for a, b in zip(sealed, exact, strict=True)]

    def attend(self, packed=False, **options):
        """Checks each page's worth of queries against the numbers that it should have read."""
        batch = self.batch
        join = torch.cat if packed else torch.stack
        k, v = self.tokens(self.pasts, batch.kv_lens)
        sums = running_sum(batch.q_lens, batch.device) if packed else None
        arguments = {"k": join(k), "v": join(v), "cu_seqlens_q": sums, "return_lse": True}
        out, lse = self.ops.int4.attention(join(batch.q), *self.tables(batch.kv_lens), **arguments, **options)
        outs, lses = out.flatten(0, -3).split(batch.q_lens), lse.flatten(0, -2).split(batch.q_lens)
        is_decode = not packed and batch.q_lens[0] <= 64
        window, ranges = options.pop("window", None), options.pop("key_ranges", None)
        for index, (q, past) in enumerate(zip(batch.q, self.pasts, strict=True)):
            visible = reference.band(len(q), past + len(q), window and window - 1, 0)
            if ranges is not None:
                own, key = ranges.view(-1, 2).split(batch.q_lens)[index].cpu(), torch.arange(past + len(q))
                visible &= (key >= own[:, :1]) & (key < own[:, 1:])
            cut = PAGE - past % PAGE if is_decode else len(q)
            for rows in slice(0, cut), slice(cut, len(q)):
                k, v = self.stored(index, past + rows.start * (rows.start < len(q)))
                own_lse = None if q.dtype == torch.float32 else lses[index][rows]
                check(outs[index][rows], own_lse, q[rows], k, v, visible=visible[rows], **options)


def check(out, lse, q, k, v, **options):
    """Sealed keys meet their queries in fp16, or for a prefill in the queries' dtype, and round as they would there."""
    if q.dtype == torch.float32:
        q = q.half()
    reference.check(out, None, q, k, v, **options)
    if lse is not None and len(q):
        exact, naive = (reference.attend(q, k, v, dtype=dtype, **options)[1] for dtype in (torch.float64, q.dtype))
        assert torch.equal(lse.isfinite(), exact.isfinite())
        assert (lse - exact).nan_to_num().abs().max() <= 2 * (naive - exact).nan_to_num().abs().max() + 1e-3


def relative_error(stored, exact, dim):
    return (stored - exact).square().mean(dim).sqrt() / exact.float().std(dim)


@pytest.mark.parametrize("dims", [(64, 64), (80, 17)], ids=str)
def test_each_channel_of_the_keys_and_each_token_of_the_values_keeps_its_own_precision(ops, device, dims):
    batch = Batch(device, [(0, 2 * PAGE)], (2, 2), dims)
    batch.k[0][:, :, 5] *= 50
    batch.k[0][:, :, 6] += 200
    batch.v[0][3] /= 1000
    k, v = Cached(ops, batch).stored(0, 2 * PAGE)
    assert 0.07 < relative_error(k, batch.k[0], 0).min() and relative_error(k, batch.k[0], 0).max() < 0.14
    assert relative_error(v, batch.v[0], 2).max() < 0.16


@pytest.mark.parametrize("stable", [False, True])
def test_the_kernel_seals_the_bits_that_the_twin_does(ops, device, stable):
    seal = importlib.import_module(f"{ops.__name__}._kv.seal")
    batch = Batch(device, [(0, PAGE)], (2, 2), (160, 40))
    batch.k[0][:, 0, 3] = 7
    batch.v[0][:, 1] = 0
    k, v = batch.k[0][None], batch.v[0][None]
    cache = ops.int4.allocate(1, 2, 2, 160, v_head_dim=40, dtype=k.dtype, device=device)
    tables = ints([[0]], device), ints([[0, 1]], device), ints([PAGE], device)
    seal.SEAL(seal.SealCall(k, v, *cache, *tables, stable=stable))
    expected = seal.int4.encode(k.cpu(), v.cpu(), stable)
    stored = ops.int4.read(cache, tables[0][0])
    assert all(torch.equal(a.cpu(), b) for a, b in zip(stored, seal.int4.decode(expected, 160, 40), strict=True))


def test_stable_keys_do_not_drift_when_they_are_sealed_again_and_again(ops):
    int4 = importlib.import_module(f"{ops.__name__}._kv.formats.int4")
    generator = torch.Generator().manual_seed(0)
    exact = torch.randn(2, 1, PAGE, 1, 64, generator=generator)
    errors = {}
    for stable in False, True:
        k, v = exact.clone()
        for _ in range(60):
            k, v = int4.decode(int4.encode(k, v, stable), 64, 64)
            k[:, 32:], v[:, 32:] = torch.randn(2, 1, PAGE - 32, 1, 64, generator=generator)
        errors[stable] = [float((x - y)[:, :32].square().mean().sqrt()) for x, y in zip((k, v), exact, strict=True)]
    assert errors[True][0] < 0.3 and errors[False][0] > 0.6 and errors[True][1] < 0.1


def test_pages_do_not_depend_on_how_the_writes_were_cut(ops, device):
    batch = Batch(device, [(0, 400), (0, 129)], (1, 1))
    whole = Cached(ops, batch)
    expected = whole.stored(0, 400), whole.stored(1, 129)
    whole.cache.sealed.fill_(-1)
    cuts = [0, 0], [5, 127], [127, 128], [128, 128], [130, 129], [400, 129]
    for starts, ends in zip(cuts, cuts[1:], strict=False):
        whole.write(starts, ends)
    torch.testing.assert_close((whole.stored(0, 400), whole.stored(1, 129)), expected, rtol=0, atol=0)


@pytest.mark.kernels_ci
def test_decode(ops, device):
    Cached(ops, Batch(device, [(1, 300), (1, 128), (1, 129), (1, 1)], (4, 1), (64, 64))).attend()


@pytest.mark.parametrize(
    "heads, dims, dtype",
    [
        ((2, 2), (128, 128), torch.bfloat16),
        ((16, 1), (256, 256), torch.float16),
        ((6, 2), (80, 24), torch.float32),
        ((2, 1), (576, 512), torch.bfloat16),
    ],
    ids=str,
)
def test_drafts_that_cross_the_end_of_a_page(ops, device, heads, dims, dtype):
    Cached(ops, Batch(device, [(5, 258), (5, 7)], heads, dims, dtype)).attend()


@pytest.mark.parametrize("packed", [False, True])
def test_windows_caps_sinks_and_ranges(ops, device, packed):
    batch = Batch(device, [(20, 520), (20, 140)], (2, 1), (64, 64))
    ranges = batch.key_ranges("any")[0]
    options = {"softcap": 2.0, "sinks": batch.randn(2), "scale": 0.3}
    Cached(ops, batch).attend(packed, window=200, **options)
    Cached(ops, batch).attend(packed, key_ranges=ranges if packed else ranges.view(2, 20, 2))


@pytest.mark.parametrize("queries", [5, 6])
def test_a_tile_of_two_strips(ops, device, queries):
    """17 to 24 rows. Only the second strip's queries reach the new page of the first sequence."""
    batch = Batch(device, [(queries, 380 + queries), (queries, 140)], (4, 1), (128, 128))
    ranges = batch.key_ranges("any")[0]
    Cached(ops, batch).attend(window=200, softcap=2.0, sinks=batch.randn(4))
    Cached(ops, batch).attend(key_ranges=ranges.view(2, queries, 2))


@pytest.mark.parametrize("queries", [1, 10])
def test_a_long_sequence_among_short_ones_is_split(ops, device, queries):
    lengths = [(queries, 40), (queries, 5000 if device.type == "cpu" else 70000), (queries, 200)]
    Cached(ops, Batch(device, lengths, (2, 1))).attend(sinks=torch.ones(2, device=device))


def test_rejected_drafts_leave_no_trace(ops, device):
    batch = Batch(device, [(3, 129)], (2, 1))
    cached = Cached(ops, batch)
    drafts = 100 * torch.ones(1, 60, 1, 32, dtype=torch.float16, device=device)
    ops.int4.write(drafts, drafts, *cached.tables([126 + 60]))
    cached.attend()
    assert relative_error(cached.stored(0, PAGE)[0], batch.k[0], 0).max() < 0.14


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("q_size, k_size, v_size", [(1e-20, 1e20, 1e30), (1e25, 1e-25, 1e-20)])
def test_numbers_beyond_the_range_of_fp16(ops, device, packed, q_size, k_size, v_size):
    batch = Batch(device, [(2, 400)], (2, 1), dtype=torch.bfloat16)
    batch.q[0] *= q_size
    batch.k[0] *= k_size
    batch.v[0] *= v_size
    batch.v[0][PAGE : 2 * PAGE] *= 30
    Cached(ops, batch).attend(packed)


@pytest.mark.parametrize("packed", [False, True])
def test_the_largest_fp16_numbers_stay_finite(ops, device, packed):
    batch = Batch(device, [(2, 200)], (1, 1))
    batch.q[0] /= 10000
    for x in batch.k[0], batch.v[0]:
        x.mul_(40000).clamp_(-65504, 65504)
    cached = Cached(ops, batch)
    new = {"k": batch.k[0][-2:], "v": batch.v[0][-2:], "cu_seqlens_q": ints([0, 2], device)}
    if not packed:
        new = {name: new[name][None] for name in "kv"}
    out = ops.int4.attention(batch.q[0] if packed else batch.q[0][None], *cached.tables([200]), **new)
    exact, _ = reference.attend(batch.q[0], *cached.stored(0, 200), visible=reference.band(2, 200, right=0))
    assert (out.view_as(exact) - exact).norm() < 0.02 * exact.norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_is_not_rounded_into_one_that_is(ops, device, bad):
    batch = Batch(device, [(0, 130), (0, 130), (0, 130)], (1, 1))
    batch.k[0][7, 0, 3] = batch.v[1][7, 0, 3] = bad
    out = ops.int4.attention(batch.randn(3, 1, 32).half(), *Cached(ops, batch).tables([130] * 3))
    assert out[:2].isnan().all() and out[2].isfinite().all()


@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize("scratch_pages", [2, 12, 100])
def test_prefill_in_bounded_scratch(ops, device, monkeypatch, dim, scratch_pages):
    if dim == 128 and device.type == "cpu":
        pytest.skip("this head dim is here for the Hopper kernel")
    layouts = importlib.import_module(f"{ops.__name__}._attention.layouts")
    tuning = layouts.Tuning
    monkeypatch.setattr(layouts, "Tuning", lambda: tuning(expand_bytes=scratch_pages * PAGE * 4 * dim))
    batch = Batch(device, [(150, 420), (0, 130), (70, 70)], (2, 1), (dim, dim))
    Cached(ops, batch).attend(packed=True, sinks=batch.randn(2))
    Cached(ops, Batch(device, [(65, 330), (65, 193)], (2, 1), (dim, dim))).attend(window=150)


@pytest.mark.gpu
def test_prefill_over_a_long_history_takes_bounded_memory(ops):
    pages, device = 4096, torch.device("cuda")
    cache = ops.int4.allocate(pages, 2, 8, 128, device=device)
    q = torch.ones(1, 256, 8, 128, dtype=torch.bfloat16, device=device)
    tables = torch.arange(pages, device=device)[None], ints([[0, 1]], device), ints([pages * PAGE], device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.int4.attention(q, cache, *tables, k=0 * q, v=q)
    assert torch.cuda.max_memory_allocated() - before < 2**28 + 2**26
    torch.testing.assert_close(out[0, -1].float(), q[0, -1].float() * 256 / (pages * PAGE), rtol=0.01, atol=0)


def test_the_pieces_of_a_long_history_share_the_memory_for_splits(ops, monkeypatch):
    driver = importlib.import_module(f"{ops.__name__}._runtime.driver")
    monkeypatch.setattr(f"{ops.__name__}._runtime.dispatch.uses_triton", lambda tensor: True)
    monkeypatch.setattr(driver, "card", lambda device: driver.Card(80, 132, 166_912))
    monkeypatch.setattr(driver, "launch", lambda *_, **__: None)
    cache = ops.int4.allocate(1, 2, 8, 128)
    q = torch.ones(1, 256, 8, 128, dtype=torch.bfloat16)
    tables = torch.zeros(1, 8192, dtype=torch.int32), ints([[0, 1]], "cpu"), ints([8192 * PAGE], "cpu")
    with driver.record() as tape:
        ops.int4.attention(q, cache, *tables, k=q, v=q)
    assert 2**28 < sum(tensor.nbytes for tensor in tape.scratch) < 2**28 + 2**26 + 4 * q.nbytes


def test_a_cache_holds_over_three_and_a_half_times_the_tokens(ops):
    for dim in 64, 128, 256:
        cache = ops.int4.allocate(1, 1, 8, dim)
        assert (cache.open_k.nbytes + cache.open_v.nbytes) / cache.sealed.nbytes > 3.6


def test_bad_arguments_are_named(ops):
    cache = ops.int4.allocate(2, 2, 1, 32, dtype=torch.float32)
    tables = ints([[0, 1]], "cpu"), ints([[0, 1]], "cpu"), ints([100], "cpu")
    x = torch.zeros(1, 100, 1, 32)
    with pytest.raises(ValueError, match="pass k and v"):
        ops.int4.attention(x, cache, *tables)
    with pytest.raises(TypeError, match="v must be a tensor"):
        ops.int4.attention(x, cache, *tables, k=x)
    with pytest.raises(ValueError, match="one key for each query"):
        ops.int4.attention(x, cache, *tables, k=x[:, :1], v=x[:, :1])
    with pytest.raises(ValueError, match="two open pages"):
        ops.int4.write(x, x, cache, tables[0], tables[1][:, :1], tables[2])
    with pytest.raises(TypeError, match="k must have dtype torch.float32"):
        ops.int4.write(x.half(), x.half(), cache, *tables)
    with pytest.raises(TypeError, match="int4.Cache"):
        ops.int4.write(x, x, cache.sealed, *tables)
    assert not any(pool.any() for pool in cache)
