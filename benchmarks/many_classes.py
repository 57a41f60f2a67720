"""Time and peak memory of each stage of Extended T-3, in the real loop, on synthetic vectors.

The vectors have 40% wrong labels, half of them open-set. A linear layer stands in for the backbone, so what
is measured is the part that grows with samples and classes: the head, the estimate and the checkpoints.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.engine.feed import Feed
from facenoise.engine.loop import Trainer
from facenoise.experiments.run_folder import RunFolder
from facenoise.methods import ExtendedT
from facenoise.models.head import ShardedHead
from facenoise.plugin import Net, Round, Run, Setup, Stream
from facenoise.recipe import Head, Recipe, Schedule
from facenoise.seeding import uniform_by_id

WIDTH = 64


class Vectors:
    """A loader that makes each vector from its id, so that the data itself takes no memory."""

    def __init__(self, count: int, classes: int) -> None:
        rng = np.random.default_rng(0)
        self.labels, draw = np.arange(count) % classes, rng.random(count)
        self.people = np.where(draw < 0.2, rng.integers(classes, size=count), self.labels)
        self.people = np.where(draw > 0.8, classes + np.arange(count), self.people)

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        for ids in batches:
            vectors = uniform_by_id(1, self.people[ids], WIDTH) - 0.5 + 0.5 * (uniform_by_id(2, ids, WIDTH) - 0.5)
            yield ids, torch.from_numpy(vectors)


@dataclass(frozen=True)
class ShortFeed(Feed):
    """Cuts each epoch short. Scans still cover every sample."""

    limit: int = 0

    def steps(self, streams: Sequence[Stream]) -> int:
        return min(self.limit or super().steps(streams), super().steps(streams))


def report(title: str, start: float) -> None:
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(f"{title:32} {time.perf_counter() - start:7.1f} s, peak so far {int(peak.split()[1]) * 1024 / 1e9:.2f} GB")


def timed(round_: Round) -> Round:
    def prepare(run: Run) -> None:
        start = time.perf_counter()
        if round_.prepare:
            round_.prepare(run)
            report(f"preparing {round_.stage}", start)

    return replace(round_, prepare=round_.prepare and prepare)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=400_000)
    parser.add_argument("--classes", type=int, default=100_000)
    parser.add_argument("--embedding", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5, help="a limit for each epoch; 0 for none")
    options = parser.parse_args()

    def new_net(head: Head | None = None) -> Net:
        return Net(nn.Linear(WIDTH, options.embedding), ShardedHead(recipe.head, options.classes, options.embedding))

    # With settle=1 the matrices are estimated exactly once, whatever the size.
    recipe = Recipe(method=ExtendedT(clusters=3, settle=1), schedule=Schedule(epochs=2))
    vectors = Vectors(options.samples, options.classes)
    labels = torch.from_numpy(vectors.labels)
    method = recipe.method.build(
        Setup(labels=labels, classes=options.classes, schedule=recipe.schedule, new_net=new_net)
    )
    feed = ShortFeed(vectors, labels, recipe.schedule.batch_size, limit=options.steps)
    validation = Feed(Vectors(1024, options.classes), labels[:1024], recipe.schedule.batch_size)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(method, recipe, RunFolder(Path(folder)), feed, validation)
        trainer.rounds = [timed(round_) for round_ in trainer.rounds]
        start = time.perf_counter()
        history = trainer.run()
    for record in history:
        print(f"{record['stage']:32} {record['seconds']:7.1f} s with its preparation and {record['steps']} steps")
    report("all", start)
    matrices = sum(value.nbytes for name, value in method.state_dict().items() if name.startswith("matrices."))
    print(f"matrices {matrices / 1e6:.1f} MB, estimated noise {history[1]['figures']['noise_rate']:.3f}")


if __name__ == "__main__":
    main()
