"""The press that closes the gaps between the positions of the kept keys."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._models.attention_call import model_type
from . import _queries, _scoring
from ._base import Wrapper
from ._observed import PLACES, observe
from ._scene import Kept, Scene, per_token
from ._scoring import Needs

MOST_ERROR = 0.03  # of a rotation that is taken to be the layer's own, in bf16 too


@dataclass
class KeyRerotationPress(Wrapper):
    """Keeps the scorer's best tokens, and rotates their keys as if they had been the prompt's last ones."""

    @property
    def _needs(self) -> Needs:
        return Needs.INPUTS

    def _keep(self, scene: Scene) -> Kept:
        kept = _scoring.keep_best(self.press, scene)
        assert kept.places is not None
        count = kept.places.shape[2]
        if count == scene.tokens:
            return kept
        places = kept.places.long()
        if PLACES in scene.kwargs:
            if scene.kwargs[PLACES] is None:
                raise NotImplementedError("KeyRerotationPress cannot follow a press that does not tell what it kept")
            places = scene.kwargs[PLACES].gather(2, places).long()

        positions = scene.kwargs.get("position_ids")
        if positions is None:
            positions = torch.arange(scene.hidden_states.shape[1], device=places.device)[None]
        rotation = _rotation_of(scene, positions)
        old = positions[:, None].take_along_dim(places, 2)
        new = positions[:, None, -1:] + torch.arange(1 - count, 1, device=places.device)
        return kept._replace(keys=rotation.turn(kept.keys, new - old))


@dataclass
class Rotation:
    frequencies: Tensor  # of the pairs of channels that turn, which come first
    is_interleaved: bool  # a pair is two neighbours, and not one channel from each half

    def turn(self, keys: Tensor, steps: Tensor) -> Tensor:
        """Moves keys `[..., D]` on by so many positions."""
        pairs = len(self.frequencies)
        first = slice(0, 2 * pairs, 2) if self.is_interleaved else slice(0, pairs)
        second = slice(1, 2 * pairs, 2) if self.is_interleaved else slice(pairs, 2 * pairs)
        angles = steps[..., None].float() * self.frequencies
        turned = keys.clone()
        turned[..., first] = keys[..., first] * angles.cos() - keys[..., second] * angles.sin()
        turned[..., second] = keys[..., second] * angles.cos() + keys[..., first] * angles.sin()
        return turned


def _rotation_of(scene: Scene, positions: Tensor) -> Rotation:
    """The layer makes one input's key at the first position and the last. Its rotation leads from one to the other."""
    module = scene.module
    hidden_states = scene.hidden_states
    rotary = getattr(module, "rotary_emb", None)
    ends = per_token(lambda part: part[:1, [0, -1]], scene.kwargs.get("position_embeddings"), hidden_states)
    if rotary is None or ends is None or hasattr(rotary, "mrope_section") or positions.dim() != 2:
        _refuse(module)
    layer_type = _queries.rotary_options(module).get("layer_type")
    frequencies = getattr(rotary, f"{layer_type}_inv_freq", getattr(rotary, "inv_freq", None))
    kwargs = scene.kwargs | {"position_embeddings": ends, "position_ids": positions[:1, [0, -1]]}
    keys = observe(module, torch.ones_like(hidden_states[:1, :2]), kwargs).keys
    if frequencies is None or keys is None or not 2 * len(frequencies) <= keys.shape[3] == scene.keys.shape[3]:
        _refuse(module)

    frequencies = frequencies.to(keys.device, torch.float32)
    before, after = keys.float().unbind(2)
    steps = positions[0, -1] - positions[0, 0]

    def error(rotation: Rotation) -> float:
        return float((rotation.turn(before, steps) - after).norm() / after.norm())

    found = min(Rotation(frequencies, False), Rotation(frequencies, True), Rotation(frequencies[:0], False), key=error)
    if not error(found) < MOST_ERROR:
        _refuse(module)
    return found


def _refuse(module: Any) -> NoReturn:
    raise NotImplementedError(
        f"KeyRerotationPress needs keys that are cached after a rotary embedding on one axis of positions, and finds "
        f"none that it can repeat for {model_type(module)}. Use the scorer alone"
    )
