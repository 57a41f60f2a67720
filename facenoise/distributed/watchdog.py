"""Ends this process when another has failed or fallen silent.

A collective would wait for a dead machine until its timeout, which must be long enough for any honest delay.
A heartbeat from a thread tells the two apart.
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
_GRACE_SECONDS = 5.0  # For the main thread to fail in an orderly way first.
RESUME = "Start the job again to resume from the last checkpoint."
_last_words: list[Callable[[str], None]] = []


def abort(message: str) -> NoReturn:
    """Ends the process from another thread. The main one is stuck in a collective, where no exception can reach it."""
    log.error("%s", message)
    for speak in _last_words:
        speak(message)
    sys.stdout.flush()
    os._exit(1)


@contextmanager
def before_abort(speak: Callable[[str], None]) -> Iterator[None]:
    """Within this, `abort` first hands its message to `speak`."""
    _last_words.append(speak)
    try:
        yield
    finally:
        _last_words.pop()


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self.store = store
        self.rank = rank
        self.fault: str | None = None
        self._stopped = threading.Event()
        self._heard = self._reached = time.monotonic()
        # Each rank listens to the next. A call to the store can hang, so another thread watches the clock.
        self._next = (rank + 1) % world_size
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._listen, self._end_on_fault)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)

    def announce(self, fault: str) -> None:
        """Tell the others why we are ending. The first cause stands."""
        with suppress(RuntimeError):
            self.store.compare_set("fault", "", fault)

    def cause(self) -> str | None:
        """What another rank announced just before it ended, if anything."""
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
                self.announce(f"Rank {self._next} has been silent for {SILENT_SECONDS:g} s: it or its machine is dead.")

    def _end_on_fault(self) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            if time.monotonic() - self._reached > SILENT_SECONDS:
                self.fault = self.fault or f"The job's first machine has been silent for {SILENT_SECONDS:g} s."
            if self.fault and not self._stopped.wait(_GRACE_SECONDS):
                abort(f"{self.fault} {RESUME}")
