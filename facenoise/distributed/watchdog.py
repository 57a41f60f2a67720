"""Ends this process when another process has failed or stopped responding.

A collective would wait for a dead machine until its timeout, which must be long enough for any normal delay. So each
process sends a heartbeat from a thread, which tells a slow process from a dead one.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from facenoise.progress import log

SILENT_SECONDS = 30.0
_BEAT_SECONDS = 1.0
_GRACE_SECONDS = 5.0  # The main thread gets this long to fail in an orderly way before the process is ended.
RESUME = "Start the job again to resume from the last checkpoint."
_abort_callbacks: list[Callable[[str], None]] = []


def abort(message: str) -> NoReturn:
    """End the process from another thread. The main thread is stuck in a collective, which no exception interrupts."""
    log.error("%s", message)
    for callback in _abort_callbacks:
        callback(message)
    sys.stdout.flush()
    os._exit(1)


@contextmanager
def before_abort(callback: Callable[[str], None]) -> Iterator[None]:
    """Make `abort` pass its message to `callback` before it exits, within this context."""
    _abort_callbacks.append(callback)
    try:
        yield
    finally:
        _abort_callbacks.pop()


class Watchdog:
    """Two threads that send this rank's heartbeat, and end the process if another rank fails."""

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self.store = store
        self.rank = rank
        self.fault: str | None = None
        self._stopped = threading.Event()
        self._heard = self._reached = time.monotonic()
        # Each rank listens to the next rank's heartbeat. A call to the store can hang, so a second thread watches the
        # clock.
        self._next = (rank + 1) % world_size
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._listen, self._end_on_fault)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)

    def announce(self, fault: str) -> None:
        """Tell the other ranks why this rank is ending. Only the first announcement is kept."""
        with suppress(RuntimeError):
            self.store.compare_set("fault", "", fault)

    def cause(self) -> str | None:
        """Return the fault that another rank announced just before it ended, or None."""
        time.sleep(2 * _BEAT_SECONDS)
        return self.fault

    def _listen(self) -> None:
        beats = 0
        while not self._stopped.wait(_BEAT_SECONDS):
            try:
                self.store.add(f"beat/{self.rank}", 1)
                if self.store.check(["fault"]):
                    self.fault = self.store.get("fault").decode()
                latest = self.store.add(f"beat/{self._next}", 0)
            except RuntimeError:
                return  # The store is gone, which the other thread will report.
            self._reached = time.monotonic()
            if latest > beats:
                beats = latest
                self._heard = self._reached
            elif self._reached - self._heard > SILENT_SECONDS:
                self.announce(
                    f"Rank {self._next} has been silent for {SILENT_SECONDS:g} s, so it or its machine has died."
                )

    def _end_on_fault(self) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            if time.monotonic() - self._reached > SILENT_SECONDS:
                self.fault = self.fault or f"The job's first machine has been silent for {SILENT_SECONDS:g} s."
            if self.fault and not self._stopped.wait(_GRACE_SECONDS):
                abort(f"{self.fault} {RESUME}")
