"""Errors that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in the input. The message names the cause and the cure, and is shown with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    known = list(choices)
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}."
