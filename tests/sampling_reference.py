"""The filters as their definitions read, one row at a time in fp64, and a chi-square test. No code of the package."""

import math

import torch
from scipy.stats import chi2


def randn(device, *shape, spread=3.0, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * spread).to(device)


def penalise(row, prompt=(), output=(), repetition=1.0, frequency=0.0, presence=0.0):
    row = row.float().clone()
    for token in {*prompt, *output} - {-1}:
        row[token] = row[token] * repetition if row[token] < 0 else row[token] / repetition
        if token in output:
            row[token] -= frequency * output.count(token) + presence
    return row


def kept(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, slack=0.0):
    """[V] flags. `slack` moves the top-p boundary by that much probability."""
    row = row.cpu().double().nan_to_num(-math.inf, math.inf, -math.inf)
    if temperature == 0:
        return torch.arange(len(row)) == row.argmax()
    row = row / temperature
    keep = row > -math.inf
    if 0 < top_k < len(row):
        keep &= row >= row.topk(top_k).values[-1]
    if top_p < 1:
        order = row.argsort(descending=True, stable=True)
        ranked = row.masked_fill(~keep, -math.inf).softmax(0)[order]
        keep[order[1:][ranked.cumsum(0)[:-1] >= top_p + slack]] = False
    if min_p > 0:
        keep &= row >= row.max() + math.log(min_p)
    return keep


def probabilities(row, temperature=1.0, **filters):
    scaled = row.cpu().double() / (temperature or 1.0)
    return scaled.masked_fill(~kept(row, temperature, **filters), -math.inf).softmax(0)


def assert_kept(filtered, logits, **options):
    """Exact, but for tokens that lie within fp32's reach of the top-p boundary. An option is a number or a list."""
    for index, row in enumerate(logits):
        own = {name: value[index] if isinstance(value, list) else value for name, value in options.items()}
        ours = filtered[index].cpu() > -math.inf
        missing = kept(row, slack=-1e-6, **own) & ~ours
        extra = ours & ~kept(row, slack=1e-6, **own)
        assert not missing.any() and not extra.any(), f"row {index}: {missing.sum()} missing, {extra.sum()} extra"
        expected = row.cpu().float() / (own.get("temperature", 1.0) or 1.0)
        torch.testing.assert_close(filtered[index].cpu()[ours], expected[ours], rtol=1e-6, atol=1e-6)


def pack(allowed):
    """Bool [..., V] as int32 words, lowest bit first."""
    bits = torch.nn.functional.pad(allowed, (0, -allowed.shape[-1] % 32)).unflatten(-1, (-1, 32)).long()
    return (bits << torch.arange(32, device=allowed.device)).sum(-1).int()


def fits(tokens, expected):
    """Whether draws pass a chi-square test at the 0.01% level. Rare tokens are pooled; an impossible one fails it."""
    counts = torch.bincount(tokens.cpu().long(), minlength=len(expected)).double()
    expected = expected.double() * len(tokens)
    if counts[expected == 0].any():
        return False
    rare = expected < 10
    counts = torch.cat([counts[~rare], counts[rare].sum()[None]])
    expected = torch.cat([expected[~rare], expected[rare].sum()[None]])
    statistic = ((counts - expected).square() / expected)[expected > 0].sum()
    return bool(statistic <= chi2.isf(1e-4, max(int((expected > 0).sum()) - 1, 1)))
