"""Where the training loop writes."""

from pathlib import Path

from facenoise.weights.checkpoint_files import CHECKPOINTS


class Outputs:
    """The loop's part of a run folder. Scans keep their temporary files in `path` itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS
        self.metrics = path / "metrics.json"
        self.events = path / "tensorboard"
