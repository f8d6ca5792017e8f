"""Counts the references to the pages of one group of layers. It holds only their numbers, not their memory."""

from collections.abc import Iterable


class PagePool:
    """Each page is in use, cached or free. A cached page has no user, but the prefix index can still find it."""

    def __init__(self, capacity: int = 0, cached: Iterable[int] = ()) -> None:
        self.capacity = capacity
        self.references: dict[int, int] = {}
        self.cached = dict.fromkeys(cached)  # least recently used first
        self.free = [page for page in reversed(range(capacity)) if page not in self.cached]

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def grow(self, capacity: int) -> None:
        self.free[:0] = reversed(range(self.capacity, capacity))
        self.capacity = capacity

    def take(self) -> int:
        """A free page, or else the least recently used cached one, which the caller must take out of the index."""
        page = self.free.pop() if self.free else next(iter(self.cached))
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.cached.pop(page, None)
        self.references[page] = self.references.get(page, 0) + 1

    def drop(self, page: int, is_indexed: bool) -> None:
        self.references[page] -= 1
        if self.references[page] > 0:
            return
        del self.references[page]
        if is_indexed:
            self.cached[page] = None
        else:
            self.free.append(page)

    def forget(self, page: int) -> None:
        """The index has let go of this page."""
        if page in self.cached:
            del self.cached[page]
            self.free.append(page)
