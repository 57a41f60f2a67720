"""Injects seeded label noise that is uniform over samples and classes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.images import Images, Selection
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN, noise_rates
from facenoise.errors import require
from facenoise.seeding import generator


@dataclass(frozen=True)
class Truth:
    """The ground truth of injected noise. Reports use it, and a training method never sees it.

    Attributes:
        noise_types: (N,) each sample's noise type: CLEAN, CLOSED or OPEN.
        labels: (N,) the true label, or -1 for an outside image.
        person: (c,) for each class, the first class that has the same person. It is None if no identity was split.
    """

    noise_types: np.ndarray
    labels: np.ndarray
    person: np.ndarray | None = None

    def select(self, positions: np.ndarray) -> "Truth":
        """Return the truth about the samples at `positions`."""
        return Truth(self.noise_types[positions], self.labels[positions], self.person)

    def rates(self) -> dict[str, float]:
        """Return the shares of wrong samples as `noise_rate`, `closed_rate` and `open_rate`."""
        closed_rate = float(np.mean(self.noise_types == CLOSED))
        open_rate = float(np.mean(self.noise_types == OPEN))
        return noise_rates(closed_rate, open_rate)


def corrected(data: Dataset, truth: Truth) -> tuple[Dataset, Truth]:
    """Return the data and the truth of the corrected oracle.

    Open-set samples are dropped. Every other sample gets the first class of its true person as its label.
    """
    listed = np.flatnonzero(truth.noise_types != OPEN)
    person = np.arange(len(data.classes)) if truth.person is None else truth.person
    labels = person[truth.labels[listed]].astype(np.int32)
    first_names = data.classes[: person.max() + 1]  # The second classes of split identities come last.
    all_clean = np.full(len(listed), CLEAN, np.uint8)
    return replace(data.select(listed), labels=labels, classes=first_names), Truth(all_clean, labels)


def share_of(rate: float, count: int) -> int:
    """Return ⌊rate · count⌋, without the rounding error of binary floating point."""
    return math.floor(round(rate * count, 6))  # In floating point, 0.29 * 100 is 28.999999999999996.


def require_outside_images(needed: int, available: int) -> None:
    """Raise `UserError` unless each open-set sample can get a different outside image."""
    require(
        available >= needed,
        f"Open-set noise needs {needed:,} outside images, and there are {available:,}. "
        "Point data.outside at more images, or lower data.open_fraction.",
    )


def inject_noise(
    data: Dataset,
    outside: Images | None,
    *,
    noise_rate: float,
    open_fraction: float,
    flip_includes_true: bool = False,
    seed: int,
) -> tuple[Dataset, Truth]:
    """Corrupt ⌊noise_rate · N⌋ random samples, each with either an outside image or a random label.

    Args:
        data: N samples, whose labels are assumed to be right.
        outside: Images of people who are not in `data`. It may be None if there is no open-set noise.
        noise_rate: The share of the samples to corrupt.
        open_fraction: The share of the corrupted samples that keep their label and get a distinct outside image.
        flip_includes_true: Whether to draw the new labels from all classes, so that some labels stay right.
        seed: The seed of every random choice.

    Returns:
        The noisy data, in the same order, and what was done to each sample.

    Raises:
        UserError: If there are too few outside images.
    """
    rng = generator(seed, "noise")
    noisy = rng.permutation(len(data))[: share_of(noise_rate, len(data))]
    replaced, flipped = np.split(noisy, [share_of(open_fraction, len(noisy))])

    classes = len(data.classes)
    smallest_shift = 0 if flip_includes_true else 1
    shifts = rng.integers(smallest_shift, classes, len(flipped))
    labels = data.labels.copy()
    labels[flipped] = (labels[flipped] + shifts) % classes

    images = data.images
    if len(replaced):
        require_outside_images(len(replaced), len(outside or ()))
        assert outside
        positions = np.arange(len(data))
        positions[replaced] = len(data) + rng.choice(len(outside), len(replaced), replace=False)
        images = Selection([images, outside], positions)

    noise_types = np.where(labels == data.labels, CLEAN, CLOSED).astype(np.uint8)
    noise_types[replaced] = OPEN
    true_labels = data.labels.copy()
    true_labels[replaced] = -1
    return replace(data, images=images, labels=labels), Truth(noise_types, true_labels)
