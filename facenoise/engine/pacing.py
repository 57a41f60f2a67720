"""When the loop pauses between steps, and when it saves.

An ordinary step never makes the host wait. Every few seconds the loop pauses instead: it reads the loss, and the
ranks agree on whether to save or stop. Clocks choose those moments, but no result depends on them.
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

LOGGED_EVERY = 50  # Steps. Each multiple of this is a pause, and goes to TensorBoard.
_SECONDS_BETWEEN_PAUSES = 2.0  # Short beside the 30 s that torchrun allows after SIGTERM.
_SHARE_FOR_SAVING = 0.015  # Of the run's time. It is under 2% even when the last epoch's saves have come on top.


class Pauses:
    """For one round. The gap starts at one step, and at most doubles, since a first step's time says little."""

    def __init__(self, step: int, last_step: int) -> None:
        self.next_step = step + 1
        self._last_step = last_step
        self._paused_after = step
        self._paused_at = time.monotonic()
        self._gap = 0

    def agree(self, step: int, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it. The same message settles `next_step`."""
        now = time.monotonic()
        seconds_a_step = max(now - self._paused_at, 1e-9) / (step - self._paused_after)
        gap = max(min(int(_SECONDS_BETWEEN_PAUSES / seconds_a_step), 2 * self._gap, LOGGED_EVERY), 1)
        *raised, minus_gap = all_max(torch.tensor([*flags, -gap])).tolist()
        self._gap = -minus_gap  # The shortest that any rank asked for.
        next_logged = (step // LOGGED_EVERY + 1) * LOGGED_EVERY
        self.next_step = min(step + self._gap, next_logged, self._last_step)
        self._paused_after = step
        self._paused_at = now
        return [bool(flag) for flag in raised]


class SaveTimer:
    """Saves within a round come every `minutes`, if the run can afford them. With 0 they come at every step.

    The saves around each round always happen, and their cost counts against those in between.
    """

    def __init__(self, minutes: float) -> None:
        self.every_step = minutes <= 0
        self._interval = 60 * minutes
        self._started_at = self._saved_at = time.monotonic()
        self._total_cost = 0.0
        self._last_cost = 0.0
        self._has_told = False

    def is_due(self) -> bool:
        now = time.monotonic()
        if now - self._saved_at < self._interval:
            return False
        is_affordable = self._total_cost + self._last_cost <= _SHARE_FOR_SAVING * (now - self._started_at)
        if not (is_affordable or self.every_step or self._has_told):
            self._has_told = True
            log.info("A checkpoint holds training up for %.1f s, so they will come less often.", self._last_cost)
        return is_affordable

    def saved(self, cost: float) -> None:
        """`cost` is the seconds for which the save held up training."""
        self._saved_at = time.monotonic()
        self._total_cost += cost
        self._last_cost = cost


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
