"""Finds the stored pages of a prefix, by all the tokens up to them.

An interrupt at any line leaves the tree true: a page is linked only after it is written, and is unlinked before it is
used for anything else. Everything else here, and in the pools, can be rebuilt from the tree.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .sharing import common_length

NO_PAGE = -1


@dataclass(eq=False)
class Node:
    """One page's worth of tokens, or fewer at the end of a text."""

    keys: bytes  # see `sharing.page_keys`
    pages: list[int]  # for each group of layers
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)  # sorted by their keys

    @property
    def tokens(self) -> int:
        return len(self.keys) // 8

    def place_of(self, keys: bytes) -> int:
        return bisect.bisect_left(self.children, keys, key=lambda child: child.keys)

    def child(self, keys: bytes) -> "Node | None":
        place = self.place_of(keys)
        if place < len(self.children) and self.children[place].keys == keys:
            return self.children[place]
        return None


class PrefixIndex:
    def __init__(self, groups: int, page_size: int) -> None:
        self.page_size = page_size
        self.root = Node(b"", [NO_PAGE] * groups)
        self.owners: list[dict[int, Node]] = [{} for _ in range(groups)]  # of each group's pages

    def nodes(self) -> Iterator[Node]:
        """Parents come before their children."""
        stack = list(self.root.children)
        while stack:
            node = stack.pop()
            stack += node.children
            yield node

    def rebuild_owners(self) -> None:
        self.owners = [{} for _ in self.owners]
        for node in self.nodes():
            for group, page in enumerate(node.pages):
                if page != NO_PAGE:
                    self.owners[group][page] = node

    def match(self, keys: np.ndarray) -> tuple[list[Node], int]:
        """The longest stored prefix: its nodes and its length. The last node may hold further tokens."""
        path: list[Node] = []
        node = self.root
        for start in range(0, len(keys), self.page_size):
            own = keys[start : start + self.page_size]
            child = node.child(own.tobytes())
            if child is None or len(own) < self.page_size:
                nearest, common = _nearest_child(node, own)
                return ([*path, nearest] if nearest else path), start + common
            path.append(child)
            node = child
        return path, len(keys)

    def insert(self, keys: np.ndarray, pages: list[list[int]]) -> list[tuple[int, int]]:
        """Links a request's pages where the tree has none. Returns the (group, page) pairs that it let go of."""
        released = []
        node = self.root
        for number, start in enumerate(range(0, len(keys), self.page_size)):
            own = keys[start : start + self.page_size].tobytes()
            child = node.child(own)
            if child is None:
                released += self._remove_shorter(node, own)
                child = Node(own, [NO_PAGE] * len(pages), node)
                node.children.insert(node.place_of(own), child)
            for group, own_pages in enumerate(pages):
                page = own_pages[number]
                if child.pages[group] != NO_PAGE or page == NO_PAGE:
                    continue
                owner = self.owners[group].get(page)
                if owner is None or owner.tokens < child.tokens:  # the page has grown since it was linked
                    self.unlink(group, page)
                    child.pages[group] = page
                    self.owners[group][page] = child
            node = child
        self._prune(node)
        return [(group, page) for group, page in released if page not in self.owners[group]]

    def unlink(self, group: int, page: int) -> None:
        node = self.owners[group].get(page)
        if node is not None:
            node.pages[group] = NO_PAGE
            del self.owners[group][page]
            self._prune(node)

    def _remove_shorter(self, parent: Node, keys: bytes) -> list[tuple[int, int]]:
        """A page that holds only the start of these tokens is of no further use."""
        place = parent.place_of(keys)
        if place == 0 or not keys.startswith(parent.children[place - 1].keys):
            return []
        shorter = parent.children.pop(place - 1)
        released = [(group, page) for group, page in enumerate(shorter.pages) if page != NO_PAGE]
        for group, page in released:
            del self.owners[group][page]
        return released

    def _prune(self, node: Node) -> None:
        while node.parent is not None and not node.children and all(page == NO_PAGE for page in node.pages):
            node.parent.children.remove(node)
            node = node.parent


def _nearest_child(node: Node, keys: np.ndarray) -> tuple[Node | None, int]:
    """In sorted order, a neighbour has the longest common prefix."""
    place = node.place_of(keys.tobytes())
    nearest = None
    longest = 0
    for child in node.children[max(place - 1, 0) : place + 1]:
        common = common_length(np.frombuffer(child.keys, np.int64), keys)
        if common > longest:
            nearest = child
            longest = common
    return nearest, longest
