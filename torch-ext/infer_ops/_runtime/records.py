"""Flattens a call's record, which may hold further records, into the arguments of a `torch.library` op."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor

SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor | None]: "Tensor?[]",
    int: "SymInt",
    float: "float",
    list[float]: "float[]",
    bool: "bool",
    str: "str",
}


def leaves(record: Any) -> dict[str, Any]:
    """The type of each field that is not itself a record, by its dotted path, such as `kv.page_table`."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(record):
        if dataclasses.is_dataclass(field.type):
            found |= {f"{field.name}.{path}": kind for path, kind in leaves(field.type).items()}
        else:
            found[field.name] = field.type
    return found


def argument_name(path: str) -> str:
    return path.replace(".", "_")


def schema(record: Any, writes: tuple[str, ...]) -> str:
    """Of an op that takes the leaves of a record, fills those that it `writes`, and returns nothing."""
    arguments = []
    for path, kind in leaves(record).items():
        schema_type = SCHEMA_TYPES[kind]
        if path in writes:
            schema_type = schema_type.replace("Tensor", f"Tensor(a{writes.index(path)}!)")
        arguments.append(f"{schema_type} {argument_name(path)}")
    return f"({', '.join(arguments)}) -> ()"


def read(call: Any, paths: tuple[tuple[str, ...], ...]) -> list[Any]:
    """The leaves at some paths, each given as its parts. Unlike `operator.attrgetter`, torch.compile can trace this."""
    values = []
    for path in paths:
        value = call
        for name in path:
            value = getattr(value, name)
        values.append(value)
    return values


def rebuild(record: Any, values: Iterator[Any]) -> Any:
    """The call whose leaves are the next `values`."""
    fields = {}
    for field in dataclasses.fields(record):
        if dataclasses.is_dataclass(field.type):
            fields[field.name] = rebuild(field.type, values)
        else:
            fields[field.name] = next(values)
    return record(**fields)
