"""Lets a package's submodules be imported under whatever name the package has been given in `sys.modules`.

Python would otherwise run a submodule's file again under that name, where its relative imports lead nowhere.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def serve_under_any_name(package: str) -> None:
    """Adds an entry to the package's own `__path__`, so that no other import is affected."""
    path = sys.modules[package].__path__
    entry = os.path.join(path[0], f"<{package}>")
    finder: Any = _Finder(package)
    sys.path_importer_cache[entry] = finder
    sys.modules[package].__path__ = [entry, *path]


class _Finder:
    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        if parent == self.package or importlib.util.find_spec(f"{self.package}.{child}") is None:
            return None
        loader: Any = self
        return ModuleSpec(name, loader)

    def create_module(self, spec: ModuleSpec) -> None:
        """Python then makes an empty one."""

    def exec_module(self, module: ModuleType) -> None:
        """An import returns what `sys.modules` holds when this ends."""
        child = module.__name__.rpartition(".")[2]
        sys.modules[module.__name__] = importlib.import_module(f"{self.package}.{child}")
