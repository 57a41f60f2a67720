"""Errors that a user can correct, and their messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from errno import EDQUOT, ENOSPC

# PyTorch's allocators, CUDA, NCCL, cuBLAS and cuDNN use these phrases when memory runs out.
_NO_GPU_MEMORY = ("out of memory", "_STATUS_ALLOC_FAILED")
_NO_CPU_MEMORY = ("DefaultCPUAllocator", "bad_alloc", "bad allocation", "Cannot allocate memory")


class UserError(Exception):
    """A mistake in the input. The message names the cause and the cure, and is shown with no traceback."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice most similar to `word`, or lists all choices if none is similar."""
    known = list(choices)
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}."


class Stopped(BaseException):
    """The run stopped on SIGTERM, and its checkpoint is up to date. Like KeyboardInterrupt, this is not an error."""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether a library raised `error` because the GPU or the machine ran out of memory."""
    if isinstance(error, MemoryError | UserError):
        return isinstance(error, MemoryError)
    return any(words in str(error) for words in (*_NO_GPU_MEMORY, *_NO_CPU_MEMORY))


@contextmanager
def explain_memory(cure: str) -> Iterator[None]:
    """Turn an out-of-memory error, on a GPU or a CPU, into a `UserError` that ends with `cure`."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        on_gpu = any(words in str(error) for words in _NO_GPU_MEMORY)
        size = re.search(r"allocate ([\d.]+ \w+)", str(error))
        asked = f" when asked for {size[1]}" if size else ""
        raise UserError(f"The {'GPU' if on_gpu else 'machine'} ran out of memory{asked}. {cure}") from None


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error. The other lines are meant for the library's developers."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe(error: Exception) -> str:
    """Return the error as one message for a user."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        cure = " Free some space, and run the same command again." if error.errno in (ENOSPC, EDQUOT) else ""
        return f"{where}{error.strerror}.{cure}"
    return f"{type(error).__name__}: {error}"
