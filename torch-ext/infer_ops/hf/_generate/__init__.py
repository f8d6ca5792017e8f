"""A decoding loop for `model.generate(..., custom_generate=hf.generate)`, built on the package's public names alone.

Read `loop` first. `paged` runs a model over a paged cache, `batch` samples and verifies, and `graph` replays a step.
"""

from .arguments import pass_usual_arguments_to
from .loop import generate

__all__ = ["generate"]

pass_usual_arguments_to(generate)
