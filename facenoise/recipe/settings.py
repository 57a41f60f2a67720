"""Checks a recipe's values against its annotations, and applies `--set a.b=value`."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from facenoise.errors import UserError, require, suggest

T = TypeVar("T")
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "none"}


def apply_settings(recipe: T, settings: Iterable[str]) -> T:
    changes: dict[str, str] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        require(equals, f"--set takes FIELD=VALUE, such as schedule.epochs=5, not '{setting}'.")
        changes[name.strip()] = text.strip()
    known = flatten(recipe)
    for name in changes:
        # A field in the wrong group is a likelier slip than a wrong letter.
        moved = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
        hint = f"Did you mean '{moved[0]}'?" if moved else suggest(name, known)
        require(name in known, f"The recipe has no field '{name}'. {hint}")
    return _rebuild(recipe, changes, "")


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dataclasses or dictionaries as {"a.b": value}."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if not isinstance(value, dict):
        return {prefix[:-1]: value}
    return {name: leaf for key, item in value.items() for name, leaf in flatten(item, f"{prefix}{key}.").items()}


def _rebuild(group: Any, changes: dict[str, str], prefix: str) -> Any:
    """All of a group's fields change at once, so that a check across them sees only the outcome."""
    hints, values = get_type_hints(type(group)), {}
    for field in fields(group):
        name, hint, value = prefix + field.name, hints[field.name], getattr(group, field.name)
        try:
            value = _parse(changes[name], hint) if name in changes else _checked(value, hint)
        except ValueError:
            raise UserError(f"{name} must be {_describe(hint)}, not {changes.get(name, value)!r}.") from None
        values[field.name] = _rebuild(value, changes, name + ".") if is_dataclass(value) else value
    return replace(group, **values)


def _checked(value: Any, hint: Any) -> Any:
    """`value` as the annotation wants it: a list may stand for a tuple, a path for text, 1 for 1.0."""
    origin, options = get_origin(hint), get_args(hint)
    if origin in (UnionType, Union):
        return _first(_checked, value, options)
    if origin is tuple and options[-1] is ... and isinstance(value, tuple | list):
        return tuple(_checked(item, options[0]) for item in value)
    if hint is float and isinstance(value, int | float) and math.isfinite(value):
        return float(value)
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    expected = origin or hint
    if origin is Literal:
        sound = value in options
    else:
        sound = hint is not float and (hint is Any or not isinstance(expected, type) or isinstance(value, expected))
    if not sound:
        raise ValueError
    return value


def _parse(text: str, hint: Any) -> Any:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (UnionType, Union):
        return None if NoneType in options and text.lower() in ("none", "") else _first(_parse, text, options)
    if origin is tuple:
        items = [item.strip(" '\"") for item in text.strip("()[]").split(",")]
        return tuple(_parse(item, options[0]) for item in items if item)
    if origin is Literal:
        return _checked({str(option): option for option in options}.get(text), hint)
    if hint is bool:
        return _checked({"true": True, "1": True, "false": False, "0": False}.get(text.lower()), bool)
    return _checked(hint(text) if hint in (int, float) else text, hint)


def _first(convert: Any, value: Any, hints: tuple[Any, ...]) -> Any:
    for hint in hints:
        with suppress(ValueError):
            return convert(value, hint)
    raise ValueError


def _describe(hint: Any) -> str:
    origin, options = get_origin(hint), get_args(hint)
    if origin is Literal:
        return "one of " + ", ".join(map(str, options))
    if origin in (UnionType, Union):
        return " or ".join(map(_describe, options))
    if origin is tuple:
        return f"a list in which each item is {_describe(options[0])}"
    return _WORDS.get(hint) or f"an instance of {hint.__name__}"
