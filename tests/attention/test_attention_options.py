"""Each option alone and all together, on inputs where ignoring it would fail."""

import math

import pytest
import torch

import reference
from batches import Batch, filled, ints, tree_words

# The short tiles mask every block; the tall ones run their interior blocks unmasked.
LENGTHS = pytest.mark.parametrize("lengths", [[(1, 150), (5, 70), (3, 2)], [(140, 300)]], ids=["short", "tall"])


def distances(queries, keys):
    return (torch.arange(keys)[None, :] - torch.arange(keys - queries, keys)[:, None]).abs()


def tree_geometry(parents, keys):
    """[nodes, keys]: which keys a node may see, and how far behind it each lies."""
    prefix, paths = keys - len(parents), []
    for node, parent in enumerate(parents):
        paths.append((paths[parent] if parent >= 0 else list(range(prefix))) + [prefix + node])
    visible, behind = torch.zeros(len(parents), keys, dtype=torch.bool), torch.zeros(len(parents), keys)
    for node, path in enumerate(paths):
        visible[node, path], behind[node, path] = True, torch.arange(len(path)).flip(0).float()
    return visible, behind


def random_tree(nodes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [-1] + [int(torch.randint(max(0, node - 4), node, (), generator=generator)) for node in range(1, nodes)]


@LENGTHS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 64, 190])
def test_window(ops, device, lengths, causal, window):
    batch = Batch(device, lengths, heads=(2, 1))
    batch.check(batch.packed(ops, causal=causal, window=window), causal=causal, window=window)


@LENGTHS
@pytest.mark.parametrize("softcap", [0.7, 5000.0])
def test_softcap(ops, device, lengths, softcap):
    batch = Batch(device, lengths, heads=(2, 1))
    options = {"causal": True, "softcap": softcap, "scale": 0.5}
    batch.check(batch.packed(ops, **options), **options)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scales_that_are_not_positive(ops, device, scale):
    batch = Batch(device, [(70, 90)], dims=(128, 128))
    batch.check(batch.packed(ops, causal=True, scale=scale), causal=True, scale=scale)


@pytest.mark.parametrize("splits", [1, 4])
def test_sinks(ops, device, splits):
    batch = Batch(device, [(1, 150), (5, 2)])
    sinks = torch.tensor([-math.inf, 0.0, 4.0, 30.0], device=device)
    batch.check(batch.packed(ops, causal=True, sinks=sinks, num_splits=splits), causal=True, sinks=sinks)


@LENGTHS
@pytest.mark.parametrize("causal", [False, True])
def test_alibi_with_slopes_for_each_sequence(ops, device, lengths, causal):
    batch = Batch(device, lengths, heads=(2, 1))
    slopes = batch.randn(len(lengths), 2).abs() / 10
    result = batch.packed(ops, causal=causal, alibi_slopes=slopes)
    batch.check(result, causal, each=lambda i, n, m: {"bias": -slopes[i, :, None, None].cpu() * distances(n, m)})


@LENGTHS
@pytest.mark.parametrize("kind", ["blocks", "chunks", "any"])
def test_key_ranges(ops, device, lengths, kind):
    batch = Batch(device, lengths, heads=(2, 1))
    ranges, each = batch.key_ranges(kind)
    batch.check(batch.packed(ops, key_ranges=ranges), each=each)


@pytest.mark.parametrize("options", [{"num_splits": 3}, {"batch_invariant": True}], ids=str)
def test_key_ranges_narrow_causal_and_a_window(ops, device, options):
    batch = Batch(device, [(9, 160), (1, 70)], heads=(2, 1))
    ranges, each = batch.key_ranges("any")
    ranges[0] = ints([-(2**40), 2**40], device, torch.int64)
    result = batch.paged(ops, causal=True, window=100, key_ranges=ranges, **options)
    whole = {"visible": reference.band(9, 160, 99, 0)[0]}

    def narrowed(index, queries, keys):
        own = each(index, queries, keys, 99, 0)
        if index == 0:
            own["visible"][0] = whole["visible"]
        return own

    batch.check(result, each=narrowed)


