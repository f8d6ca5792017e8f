"""Finds out which projections, and which norms, give an attention block its queries, keys, values and gates."""

from typing import NamedTuple

from torch import Tensor

from ... import fused
from . import leaves
from .glue import same
from .leaves import Linear
from .trace import Call


class Heads(NamedTuple):
    """A projection's result as heads, and the norm that follows it, if any."""

    projection: int
    dim: int
    half: int | None = None  # which one, if it has two vectors for each head
    norm: fused.Norm | None = None

    def of(self, projected: tuple[Tensor, ...]) -> Tensor:
        """`[B, T, heads, dim]`, before the norm."""
        result = projected[self.projection]
        if self.half is None:
            return result.unflatten(-1, (-1, self.dim))
        return result.unflatten(-1, (-1, 2, self.dim))[..., self.half, :]


class Traced(NamedTuple):
    heads: Heads
    values: Tensor  # after the norm


class Projections(NamedTuple):
    linears: list[Linear]
    offers: list[Traced]  # all that the block may have made of them
    norms: int

    def are_all_used(self, used: list[Heads]) -> bool:
        norms = {id(each.norm) for each in used if each.norm is not None}
        return len({each.projection for each in used}) == len(self.linears) and len(norms) == self.norms


def find(x: Tensor, steps: list[Call], widths: list[int], dim: int) -> Projections | None:
    """None unless the steps are projections of `x`, and norms of their heads. One may join those of all `widths`."""
    of_x = [step for step in steps if step.inputs and same(step.inputs[0], x)]
    norm_steps = [step for step in steps if step not in of_x]
    linears = leaves.all_of(leaves.linear, of_x)
    norms = leaves.all_of(leaves.norm, norm_steps)
    if not linears or norms is None:
        return None
    results = tuple(step.result for step in of_x)
    if len(linears) == 1 and results[0].shape[-1] == sum(widths):
        linears = linears[0].split(widths)
        results = results[0].split(widths, dim=-1)

    plain = []
    for index, result in enumerate(results):
        if result.shape[-1] % dim:
            return None
        halves = (0, 1) if result.shape[-1] == 2 * widths[0] else (None,)
        plain += [Heads(index, dim, half) for half in halves]
    offers = [Traced(heads, heads.of(results)) for heads in plain]
    for step, norm in zip(norm_steps, norms, strict=True):
        for heads in plain:
            if same(step.inputs[0], heads.of(results)):
                offers.append(Traced(heads._replace(norm=norm), step.result))
            elif same(step.inputs[0], heads.of(results).transpose(1, 2)):
                offers.append(Traced(heads._replace(norm=norm), step.result.transpose(1, 2)))
    return Projections(linears, offers, len(norms))
