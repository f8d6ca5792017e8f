"""Gives this folder the engine's fixtures. They are in a module of their own, since the sweep needs them too."""

from engine_fixtures import passes, place, poisoned_pages, small_pages  # noqa: F401
