"""When the loop pauses between steps, and when it saves.

An ordinary step never makes the host wait. Every few seconds the loop pauses instead: it reads the loss, and the
ranks agree on whether to save or stop. Clocks choose those moments, but no result depends on them.
"""

import time

import torch

from facenoise.distributed import all_max
from facenoise.progress import duration, log

LOGGED_EVERY = 50  # Steps. Each multiple of this is a pause, and goes to TensorBoard.
_SECONDS_BETWEEN_PAUSES = 2.0  # Short beside the 30 s that torchrun allows after SIGTERM.
# Of the run's time. It leaves as much again for the saves around each round, within 2% in all.
_SHARE_FOR_SAVING = 0.01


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
    """Saves come every `minutes`, or less often if they would cost too much. With 0 they come at every step."""

    def __init__(self, minutes: float) -> None:
        self.every_step = minutes <= 0
        self._asked = 60 * minutes
        self._interval = self._asked
        self._saved_at = time.monotonic()
        self._told = False

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    def saved(self, cost: float) -> None:
        """`cost` is the seconds for which the save held up training."""
        self._saved_at = time.monotonic()
        if self.every_step:
            return
        self._interval = max(self._asked, cost / _SHARE_FOR_SAVING)
        if self._interval > self._asked and not self._told:
            self._told = True
            log.info(
                "A checkpoint holds training up for %.1f s, so one is due every %s.", cost, duration(self._interval)
            )
