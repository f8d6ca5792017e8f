"""Describes a press in JSON values, for a saved cache."""

import dataclasses
from typing import Any

from ._base import BasePress
from ._scoring import is_ours, is_scorer


def describe(press: Any) -> dict[str, Any]:
    """A press of the caller's own is saved by name alone. A tokenizer is left out."""
    fields = None
    if is_ours(type(press)):
        names = [field.name for field in dataclasses.fields(press) if field.name != "tokenizer"]
        fields = {name: _describe_field(getattr(press, name)) for name in names}
    return {"name": type(press).__name__, "fields": fields}


def rebuild(value: Any, classes: dict[str, type], path: Any) -> Any:
    if isinstance(value, list):
        return [rebuild(each, classes, path) for each in value]
    if not isinstance(value, dict):
        return value
    if value["fields"] is None or value["name"] not in classes:
        raise ValueError(f"{path} was saved with a press of your own, {value['name']}: pass one as press=")
    return classes[value["name"]](**{name: rebuild(each, classes, path) for name, each in value["fields"].items()})


def _describe_field(value: Any) -> Any:
    if isinstance(value, list):
        return [_describe_field(each) for each in value]
    if isinstance(value, BasePress) or is_scorer(value):
        return describe(value)
    return value.item() if hasattr(value, "item") else value  # NumPy's numbers
