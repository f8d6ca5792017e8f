"""A `DynamicCache` layer that a press has worked on. What it knows about its rows follows them when they move."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .._models import private
from ._block import is_model_running
from ._layers import Memory, Record


class PressedLayer(DynamicLayer):
    """To a model that runs in a block, its length is the tokens that it has seen, as for a sliding-window layer.

    That gives later tokens their uncompressed positions. To everyone else, its length is the tokens that it holds.
    """

    record = Record()
    memory: Memory | None = None

    def get_seq_length(self) -> int:
        return super().get_seq_length() + self._unheld_tokens()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen, _ = super().get_mask_sizes(query_length)
        return seen - self._unheld_tokens(), self._unheld_tokens()

    def _unheld_tokens(self) -> int:
        return self.record.removed if is_model_running() else 0

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if self.record.is_uneven and not is_model_running():
            raise NotImplementedError(
                "a press gave this cache's layers or heads different lengths, which transformers' attention cannot "
                "read. Use it inside `with press(model):`, or use hf.CompressedCache"
            )
        if self.record.removed and not is_model_running():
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
        if tokens_to_remove > 0:  # transformers reads a positive number as the length to keep
            left = tokens_to_remove
        else:
            left = super().get_seq_length() + tokens_to_remove
        if left < self.record.kept:
            raise NotImplementedError(f"the {self.record.kept} compressed tokens cannot be cropped, only later ones")
        super().crop(tokens_to_remove)
        if tokens_to_remove:
            self.memory = None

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
            self.memory = self.memory._replace(inputs=private.tree_map(move, self.memory.inputs))
