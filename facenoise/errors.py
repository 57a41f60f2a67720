"""Errors that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches
from errno import EDQUOT, ENOSPC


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


class Stopped(BaseException):
    """The run obeyed SIGTERM, and its checkpoint is up to date. Like KeyboardInterrupt, it is not an error."""


def describe(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        cure = " Free some space, and run the same command again." if error.errno in (ENOSPC, EDQUOT) else ""
        return f"{where}{error.strerror}.{cure}"
    return f"{type(error).__name__}: {error}"
