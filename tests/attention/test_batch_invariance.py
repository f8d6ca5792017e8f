"""`batch_invariant=True`: a row's bits depend on its own query, keys and values, and on nothing else."""

import os
import subprocess
import sys

import pytest
import torch

from batches import Batch, ints

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
SAME = {"causal": True, "batch_invariant": True}
GPU = torch.device("cuda")


def assert_equal(ours, theirs):
    for name, a, b in zip(("out", "lse"), ours, theirs, strict=True):
        assert torch.equal(a, b), f"{int((a != b).sum())} of {a.numel()} elements of {name} differ"


def step(batch, first, end, others=()):
    """The first sequence's queries `first .. end - 1` as a request of its own, before `others`: (queries, keys)."""
    keys = batch.kv_lens[0] - batch.q_lens[0] + end
    (heads, dim), (kv_heads, v_dim), dtypes = batch.q[0].shape[1:], batch.v[0].shape[1:], (batch.q[0], batch.k[0])
    lengths = [(end - first, keys), *others]
    part = Batch(batch.device, lengths, (heads, kv_heads), (dim, v_dim), *(x.dtype for x in dtypes), seed=1)
    part.q[0], part.k[0], part.v[0] = batch.q[0][first:end], batch.k[0][:keys], batch.v[0][:keys]
    return part


def first_rows(result, count):
    return [x[:count] for x in result]


@pytest.mark.parametrize("case", ["plain", "biases", "window", "fp8"])
def test_layouts_chunks_neighbours_and_splits(ops, device, case):
    """The queries lie on both sides of the end of a segment."""
    batch = Batch(device, [(10, 1029)], (2, 1), (16, 16), *{"fp8": (BF16, E4M3), "biases": (FP32,)}.get(case, (FP16,)))
    options = {
        "biases": {"sinks": 3 + batch.randn(2), "softcap": 4.0},
        "window": {"window": 70},
        "fp8": {"k_scale": 0.7, "v_scale": 1.3},
    }.get(case, {})
    whole = batch.packed(ops, out_dtype=FP32, num_splits=1, **SAME, **options)
    batch.check([whole[0].to(batch.q[0].dtype), whole[1]], causal=True, **options)
    for first, end, others, layout, extra in [
        (0, 1, [], "padded", {"num_splits": 3}),
        (1, 7, [(2, 30), (0, 5)], "paged", {"page_size": 7}),
        (9, 10, [(1, 3)], "paged", {"page_size": 1, "num_splits": 2}),
    ]:
        result = getattr(step(batch, first, end, others), layout)(ops, out_dtype=FP32, **extra, **SAME, **options)
        assert_equal(first_rows(result, end - first), [x[first:end] for x in whole])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")
