"""The three `flash_attn_*` functions, with flash-attn 2's meanings."""

import pytest
import torch

import reference
from batches import Batch, ints, poison, running_sum

ENDS, NEW, CAPACITY = [9, 0, 17], 3, 24


def dense(device):
    batch = Batch(device, [(5, 21)] * 2)
    return batch, [torch.stack(x) for x in (batch.q, batch.k, batch.v)]


def by_token(out, lse):
    assert lse.is_contiguous()
    return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)


def every_option(batch):
    """Our arguments, and the reference's."""
    slopes, sinks = batch.randn(len(batch.q), 4).abs(), batch.randn(4)

    def each(index, queries, keys):
        distance = (torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]).abs()
        return {"bias": -slopes[index, :, None, None].cpu() * distance, "visible": reference.band(queries, keys, 6, 1)}

    given = {"softmax_scale": 0.3, "window_size": (6, 1), "softcap": 2.0, "alibi_slopes": slopes, "s_aux": sinks}
    return given, {"scale": 0.3, "softcap": 2.0, "sinks": sinks, "each": each}


@pytest.mark.parametrize(
    ("causal", "window_size", "reach"),
    [(False, (-1, -1), (None, None)), (True, (3, 3), (3, 0)), (False, (0, -1), (0, None)), (False, [-1, 2], (None, 2))],
)
def test_causal_and_window(ops, device, causal, window_size, reach):
    batch, tensors = dense(device)
    out, lse, probabilities = ops.flash_attn_func(*tensors, 0.0, None, causal, window_size, 0.0, None, True, True)
    assert probabilities.numel() == 0
    batch.check(by_token(out, lse), visible=reference.band(5, 21, *reach))


def test_options_together(ops, device):
    batch, tensors = dense(device)
    given, meant = every_option(batch)
    batch.check(by_token(*ops.flash_attn_func(*tensors, return_attn_probs=True, **given)[:2]), **meant)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("used", [None, [7, 0, 2]])
def test_varlen(ops, device, paged, used):
    batch = Batch(device, [(4, 19), (0, 3), (5, 3)])
    k, v, table = batch.pages(8)[:3] if paged else (torch.cat(batch.k), torch.cat(batch.v), None)
    sums = running_sum(batch.q_lens, device), None if paged and used else running_sum(batch.kv_lens, device)
    given, meant = every_option(batch)
    if used:
        given["seqused_k"] = ints(used, device)
        batch.k, batch.v = ([x[:n] for x, n in zip(parts, used, strict=True)] for parts in (batch.k, batch.v))
    out, lse, _ = ops.flash_attn_varlen_func(
        torch.cat(batch.q), k, v, *sums, 5, 19, return_attn_probs=True, block_table=table, **given
    )
    batch.check((out, lse.T), **meant)


class Cache(Batch):
    """Sequence i has `ENDS[i]` tokens in row `rows[i]` of a cache that is NaN elsewhere, and `NEW` more to append."""

    def __init__(self, device, rows=(0, 1, 2), **options):
        super().__init__(device, [(NEW, end + NEW) for end in ENDS], **options)
        self.rows, self.ends = rows, ints(ENDS, device)
        self.caches = [self.stored([x[:-NEW] for x in parts]) for parts in (self.k, self.v)]
        self.new = [torch.stack([x[-NEW:] for x in parts]) for parts in (self.k, self.v)]

    def stored(self, parts):
        cache = poison((4, CAPACITY, 2, 32), parts[0].dtype, self.device)
        for row, part in zip(self.rows, parts, strict=True):
            cache[row, : len(part)] = part
        return cache

    def append(self, function, **options):
        options = {"cache_seqlens": self.ends, "return_softmax_lse": True, **options}
        result = by_token(*function(torch.stack(self.q), *self.caches, *self.new, **options))
        self.check_stored()
        return result

    def check_stored(self):
        for cache, parts in zip(self.caches, (self.k, self.v), strict=True):
            torch.testing.assert_close(cache, self.stored(parts), equal_nan=True)


def test_append_with_every_option(ops, device):
    cache = Cache(device)
    given, meant = every_option(cache)
    cache.check(cache.append(ops.flash_attn_with_kvcache, num_splits=2, **given), **meant)


def test_append_to_chosen_rows_with_left_padding(ops, device):
    cache, pads = Cache(device, rows=(3, 0, 2)), [4, 0, 17]
    options = {"cache_batch_idx": ints(cache.rows, device), "cache_leftpad": ints(pads, device)}
    result = cache.append(ops.flash_attn_with_kvcache, causal=True, **options)
    cache.k, cache.v = ([x[n:] for x, n in zip(parts, pads, strict=True)] for parts in (cache.k, cache.v))
    cache.check(result, causal=True)


