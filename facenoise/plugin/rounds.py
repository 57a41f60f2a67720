"""Defines the values that pass between a method and the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from facenoise.embedding.store import EmbeddingStore
from facenoise.networks.net import Net
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.plugin.schedule import Optim


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A source of batches for a round.

    Attributes:
        members: (N,) whether to draw each sample. If the members cannot fill a batch, they are repeated. If this is
            None or marks no sample, every sample is a member.
        labels: (N,) the labels to use in place of the given labels.
        share: This stream's batch size, as a share of the schedule's batch size.
        views: The number of differently augmented copies of each image in a batch.
        per_class: The number of consecutive samples that have the same label.
        weights: (N,) non-negative sampling weights. With them, a member may be drawn several times, each time with a
            new augmentation. They do not change the round's length. If they are all 0, they count as equal.
    """

    members: Tensor | None = None
    labels: Tensor | None = None
    share: float = 1.0
    views: int = 1
    per_class: int = 1
    weights: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The samples of one step. The images are this rank's part, and the other fields cover the global batch.

    Attributes:
        views: A (b, 3, H, W) tensor for each of the stream's views: RGB in [-1, 1], augmented when training.
        ids: (B,) positions in the training set, to index per-sample buffers.
        labels: (B,) the given labels, or the stream's `labels`.
        others: A batch from each of the round's further streams.
        drawn: The values that the round's `draw` returned for this step, as tensors on the device.
        teacher: (B, d) the teacher's unit embeddings, if the run has a teacher.
    """

    views: tuple[Tensor, ...]
    ids: Tensor
    labels: Tensor
    others: tuple["Batch", ...] = ()
    drawn: Mapping[str, Tensor] = field(default_factory=dict)
    teacher: Tensor | None = None

    @property
    def images(self) -> Tensor:
        """The first view, with the shape (b, 3, H, W)."""
        return self.views[0]


class Run(Protocol):
    """The loop's services for `prepare`. Each pass runs in eval mode, with no gradient and no augmentation.

    Attributes:
        rng: The generator for every random number in `prepare`. It depends only on the seed and the round, so it is
            the same on all ranks.
    """

    rng: np.random.Generator

    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None = None) -> EmbeddingStore:
        """Compute a vector, such as an embedding, for each training image, and keep the vectors on disk.

        Args:
            function: A function from this rank's (b, 3, H, W) images to their (b, d) vectors.
            ids: The samples to scan. The default is all samples.

        Returns:
            A store of the vectors in the order of `ids`. Use it in a `with` block, which frees its file, and read it
            with `chunks`, `rows` or `sample`.
        """
        ...

    def judge(self, net: Net) -> LabelEstimate:
        """Estimate whether each label is right: from the teacher if the run has one, and else from a scan of `net`."""
        ...

    @property
    def teacher_embeddings(self) -> EmbeddingStore | None:
        """The teacher's unit embeddings of all samples, or None if the run has no teacher."""
        ...

    def score(
        self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None, *, validation: bool = False
    ) -> Tensor:
        """Compute a few numbers for each image, and keep them in memory.

        Args:
            function: A function from a batch to (B, K) numbers.
            ids: The samples to score. The default is all samples.
            validation: Whether to score the noisy validation split in place of the training set.

        Returns:
            (len(ids), K) the numbers, on the device.

        Raises:
            UserError: If `validation` is asked for, and the run has no such split.
        """
        ...

    def validate(self) -> float:
        """Return the accuracy of `Method.predict_label` on the noisy validation labels, from 0 to 1.

        Raises:
            UserError: If the run has no validation split.
        """
        ...

    def restore_best(self, stage: str) -> None:
        """Restore the whole method to the epoch of `stage` with the best validation accuracy. `stage` has just ended.

        It does nothing unless that stage's rounds have `keep_best`, and the run has a validation split.
        """
        ...

    def log(self, figures: dict[str, float]) -> None:
        """Add `figures`, by name, to this round's record in metrics.json."""
        ...


def _all_samples() -> Sequence[Stream]:
    return [Stream()]


@dataclass(frozen=True, kw_only=True)
class Round:
    """One entry of a method's plan. The loop calls `prepare`, makes one pass with `loss`, evaluates, and saves.

    Attributes:
        stage: The name of this part of the method, such as "warm-up", for logs and for `Run.restore_best`.
        epoch: The position in the run, from 0, which sets the learning rate. Consecutive rounds may share an
            epoch, and only the last of them is evaluated.
        optim: The optimiser and the modules that it trains. With no optimiser and no loss, the round only prepares.
        loss: A function from a batch to scalars by name. "loss" is minimised, and all are recorded. It must keep shapes
            fixed, and read no tensor's value. Give a stage's rounds the same object, since each object is compiled.
        prepare: A function that runs once, before the steps, and writes its results into the method's buffers.
        streams: A function that returns the round's streams after `prepare`. The first stream sets the round's length,
            and the other streams repeat as needed.
        draw: A function from (generator, fractional epoch, B) to the numbers that change at each step, by name. They
            reach `loss` as `batch.drawn`, and are the same on all ranks.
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
