"""These annotations give an option its range. `MethodOptions` checks the ranges, and accepts None.

For example:

warmup: Share = 0.15  # From 0 to 1.
interval: Count = 2  # A whole number, at least 1.
weight: NonNegative[float] = 25.0
"""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from facenoise.errors import require


@dataclass(frozen=True)
class Range:
    """The values that an option may take, both ends included, and the rule to show a user who gives another value."""

    lowest: float
    highest: float
    rule: str

    def check(self, name: str, value: object) -> None:
        """Raise `UserError` if the option `name` has a number outside the range."""
        if isinstance(value, int | float):
            require(self.lowest <= value <= self.highest, f"method.{name} {self.rule}.")


_ZERO_TO_ONE = Range(0, 1, "must be from 0 to 1")
_AT_LEAST_ONE = Range(1, math.inf, "must be at least 1")
_NOT_NEGATIVE = Range(0, math.inf, "cannot be negative")

_Number = TypeVar("_Number", int, float)
Share = Annotated[float, _ZERO_TO_ONE]
Count = Annotated[int, _AT_LEAST_ONE]
NonNegative = Annotated[_Number, _NOT_NEGATIVE]


def annotated_ranges(options_class: type) -> Iterator[tuple[str, Range]]:
    """Yield each field's name and range. Base classes count, so a subclass that changes a default keeps the range."""
    for base in reversed(options_class.__mro__):
        for name, annotation in _declared_annotations(base).items():
            for allowed in _ranges_in(annotation):
                yield name, allowed


def _declared_annotations(cls: type) -> dict[str, Any]:
    try:
        return inspect.get_annotations(cls, eval_str=True)
    except Exception:  # An annotation given as text may make sense only to a type checker.
        return inspect.get_annotations(cls)


def _ranges_in(annotation: Any) -> Iterator[Range]:
    if get_origin(annotation) is Annotated:
        yield from (note for note in annotation.__metadata__ if isinstance(note, Range))
    elif get_origin(annotation) is Union:  # An example is `Share | None`.
        for member in get_args(annotation):
            yield from _ranges_in(member)
