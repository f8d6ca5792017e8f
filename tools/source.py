"""Finds the package's names in its source, without importing it."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from project import ProjectError


class Definition(NamedTuple):
    module: "Module"
    node: ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign


class Module:
    def __init__(self, path: Path) -> None:
        self.path = path
        source = path.read_bytes()
        self.lines = source.splitlines()  # bytes, since a node's columns count bytes
        self.tree = ast.parse(source, path)

    @property
    def package(self) -> Path:
        """The folder of the top-level package."""
        return [folder for folder in self.path.parents if (folder / "__init__.py").is_file()][-1]

    def exports(self) -> list[str]:
        for statement in self.tree.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List() as names):
                    return ast.literal_eval(names)
        raise ProjectError(f"{self.path} must assign a literal list to __all__: kernel-builder reads no other form")

    def find(self, name: str) -> "Definition | Module":
        found = self.look_up(name)
        if found is None:
            raise ProjectError(f"{self.path} neither defines nor imports {name}")
        return found

    def look_up(self, name: str) -> "Definition | Module | None":
        """Follows relative imports. The last binding counts, so an overloaded function gives its implementation."""
        for statement in reversed(list(_statements(self.tree.body))):
            match statement:
                case ast.FunctionDef() | ast.ClassDef() if statement.name == name:
                    return Definition(self, statement)
                case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)):
                    if target == name:
                        return Definition(self, statement)
                case ast.ImportFrom() if statement.level:
                    for alias in statement.names:
                        if (alias.asname or alias.name) == name:
                            return self._imported(statement, alias.name)
        return None

    def text(self, node: ast.expr | ast.stmt) -> str:
        """The node as it is written, on one line. `ast.unparse` would vary with Python's version."""
        lines = self.lines[node.lineno - 1 : node.end_lineno]
        lines[-1] = lines[-1][: node.end_col_offset]
        lines[0] = lines[0][node.col_offset :]
        return " ".join(line.decode().strip() for line in lines)

    def line(self, node: ast.stmt) -> str:
        """The node's first line, with its comment."""
        return self.lines[node.lineno - 1].decode().strip()

    def expand(self, node: ast.expr) -> str:
        """Like `text`, but the name of one of the package's constants or type aliases gives what it stands for."""
        if isinstance(node, ast.Name):
            match self.look_up(node.id):
                case Definition(module, ast.Assign(value=value)):
                    return module.expand(value)
        return self.text(node)

    def _imported(self, statement: ast.ImportFrom, name: str) -> "Definition | Module | None":
        origin = self.path.parents[statement.level - 1].joinpath(*(statement.module or "").split("."))
        if submodule := _open(origin / name):
            return submodule
        module = _open(origin)
        if module is None:  # `_ops.py` is generated
            return None
        return module.look_up(name)


def _open(stem: Path) -> Module | None:
    for path in stem / "__init__.py", stem.with_suffix(".py"):
        if path.is_file():
            return Module(path)
    return None


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's statements, with those under `if TYPE_CHECKING:`."""
    for statement in body:
        if isinstance(statement, ast.If):
            yield from _statements(statement.body)
        else:
            yield statement
