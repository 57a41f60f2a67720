"""The log and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")
log = logging.getLogger("facenoise")
console = Console(stderr=True)

_SECONDS_BETWEEN_LINES = 30


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def track(items: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Show progress with the time left: a bar on a terminal, a line now and then in a log file."""
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        yield from progress.track(items, title, total=total, console=console, transient=True)
        return
    start = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last > _SECONDS_BETWEEN_LINES:
            last = now
            log.info("%s: %d of %d, %s left", title, done, total, duration((now - start) * (total / done - 1)))
