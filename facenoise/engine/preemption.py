"""SIGTERM, as a scheduler sends it before it takes the machine away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from facenoise.errors import Stopped


class Sigterm:
    """Within this, the signal raises `Stopped`, so that a checkpoint that is being written is finished first."""

    def __init__(self) -> None:
        self.received = False
        self._deferred = False
        self._restore = ExitStack()

    def __enter__(self) -> "Sigterm":
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            before = signal.signal(signal.SIGTERM, self._handle)
            self._restore.callback(signal.signal, signal.SIGTERM, before)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this, the signal only sets `received`, so that the ranks can save and stop together."""
        self._deferred = True
        yield
        self._deferred = False
        if self.received:  # Too late for the last look.
            self._handle()

    def _handle(self, *_: object) -> None:
        self.received = True
        if not self._deferred:
            self._deferred = True  # A scheduler and torchrun may each send one.
            raise Stopped("Stopped by SIGTERM. Every finished step is saved.")
