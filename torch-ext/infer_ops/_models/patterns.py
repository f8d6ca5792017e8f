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
CHUNKS = "chunked_overlay"


class Pattern(NamedTuple):
    causal: bool
    window: int | None = None  # a query sees the keys less than this far away
    sequence_ids: Tensor | None = None  # [B, T]; a query sees only the run of tokens that share its id
    # The rest go only with `causal`, and without `sequence_ids`.
    block_ids: Tensor | None = None  # [B, positions]; a query also sees all tokens that share its id, unless negative
    window_bounds_blocks: bool = False
    chunk: int | None = None  # a query sees only its own chunk of this many tokens
    chunk_starts: Tensor | None = None  # [B]: where each row's first chunk begins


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
    if len(captured) != len(terms) or not captured.keys() <= {CAUSAL, BIDIRECTIONAL, PACKED, BLOCKS, CHUNKS, overlay}:
        return None
    blocks = captured.pop(BLOCKS, None)
    if blocks is not None and not causal and BIDIRECTIONAL not in captured:
        return None
    if blocks is not None and not is_text and _may_have_blocks(blocks["block_sequence_ids"]):
        return _with_blocks(captured, blocks)
    if CHUNKS in captured:
        if captured.keys() != {CAUSAL, CHUNKS}:
            return None
        return Pattern(True, chunk=captured[CHUNKS]["chunk_size"], chunk_starts=captured[CHUNKS]["left_padding"])

    window = None
    if overlay in captured:
        window = captured[overlay]["sliding_window"]
        if not causal:
            window += 1  # transformers' two-sided window includes both of its ends
    sequence_ids = None
    if PACKED in captured:
        sequence_ids = captured[PACKED]["packed_sequence_mask"]
    return Pattern(causal, window, sequence_ids)


def block_spans(block_ids: Tensor) -> Tensor | None:
    """`[B, T, 2]`: the first token of each token's block, and the one after its last. A token in none is alone.

    None unless each block is in one piece, and their ids rise. This syncs.
    """
    tokens = block_ids.shape[1]
    places = torch.arange(tokens, device=block_ids.device)
    earlier = torch.nn.functional.pad(block_ids[:, :-1], (1, 0), value=-1)
    is_first = (block_ids != earlier) | (block_ids < 0)
    if (is_first & (block_ids >= 0) & (block_ids <= earlier.cummax(1).values)).any():
        return None
    is_last = torch.nn.functional.pad(is_first[:, 1:], (0, 1), value=True)
    firsts = torch.where(is_first, places, 0).cummax(1).values
    ends = torch.where(is_last, places + 1, tokens).flip(1).cummin(1).values.flip(1)
    return torch.stack([firsts, ends], 2)


def _with_blocks(captured: dict[str, Any], blocks: dict[str, Any]) -> Pattern | None:
    block_ids = blocks["block_sequence_ids"]
    if _is_unreadable(block_ids) or CAUSAL not in blocks["beside"] or not captured.keys() <= {CAUSAL, WINDOW}:
        return None
    window = captured[WINDOW]["sliding_window"] if WINDOW in captured else None
    return Pattern(True, window, block_ids=block_ids, window_bounds_blocks=WINDOW not in blocks["beside"])


def _may_have_blocks(block_ids: Tensor) -> bool:
    return _is_unreadable(block_ids) or bool((block_ids >= 0).any())


def _is_unreadable(tensor: Tensor) -> bool:
    return dispatch.is_traced(tensor) or dispatch.is_capturing(tensor)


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
