"""The log and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import cache
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")
log = logging.getLogger("facenoise")
# Only rank 0 writes `log`. Every rank writes `rank_log`, which is for warnings that may affect a single rank.
rank_log = logging.getLogger("facenoise.rank")
rank_log.setLevel(logging.WARNING)
console = Console(stderr=True)

SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_REDRAWS = 0.1


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def duration(seconds: float) -> str:
    """Format a duration as "1:02:03" or "2 days, 1:02:03"."""
    return str(timedelta(seconds=round(seconds)))


def shows_bars() -> bool:
    return console.is_terminal and log.isEnabledFor(logging.INFO)


def track(items: Iterable[T], total: int, title: str, reached: Callable[[T], int] | None = None) -> Iterator[T]:
    """Yield `items` while showing progress: a bar on a terminal, and otherwise a log line at regular intervals.

    Args:
        items: The items to yield.
        total: The amount of work, which is usually the number of items.
        title: The name of the work, for the user.
        reached: A function that returns how much of `total` is done after an item. By default, items are counted.
    """
    start = time.monotonic()

    def after_each(show: Callable[[int], None], interval: float) -> Iterator[T]:
        shown_at = start
        for count, item in enumerate(items, 1):
            yield item
            if time.monotonic() - shown_at > interval:
                shown_at = time.monotonic()
                show(reached(item) if reached else count)

    def log_line(done: int) -> None:
        left = (time.monotonic() - start) * (total / done - 1)
        log.info("%s: %.0f%%, %s left", title, 100 * done / total, duration(left))

    if not shows_bars():
        yield from after_each(log_line, SECONDS_BETWEEN_LINES)
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield from after_each(lambda done: bar.update(task, completed=done), _SECONDS_BETWEEN_REDRAWS)
