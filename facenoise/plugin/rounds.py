"""What passes between a method and the loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from facenoise.noise.store import EmbeddingStore
from facenoise.plugin.schedule import Optim


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Where a round's batches come from. Too few members are repeated, and with none, all samples are members."""

    members: Tensor | None = None  # (N,) bool
    labels: Tensor | None = None  # (N,) to hand out in place of the given ones
    share: float = 1.0  # Of the schedule's batch size.
    views: int = 1
    per_class: int = 1  # Samples come in runs of this many with one label.


@dataclass(frozen=True, kw_only=True)
class Batch:
    views: tuple[Tensor, ...]  # Each is this rank's part of the batch: (b, 3, H, W) RGB in [-1, 1], augmented
    ids: Tensor  # (B,) the global batch's positions in the training set, to index per-sample buffers
    labels: Tensor  # (B,)
    others: tuple["Batch", ...] = ()  # From the round's further streams.
    drawn: Mapping[str, Tensor] = field(default_factory=dict)  # From the round's `draw`.

    @property
    def images(self) -> Tensor:
        return self.views[0]


class Run(Protocol):
    """What `prepare` may ask of the loop. Passes run in eval mode, with no gradient and no augmentation."""

    rng: np.random.Generator  # Fixed by the seed and the round.

    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None = None) -> EmbeddingStore:
        """A row of `function(images)` for each of `ids` (default: all), kept on disk: for embeddings."""
        ...

    def score(
        self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None, *, validation: bool = False
    ) -> Tensor:
        """(N, K): `function`'s (B, K) for each of `ids` (default: all), kept in memory: for a few numbers each."""
        ...

    def validate(self) -> float:
        """The share of the noisy validation labels that the method predicts."""
        ...

    def restore_best(self, stage: str) -> None:
        """Return the method to its best epoch of the stage just ended, by noisy validation accuracy."""
        ...

    def log(self, figures: dict[str, float]) -> None:
        """Add figures to this round's record."""
        ...


def _all_samples() -> Sequence[Stream]:
    return [Stream()]


@dataclass(frozen=True, kw_only=True)
class Round:
    stage: str
    epoch: int  # The position in the run, from 0.
    optim: Optim | None = None  # With no optimiser and no loss, the round only prepares.
    loss: Callable[[Batch], dict[str, Tensor]] | None = None  # Scalars: "loss" is minimised, and all are logged.
    prepare: Callable[[Run], None] | None = None  # Runs once, before the steps, and writes into the method.
    streams: Callable[[], Sequence[Stream]] = _all_samples  # The first sets the length, and the others cycle.
    # (generator, fractional epoch, B) to numbers that change from step to step, and are the same on all ranks.
    draw: Callable[[np.random.Generator, float, int], Mapping[str, np.ndarray | float]] | None = None
    keep_best: bool = False  # Whether a later round will call `restore_best` for this stage.
