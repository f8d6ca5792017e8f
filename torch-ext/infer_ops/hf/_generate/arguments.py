"""Has transformers hand a custom decoding function what it hands its own."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin


def pass_usual_arguments_to(function: Callable[..., Any]) -> None:
    """transformers drops `streamer`, `assistant_model` and `tokenizer` when `custom_generate` is a function.

    `stop_strings` then fails for want of a tokenizer before that function runs, so it cannot mend this itself. Calls
    with any other `custom_generate`, or with none, are left as they are.
    """
    original = GenerationMixin._extract_generation_mode_kwargs

    @functools.wraps(original)
    def extract(model: Any, custom_generate: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = getattr(custom_generate, "func", custom_generate) is function  # `func` is that of a partial
        return original(model, None if is_ours else custom_generate, *args, **kwargs)

    GenerationMixin._extract_generation_mode_kwargs = extract
