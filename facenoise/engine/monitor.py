"""Tells the user how a run is going: the log, TensorBoard and metrics.json. Only rank 0 writes."""

from typing import Any

from torch.utils.tensorboard import SummaryWriter

from facenoise.distributed import is_main
from facenoise.engine.outputs import Outputs
from facenoise.files import write_json
from facenoise.progress import duration, log


class Monitor:
    def __init__(self, folder: Outputs, history: list[dict[str, Any]], rounds: int, step: int) -> None:
        """`history` is the live list of finished rounds; `step` is how far the current one has come."""
        self.folder, self.history, self.rounds = folder, history, rounds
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
        record, done = self.history[-1], len(self.history)
        for name, value in record["figures"].items():
            self.writer.add_scalar(name, value, self._steps_done())
        self.writer.flush()
        write_json(self.folder.metrics, {"finished": False, "history": self.history})
        recent = [earlier["seconds"] for earlier in self.history[-3:]]
        figures = "  ".join(f"{name} {value:.4g}" for name, value in record["figures"].items())
        left = duration((self.rounds - done) * sum(recent) / len(recent))
        log.info("%d/%d %s  %s  (%s left)", done, self.rounds, record["stage"], figures, left)
