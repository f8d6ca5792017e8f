"""Rotary position embedding in plain PyTorch, for the drop-ins whose originals apply it inside the call."""

import torch
from torch import Tensor


def tables(start: int, end: int, dim: int, theta: float, scale: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The fp32 cosines and sines of the positions `start .. end - 1`, each `[positions, dim / 2]`."""
    # An fp32 product would be off by 0.01 radians at position 128k. MPS has no fp64.
    where = torch.device("cpu") if device.type == "mps" else device
    frequencies = theta ** (torch.arange(0, dim, 2, dtype=torch.float64, device=where) / -dim) / scale
    angles = torch.arange(start, end, dtype=torch.float64, device=where)[:, None] * frequencies
    return angles.cos().float().to(device), angles.sin().float().to(device)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first `2 n` channels of `x [..., heads, dim]` by `[..., n]` angles, in fp32, and keeps x's dtype.

    Channel m pairs with `m + n`; or, if `interleaved`, `2 m` with `2 m + 1`.
    """
    pairs = cos.shape[-1]
    cos, sin = cos.float()[..., None, :], sin.float()[..., None, :]
    axis = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([(a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)], axis).flatten(-2)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)
