"""Finds out how a module applies its rotary embedding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .glue import arguments_of, same
from .trace import Call, Place

Angles = tuple[Tensor, Tensor]  # cos and sin, as [B, T, width]


class Rotation(NamedTuple):
    interleaved: bool
    rotary_dim: int
    columns: int  # how many of cos and sin it uses

    def tables(self, angles: Angles) -> Angles:
        cos, sin = angles
        if cos.shape[-1] == self.columns:
            return cos, sin
        return cos[..., : self.columns], sin[..., : self.columns]


def find_angles(call: Call) -> tuple[Place, Angles] | None:
    """The argument that is a pair of tensors with a row for each token."""
    tokens = call.inputs[0].shape[:2]
    for place, value in arguments_of(call):
        if isinstance(value, tuple) and len(value) == 2 and all(_has_rows(each, tokens) for each in value):
            return place, value
    return None


def candidates(angles: Angles, dim: int) -> Iterator[Rotation]:
    """Tables have an entry for each element, or for each pair, or for each pair twice over."""
    width = angles[0].shape[-1]
    for interleaved in False, True:
        for rotary_dim, columns in (width, width), (2 * width, width), (width, width // 2):
            if rotary_dim <= dim and rotary_dim % 2 == 0:
                yield Rotation(interleaved, rotary_dim, columns)


def gives(rotation: Rotation | None, angles: Angles | None, x: Tensor, rotated: Tensor) -> bool:
    """Whether it turns `x [B, T, heads, dim]` into exactly `rotated`, in x's dtype or in fp32."""
    if rotation is None or angles is None or x.shape != rotated.shape:
        return same(x, rotated)
    return any(same(_rotate(x.to(dtype), rotation, angles).to(x.dtype), rotated) for dtype in (x.dtype, torch.float32))


def _has_rows(value: Any, tokens: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape[:-1] == tokens


def _rotate(x: Tensor, rotation: Rotation, angles: Angles) -> Tensor:
    turning, still = x[..., : rotation.rotary_dim], x[..., rotation.rotary_dim :]
    if rotation.interleaved:
        partners = torch.stack([-turning[..., 1::2], turning[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = turning.chunk(2, dim=-1)
        partners = torch.cat([-second, first], dim=-1)
    cos, sin = (_for_each_element(table.to(x.dtype), rotation)[:, :, None] for table in rotation.tables(angles))
    return torch.cat([turning * cos + partners * sin, still], dim=-1)


def _for_each_element(table: Tensor, rotation: Rotation) -> Tensor:
    if rotation.columns == rotation.rotary_dim:
        return table
    if rotation.interleaved:
        return table.repeat_interleave(2, dim=-1)
    return torch.cat([table, table], dim=-1)
