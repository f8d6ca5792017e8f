"""The attention core as the public functions see it: build a `Problem` from a layout, set its options, `attend`."""

from .layouts import dense, extend, paged
from .options import set_biases, set_extend_options, set_flat_mask, set_kv_scales, set_mask, set_reach, set_tree_mask
from .run import attend

__all__ = [
    "attend",
    "dense",
    "extend",
    "paged",
    "set_biases",
    "set_extend_options",
    "set_flat_mask",
    "set_kv_scales",
    "set_mask",
    "set_reach",
    "set_tree_mask",
]
