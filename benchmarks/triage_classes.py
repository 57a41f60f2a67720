"""Tests whether Triage's settings carry over to many classes, on synthetic vectors in the real training loop.

The vectors have 40% wrong labels, half of them open-set. A small network must undo a fixed random distortion, and is
tested on pairs of further people. Such data can show that something breaks with size, but not how good a face model is.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from many_classes import SAMPLE_SPREAD, VECTOR_SIZE, Vectors
from torch import Tensor, nn

from facenoise import load_recipe
from facenoise.devices import reuse_freed_memory
from facenoise.engine.feed import Feed
from facenoise.engine.loop import Trainer
from facenoise.methods import ArcFace
from facenoise.networks.head import ShardedHead
from facenoise.plugin import Method, Net, Setup
from facenoise.recipe import Head, Recipe
from facenoise.seeding import uniform_by_id
from facenoise.training.run_folder import RunFolder

IDENTITY_SIZE = 32  # The number of dimensions that carry identity. The rest are nuisance, like pose and light.
NUISANCE_SPREAD = 2.0
HIDDEN_SIZE = 256
EMBEDDING_SIZE = 32
TEST_PAIRS = 100_000  # There are this many genuine pairs, and as many impostor pairs.
FALSE_ACCEPT_RATE = 1e-3
DISTORTION = torch.randn(VECTOR_SIZE, VECTOR_SIZE, generator=torch.Generator().manual_seed(0)) / 4
ROWS = ("arcface", "oracle", "triage", "triage_heavy_negatives")


def pictures(people: np.ndarray, ids: np.ndarray) -> Tensor:
    """Return (n, VECTOR_SIZE) a distorted vector of each of the (n,) `people`, which differs with its id."""
    latent = NUISANCE_SPREAD * (uniform_by_id(2, ids, VECTOR_SIZE) - 0.5)
    latent[:, :IDENTITY_SIZE] *= SAMPLE_SPREAD / NUISANCE_SPREAD
    latent[:, :IDENTITY_SIZE] += uniform_by_id(1, people, IDENTITY_SIZE) - 0.5
    return (torch.from_numpy(latent) @ DISTORTION).tanh()


class Pictures:
    """A loader of the samples of `vectors` at the positions `kept`."""

    def __init__(self, vectors: Vectors, kept: np.ndarray) -> None:
        self.rows = pictures(vectors.people[kept], kept)

    def __len__(self) -> int:
        return len(self.rows)

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield each batch's (B,) ids, with their (B, VECTOR_SIZE) vectors."""
        for ids in batches:
            yield ids, self.rows[ids]


def recipe_for(row: str, classes: int, epochs: int, sample_rate: float) -> Recipe:
    """Return ms1mv0_triage with a short schedule, and with the method of a row in `ROWS`."""
    settings = [f"schedule.epochs={epochs}", "schedule.decay=cosine", f"head.sample_rate={sample_rate}"]
    recipe = load_recipe("ms1mv0_triage", settings)
    if row == "triage_heavy_negatives":  # The in-batch negatives weigh as much as the sampled classes together.
        classes_each = max(classes * sample_rate / recipe.schedule.batch_size, 1)
        return load_recipe("ms1mv0_triage", [*settings, f"method.negatives={classes_each}"])
    return recipe if row.startswith("triage") else replace(recipe, method=ArcFace())


def trained(recipe: Recipe, vectors: Vectors, kept: np.ndarray, classes: int) -> Method:
    """Return the recipe's method after a whole run on the samples `kept`."""

    def new_net(head: Head | None = None) -> Net:
        hidden = [nn.Linear(VECTOR_SIZE, HIDDEN_SIZE), nn.BatchNorm1d(HIDDEN_SIZE), nn.ReLU()]
        backbone = nn.Sequential(*hidden, nn.Linear(HIDDEN_SIZE, EMBEDDING_SIZE), nn.BatchNorm1d(EMBEDDING_SIZE))
        return Net(backbone, ShardedHead(recipe.head, classes, EMBEDDING_SIZE))

    torch.manual_seed(0)
    labels = torch.from_numpy(vectors.labels[kept])
    method = recipe.method.build(Setup(labels=labels, classes=classes, schedule=recipe.schedule, new_net=new_net))
    feed = Feed(Pictures(vectors, kept), labels, recipe.schedule.batch_size)
    with tempfile.TemporaryDirectory() as folder:
        Trainer(method, recipe, RunFolder(Path(folder)), feed).run()
    return method.eval()


@torch.no_grad()
def true_accept_rate(net: Net, first_unused: int) -> float:
    """Return the TAR in percent at `FALSE_ACCEPT_RATE`, on people and ids that start at `first_unused`."""
    people = first_unused + np.arange(TEST_PAIRS)
    first = net.embed(pictures(people, people))
    second = net.embed(pictures(people, people + TEST_PAIRS))
    threshold = F.cosine_similarity(first, second.roll(1, 0)).quantile(1 - FALSE_ACCEPT_RATE)
    return 100 * float((F.cosine_similarity(first, second) > threshold).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--each", type=int, default=10, help="the number of samples in a class")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--sample-rate", type=float, default=1.0, help="Partial FC's sample rate")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, help="the rows to run")
    options = parser.parse_args()
    reuse_freed_memory()

    vectors = Vectors(options.each * options.classes, options.classes)
    is_clean = vectors.people == vectors.labels
    for row in options.only:
        start = time.perf_counter()
        kept = np.flatnonzero(is_clean) if row == "oracle" else np.arange(len(vectors))
        recipe = recipe_for(row, options.classes, options.epochs, options.sample_rate)
        method = trained(recipe, vectors, kept, options.classes)
        accepted = true_accept_rate(method.net, first_unused=options.classes + len(vectors))
        line = f"{row:22} TAR {accepted:5.1f}, {time.perf_counter() - start:5.0f} s"
        if estimate := method.noise_estimate():
            right = ((estimate.trust.numpy() > 0.5) == is_clean).mean()
            line += f", noise rate {estimate.closed_rate + estimate.open_rate:.2f}, verdicts {right:.1%} right"
        print(line, flush=True)


if __name__ == "__main__":
    main()
