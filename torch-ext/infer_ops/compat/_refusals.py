"""Refuses the options of an original that a drop-in cannot honour."""

from typing import Any


def unsupported(meaning: str, **given: Any) -> None:
    """Each of these arguments asks for `meaning`, unless it is None or False."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} ({meaning}) is not supported; leave it at its default")
