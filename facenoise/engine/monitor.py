"""Tells the user how a run is going: the log, TensorBoard and metrics.json. Only rank 0 writes."""

import time
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from facenoise.devices import peak_memory
from facenoise.distributed import is_main
from facenoise.engine.graphs import EAGER_STEPS
from facenoise.engine.outputs import Outputs
from facenoise.files import write_json
from facenoise.progress import SECONDS_BETWEEN_LINES, duration, log, shows_bars

_START_UP_STEPS = EAGER_STEPS + 1  # They compile and capture, so they are slower than the rest.
_RECENT_ROUNDS = 3  # Their mean time gives the time left.


class Monitor:
    def __init__(self, folder: Outputs, history: list[dict[str, Any]], rounds: int, step: int) -> None:
        """`history` is the live list of finished rounds; `step` is how far the current one has come."""
        self.folder = folder
        self.history = history
        self.rounds = rounds
        self._has_warned = False
        # Purging hides what a stopped run logged after its last checkpoint.
        self.writer = SummaryWriter(str(folder.events), purge_step=self._steps_done() + step + 1) if is_main() else None

    def _steps_done(self) -> int:
        return sum(record["steps"] for record in self.history)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        if self.writer:
            self.writer.close()

    def step_done(self, step: int, figures: dict[str, float]) -> None:
        if not self.writer:
            return
        for name, value in figures.items():
            self.writer.add_scalar(f"step/{name}", value, self._steps_done() + step)

    def round_done(self) -> None:
        if not self.writer:
            return
        record = self.history[-1]
        for name, value in record["figures"].items():
            self.writer.add_scalar(name, value, self._steps_done())
        self.writer.flush()
        write_json(self.folder.metrics, {"finished": False, "history": self.history})

        done = len(self.history)
        recent = [earlier["seconds"] for earlier in self.history[-_RECENT_ROUNDS:]]
        left = duration((self.rounds - done) * sum(recent) / len(recent))
        figures = "  ".join(f"{name} {value:.4g}" for name, value in record["figures"].items())
        log.info("%d/%d %s  %s  (%s left)", done, self.rounds, record["stage"], figures, left)

    def warn(self, problem: str | None) -> None:
        """Logs the run's `problem` after the round in which it appears, and again if it lasts to the end."""
        if problem and (not self._has_warned or len(self.history) == self.rounds):
            log.warning("%s: %s", self.folder.path, problem)
        self._has_warned = bool(problem)


class CostMeter:
    """Logs the rate, the memory and the time left after the first steps; and again and again, where no bar shows."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._steps = 0  # That this process has taken.
        self._has_reported = False
        self._reported_at = time.monotonic()
        self.restart()

    def restart(self) -> None:
        """Measures the rate from now on."""
        self._from_step = self._steps
        self._from_time = time.monotonic()

    def count_step(self) -> None:
        self._steps += 1

    def report(self, place: str, batch_size: int, steps_left: int) -> None:
        """Call it when the device has finished the steps so far. It logs a line if one is due."""
        now = time.monotonic()
        is_overdue = now - self._reported_at >= SECONDS_BETWEEN_LINES
        if self._has_reported:
            is_due = is_overdue and not shows_bars()
        else:
            is_due = is_overdue or self._steps >= 2 * _START_UP_STEPS
        if is_due and self._steps == 1:
            log.info("The first step took %s, with start-up. %s.", duration(now - self._from_time), self._memory())
        elif is_due:
            seconds_a_step = (now - self._from_time) / (self._steps - self._from_step)
            log.info(
                f"{place}: {batch_size / seconds_a_step:,.1f} images/s. {self._memory()}. "
                f"About {duration(steps_left * seconds_a_step)} of steps left in the run."
            )
            self._has_reported = True
            self._reported_at = now
        if is_due or self._steps <= _START_UP_STEPS:
            self.restart()

    def _memory(self) -> str:
        where = "GPU memory" if self.device.type == "cuda" else "memory"
        return f"Peak {where} {peak_memory(self.device) / 1e9:.1f} GB"
