"""Seeded label noise for experiments."""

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
    """What the injector did. It goes to the report, never to a method."""

    kinds: np.ndarray  # (N,) CLEAN, CLOSED or OPEN
    labels: np.ndarray  # (N,) the true label, or -1 for an outside image
    person: np.ndarray | None = None  # (c,) the first class of each class's person, if some have two

    def select(self, positions: np.ndarray) -> "Truth":
        return Truth(self.kinds[positions], self.labels[positions], self.person)

    def rates(self) -> dict[str, float]:
        return noise_rates(*(float(np.mean(self.kinds == kind)) for kind in (CLOSED, OPEN)))


def share_of(rate: float, count: int) -> int:
    return math.floor(round(rate * count, 6))  # 0.29 * 100 is 28.999999999999996.


def inject_noise(
    data: Dataset,
    outside: Images | None,
    *,
    noise_rate: float,
    open_fraction: float,
    flip_includes_true: bool = False,
    seed: int,
) -> tuple[Dataset, Truth]:
    """Corrupt ⌊noise_rate·N⌋ samples. A share of them gets a distinct outside image; the rest get a new label."""
    rng = generator(seed, "noise")
    noisy = rng.permutation(len(data))[: share_of(noise_rate, len(data))]
    replaced, flipped = np.split(noisy, [share_of(open_fraction, len(noisy))])

    labels, classes = data.labels.copy(), len(data.classes)
    labels[flipped] = (labels[flipped] + rng.integers(0 if flip_includes_true else 1, classes, len(flipped))) % classes
    truth = Truth(np.where(labels == data.labels, CLEAN, CLOSED).astype(np.uint8), data.labels.copy())
    truth.kinds[replaced], truth.labels[replaced] = OPEN, -1

    images = data.images
    if len(replaced):
        sources = [images, outside] if outside else [images]
        available = len(outside or ())
        require(
            available >= len(replaced),
            f"Open-set noise needs {len(replaced):,} outside images, and there are {available:,}. "
            "Point data.outside at more images, or lower data.open_fraction.",
        )
        positions = np.arange(len(data))
        positions[replaced] = len(data) + rng.choice(available, len(replaced), replace=False)
        images = Selection(sources, positions)
    return replace(data, images=images, labels=labels), truth