@LENGTHS
@pytest.mark.parametrize("additive", [False, True])
def test_mask_narrows_causal(ops, device, lengths, additive):
    batch = Batch(device, lengths)
    bias = batch.randn(len(lengths), 4, max(batch.q_lens), max(batch.kv_lens))
    visible = bias > -0.5
    visible[:, 1, 0] = False
    mask = bias.masked_fill(~visible, torch.finfo(torch.float32).min) if additive else visible

    def each(index, queries, keys):
        own = {"visible": visible[index, :, :queries, :keys].cpu() & reference.band(queries, keys, right=0)}
        return own | ({"bias": bias[index, :, :queries, :keys]} if additive else {})

    batch.check(batch.paged(ops, causal=True, mask=mask), each=each)


@pytest.mark.parametrize("shape", [(6, 40), (2, 1, 1, 40), (1, 4, 6, 1)], ids=str)
def test_mask_broadcasts(ops, device, shape):
    batch = Batch(device, [(6, 40), (6, 40)])
    mask = (batch.randn(*reversed(shape)) > 0).permute(*reversed(range(len(shape))))
    result = ops.attention(*map(torch.stack, (batch.q, batch.k, batch.v)), mask=mask, return_lse=True)
    batch.check([x.flatten(0, 1) for x in result], each=lambda i, n, m: {"visible": mask.expand(2, 4, 6, 40)[i]})


@pytest.mark.parametrize("window", [None, 3, 70])
@pytest.mark.parametrize("lengths", [[(7, 90), (1, 5), (3, 3)], [(64, 200), (70, 80)]], ids=["short", "tall"])
def test_tree(ops, device, lengths, window):
    batch = Batch(device, lengths, heads=(2, 1))
    trees = [random_tree(n, seed) if n <= 64 else list(range(-1, n - 1)) for seed, n in enumerate(batch.q_lens)]
    words = [word for tree in trees for word in (tree_words(tree) if len(tree) <= 64 else [0] * len(tree))]

    def each(index, queries, keys):
        visible, behind = tree_geometry(trees[index], keys)
        return {"visible": visible & (behind < (window or math.inf))}

    batch.check(batch.paged(ops, causal=True, window=window, tree_mask=ints(words, device, torch.int64)), each=each)


def test_window_of_a_tree_counts_depth(ops, device):
    v = filled([0, 1, 2, 3, 4, 10, 20], device)
    words = ints(tree_words([-1, 0, 0]), device, torch.int64)
    out = ops.attention(v[:3] * 0, v, v, causal=True, window=3, tree_mask=words)
    assert out[2, 0, 0] == 9


@pytest.mark.kernels_ci
@pytest.mark.parametrize("splits", [1, 3])
def test_all_options_together(ops, device, splits):
    batch = Batch(device, [(6, 150), (2, 30)], heads=(6, 2), dims=(48, 24), kv_dtype=torch.float8_e4m3fn)
    trees = [random_tree(n, seed) for seed, n in enumerate(batch.q_lens)]
    words = ints([word for tree in trees for word in tree_words(tree)], device, torch.int64)
    slopes, mask = batch.randn(6).abs() / 20, batch.randn(2, 1, 6, 150) > -1
    shared = {"softcap": 2.0, "sinks": batch.randn(6), "scale": 0.3, "k_scale": 2.0, "v_scale": 0.5}

    def each(index, queries, keys):
        visible, behind = tree_geometry(trees[index], keys)
        visible = visible & (behind < 100) & mask[index, :, :queries, :keys].cpu()
        return {"visible": visible, "bias": -slopes.cpu()[:, None, None] * behind}

    options = {"window": 100, "alibi_slopes": slopes, "mask": mask, "tree_mask": words, "num_splits": splits}
    batch.check(batch.paged(ops, 19, causal=True, **options, **shared), each=each, **shared)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_bf16_queries_beyond_the_range_of_fp16_on_fp8_keys(ops, device, size):
    batch = Batch(device, [(1, 70), (3, 9)], dims=(48, 32), dtype=torch.bfloat16, kv_dtype=torch.float8_e4m3fn)
    batch.q = [q * size for q in batch.q]
    batch.check(batch.paged(ops, scale=0.2 / size), scale=0.2 / size)
