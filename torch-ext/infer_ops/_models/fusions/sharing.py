"""Finds out how attention blocks hand keys and values on to later ones: through a mapping among their arguments."""

from typing import Any, NamedTuple

from torch import Tensor

from .trace import Call, Place


class Sharing(NamedTuple):
    place: Place  # of the mapping
    key: Any
    is_reader: bool  # the block makes no keys and values of its own


def find(call: Call) -> Sharing | None:
    """Where the very keys and values over which the call attends were, or have been put."""
    attended = [child for child in call.children if child.module is None]
    if len(attended) != 1 or len(call.new_entries) > 1:
        return None
    for entries, is_reader in (call.entries, True), (call.new_entries, False):
        for (place, key), value in entries.items():
            if type(value) is tuple and list(map(id, value)) == list(map(id, attended[0].args[1:3])):
                return Sharing(place, key, is_reader)
    return None


def handed_on(call: Call) -> tuple[Tensor, ...]:
    """The tensors that the call makes for later ones, and that its fusion would make too."""
    sharing = find(call)
    if sharing is None or sharing.is_reader:
        return ()
    pair: tuple[Tensor, ...] = call.new_entries[sharing.place, sharing.key]
    return pair
