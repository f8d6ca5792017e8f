"""What our caches hand to a model in place of keys and values."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

NAME = "infer_ops"


class Stored:
    """Passes from `cache.update` through the model's layer to our attention function, which calls `attend`.

    `attend(module, q, visibility, scoring, arguments)` takes and returns `[B, T, H, D]`.
    """

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(name)

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("indexing")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(function.__name__)


def _refuse(use: str) -> NoReturn:
    raise NotImplementedError(
        f"this model uses its cached keys or values outside attention ({use}), as MLA models do, which infer-ops' "
        "caches do not allow in transformers' own loop. Pass custom_generate=ops.hf.generate"
    )
