"""Measures how long a checkpoint pauses training, and how long it takes to write, with a large head and momentum."""

import argparse
import tempfile
import time
from pathlib import Path

from facenoise.data.synthetic import synthetic_faces
from facenoise.devices import pick_device
from facenoise.engine.checkpoint import CheckpointWriter
from facenoise.engine.loop import Trainer
from facenoise.recipe import load_recipe
from facenoise.speed.short_runs import build_trainer


def longest_stall(writer: CheckpointWriter) -> float:
    """Wait for the write in short sleeps, like a host that feeds a GPU. Return the longest sleep in seconds."""
    longest = 0.0
    while writer.is_busy():
        start = time.perf_counter()
        time.sleep(0.001)
        longest = max(longest, time.perf_counter() - start)
    return longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure (default: a temporary folder)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        data = synthetic_faces(2, 2, seed=0)
        recipe = load_recipe("ms1mv0_arcface")
        trainer = build_trainer(recipe, data, pick_device(), folder, classes=options.classes, kind=Trainer)
        assert trainer.rounds[0].optim
        trainer.stepper.begin(trainer.rounds[0].optim)  # This allocates the momentum.
        for _ in range(3):
            start = time.perf_counter()
            trainer.save()
            held_up = time.perf_counter() - start
            stall = longest_stall(trainer.checkpoints)
            writing = time.perf_counter() - start - held_up
            size = sum(file.stat().st_size for file in max(trainer.folder.checkpoints.iterdir()).iterdir())
            print(
                f"{size / 1e9:.1f} GB: training waits {held_up:.1f} s. The thread writes for {writing:.1f} s, "
                f"and keeps Python from training for {1000 * stall:.0f} ms at most."
            )


if __name__ == "__main__":
    main()
