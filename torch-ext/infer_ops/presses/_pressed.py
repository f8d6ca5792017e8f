"""A `DynamicCache` layer that a press has worked on. What it knows about its rows follows them when they move."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ._layers import Memory, Record, open_blocks


class PressedLayer(DynamicLayer):
    record = Record()
    memory: Memory | None = None

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if self.record.removed and not open_blocks:
            warnings.warn(
                "this cache was compressed by a press, and is used outside `with press(model):`. There `generate` is "
                "wrong, and a forward call needs `position_ids` that count the removed tokens",
                stacklevel=1,
            )
        return super().update(*args, **kwargs)

    def reset(self) -> None:
        self.__dict__ = {}
        self.__class__ = DynamicLayer  # type: ignore[assignment]
        DynamicLayer.__init__(self)

    def crop(self, tokens_to_remove: int) -> None:
        left = tokens_to_remove if tokens_to_remove > 0 else self.get_seq_length() + tokens_to_remove
        if left < self.record.kept:
            raise NotImplementedError(f"the {self.record.kept} compressed tokens cannot be cropped, only later ones")
        super().crop(tokens_to_remove)
        self.memory = None if tokens_to_remove else self.memory

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx.to(self.device))

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._move_rows(lambda rows: rows[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._move_rows(lambda rows: rows.repeat_interleave(repeats, 0))

    def _move_rows(self, move: Callable[[Tensor], Tensor]) -> None:
        if self.record.real is not None:
            self.record = self.record._replace(real=move(self.record.real))
        if self.memory is not None:
            self.memory = self.memory._replace(inputs=[move(x) for x in self.memory.inputs])
