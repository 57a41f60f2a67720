"""The paths that the training loop writes to."""

from pathlib import Path

from facenoise.weights.checkpoint_files import CHECKPOINTS


class Outputs:
    """The part of a run folder that the loop writes. Scans keep their temporary files directly in `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS
        self.metrics = path / "metrics.json"
        self.events = path / "tensorboard"
