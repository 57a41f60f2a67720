"""A teacher's embeddings of the training set, and its verdicts on the labels."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.devices import send
from facenoise.distributed import all_sum
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.estimate import estimate_labels
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.seeding import generator


class Teacher(AbstractContextManager["Teacher"]):
    """The embeddings stay on disk, where each rank keeps those of its classes. A `with` block frees the file.

    Args:
        batches: The teacher's (n, d) unit embeddings of the training images, in order.
        labels: (N,) the given labels, on the training device.
        classes: The number of classes.
        folder: The folder for the temporary file.
        seed: The run's seed.

    Attributes:
        embeddings: The N embeddings.
    """

    def __init__(self, batches: Iterable[Tensor], labels: Tensor, classes: int, folder: Path, seed: int) -> None:
        self._labels = labels
        self._classes = classes
        self._seed = seed
        self.embeddings = EmbeddingStore.by_class(labels, classes, folder)
        for rows in batches:
            self.embeddings.append(rows)
        self._is_own = self.embeddings.kept.numpy()
        self._own_ids = np.flatnonzero(self._is_own)
        self._own_rows = self.embeddings.own_array()

    def __exit__(self, *details: object) -> None:
        self.embeddings.__exit__(*details)

    @cached_property
    def estimate(self) -> LabelEstimate:
        """The verdict on each label. It depends only on the seed, so a resumed run computes the same again."""
        return estimate_labels(self.embeddings, self._labels, self._classes, generator(self._seed, "teacher"))

    def rows(self, ids: np.ndarray) -> Tensor:
        """Return the (B, d) embeddings of a global batch. Unlike `embeddings.rows`, this never waits for the device."""
        rows = torch.zeros(len(ids), self.embeddings.width).numpy()
        is_own = self._is_own[ids]
        rows[is_own] = self._own_rows[np.searchsorted(self._own_ids, ids[is_own])]
        return all_sum(send(rows, self._labels.device))