def test_the_interpreter_keeps_the_bits_where_blas_does_not(repo_id):
    """OpenBLAS's kernel for Haswell, which it also picks on AMD's CPUs, rounds a row by its place in the matrix."""
    pytest.importorskip("triton")
    test = f"{__file__}::test_layouts_chunks_neighbours_and_splits[interpreter-plain]"
    environment = os.environ | {"OPENBLAS_CORETYPE": "Haswell"}
    done = subprocess.run([sys.executable, "-m", "pytest", test], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout


def test_the_default_does_depend_on_the_splits(ops, device):
    """Or the test above could not fail."""
    batch = Batch(device, [(10, 1029)], (2, 1), (16, 16))
    whole = batch.packed(ops, out_dtype=FP32, num_splits=1, causal=True)
    assert not torch.equal(step(batch, 1, 2).packed(ops, out_dtype=FP32, num_splits=3, causal=True)[0], whole[0][1:2])


@pytest.mark.parametrize("splits", [None, 1, 4])
def test_rows_without_keys_and_masks(ops, device, splits):
    batch = Batch(device, [(3, 0), (5, 2), (0, 9), (4, 70)])
    batch.check(batch.paged(ops, num_splits=splits, **SAME), causal=True)
    mask = batch.randn(5, 70) > 0
    result = batch.paged(ops, num_splits=splits, mask=mask, batch_invariant=True)
    batch.check(result, each=lambda _, queries, keys: {"visible": mask[:queries, :keys]})


def test_keys_that_a_mask_hides_change_no_bit(ops, device):
    batch = Batch(device, [(1, 1100)], (2, 1), (16, 16), FP32)
    (q,), (k,), (v,), mask = batch.q, batch.k, batch.v, torch.arange(1100, device=device)[None] < 1001
    results = (ops.attention(q, k[:n], v[:n], mask=mask[:, :n], return_lse=True, **SAME) for n in (1001, 1100))
    assert_equal(*results)


def test_a_tree_is_refused(ops):
    q = torch.zeros(2, 1, 16)
    with pytest.raises(NotImplementedError, match="batch_invariant cannot serve a tree_mask"):
        ops.attention(q, q, q, tree_mask=torch.tensor([1, 3]), **SAME)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "heads, dims, dtype, kv_dtype, option",
    [
        ((32, 8), (128, 128), BF16, None, None),
        ((32, 8), (128, 128), FP16, None, "sinks"),
        ((32, 8), (128, 128), BF16, None, "window"),
        ((32, 8), (128, 128), BF16, None, "narrow window"),
        ((8, 2), (256, 256), BF16, None, "window and cap"),
        ((32, 8), (128, 128), BF16, E4M3, None),
        ((8, 8), (64, 64), BF16, None, None),
        ((8, 1), (192, 128), BF16, None, None),
        ((8, 2), (256, 256), BF16, None, None),
        ((6, 2), (96, 96), FP16, None, None),
        ((16, 1), (576, 512), BF16, None, None),
    ],
    ids=str,
)
def test_prefill_decode_and_verification_agree(ops, heads, dims, dtype, kv_dtype, option):
    """Between them, these calls run on both kernels, with every tile height, whole, split and planned."""
    batch = Batch(GPU, [(4097, 4097)], heads, dims, dtype, kv_dtype)
    options = {
        "sinks": {"sinks": 3 + batch.randn(heads[0])},
        "window": {"window": 1500},
        "narrow window": {"window": 100},
        "window and cap": {"window": 65, "softcap": 3.0},
    }.get(option, {})
    whole = batch.packed(ops, **SAME, **options)
    step(batch, 3900, 4097).check([x[3900:] for x in whole], causal=True, **options)
    short = [(1, 5 + 3 * index) for index in range(63)]
    cuts = [(0, 1), (1, 511), (511, 2048), (2048, 4097), (4096, 4097), (3000, 3008), (1020, 1036), (2030, 2062)]
    for (first, end), others in [*((cut, []) for cut in cuts), ((0, 4097), short), ((4096, 4097), short)]:
        result = step(batch, first, end, others).paged(ops, **SAME, **options)
        assert_equal(first_rows(result, end - first), [x[first:end] for x in whole])


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1500])
def test_latent_kv_agrees_with_a_copy_of_its_values(ops, window):
    """On Hopper the view runs on the MLA kernel: whole, split, with several segments in a split, and planned."""
    batch, options = Batch(GPU, [(300, 10400)], (16, 1), (576, 512), BF16), {"window": window, **SAME}
    batch.v = [k[..., :512].clone() for k in batch.k]
    whole = batch.packed(ops, **options)
    batch.check(whole, causal=True, window=window)
    short = [(1, 5 + 30 * index) for index in range(200)]
    for first, end, others, splits in (0, 300, [], 1), (0, 1, [], None), (135, 148, [], 3), (299, 300, short, None):
        part = step(batch, first, end, others)
        k, _, table, lengths = part.pages(16)
        result = part._packed_call(ops.paged_attention, k, k[..., :512], table, lengths, num_splits=splits, **options)
        assert_equal(first_rows(result, end - first), [x[first:end] for x in whole])


def test_long_segments(ops, device):
    batch = Batch(device, [(300, 10400) if device.type == "cuda" else (1, 10300)], (4, 1), (64, 64))
    whole = batch.packed(ops, num_splits=1, **SAME)
    batch.check(whole, causal=True)
    assert_equal(batch.packed(ops, num_splits=18, **SAME), whole)


@pytest.mark.gpu
def test_page_sizes_and_a_graph_with_growing_lengths(ops):
    batch = Batch(GPU, [(4097, 4097)], (32, 8), (128, 128), BF16)
    whole = batch.packed(ops, **SAME)
    for page_size in 1, 256:
        assert_equal(batch.paged(ops, page_size, **SAME), whole)
    k, v, table, _ = batch.pages(16)
    wide = torch.nn.functional.pad(table, (0, 8000)).repeat(64, 1)
    q, lengths = batch.q[0][:64].clone(), ints([1] * 64, GPU)
    ops.paged_attention(q, k, v, wide, lengths, return_lse=True, **SAME)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ops.paged_attention(q, k, v, wide, lengths, return_lse=True, **SAME)
    for start in 0, 1000, 4033:
        q.copy_(batch.q[0][start : start + 64])
        lengths.copy_(torch.arange(start + 1, start + 65))
        graph.replay()
        assert_equal(result, [x[start : start + 64] for x in whole])
