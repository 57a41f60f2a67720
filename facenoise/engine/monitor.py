"""Tells the user how a run is going: the log, TensorBoard and metrics.json. Only rank 0 writes."""

from typing import Any

from torch.utils.tensorboard import SummaryWriter

from facenoise.distributed import is_main
from facenoise.engine.run_folder import RunFolder
from facenoise.files import write_json
from facenoise.progress import duration, log


class Monitor:
    def __init__(self, folder: RunFolder, history: list[dict[str, Any]], rounds: int, steps: int, step: int) -> None:
        """`history` is the live list of finished rounds; `step` is how far the current one has come."""
        self.folder, self.history, self.rounds, self.steps = folder, history, rounds, steps
        # Purging hides what a stopped run logged after its last checkpoint.
        self.writer = (
            SummaryWriter(str(folder.events), purge_step=len(history) * steps + step + 1) if is_main() else None
        )

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        if self.writer:
            self.writer.close()

    def step_done(self, step: int, figures: dict[str, float]) -> None:
        if not self.writer:
            return
        for name, value in figures.items():
            self.writer.add_scalar(f"step/{name}", value, len(self.history) * self.steps + step)

    def round_done(self) -> None:
        if not self.writer:
            return
        record, done = self.history[-1], len(self.history)
        for name, value in record["figures"].items():
            self.writer.add_scalar(name, value, done * self.steps)
        self.writer.flush()
        write_json(self.folder.metrics, {"finished": False, "history": self.history})
        recent = [earlier["seconds"] for earlier in self.history[-3:]]
        figures = "  ".join(f"{name} {value:.4g}" for name, value in record["figures"].items())
        left = duration((self.rounds - done) * sum(recent) / len(recent))
        log.info("%d/%d %s  %s  (%s left)", done, self.rounds, record["stage"], figures, left)
