"""Attention as the public functions see it: build an `AttentionCall` from a layout, set its options, and `attend`."""

from .call import AttentionCall
from .layouts import check_length, dense, detached, extend, paged, result
from .op import attend, shares_memory
from .options import (
    set_biases,
    set_extend_options,
    set_flat_mask,
    set_key_ranges,
    set_kv_scales,
    set_mask,
    set_reach,
    set_tree_mask,
    set_window,
)

__all__ = [
    "AttentionCall",
    "attend",
    "check_length",
    "dense",
    "detached",
    "extend",
    "paged",
    "result",
    "set_biases",
    "set_extend_options",
    "set_flat_mask",
    "set_key_ranges",
    "set_kv_scales",
    "set_mask",
    "set_reach",
    "set_tree_mask",
    "set_window",
    "shares_memory",
]
