"""The log and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TaskID

T = TypeVar("T")
log = logging.getLogger("facenoise")
console = Console(stderr=True)

_SECONDS_BETWEEN_LINES = 30


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def track(items: Iterable[T], total: int, title: str, reached: Callable[[T], int] | None = None) -> Iterator[T]:
    """Show progress with the time left: a bar on a terminal, a line now and then in a log file.

    `reached` says how much of `total` is done after an item, if that is not the number of items.
    """
    live = console.is_terminal and log.isEnabledFor(logging.INFO)
    start = last = time.monotonic()
    with Progress(console=console, transient=True) if live else nullcontext() as bar:
        task = bar.add_task(title, total=total) if bar else TaskID(0)
        for count, item in enumerate(items, 1):
            yield item
            done, now = reached(item) if reached else count, time.monotonic()
            if now - last > (0.1 if bar else _SECONDS_BETWEEN_LINES):
                last = now
                if bar:
                    bar.update(task, completed=done)
                else:
                    log.info(
                        "%s: %.0f%%, %s left", title, 100 * done / total, duration((now - start) * (total / done - 1))
                    )
