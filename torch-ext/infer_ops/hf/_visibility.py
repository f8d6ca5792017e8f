"""What travels through a model in place of a `[B, 1, T, S]` attention mask."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._engine.stores.visibility import Visibility as KeyVisibility
from .._models import private


@dataclasses.dataclass(frozen=True)
class Visibility(KeyVisibility):
    """It travels alone only where torch.compile may meet it, and otherwise inside a `LazyMask`."""

    ndim: int = 4  # `generate` hands a prepared mask back to the model, which takes one of two dimensions for padding

    def contiguous(self) -> "Visibility":
        """On transformers 5.18 to 5.23, `generate` calls this on whatever mask it prepared for a static cache."""
        return self

    def to(self, device: Any, **_: Any) -> "Visibility":
        moved: Any = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, **moved)

    @property
    def shape(self) -> NoReturn:
        _refuse_edit()

    @property
    def dtype(self) -> NoReturn:
        _refuse_edit()

    def __getitem__(self, index: Any) -> "Visibility":
        return self.for_last_queries(index) or _refuse_edit()

    def for_last_queries(self, index: Any) -> "Visibility | None":
        """What `mask[:, :, -n:, :]` leaves, as Gemma 4 takes it. None for any other index."""
        if not isinstance(index, tuple) or len(index) != 4 or not all(isinstance(part, slice) for part in index):
            return None
        if index != (slice(None), slice(None), slice(index[2].start, None), slice(None)) or self.cu_seqlens is not None:
            return None
        if self.key_ranges is not None:
            return dataclasses.replace(self, key_ranges=self.key_ranges[:, index[2]])
        if self.mask is None or self.mask.shape[2] == 1:
            return self
        return dataclasses.replace(self, mask=self.mask[index])

    def without_ranges(self, keys: int) -> "Visibility":
        """Draws them into the mask, for code that takes none."""
        if self.key_ranges is None:
            return self
        places = torch.arange(keys, device=self.key_ranges.device)
        firsts, ends = self.key_ranges[:, None].split(1, dim=3)
        mask = (firsts <= places) & (places < ends)
        return dataclasses.replace(self, key_ranges=None, mask=mask if self.mask is None else mask & self.mask)

    def __radd__(self, other: Any) -> NoReturn:
        _refuse_edit()


def _refuse_edit() -> NoReturn:
    raise NotImplementedError(
        "this model reads or edits its attention mask, which hf.register() allows only without a static cache and "
        'without torch.compile. Leave those out, or use attn_implementation="sdpa"'
    )


class LazyMask(Tensor):
    """To a model, this is eager attention's additive mask. It is drawn only if the model computes with it.

    Most models just hand it to our attention function, which reads `visibility` and never needs the mask itself.
    """

    visibility: Visibility
    draw: Callable[[], Tensor]
    drawn: Tensor | None

    @staticmethod
    def make(visibility: Visibility, draw: Callable[[], Tensor], placeholder: Tensor) -> "LazyMask":
        """`placeholder` has the mask's shape, dtype and device, and need own no memory."""
        mask = placeholder.as_subclass(LazyMask)
        mask.visibility = visibility
        mask.draw = draw
        mask.drawn = None
        return mask

    def as_tensor(self) -> Tensor:
        if self.drawn is None:
            self.drawn = self.draw()
        return self.drawn

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], LazyMask) and args[0].drawn is None:
            result = args[0]._without_drawing(function, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = private.tree_map_only(LazyMask, LazyMask.as_tensor, (args, kwargs))
        return function(*args, **kwargs)

    def _without_drawing(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The result of a method that needs none of the mask's values, or None."""
        with torch.DisableTorchFunctionSubclass():
            if function in _METADATA:
                return function(self, *args, **kwargs)
            if function in (Tensor.contiguous, Tensor.detach):
                return self
            if function is Tensor.__getitem__ and (visibility := self.visibility.for_last_queries(args[0])):
                return LazyMask.make(visibility, lambda: self.draw()[args[0]], self[args[0]])
            if function is Tensor.to:
                return self._moved(self.new_zeros(()).to(*args, **kwargs))
        return None

    def _moved(self, like: Tensor) -> "LazyMask | None":
        """None if the dtype changes, which changes the values too."""
        if like.dtype != self.dtype:
            return None
        if like.device == self.device:
            return self
        visibility = self.visibility.to(like.device)
        return LazyMask.make(visibility, lambda: self.as_tensor().to(like.device), like.expand(self.shape))


_PROPERTIES: tuple[Any, ...] = Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device, Tensor.requires_grad
_METADATA = Tensor.dim, Tensor.size, Tensor.is_floating_point, *(each.__get__ for each in _PROPERTIES)
