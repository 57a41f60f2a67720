"""Checks a recipe's values against its annotations, and applies `--set a.b=value`."""

import math
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from facenoise.errors import UserError, require, suggest

T = TypeVar("T")
_UNIONS = (UnionType, Union)  # `a | b`, and `Optional[a]`.
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPES_IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "none"}


def apply_settings(recipe: T, settings: Iterable[str]) -> T:
    """A copy of `recipe` with `settings` applied, in which every field has the type of its annotation.

    Args:
        recipe: A dataclass, whose fields may be dataclasses in turn.
        settings: Each is "a.b=value". Of two for one field, the later wins.

    Raises:
        UserError: If a setting names no field, or any value, set or not, is of the wrong type or out of range.
    """
    changes: dict[str, str] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        require(equals, f"--set takes FIELD=VALUE, such as schedule.epochs=5, not '{setting}'.")
        changes[name.strip()] = text.strip()
    known = flatten(recipe)
    for name in changes:
        if name not in known:
            raise UserError(f"The recipe has no field '{name}'. {_suggest_field(name, known)}")
    return _rebuild(recipe, changes, prefix="")


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dataclasses or dictionaries as {"a.b": value}, with `prefix` before each name."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    leaves: dict[str, Any] = {}
    for key, item in value.items():
        leaves |= flatten(item, f"{prefix}{key}.")
    return leaves


def _suggest_field(name: str, known: Collection[str]) -> str:
    """A field in the wrong group is a likelier slip than a wrong letter."""
    last_part = name.rpartition(".")[2]
    for other in known:
        if other.rpartition(".")[2] == last_part:
            return f"Did you mean '{other}'?"
    return suggest(name, known)


def _rebuild(group: Any, changes: dict[str, str], prefix: str) -> Any:
    """All of a group's fields change at once, so that a check across them sees only the outcome."""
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
            value = _rebuild(value, changes, prefix=f"{name}.")
        values[field.name] = value
    return replace(group, **values)


def _check(value: Any, annotation: Any) -> Any:
    """`value` as the annotation wants it, or ValueError. A list may stand for a tuple, a path for text, 1 for 1.0."""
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
    """The value that a setting's text spells, or ValueError."""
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
    """The annotation in words that follow "must be"."""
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
