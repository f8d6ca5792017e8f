"""The records that every family hands to its kernels. This module does not need Triton."""

from typing import Any, NamedTuple


class View(NamedTuple):
    """A tensor `[outer, token, head, dim]` whose last stride is 1, as its address and three strides."""

    base: Any
    outer: Any
    token: Any
    head: Any


class Constant(dict[str, Any]):
    """A compile-time record. It is also a dict, since Triton writes constants as JSON for anyone who hooks its JIT.

    A field named `keys` needs `field()`, or it would take the dict's method for its default.
    """

    def __post_init__(self) -> None:
        self.update(vars(self))
