"""Naive attention of one sequence, and the bound on our error. It shares no code with the package."""

import math

import torch


def band(queries, keys, left=None, right=None):
    """[queries, keys], True from `left` keys before a query's position to `right` after it. right=0 is causal."""
    distance = torch.arange(keys)[None, :] - (torch.arange(queries)[:, None] + keys - queries)
    return (distance >= (-math.inf if left is None else -left)) & (distance <= (math.inf if right is None else right))


def attend(q, k, v, *, scale=None, visible=None, softcap=None, factor=None, bias=None, sinks=None, dtype=torch.float64):
    """q [T, H, D], k [S, Hkv, D], v [S, Hkv, Dv]; `visible`, `factor` and `bias` broadcast to [H, T, S].

    Logits are scaled, capped, multiplied by `factor`, biased and masked, in that order. Returns out and natural LSE.
    """
    wide = torch.float64 if dtype == torch.float64 else torch.float32

    def rounded(tensor):
        return tensor.detach().to(q.device).to(wide).to(dtype).to(wide)

    k, v = (rounded(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = rounded(torch.einsum("thd,shd->hts", rounded(q), k)) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if factor is not None:
        logits = logits * factor.to(logits)
    if bias is not None:
        logits = logits + bias.to(logits)
    if visible is not None:
        logits = logits.masked_fill(~visible.to(q.device), -math.inf)
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.to(lse)[:, None])
    weights = (logits - lse[..., None]).exp().masked_fill(lse[..., None] == -math.inf, 0)
    return rounded(torch.einsum("hts,shd->thd", rounded(weights), v)), lse.T


def check(out, lse, q, k, v, **options):
    """Asserts that `out` is within twice the error of PyTorch in q's dtype, plus rounding. `lse` may be None."""
    exact, exact_lse = attend(q, k, v, **options)
    assert out.shape == exact.shape
    if out.numel() == 0:
        return
    error = out.detach().to(exact) - exact
    naive = attend(q, k, v, dtype=q.dtype, **options)[0].double() - exact
    # In fp32 the order of the sums and the approximate exponential matter as much as the last rounding.
    floor = max(torch.finfo(q.dtype).eps, torch.finfo(out.dtype).eps, 2e-6)
    for name, size in ("max", lambda x: x.abs().max()), ("RMS", lambda x: x.square().mean().sqrt()):
        bound = 2 * size(naive) + floor * size(exact)
        assert size(error) <= bound, f"{name} error {size(error):.3g} is over {bound:.3g}"
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.detach().to(exact_lse), exact_lse, rtol=2e-5, atol=2e-5)
