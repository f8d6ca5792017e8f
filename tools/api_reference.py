"""Writes docs/api.md from the signatures and docstrings of the public API.

It reads the source and imports none of it, so the page is the same under any Python, torch or transformers.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from project import ROOT, Project, ProjectError
from source import Definition, Module

PAGE = ROOT / "docs" / "api.md"
WIDTH = 110
INTRODUCTION = """\
# API reference

Every public name, with its signature and docstring. `make api` writes this page from the source.

Names are relative to the package: `scores.key_norm` is `ops.scores.key_norm`. The presses are also in `ops.presses`.
The [glossary](glossary.md) explains the terms, and the letters in shapes.
"""


def render(project: Project) -> str:
    package = Module(project.package / "__init__.py")
    return "\n".join([INTRODUCTION, *_module_sections(package, prefix="", described={})])


def _module_sections(module: Module, prefix: str, described: dict[tuple[Path, int], str]) -> Iterator[str]:
    """The module's functions, then its classes and values, then its public modules.

    `described` has the first name of each definition so far, by its file and line. A later name only points there.
    """
    members = {prefix + name: module.find(name) for name in module.exports()}
    submodules = {name: member for name, member in members.items() if isinstance(member, Module)}
    definitions = {name: member for name, member in members.items() if isinstance(member, Definition)}
    names = sorted(definitions, key=lambda name: (not isinstance(definitions[name].node, ast.FunctionDef), name))

    yield f"## `{prefix.removesuffix('.')}`\n" if prefix else "## Top level\n"
    yield from _docstring(module.tree)
    if names:
        yield ", ".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in names) + "\n"
    for name in names:
        yield f"### `{name}`\n"
        definition = definitions[name]
        first = described.setdefault((definition.module.path, definition.node.lineno), name)
        if first == name:
            yield from _describe(name, definition)
        else:
            yield _code(f"{name.rpartition('.')[2]} = {first}")
    for name, submodule in submodules.items():
        yield from _module_sections(submodule, f"{name}.", described)


def _describe(name: str, definition: Definition) -> Iterator[str]:
    module, node = definition
    if isinstance(node, ast.FunctionDef):
        yield _code(_signature(name, module, node))
        yield from _docstring(node)
    elif isinstance(node, ast.ClassDef):
        yield from _describe_class(name, module, node)
    else:
        yield _code(module.text(node))


def _describe_class(name: str, module: Module, node: ast.ClassDef) -> Iterator[str]:
    lineage = _lineage(module, node)
    methods = [member for member in node.body if isinstance(member, ast.FunctionDef)]
    bases = [module.text(base) for base in node.bases]
    constructor = next((method for method in methods if method.name == "__init__"), None)
    if "NamedTuple" in bases:
        # A comment on a field's line describes the field.
        fields = [module.line(field) for field in _fields(node)]
        yield _code("\n    ".join([f"class {name}(NamedTuple):", *fields]))
    elif constructor:
        yield _code(_call(name, _parameters(module, constructor)))
    else:
        yield _code(_call(name, _dataclass_parameters(lineage)))
    yield from _docstring(node)

    package_exports = Module(module.package / "__init__.py").exports()
    for base in bases:
        if base in package_exports:
            yield f"It also has the methods of [`{base}`](#{base.lower()}).\n"
    for method in methods:
        if method.name.startswith("_") and method.name != "__call__":
            continue
        decorators = [module.text(decorator) for decorator in method.decorator_list]
        if "overload" in decorators or f"{method.name}.setter" in decorators:
            continue
        if "property" in decorators:
            yield _code(f"{name}.{method.name}: {module.text(method.returns) if method.returns else 'Any'}")
        else:
            yield _code(_signature(f"{name}.{method.name}", module, method))
        yield from _docstring(method)


def _lineage(module: Module, node: ast.ClassDef) -> list[tuple[Module, ast.ClassDef]]:
    """The class's bases within the package, the furthest first, and then the class."""
    lineage = []
    for base in node.bases:
        found = module.look_up(module.text(base))
        if isinstance(found, Definition) and isinstance(found.node, ast.ClassDef):
            lineage += _lineage(found.module, found.node)
    return [*lineage, (module, node)]


def _fields(node: ast.ClassDef) -> list[ast.AnnAssign]:
    return [member for member in node.body if isinstance(member, ast.AnnAssign)]


def _dataclass_parameters(lineage: list[tuple[Module, ast.ClassDef]]) -> list[str]:
    parameters = {}
    for module, node in lineage:
        if not any("dataclass" in module.text(decorator) for decorator in node.decorator_list):
            continue
        for field in _fields(node):
            name = module.text(field.target)
            annotation = module.text(field.annotation)
            if annotation.endswith("KW_ONLY"):
                parameters[name] = "*"
            elif annotation.startswith("ClassVar"):
                parameters.pop(name, None)  # a base class may have it as a field
            elif "init=False" not in module.text(field):
                parameters[name] = _parameter(module, name, field.annotation, field.value)
    return list(parameters.values())


def _signature(name: str, module: Module, function: ast.FunctionDef) -> str:
    result = f" -> {module.text(function.returns)}" if function.returns else ""
    return _call(name, _parameters(module, function), result)


def _parameters(module: Module, function: ast.FunctionDef) -> list[str]:
    arguments = function.args
    positional = arguments.posonlyargs + arguments.args
    required: list[ast.expr | None] = [None] * (len(positional) - len(arguments.defaults))
    parameters = []
    for argument, default in zip(positional, [*required, *arguments.defaults], strict=True):
        if argument.arg != "self" or argument.annotation is not None:  # a plain function may name its first so
            parameters.append(_parameter(module, argument.arg, argument.annotation, default))
    if arguments.vararg:
        parameters.append(f"*{arguments.vararg.arg}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(_parameter(module, argument.arg, argument.annotation, default))
    if arguments.kwarg:
        parameters.append(f"**{arguments.kwarg.arg}")
    return parameters


def _parameter(module: Module, name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    text = name
    if annotation:
        text += f": {module.expand(annotation)}"
    if default:
        text += f" = {module.expand(default)}"
    return text


def _call(name: str, parameters: list[str], result: str = "") -> str:
    one_line = f"{name}({', '.join(parameters)}){result}"
    if len(one_line) <= WIDTH:
        return one_line
    lines = "".join(f"    {parameter},\n" for parameter in parameters)
    return f"{name}(\n{lines}){result}"


def _code(text: str) -> str:
    """Not labelled as Python, since the tests run every Python block of the docs."""
    return f"```text\n{text}\n```\n"


def _docstring(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> Iterator[str]:
    """Each paragraph as Markdown. A paragraph such as `Args:` has a title, and indented lines below it."""
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        title, _, rest = paragraph.partition("\n")
        if not re.fullmatch(r"[A-Z]\w+:", title):
            yield paragraph + "\n"
            continue
        body = textwrap.dedent(rest)
        if title in ("Args:", "Attributes:", "Raises:"):
            body = re.sub(r"(?m)^(\S[^:\n]*):", r"- `\1`:", body)
        yield f"**{title}**\n\n{body}\n"


if __name__ == "__main__":
    try:
        PAGE.write_text(render(Project.open(ROOT)), encoding="utf-8")
    except (ProjectError, OSError) as error:
        raise SystemExit(f"cannot write {PAGE}: {error}") from None
