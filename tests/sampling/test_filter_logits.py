"""The kept set is exact."""

import math

import pytest
import torch

import sampling_reference as reference
from sampling_reference import randn

INF = math.inf


def check(ops, logits, **options):
    given = {name: torch.tensor(x, device=logits.device) if isinstance(x, list) else x for name, x in options.items()}
    filtered = ops.filter_logits(logits, **given)
    assert filtered.dtype == torch.float32 and filtered.shape == logits.shape
    reference.assert_kept(filtered, logits, **options)
    return filtered


MIXED = {
    "temperature": [0.7, 0.7, 1.0, 1.3, 0.0, 2.0, 1.0],
    "top_k": [50, 0, 0, 40, 9, 3000, 0],
    "top_p": [1.0, 0.9, 1.0, 0.92, 0.5, 0.99, 1.0],
    "min_p": [0.0, 0.0, 0.05, 0.02, 0.0, 0.0, 0.0],
}


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.kernels_ci)], ids=str
)
def test_options_for_each_row(ops, device, dtype):
    check(ops, randn(device, 7, 5003).to(dtype), **MIXED)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7}, {"temperature": 0}, {"top_k": 1}, {"top_k": 10**12}, {"top_p": 0.9}, {"min_p": 1.0}],
    ids=str,
)
def test_one_value_for_all_rows_with_strided_rows(ops, device, options):
    check(ops, randn(device, 2, 3, 1003)[:, -1, 3:], **options)


def hard_rows(device, vocab):
    """Far more candidates than any buffer holds: near the cut, tied at it, or both."""
    noise = randn(device, vocab, spread=1.0)
    return {
        "nearly flat": noise * 0.01 + 5,
        "wide, across zero": noise,
        "equal": noise * 0 - 2,
        "signed zeros": noise * 0,
        "three levels": noise.round().clamp(-1, 1),
        "bf16 levels": (noise * 0.05 + 9).bfloat16().float(),
        "rising": torch.linspace(-3, 3, vocab, device=device),
        "half masked": noise.masked_fill(noise.roll(1) > 0, -INF),
        "huge outliers": noise.masked_fill(torch.arange(vocab, device=device) < 700, -3e38),
        "a peak over a plain": torch.cat([noise[:-1] * 1e-3, noise.new_tensor([math.log(vocab)])]),
    }


@pytest.mark.parametrize("name", hard_rows("cpu", 1))
def test_rows_with_no_small_candidate_set(ops, device, name):
    vocab = 262144 if device.type == "cuda" else 8192
    logits = hard_rows(device, vocab)[name].expand(5, -1)
    check(ops, logits, top_k=[0, vocab // 3, vocab * 3 // 4, 5, 0], top_p=[0.9, 1.0, 0.6, 0.5, 0.0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocab", [50257, 151936, 300000])
def test_many_random_rows_of_real_size(ops, dtype, vocab):
    generator = torch.Generator().manual_seed(vocab)
    spread, p, size = torch.rand(3, 48, generator=generator)
    logits = (randn("cpu", 48, vocab) * 10 ** (2 * spread[:, None] - 1.7)).to("cuda", dtype)
    top_k = (vocab**size).long() * (torch.arange(48) % 3 > 0)
    check(ops, logits, top_k=top_k.tolist(), top_p=(1.3 * p.sqrt()).clamp_max(1).tolist())


@pytest.mark.parametrize(
    "row, options, expected",
    [
        ([-INF, -INF, 3, -INF], {"top_k": 1}, [2]),
        ([-INF, -INF, 3, -INF], {"top_k": 3}, [2]),
        ([1, 1 + 2**-23, 0, 0], {"top_k": 1}, [1]),
        ([0, 2, 1, 0], {"top_p": 0.0}, [1]),
        ([0, 2, 1, 0], {"top_p": 1e-9}, [1]),
        ([7] * 8, {"top_p": 0.45}, [0, 1, 2, 3]),
        ([7] * 8, {"top_p": 0.5}, [0, 1, 2, 3]),
        ([1, 1, 1, 0], {"top_k": 2}, [0, 1, 2]),
        ([0, 5, 5, 1], {"temperature": 0}, [1]),
        ([math.nan, 1, 2, math.nan], {"top_k": 3}, [1, 2]),
        ([INF, 9, INF, 0], {"top_p": 0.9}, [0, 2]),
        ([1e-45, 0, -1e-45, -1], {"top_k": 1}, [0]),
        ([math.nan, -INF, math.nan, -INF], {"top_k": 2, "top_p": 0.5}, []),
        ([-60, -40, -80, -50], {"temperature": 1e-37}, [1]),
        ([0, 5, 4, 1], {"temperature": 1e-50}, [1]),
        ([0, 5, 4, 1], {"temperature": 1e300, "min_p": 1.0}, [1]),
        ([4], {"top_p": 0.3}, [0]),
    ],
)
def test_boundaries(ops, device, row, options, expected):
    filtered = ops.filter_logits(torch.tensor([row], dtype=torch.float32, device=device), **options)
    assert (filtered[0] != -INF).nonzero()[:, 0].tolist() == expected


def test_penalties_and_mask_come_before_the_filters(ops, device):
    logits = randn(device, 3, 1000).half()
    generator = torch.Generator().manual_seed(1)
    prompt = torch.randint(-1, 600, (3, 1500), generator=generator)
    output = torch.randint(400, 900, (3, 70), generator=generator)
    output[1, 5:] = -1
    allowed = torch.rand(3, 1000, generator=generator) > 0.3
    penalties = {"repetition": [1.5, 0.8, 1.0], "frequency": [0.5, 0.0, -0.25], "presence": [0.25, 2.0, 0.0]}
    filtered = ops.filter_logits(
        logits,
        0.7,
        300,
        prompt_tokens=prompt.to(device),
        output_tokens=output.int().to(device),
        allowed_tokens=reference.pack(allowed).to(device),
        **{f"{name}_penalty": torch.tensor(values, device=device) for name, values in penalties.items()},
    )
    expected = [
        reference.penalise(logits[row].cpu(), prompt[row].tolist(), output[row].tolist(), *own)
        for row, own in enumerate(zip(*penalties.values(), strict=True))
    ]
    reference.assert_kept(filtered, torch.stack(expected).masked_fill(~allowed, -INF), temperature=0.7, top_k=300)
