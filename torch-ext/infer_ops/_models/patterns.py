"""Recognises the mask functions that transformers composes, so that the usual ones need never be evaluated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import dispatch
from . import private

CAUSAL = "causal_mask_function"
BIDIRECTIONAL = "bidirectional_mask_function"
WINDOW = "sliding_window_overlay"
TWO_SIDED_WINDOW = "sliding_window_bidirectional_overlay"
PACKED = "packed_sequence_mask_function"
BLOCKS = "blockwise_overlay"


class Pattern(NamedTuple):
    causal: bool
    window: int | None = None  # a query sees the keys less than this far away
    sequence_ids: Tensor | None = None  # [B, T]; a query sees only the run of tokens that share its id


def recognise(function: Callable[..., Any], options: dict[str, Any], is_text: bool = False) -> Pattern | None:
    """The pattern that `function` draws, or None if it is of any other kind. `options` came with it.

    Some models add blocks of image tokens to every mask. Seeing that there are none takes a sync, unless the caller
    knows that the input `is_text`.
    """
    if torch.compiler.is_compiling():
        return _recognise_traced(function, options)
    terms = private.mask_terms(function)
    captured = dict(terms)
    causal = CAUSAL in captured
    overlay = WINDOW if causal else TWO_SIDED_WINDOW
    if len(captured) != len(terms) or not captured.keys() <= {CAUSAL, BIDIRECTIONAL, PACKED, BLOCKS, overlay}:
        return None
    if BLOCKS in captured:
        has_base = causal or BIDIRECTIONAL in captured
        if not has_base or (not is_text and _may_have_blocks(captured[BLOCKS]["block_sequence_ids"])):
            return None

    window = None
    if overlay in captured:
        window = captured[overlay]["sliding_window"]
        if not causal:
            window += 1  # transformers' two-sided window includes both of its ends
    sequence_ids = None
    if PACKED in captured:
        sequence_ids = captured[PACKED]["packed_sequence_mask"]
    return Pattern(causal, window, sequence_ids)


def _may_have_blocks(block_ids: Tensor) -> bool:
    """A token in no block has a negative id."""
    return dispatch.is_traced(block_ids) or dispatch.is_capturing(block_ids) or bool((block_ids >= 0).any())


def _recognise_traced(function: Callable[..., Any], options: dict[str, Any]) -> Pattern | None:
    """torch.compile cannot look into a closure. But transformers allows a skip only where it has added no overlay."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if function is causal_mask_function or function is bidirectional_mask_function:
        return Pattern(function is causal_mask_function)
    size = options.get("local_size")
    if size is None or size == getattr(options.get("config"), "attention_chunk_size", None):
        return None
    if options.get("allow_is_causal_skip"):
        return Pattern(True, size)
    if options.get("allow_is_bidirectional_skip"):
        return Pattern(False, size + 1)
    return None
