"""What passes between a method and the loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from facenoise.embedding.store import EmbeddingStore
from facenoise.plugin.schedule import Optim


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Where a round's batches come from.

    Attributes:
        members: (N,) bool, the samples to draw from. Too few for a batch are repeated. If it is None, or marks no
            sample, all are members.
        labels: (N,) labels to hand out in place of the given ones.
        share: This stream's batch size, as a share of the schedule's.
        views: How many differently augmented copies of each image a batch has.
        per_class: Samples come in runs of this many with one label.
        weights: (N,) not negative. Members are drawn in proportion to these, and not once each, so one may recur,
            with a new view. The round is no longer or shorter for it. If they are all 0, they count as equal.
    """

    members: Tensor | None = None
    labels: Tensor | None = None
    share: float = 1.0
    views: int = 1
    per_class: int = 1
    weights: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The samples of one step. Images are this rank's part of the batch, and all else is of the global batch.

    Attributes:
        views: A (b, 3, H, W) tensor for each of the stream's views: RGB in [-1, 1], augmented when training.
        ids: (B,) positions in the training set, to index per-sample buffers.
        labels: (B,) the given labels, or the stream's own.
        others: A batch from each of the round's further streams.
        drawn: What the round's `draw` returned for this step, as tensors on the device.
    """

    views: tuple[Tensor, ...]
    ids: Tensor
    labels: Tensor
    others: tuple["Batch", ...] = ()
    drawn: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def images(self) -> Tensor:
        """(b, 3, H, W) the first view."""
        return self.views[0]


class Run(Protocol):
    """What `prepare` may ask of the loop. Passes run in eval mode, with no gradient and no augmentation.

    Attributes:
        rng: The generator for all that `prepare` draws. It is fixed by the seed and the round, and the same on all
            ranks.
    """

    rng: np.random.Generator

    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None = None) -> EmbeddingStore:
        """Computes a long row, such as an embedding, for each training image, and keeps the rows on disk.

        Args:
            function: From this rank's (b, 3, H, W) images to their (b, d) rows.
            ids: The samples to scan. Default: all.

        Returns:
            The rows in the order of `ids`. Use it in a `with` block, which frees its file, and read it with `chunks`,
            `rows` or `sample`.
        """
        ...

    def score(
        self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None, *, validation: bool = False
    ) -> Tensor:
        """Computes a few numbers for each image, and keeps them in memory.

        Args:
            function: From a batch to (B, K) numbers.
            ids: The samples to score. Default: all.
            validation: Whether to score the noisy validation split in place of the training set.

        Returns:
            (len(ids), K) on the device.

        Raises:
            UserError: If `validation` is asked for, and the run has no such split.
        """
        ...

    def validate(self) -> float:
        """The share of the noisy validation labels that `Method.predict_label` gives.

        Raises:
            UserError: If the run has no validation split.
        """
        ...

    def restore_best(self, stage: str) -> None:
        """Returns the whole method to the best epoch of `stage`, the stage just ended, by noisy validation accuracy.

        It does nothing unless that stage's rounds have `keep_best`, and the run has a validation split.
        """
        ...

    def log(self, figures: dict[str, float]) -> None:
        """Adds `figures`, by name, to this round's record in metrics.json."""
        ...


def _all_samples() -> Sequence[Stream]:
    return [Stream()]


@dataclass(frozen=True, kw_only=True)
class Round:
    """One entry of a method's plan. The loop calls `prepare`, makes one pass with `loss`, evaluates, and saves.

    Attributes:
        stage: The name of this part of the method, such as "warm-up", for logs and for `Run.restore_best`.
        epoch: The position in the run, from 0, which sets the learning rate. Consecutive rounds may share one, and
            only the last of them is evaluated.
        optim: What the round trains. With no optimiser and no loss, the round only prepares.
        loss: From a batch to scalars by name. "loss" is minimised, and all are logged. It must keep shapes fixed,
            and read no tensor's value. Give a stage's rounds the same object, since each new one is compiled again.
        prepare: Runs once, before the steps, and writes its results into the method's buffers.
        streams: Called after `prepare`. The first stream sets the round's length, and the others cycle.
        draw: From (generator, fractional epoch, B) to the numbers that change from step to step, by name. They reach
            `loss` as `batch.drawn`, and are the same on all ranks.
        keep_best: Whether a later round will call `Run.restore_best` for this stage.
    """

    stage: str
    epoch: int
    optim: Optim | None = None
    loss: Callable[[Batch], dict[str, Tensor]] | None = None
    prepare: Callable[[Run], None] | None = None
    streams: Callable[[], Sequence[Stream]] = _all_samples
    draw: Callable[[np.random.Generator, float, int], Mapping[str, np.ndarray | float]] | None = None
    keep_best: bool = False
