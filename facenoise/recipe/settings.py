"""Checks a recipe's values against its annotations, and applies `--set a.b=value`."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from facenoise.errors import UserError, require

_UNIONS = (UnionType, Union)  # These are the types of `a | b` and of `Optional[a]`.
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPES_IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "none"}


def parse_settings(settings: Iterable[str]) -> dict[str, str]:
    """Return the text of each "a.b=value" by its field's name. If a field is set twice, the later value wins."""
    changes = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        require(equals, f"--set takes FIELD=VALUE, such as schedule.epochs=5, not '{setting}'.")
        changes[name.strip()] = text.strip()
    return changes


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Return nested dataclasses or dictionaries as {"a.b": value}, with `prefix` before each name."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    leaves: dict[str, Any] = {}
    for key, item in value.items():
        leaves |= flatten(item, f"{prefix}{key}.")
    return leaves


def apply_changes(group: Any, changes: dict[str, str], prefix: str = "") -> Any:
    """Return a copy of a dataclass with `changes` applied, in which every field has the type of its annotation.

    All fields of a dataclass change at once, so that a check across several fields sees only the final values.

    Args:
        group: A dataclass, whose fields may be dataclasses too.
        changes: The result of `parse_settings`. Names that are not fields of `group` are ignored.
        prefix: The start of the names of the group's fields, such as "data.".

    Raises:
        UserError: If any value, changed or not, has the wrong type or is out of range.
    """
    annotations = get_type_hints(type(group))
    values = {}
    for field in fields(group):
        name = prefix + field.name
        annotation = annotations[field.name]
        given = changes.get(name, getattr(group, field.name))
        try:
            value = _parse(given, annotation) if name in changes else _check(given, annotation)
        except ValueError:
            raise UserError(f"{name} must be {_describe(annotation)}, not {given!r}.") from None
        if is_dataclass(value):
            value = apply_changes(value, changes, prefix=f"{name}.")
        values[field.name] = value
    return replace(group, **values)


def _check(value: Any, annotation: Any) -> Any:
    """Return `value` with the annotation's type, or raise ValueError.

    A list is accepted for a tuple, a path for text, and a whole number for a float.
    """
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in _UNIONS:
        return _first_that_fits(_check, value, arguments)
    if origin is tuple and arguments[-1] is ... and isinstance(value, tuple | list):
        return tuple(_check(item, arguments[0]) for item in value)
    if annotation is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not _fits(value, annotation):
        raise ValueError
    return float(value) if annotation is float else value


def _fits(value: Any, annotation: Any) -> bool:
    if annotation is float:
        return isinstance(value, int | float) and math.isfinite(value)
    origin = get_origin(annotation)
    if origin is Literal:
        return value in get_args(annotation)
    expected = origin or annotation
    if expected is Any or not isinstance(expected, type):  # A plug-in's annotation may be anything.
        return True
    return isinstance(value, expected)


def _parse(text: str, annotation: Any) -> Any:
    """Return the value that a setting's text stands for, or raise ValueError."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in _UNIONS:
        if NoneType in arguments and text.lower() in ("none", ""):
            return None
        return _first_that_fits(_parse, text, arguments)
    if origin is tuple:  # Brackets and quotes are optional.
        items = [item.strip(" '\"") for item in text.strip("()[]").split(",")]
        return tuple(_parse(item, arguments[0]) for item in items if item)

    value: Any = text
    if origin is Literal:
        choices = {str(choice): choice for choice in arguments}
        value = choices.get(text)
    elif annotation is bool:
        value = _BOOLEANS.get(text.lower())
    elif annotation in (int, float):
        value = annotation(text)
    return _check(value, annotation)


def _first_that_fits(convert: Callable[[Any, Any], Any], value: Any, annotations: tuple[Any, ...]) -> Any:
    for annotation in annotations:
        with suppress(ValueError):
            return convert(value, annotation)
    raise ValueError


def _describe(annotation: Any) -> str:
    """Return the annotation in words that can follow "must be"."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in _UNIONS:
        return " or ".join(map(_describe, arguments))
    if origin is Callable:
        return "a function"
    if origin is tuple:
        return f"a list in which each item is {_describe(arguments[0])}"
    return _TYPES_IN_WORDS.get(annotation) or f"an instance of {annotation.__name__}"
