"""Runs the engine for a transformers model: `generate` for a batch, and `generate_many` for a list of prompts."""

from ..._models import private
from .batch import generate, is_filled_batch_cache
from .engines import release
from .many import Completion, generate_many

__all__ = ["Completion", "generate", "generate_many", "release"]

private.pass_usual_arguments_to(generate, is_hidden=is_filled_batch_cache)
