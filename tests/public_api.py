"""Describes the public API, one name a line. `make api` runs this file, which records additions in public_api.txt."""

import ast
import inspect
import sys
from pathlib import Path

import kernels

RECORD = Path(__file__).with_suffix(".txt")
HEADER = "# The released API. `make api` records additions; nothing here may be removed or changed.\n"


def describe(ops):
    """What follows each public name on its line: a signature, a kind or a value."""
    found = {}
    for name in *ops.__all__, "presses":
        found |= _entries(name, getattr(ops, name), ops.__name__)
    return dict(sorted(found.items()))


def read():
    lines = [line for line in RECORD.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    return dict(line.split(" ", 1) for line in lines)


def broken(old, new):
    """A line for each name that has gone, or that no longer takes every call that it took."""
    return [
        f"{name}: was {was}, is {new.get(name, 'missing')}"
        for name, was in old.items()
        if not _is_compatible(was, new.get(name, ""))
    ]


def _entries(name, value, package):
    if inspect.ismodule(value):
        found = {name: "module"}
        for member in value.__all__:
            found |= _entries(f"{name}.{member}", getattr(value, member), package)
        return found
    if isinstance(value, property):
        return {name: "property" if value.fset is None else "writable property"}
    if not callable(value):
        return {name: f"= {value!r}"}
    if not inspect.isclass(value):
        return {name: _signature(value)}
    if hasattr(value, "_fields"):
        return {name: f"named tuple of {', '.join(value._fields)}"}
    # What torch's and transformers' base classes bring is theirs, and varies with their releases.
    own = [base for base in reversed(value.__mro__) if base.__module__.startswith(package)]
    members = {key: member for base in own for key, member in vars(base).items()}
    found = {name: _signature(members["__init__"]) if "__init__" in members else "class"}
    for key, member in members.items():
        is_field = key in getattr(value, "__dataclass_fields__", ())
        if key == "__call__" or not (key.startswith("_") or is_field):
            found |= _entries(f"{name}.{key}", member, package)
    return found


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare))


def _is_compatible(old, new):
    """New parameters need a default, and positional ones come last. A required one may gain a default."""
    if not (old.startswith("(") and new.startswith("(")):
        return old == new
    old_order, old_all = _parameters(old)
    new_order, new_all = _parameters(new)
    required = {name for name, default in old_all if default is None}
    new_all = {(name, None if name in required else default) for name, default in new_all}
    return (
        new_order[: len(old_order)] == old_order
        and old_all <= new_all
        and all(default is not None for _, default in new_all - old_all)
    )


def _parameters(signature):
    """The positional names in order, and every parameter as (name, default or None)."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    parameters = set()
    for argument, default in zip(positional + given.kwonlyargs, defaults, strict=True):
        parameters.add((argument.arg, default and ast.unparse(default)))
    # A call may leave these two out, so they count as having a default.
    if given.vararg:
        parameters.add(("*", ""))
    if given.kwarg:
        parameters.add(("**", ""))
    return [argument.arg for argument in positional], parameters


if __name__ == "__main__":
    current = describe(kernels.get_local_kernel(Path(sys.argv[1])))
    if faults := broken(read(), current):
        sys.exit("\n".join(["not recorded, since these changes break callers:", *faults]))
    RECORD.write_text(HEADER + "".join(f"{name} {text}\n" for name, text in current.items()), encoding="utf-8")
