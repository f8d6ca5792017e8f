"""Which of transformers' loops are timed beside ours. They run after ours, and may fail."""

import enum
import importlib.metadata
from collections.abc import Callable
from typing import TypeVar

from .calls import show

Figure = TypeVar("Figure")


class Peers(enum.IntEnum):
    NONE = 0
    QUICK = 1  # the default loop
    ALL = 2  # also those that take minutes


class Attempts:
    """Runs the peers that were asked for, and notes why any has no figure."""

    def __init__(self, wanted: Peers) -> None:
        self._wanted = wanted
        self._notes: list[str] = []

    def measure(self, name: str, level: Peers, call: Callable[[], Figure]) -> Figure | None:
        if level > self._wanted:
            self._notes.append(f"- {name} was left out by `--peers {self._wanted.name.lower()}`.")
            return None
        try:
            return call()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self._notes += show(f"- {name} failed: {type(error).__name__}: {first_line[:100]}")
            return None

    def notes(self) -> str:
        version = f"The peer is transformers {importlib.metadata.version('transformers')}."
        return "".join(f"{line}\n" for line in (version, *dict.fromkeys(self._notes)))


def cell(figure: float | None, form: str = ",.2f") -> str:
    return "" if figure is None else format(figure, form)
