"""Rotary position embedding in plain PyTorch, for the drop-ins whose originals apply it inside the call."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Frequencies(NamedTuple):
    """Pair m of `dim` channels turns by `theta ** (-2 m / dim) / scale` radians for each position."""

    dim: int
    theta: float
    scale: float
    # Llama 3.1 scales only the slow pairs: a pair keeps the share `slope * frequency + intercept` of its own frequency.
    slope: float = 0.0
    intercept: float = 0.0

    def of(self, channel: Any) -> Any:
        """For an even channel, or a tensor of them."""
        own = self.theta ** (channel / -self.dim)
        if not self.slope:
            return own / self.scale
        share = self.slope * own + self.intercept
        share = (abs(share) - abs(share - 1) + 1) / 2  # clamps a number or a tensor to 0 .. 1
        return share * own + (1 - share) * own / self.scale


def tables(positions: Tensor, frequencies: Frequencies) -> tuple[Tensor, Tensor]:
    """The fp32 cosines and sines of int64 positions `[...]`, each `[..., dim / 2]`."""
    # An fp32 product of position and frequency would be off by 0.01 radians at position 128k.
    if positions.is_cuda:  # here nothing may be copied from the host, or a CUDA graph could not capture the call
        channels = torch.arange(0, frequencies.dim, 2, dtype=torch.float64, device=positions.device)
        angles = positions[..., None] * frequencies.of(channels)
    else:
        angles = _angles_without_fp64(positions, [frequencies.of(channel) for channel in range(0, frequencies.dim, 2)])
    return angles.cos().float(), angles.sin().float()


def _angles_without_fp64(positions: Tensor, frequencies: list[float]) -> Tensor:
    """For devices such as MPS. Angles are counted in 2^-32 of a turn, as integers, so whole turns drop out exactly."""
    turn = 2**32
    steps = [frequency / math.tau % 1 * turn for frequency in frequencies]
    whole_steps = positions.new_tensor([math.floor(step) for step in steps])
    fractions = positions.new_tensor([step % 1 for step in steps], dtype=torch.float32)
    positions = positions[..., None]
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


def rotate_by_table(tensor: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`rotate` by the rows of two tables. A position outside them is clamped."""
    positions = positions.clamp(0, cos.shape[0] - 1)
    return rotate(tensor, cos[positions], sin[positions], interleaved)
