"""Tells the user how a run is going. Only rank 0 writes.

The log has a few figures that a person can act on. TensorBoard and metrics.json have every figure.
"""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from facenoise.devices import peak_memory
from facenoise.distributed import is_main
from facenoise.engine.graphs import EAGER_STEPS
from facenoise.engine.outputs import Outputs
from facenoise.files import write_json
from facenoise.plugin import NoiseEstimate, Round
from facenoise.progress import SECONDS_BETWEEN_LINES, duration, log, shows_bars

_START_UP_STEPS = EAGER_STEPS + 1  # These steps compile and capture, so they are slower than the rest.
_RECENT_ROUNDS = 3  # The time left is estimated from the mean time of this many rounds.
# The log shows `label_auc` as "fit". It leaves out the loss, which rises in a healthy run as a learned scale grows.
_LEGEND = (
    '"Fit" is how often the model scores a training image higher for its own label than for another label.\n'
    "  Guessing gives 50%. In a healthy run it rises and then levels off: near 100% with clean labels, and near 80%\n"
    "  if 40% of the labels are wrong. It may dip a little as the model stops fitting wrong labels.\n"
    "  The loss and all other figures are in {metrics}, and in TensorBoard."
)


def round_title(rounds: Sequence[Round], index: int) -> str:
    """Return the log's name for one of a plan's rounds, such as "Epoch 2/20 (warm-up)"."""
    round_ = rounds[index]
    trained_epochs = [each.epoch for each in rounds if each.loss]
    if round_.epoch not in trained_epochs:
        return f"Stage {round_.stage}"
    return f"Epoch {round_.epoch + 1}/{max(trained_epochs) + 1} ({round_.stage})"


def describe_figures(figures: dict[str, float], estimate: NoiseEstimate | None) -> list[str]:
    """Return a sentence for each of an epoch's figures that the log shows.

    Args:
        figures: The epoch's figures, under their names in metrics.json.
        estimate: The method's latest noise estimate, which says whether the noise rate is reliable.
    """
    sentences = []
    if "label_auc" in figures:
        sentences.append(f"Fit {figures['label_auc']:.1%}.")
    accuracies = [
        f"{value:.2f}% on {name.removeprefix('accuracy/')}"
        for name, value in figures.items()
        if name.startswith("accuracy/")
    ]
    if accuracies:
        sentences.append(f"Accuracy {', '.join(accuracies)}.")
    if "noise_rate" in figures:
        caveat = " (a rough estimate)" if estimate is None else "" if estimate.settled else " (not reliable yet)"
        sentences.append(f"{figures['noise_rate']:.0%} of the labels seem wrong{caveat}.")
    return sentences


class Monitor(AbstractContextManager["Monitor"]):
    """The writer of a run's log lines, TensorBoard events and metrics.json.

    Args:
        folder: The paths to write to.
        history: The records of the finished rounds. The training loop appends to this list.
        rounds: The method's whole plan.
        step: The number of steps that the current round has already taken.
    """

    def __init__(self, folder: Outputs, history: list[dict[str, Any]], rounds: Sequence[Round], step: int) -> None:
        self.folder = folder
        self.history = history
        self.rounds = rounds
        self._has_warned = False
        self._has_explained = False
        # `purge_step` hides the events that an interrupted run wrote after its last checkpoint.
        self.writer = SummaryWriter(str(folder.events), purge_step=self._steps_done() + step + 1) if is_main() else None

    def _steps_done(self) -> int:
        return sum(record["steps"] for record in self.history)

    def __exit__(self, *_: object) -> None:
        if self.writer:
            self.writer.close()

    def step_done(self, step: int, figures: dict[str, float]) -> None:
        """Send the figures of a step in the current round to TensorBoard."""
        if not self.writer:
            return
        for name, value in figures.items():
            self.writer.add_scalar(f"step/{name}", value, self._steps_done() + step)

    def round_done(self, estimate: NoiseEstimate | None) -> None:
        """Store all figures of the latest round, and log a summary if that round ends an epoch."""
        if not self.writer:
            return
        record = self.history[-1]
        for name, value in record["figures"].items():
            self.writer.add_scalar(name, value, self._steps_done())
        self.writer.flush()
        write_json(self.folder.metrics, {"finished": False, "history": self.history})

        done = len(self.history)
        if done == len(self.rounds) or self.rounds[done].epoch != self.rounds[done - 1].epoch:
            self._log_epoch(estimate)

    def _log_epoch(self, estimate: NoiseEstimate | None) -> None:
        done = len(self.history)
        figures: dict[str, float] = {}
        for record in self.history:  # A method with two networks has several rounds in one epoch.
            if record["epoch"] == self.history[-1]["epoch"]:
                figures |= record["figures"]
        if "label_auc" in figures and not self._has_explained:
            log.info("%s", _LEGEND.format(metrics=self.folder.metrics))
            self._has_explained = True
        sentences = describe_figures(figures, estimate)
        if rounds_left := len(self.rounds) - done:
            recent = [record["seconds"] for record in self.history[-_RECENT_ROUNDS:]]
            sentences.append(f"About {duration(rounds_left * sum(recent) / len(recent))} left.")
        log.info("%s: %s", round_title(self.rounds, done - 1), " ".join(sentences) or "Done.")

    def warn(self, problem: str | None) -> None:
        """Log the run's `problem` after the round in which it appears, and again if it lasts to the end."""
        if problem and (not self._has_warned or len(self.history) == len(self.rounds)):
            log.warning("%s: %s", self.folder.path, problem)
        self._has_warned = bool(problem)


class CostMeter:
    """A meter that logs the speed, the peak memory and the time left.

    It logs once after the first steps. If there is no progress bar, it also logs at regular intervals.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._steps = 0  # This counts only the steps since the process started.
        self._has_reported = False
        self._reported_at = time.monotonic()
        self.restart()

    def restart(self) -> None:
        """Measure the speed from now on."""
        self._from_step = self._steps
        self._from_time = time.monotonic()

    def count_step(self) -> None:
        self._steps += 1

    def report(self, place: str, batch_size: int, steps_left: int) -> None:
        """Log a line if one is due. Call this only when the device has finished all steps so far."""
        now = time.monotonic()
        is_overdue = now - self._reported_at >= SECONDS_BETWEEN_LINES
        if self._has_reported:
            is_due = is_overdue and not shows_bars()
        else:
            is_due = is_overdue or self._steps >= 2 * _START_UP_STEPS
        if is_due and self._steps == 1:
            log.info("The first step took %s, including start-up. %s.", duration(now - self._from_time), self._memory())
        elif is_due:
            seconds_per_step = (now - self._from_time) / (self._steps - self._from_step)
            log.info(
                f"{place}: {batch_size / seconds_per_step:,.1f} images/s. {self._memory()}. "
                f"About {duration(steps_left * seconds_per_step)} left, plus scans and evaluations."
            )
            self._has_reported = True
            self._reported_at = now
        if is_due or self._steps <= _START_UP_STEPS:
            self.restart()

    def _memory(self) -> str:
        where = "GPU memory" if self.device.type == "cuda" else "memory"
        return f"Peak {where} {peak_memory(self.device) / 1e9:.1f} GB"