def test_append_across_pages(ops, device):
    cache = Cache(device)
    k, v, table, _ = cache.pages(5)
    expected = k.clone(), v.clone()
    for index, end in enumerate(ENDS):
        for position in range(end, end + NEW):
            k[table[index, position // 5], position % 5] = v[table[index, position // 5], position % 5] = torch.nan
    result = ops.flash_attn_with_kvcache(
        torch.stack(cache.q), k, v, *cache.new, cache_seqlens=cache.ends, block_table=table, return_softmax_lse=True
    )
    torch.testing.assert_close((k, v), expected, equal_nan=True)
    cache.check(by_token(*result))


def test_an_append_never_leaves_its_row(ops, device):
    caches = [torch.zeros(3, 4, 2, 32, dtype=torch.float16, device=device) for _ in "kv"]
    q, new = (torch.ones(3, 2, heads, 32, dtype=torch.float16, device=device) for heads in (4, 2))
    ops.flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=ints([3, 2, -2], device))
    assert caches[0][:, :, 0, 0].tolist() == [[0, 0, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize("length", [None, 13])
def test_reading_without_an_append(ops, device, length):
    batch, tensors = dense(device)
    out = ops.flash_attn_with_kvcache(*tensors, cache_seqlens=length)
    reference.check(out[1], None, batch.q[1], batch.k[1][:length], batch.v[1][:length])


def turn(x, angles, interleaved):
    x, pairs = x.clone(), angles.shape[1]
    for pair in range(pairs):
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles[:, pair, None])
        x[..., first], x[..., second] = turned.real, turned.imag
    return x


def rotary(cache, pairs, interleaved, queries_advance):
    """Turns the expected new keys. Returns the arguments that should do the same, and the turned queries."""
    angles = cache.randn(CAPACITY, pairs)
    for index, end in enumerate(ENDS):
        cache.k[index] = torch.cat([cache.k[index][:end], turn(cache.k[index][end:], angles[end:][:NEW], interleaved)])
    turned = [
        turn(q, angles[end:][: NEW if queries_advance else 1], interleaved)
        for q, end in zip(cache.q, ENDS, strict=True)
    ]
    return {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}, turned


@pytest.mark.parametrize(
    ("pairs", "interleaved", "causal", "left"), [(16, True, True, -1), (8, False, False, 30), (8, True, False, -1)]
)
def test_rotary(ops, device, pairs, interleaved, causal, left):
    cache = Cache(device, dtype=torch.float32)
    given, turned = rotary(cache, pairs, interleaved, queries_advance=causal or left >= 0)
    result = cache.append(ops.flash_attn_with_kvcache, causal=causal, window_size=(left, -1), **given)
    cache.q = turned
    cache.check(result, causal=causal)


def test_compiles_as_one_graph(ops):
    cache = Cache("cpu", dtype=torch.float32)
    given, turned = rotary(cache, 8, True, True)
    compiled = torch.compile(ops.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    result = cache.append(compiled, causal=True, **given)
    cache.q = turned
    cache.check(result, causal=True)

    def run(q, k, v, q_sums, k_sums):
        packed = [x.flatten(0, 1) for x in (q, k, v)]
        return ops.flash_attn_func(q, k, v, causal=True), ops.flash_attn_varlen_func(*packed, q_sums, k_sums, 5, 21)

    tensors = *dense("cpu")[1], running_sum([5, 5], "cpu"), running_sum([21, 21], "cpu")
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(*tensors), run(*tensors))


def test_a_gradient_through_appended_keys_raises(ops):
    cache = Cache("cpu")
    cache.new[0].requires_grad_()
    out, _ = cache.append(ops.flash_attn_with_kvcache)
    with pytest.raises(NotImplementedError, match="forward only"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("dropout_p", 0.1, NotImplementedError),
        ("window_size", 4, TypeError),
        ("softmax_scale", "1", TypeError),
        ("s_aux", torch.zeros(3), ValueError),
    ],
)
def test_bad_options(ops, name, value, error):
    q, k, v = dense("cpu")[1]
    with pytest.raises(error, match=name):
        ops.flash_attn_func(q, k, v, **{name: value})
    with pytest.raises(error, match=name):
        ops.flash_attn_varlen_func(q[0], k[0], v[0], ints([0, 5], "cpu"), ints([0, 21], "cpu"), 5, 21, **{name: value})


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("cache_seqlens must say", {"cache_seqlens": None}),
        ("cache_seqlens must be at most 21", {"cache_seqlens": 22}),
        ("cache_batch_idx", {"cache_batch_idx": ints([0, 1, 2], "cpu"), "block_table": ints([[0]] * 3, "cpu")}),
        ("block_table", {"block_table": ints([[0]] * 2, "cpu")}),
        ("cache_leftpad", {"cache_leftpad": ints([0], "cpu")}),
        ("rotary_cos must have at least 24 rows", {"rotary_cos": torch.ones(23, 8), "rotary_sin": torch.ones(23, 8)}),
        ("rotary_sin", {"rotary_cos": torch.ones(24, 8)}),
        ("num_splits", {"num_splits": -1}),
    ],
)
def test_a_refused_append_leaves_the_cache_alone(ops, message, options):
    cache = Cache("cpu")
    before = [x.clone() for x in cache.caches]
    with pytest.raises((ValueError, TypeError), match=message):
        cache.append(ops.flash_attn_with_kvcache, **options)
    torch.testing.assert_close(cache.caches, before, equal_nan=True)
