"""Decides when the loop pauses between steps, when it saves, and when it stops.

An ordinary step never makes the host wait for the GPU. Instead, the loop pauses every few seconds to read the loss, and
the ranks then agree on whether to save or stop. Clocks choose these moments, but no result depends on them.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from facenoise.distributed import all_max
from facenoise.errors import Stopped
from facenoise.progress import log

LOGGED_EVERY = 50  # The loop pauses and writes to TensorBoard at every multiple of this many steps.
_SECONDS_BETWEEN_PAUSES = 2.0  # This is much shorter than the 30 s that torchrun allows after SIGTERM.
# Saving may take this share of the run's time. The total stays under 2% even with the last epoch's saves added.
_SHARE_FOR_SAVING = 0.015


class Pauses:
    """The schedule of pauses in one round.

    The gap between pauses starts at one step and at most doubles each time, because the first step's time is not
    typical.
    """

    def __init__(self, step: int, last_step: int) -> None:
        self.next_step = step + 1
        self._last_step = last_step
        self._paused_after = step
        self._paused_at = time.monotonic()
        self._gap = 0

    def agree(self, step: int, *flags: bool) -> list[bool]:
        """Return for each flag whether any rank set it. The same message between the ranks decides `next_step`."""
        now = time.monotonic()
        seconds_per_step = max(now - self._paused_at, 1e-9) / (step - self._paused_after)
        gap = max(min(int(_SECONDS_BETWEEN_PAUSES / seconds_per_step), 2 * self._gap, LOGGED_EVERY), 1)
        *raised, minus_gap = all_max(torch.tensor([*flags, -gap])).tolist()
        self._gap = -minus_gap  # This is the shortest gap that any rank asked for.
        next_logged = (step // LOGGED_EVERY + 1) * LOGGED_EVERY
        self.next_step = min(step + self._gap, next_logged, self._last_step)
        self._paused_after = step
        self._paused_at = now
        return [bool(flag) for flag in raised]


class SaveTimer:
    """A timer for the checkpoints within a round.

    A checkpoint is due every `minutes`, unless saving would then take too large a share of the run's time. With 0
    minutes, every step is saved. The checkpoints before and after each round are always written, but their cost counts
    towards that share.
    """

    def __init__(self, minutes: float) -> None:
        self.every_step = minutes <= 0
        self._interval = 60 * minutes
        self._started_at = self._saved_at = time.monotonic()
        self._total_cost = 0.0
        self._last_cost = 0.0
        self._has_logged = False

    def is_due(self) -> bool:
        now = time.monotonic()
        if now - self._saved_at < self._interval:
            return False
        is_affordable = self._total_cost + self._last_cost <= _SHARE_FOR_SAVING * (now - self._started_at)
        if not (is_affordable or self.every_step or self._has_logged):
            self._has_logged = True
            log.info("A checkpoint pauses training for %.1f s, so checkpoints will come less often.", self._last_cost)
        return is_affordable

    def saved(self, cost: float) -> None:
        """Record a checkpoint that paused training for `cost` seconds."""
        self._saved_at = time.monotonic()
        self._total_cost += cost
        self._last_cost = cost


class Sigterm:
    """A context in which SIGTERM raises `Stopped`.

    A scheduler sends SIGTERM before it takes a machine away. The exception lets the loop finish any checkpoint that is
    being written.
    """

    def __init__(self) -> None:
        self.received = False
        self._deferred = False
        self._restore = ExitStack()

    def __enter__(self) -> "Sigterm":
        if threading.current_thread() is threading.main_thread():  # Only the main thread may handle signals.
            before = signal.signal(signal.SIGTERM, self._handle)
            self._restore.callback(signal.signal, signal.SIGTERM, before)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Make SIGTERM only set `received` in this context, so that the ranks can save and stop together."""
        self._deferred = True
        yield
        self._deferred = False
        if self.received:  # The signal arrived after the last pause.
            self._handle()

    def _handle(self, *_: object) -> None:
        self.received = True
        if not self._deferred:
            self._deferred = True  # Ignore a second signal: a scheduler and torchrun may each send one.
            raise Stopped("Stopped by SIGTERM. Every finished step is saved.")
