"""SIGTERM, as a scheduler sends it before it takes the machine away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def catch_sigterm() -> Iterator[threading.Event]:
    """Yields an event that the signal sets, so that the ranks can stop together at the end of a step."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # No other thread may handle signals.
        yield asked
        return
    before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, before)
