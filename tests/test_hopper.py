"""The Gluon kernel, which runs only on an H100 or H200."""

import importlib

import pytest
import torch

import reference
from batches import Batch, filled, ints, poison

GPU = torch.device("cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
    ),
]


@pytest.fixture(autouse=True)
def only_the_hopper_kernel(ops, monkeypatch):
    launch = importlib.import_module(f"{ops.__name__}._launch.attention")
    monkeypatch.setattr(launch, "_attend_within_limits", lambda *_: pytest.fail("the portable kernel was chosen"))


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


def test_a_padded_transformers_batch(ops):
    import models

    model = models.tiny("llama", GPU, head_dim=128, initializer_range=0.05).half()
    ids = torch.randint(1, models.VOCABULARY, (2, 300), generator=torch.Generator().manual_seed(0)).to(GPU)
    real = torch.arange(300, device=GPU) >= ints([[0], [117]], GPU)
    expected = model(ids, attention_mask=real.long()).logits
    model.set_attn_implementation(ops.hf.register())
    torch.testing.assert_close(model(ids, attention_mask=real.long()).logits[real], expected[real], rtol=0, atol=5e-3)
