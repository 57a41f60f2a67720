"""Measures the time and peak memory of each stage of Extended T-3, on synthetic vectors.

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
from facenoise.methods import ExtendedT
from facenoise.networks.head import ShardedHead
from facenoise.plugin import Method, Net, Round, Run, Setup, Stream
from facenoise.recipe import Head, Recipe, Schedule
from facenoise.seeding import uniform_by_id
from facenoise.training.run_folder import RunFolder

VECTOR_SIZE = 64
CLOSED_RATE = 0.2
OPEN_RATE = 0.2
SAMPLE_SPREAD = 0.5  # The spread of one person's vectors, relative to the spread between people.
VALIDATION_SAMPLES = 1024
# With settle=1 the matrices are estimated exactly once, whatever the size.
RECIPE = Recipe(method=ExtendedT(clusters=3, settle=1), head=Head(learn_scale=False), schedule=Schedule(epochs=2))


class Vectors:
    """A loader that makes each vector from its id, so that the data itself takes no memory."""

    def __init__(self, count: int, classes: int) -> None:
        rng = np.random.default_rng(0)
        self.labels = np.arange(count) % classes
        draw = rng.random(count)
        listed_people = np.where(draw < CLOSED_RATE, rng.integers(classes, size=count), self.labels)
        strangers = classes + np.arange(count)
        self.people = np.where(draw > 1 - OPEN_RATE, strangers, listed_people)

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield each batch's (B,) ids, with their (B, VECTOR_SIZE) vectors."""
        for ids in batches:
            centres = uniform_by_id(1, self.people[ids], VECTOR_SIZE) - 0.5
            offsets = uniform_by_id(2, ids, VECTOR_SIZE) - 0.5
            yield ids, torch.from_numpy(centres + SAMPLE_SPREAD * offsets)


@dataclass(frozen=True)
class ShortFeed(Feed):
    """A feed that cuts each epoch to `limit` steps, if above 0. Estimating the noise still covers every sample."""

    limit: int = 0

    def steps(self, streams: Sequence[Stream]) -> int:
        whole_epoch = super().steps(streams)
        return min(self.limit, whole_epoch) if self.limit else whole_epoch


def peak_gigabytes() -> float:
    """Return the peak memory of this process so far."""
    status = Path("/proc/self/status").read_text().splitlines()
    line = next(line for line in status if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e9


def report(title: str, start: float) -> None:
    """Print the time since `start`, and the peak memory."""
    print(f"{title:32} {time.perf_counter() - start:7.1f} s, peak so far {peak_gigabytes():.2f} GB")


def with_timed_preparation(round_: Round) -> Round:
    """Return a copy of the round that also reports what its preparation costs."""
    prepare = round_.prepare
    if not prepare:
        return round_

    def prepare_and_report(run: Run) -> None:
        start = time.perf_counter()
        prepare(run)
        report(f"preparing {round_.stage}", start)

    return replace(round_, prepare=prepare_and_report)


def build_method(labels: Tensor, classes: int, embedding_size: int) -> Method:
    """Return the recipe's method, with a linear layer for its backbone."""

    def new_net(head: Head | None = None) -> Net:
        return Net(nn.Linear(VECTOR_SIZE, embedding_size), ShardedHead(RECIPE.head, classes, embedding_size))

    return RECIPE.method.build(Setup(labels=labels, classes=classes, schedule=RECIPE.schedule, new_net=new_net))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=400_000)
    parser.add_argument("--classes", type=int, default=100_000)
    parser.add_argument("--embedding", type=int, default=512, help="the embedding size")
    parser.add_argument("--steps", type=int, default=5, help="the most steps in an epoch; 0 for no limit")
    options = parser.parse_args()
    torch.manual_seed(0)

    vectors = Vectors(options.samples, options.classes)
    labels = torch.from_numpy(vectors.labels)
    method = build_method(labels, options.classes, options.embedding)
    batch_size = RECIPE.schedule.batch_size
    feed = ShortFeed(vectors, labels, batch_size, limit=options.steps)
    validation = Feed(Vectors(VALIDATION_SAMPLES, options.classes), labels[:VALIDATION_SAMPLES], batch_size)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(method, RECIPE, RunFolder(Path(folder)), feed, validation)
        trainer.rounds = [with_timed_preparation(round_) for round_ in trainer.rounds]
        start = time.perf_counter()
        history = trainer.run()

    for record in history:
        print(f"{record['stage']:32} {record['seconds']:7.1f} s with its preparation and {record['steps']} steps")
    report("all", start)
    matrix_bytes = sum(value.nbytes for name, value in method.state_dict().items() if name.startswith("matrices."))
    noise_rate = history[1]["figures"]["noise_rate"]  # The first epoch is the warm-up.
    print(f"matrices {matrix_bytes / 1e6:.1f} MB, estimated noise {noise_rate:.3f}")


if __name__ == "__main__":
    main()
