"""The scoring kernels, against their definitions in fp64."""

import pytest
import torch

import reference
from batches import Batch, ints, poison


def layouts(batch):
    """Padded on both sides with NaN, and paged: the keys, their options, and where each sequence starts."""
    starts = [5 * row for row in range(len(batch.k))]
    k = poison((len(starts), max(batch.kv_lens) + 12, *batch.k[0].shape[1:]), batch.k[0].dtype, batch.device)
    for row, start in enumerate(starts):
        k[row, start : start + len(batch.k[row])] = batch.k[row]
    pages, _, table, lengths = batch.pages(19)
    yield k, {"kv_starts": ints(starts, batch.device), "kv_lens": lengths}, starts
    yield pages, {"page_table": table, "kv_lens": lengths}, [0] * len(starts)


def check(scores, starts, expected, elsewhere, tolerance=1e-5):
    wanted = torch.full_like(scores, elsewhere)
    for row, (start, own) in enumerate(zip(starts, expected, strict=True)):
        wanted[row, :, start : start + own.shape[1]] = own
    torch.testing.assert_close(scores, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype, dim", [(torch.float32, 20), (torch.bfloat16, 128), (torch.float8_e4m3fn, 64)], ids=str)
def test_norm_and_difference(ops, device, dtype, dim):
    batch = Batch(device, [(1, 130), (1, 0), (1, 7)], dims=(dim, dim), kv_dtype=dtype)
    keys = [k.double().transpose(0, 1) for k in batch.k]
    means = [(k / k.norm(dim=2, keepdim=True)).mean(1, keepdim=True) for k in keys]
    cosines = [-torch.cosine_similarity(k, mean, 2) for k, mean in zip(keys, means, strict=True)]
    for k, options, starts in layouts(batch):
        check(ops.scores.key_norm(k, **options), starts, [-x.norm(dim=2) for x in keys], -torch.inf)
        check(ops.scores.key_difference(k, **options), starts, cosines, -torch.inf)


def test_zero_keys_have_a_score(ops, device):
    assert not ops.scores.key_difference(torch.zeros(1, 3, 1, 16, device=device)).any()


@pytest.mark.parametrize(
    "dtype, options",
    [
        (torch.float16, {"causal": True}),
        (torch.bfloat16, {"window": 30, "scale": 0.3}),
        (torch.float32, {"causal": True, "window": 9, "softcap": 1.5}),
    ],
    ids=str,
)
def test_attention_mass(ops, device, dtype, options):
    batch, expected, lses = Batch(device, [(25, 100), (25, 7)], (6, 2), (24, 24), dtype), [], []
    reach = options["window"] - 1 if "window" in options else None
    for q, k in zip(batch.q, batch.k, strict=True):
        visible = reference.band(len(q), len(k), reach, 0 if options.get("causal") else reach)
        own = {"scale": options.get("scale"), "softcap": options.get("softcap"), "sinks": torch.ones(6)}
        weights, lse = reference.attend(q, k, torch.eye(len(k))[:, None].expand(-1, 2, -1), visible=visible, **own)
        weights[3], lse[3] = 0, -torch.inf
        expected.append(weights.unflatten(1, (2, 3)).sum((0, 2)))
        lses.append(lse.float())
    for k, layout, starts in layouts(batch):
        mass = ops.scores.attention_mass(torch.stack(batch.q), k, torch.stack(lses), **layout, **options)
        check(mass, starts, expected, 0, 1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(300, 400), (400, 150)])
def test_mass_adds_up_over_blocks_of_queries(ops, causal, queries, keys):
    q, k = torch.randn(queries, 2, 8), torch.randn(keys, 1, 8)
    visible = reference.band(queries, keys, 19, 0 if causal else 19)
    weights, lse = reference.attend(q, k, torch.eye(keys)[:, None], visible=visible)
    mass = ops.scores.attention_mass(q[None], k[None], lse[None].float(), causal=causal, window=20)
    torch.testing.assert_close(mass[0, 0].double(), weights.sum((0, 1)), atol=1e-4, rtol=1e-4)


def test_the_work_for_mass_under_a_window_follows_the_length(ops):
    def multiplications(tokens):
        q, k = torch.ones(2, 1, tokens, 1, 8)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
            ops.scores.attention_mass(q, k, q[..., 0], causal=True, window=16)
        return sum(event.flops or 0 for event in profile.events())

    assert 0 < multiplications(5120) < 11 * multiplications(512)


@pytest.mark.gpu
def test_mass_of_a_long_prompt_adds_up_without_its_matrix(ops):
    q, k = (torch.randn(1, 16384, heads, 128, device="cuda").bfloat16() for heads in (8, 2))
    _, lse = ops.attention(q, k, k, causal=True, return_lse=True)
    torch.cuda.reset_peak_memory_stats()
    before, mass = torch.cuda.memory_allocated(), ops.scores.attention_mass(q, k, lse, causal=True)
    assert torch.cuda.max_memory_allocated() - before <= 2 * mass.nbytes
    assert mass.sum(2).tolist() == [pytest.approx([4 * 16384] * 2, rel=1e-4)]


def test_bad_arguments(ops):
    q, k = torch.ones(1, 3, 4, 16), torch.ones(1, 9, 2, 16)
    with pytest.raises(ValueError, match=r"lse must have shape \[1, 3, 4\]"):
        ops.scores.attention_mass(q, k, torch.ones(1, 4, 3))
    with pytest.raises(ValueError, match="must be a positive multiple"):
        ops.scores.attention_mass(q, k.transpose(1, 2), torch.ones(1, 3, 4))
    with pytest.raises(ValueError, match="k must have 4 dimensions"):
        ops.scores.key_norm(k[0])
