"""Recognises the mask functions that transformers composes, so that the usual ones need never be evaluated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

CAUSAL, BIDIRECTIONAL = "causal_mask_function", "bidirectional_mask_function"
WINDOW, TWO_SIDED_WINDOW = "sliding_window_overlay", "sliding_window_bidirectional_overlay"
PACKED = "packed_sequence_mask_function"


class Pattern(NamedTuple):
    causal: bool
    window: int | None = None  # a query sees the keys less than this far away
    sequence_ids: Tensor | None = None  # [B, T]; a query sees only the run of tokens that share its id


def recognise(function: Callable[..., Any], options: dict[str, Any]) -> Pattern | None:
    """The pattern that `function` draws, or None if it is of any other kind. `options` came with it."""
    if torch.compiler.is_compiling():
        return _recognise_traced(function, options)
    terms = _terms(function)
    captured = dict(terms)
    if len(captured) != len(terms):
        return None
    causal = CAUSAL in captured
    overlay = WINDOW if causal else TWO_SIDED_WINDOW
    if not captured.keys() <= {CAUSAL, BIDIRECTIONAL, PACKED, overlay}:
        return None
    window = captured[overlay]["sliding_window"] + (not causal) if overlay in captured else None
    return Pattern(causal, window, captured[PACKED]["packed_sequence_mask"] if PACKED in captured else None)


def _terms(function: Callable[..., Any]) -> list[tuple[str, dict[str, Any]]]:
    """The conditions that `function` joins with "and": the name of what made each, and the values that it captured."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return [("", {})]
    maker = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells}
    if maker == "and_masks":
        return [term for part in captured["mask_functions"] for term in _terms(part)]
    if maker == "remap_positions_for_packed_sequence":  # within a sequence, positions and indices differ by a constant
        return _terms(captured["mask_function"])
    return [(maker, captured)]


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
    return Pattern(False, size + 1) if options.get("allow_is_bidirectional_skip") else None
