"""Rotary position embedding in plain PyTorch, for the drop-ins whose originals apply it inside the call."""

import math

import torch
from torch import Tensor


def tables(start: int, end: int, dim: int, theta: float, scale: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The fp32 cosines and sines of the positions `start .. end - 1`, each `[positions, dim / 2]`."""
    # An fp32 product of position and frequency would be off by 0.01 radians at position 128k.
    if device.type == "cuda":  # here nothing may be copied from the host, or a CUDA graph could not capture the call
        frequencies = theta ** (torch.arange(0, dim, 2, dtype=torch.float64, device=device) / -dim) / scale
        angles = torch.arange(start, end, dtype=torch.float64, device=device)[:, None] * frequencies
    else:
        per_position = [theta ** (channel / -dim) / scale for channel in range(0, dim, 2)]
        angles = _angles_without_fp64(torch.arange(start, end, device=device), per_position)
    return angles.cos().float(), angles.sin().float()


def _angles_without_fp64(positions: Tensor, frequencies: list[float]) -> Tensor:
    """For devices such as MPS. Angles are counted in 2^-32 of a turn, as integers, so whole turns drop out exactly."""
    turn = 2**32
    steps = [frequency / math.tau % 1 * turn for frequency in frequencies]
    whole_steps = positions.new_tensor([math.floor(step) for step in steps])
    fractions = positions.new_tensor([step % 1 for step in steps], dtype=torch.float32)
    positions = positions[:, None]
    within_half_a_turn = ((positions * whole_steps + turn // 2) & (turn - 1)) - turn // 2
    return (within_half_a_turn.float() + positions.float() * fractions) * (math.tau / turn)


def rotate(tensor: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first `2 n` channels of `tensor [..., heads, dim]` by `[..., n]` angles, in fp32, and keeps its dtype.

    Channel m pairs with `m + n`; or, if `interleaved`, `2 m` with `2 m + 1`.
    """
    pairs = cos.shape[-1]
    cos = cos.float()[..., None, :]
    sin = sin.float()[..., None, :]
    if interleaved:
        axis = -1
        shape = (pairs, 2)
    else:
        axis = -2
        shape = (2, pairs)
    first, second = tensor[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    new_first = (first * cos - second * sin).to(tensor.dtype)
    new_second = (first * sin + second * cos).to(tensor.dtype)
    turned = torch.stack([new_first, new_second], axis).flatten(-2)
    if 2 * pairs == tensor.shape[-1]:
        return turned
    return torch.cat([turned, tensor[..., 2 * pairs :]], -1)
