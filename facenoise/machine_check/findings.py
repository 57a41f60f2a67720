"""The result of a check, and the merging of several processes' results into one list."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Literal, NamedTuple

from facenoise.devices import overriding
from facenoise.errors import describe
from facenoise.progress import log

Status = Literal["ok", "warning", "failed", "skipped"]
_SEVERITY = ("skipped", "ok", "warning", "failed")
_MOST_RECORDS = 100_000


class Finding(NamedTuple):
    """The result of a check. Training works despite a "warning", but may not work after a "failed"."""

    status: Status
    detail: str  # Unless the status is "ok", this gives the cause and the cure.


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding]
    cure: str  # This advice is shown if the check raises an unexpected error.


def failure(error: Exception, cure: str) -> Finding:
    cause = " ".join(describe(error).split()).rstrip(".")
    return Finding("failed", f"{cause}." if cure in describe(error) else f"{cause}. {cure}")


@contextmanager
def held_log() -> Iterator[list[logging.LogRecord]]:
    """Hide the log of a check's short runs from the user, and yield its records. Errors are still shown."""
    holder = BufferingHandler(_MOST_RECORDS)
    errors = logging.StreamHandler()
    errors.setLevel(logging.ERROR)
    with overriding(log, "handlers", [holder, errors]), overriding(log, "propagate", False):
        yield holder.buffer


def merge(ranks: list[dict[str, Finding]]) -> dict[str, Finding]:
    """Return the worst of the ranks' findings for each check. If the ranks disagree, the finding names its rank."""
    merged = {}
    for name in dict.fromkeys(name for findings in ranks for name in findings):
        found = {rank: Finding(*findings[name]) for rank, findings in enumerate(ranks) if name in findings}
        rank, worst = max(found.items(), key=lambda item: _SEVERITY.index(item[1].status))
        ranks_agree = all(finding.status == worst.status for finding in found.values())
        merged[name] = worst if ranks_agree else Finding(worst.status, f"Rank {rank}: {worst.detail}")
    return merged
