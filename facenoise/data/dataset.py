"""Images with labels."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from facenoise.data.images import TEXT, Images, Selection

_FINGERPRINTED_IMAGES = 64  # Few enough to read at once. Runs and audits store fingerprints, so it cannot change.


@dataclass(frozen=True)
class Dataset:
    """N images of c classes, whatever files they came from.

    Attributes:
        images: The encoded images, read on demand.
        labels: (N,) int32, from 0 to c - 1.
        classes: (c,) text: what the source calls each label.
        faults: Sentences about oddities that do not stop training.
    """

    images: Images
    labels: np.ndarray
    classes: np.ndarray
    faults: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def class_sizes(self) -> np.ndarray:
        """(c,) the number of images of each class."""
        return np.bincount(self.labels, minlength=len(self.classes))

    def select(self, positions: np.ndarray) -> "Dataset":
        """These samples, with the same classes."""
        return replace(self, images=Selection([self.images], positions), labels=self.labels[positions])

    def without_empty_classes(self) -> "Dataset":
        """The same samples, with only the classes that have any, numbered from 0 again."""
        labels, kept = remap(self.labels)
        return replace(self, labels=labels, classes=self.classes[kept.astype(np.int64)])

    def fingerprint(self) -> str:
        """Identifies the content wherever it is kept: every label, and a spread of the images."""
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        for encoded in self.images.read(self.images.spread(_FINGERPRINTED_IMAGES)):
            digest.update(encoded)
        return digest.hexdigest()


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and each value's position among them."""
    # Asking for the indices makes NumPy sort stably. Its quicksort crashes on some orders of text.
    found, _, positions = np.unique(values, return_index=True, return_inverse=True)
    return found, positions


def positions_in(available: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands in `available`, or -1."""
    keys, codes = distinct(np.concatenate([available, wanted]))
    position_of_key = np.full(len(keys), -1)
    position_of_key[codes[: len(available)]] = np.arange(len(available))
    return position_of_key[codes[len(available) :]]


def remap(given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels 0..c-1 in the sorted order of the given ones, and the given label of each as text."""
    classes, labels = distinct(given)
    return labels.astype(np.int32), classes.astype(TEXT)


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """For each sample, how many earlier samples have its label."""
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    class_starts = np.cumsum(sizes) - sizes
    rank = np.empty(len(labels), np.int64)
    rank[order] = np.arange(len(labels)) - np.repeat(class_starts, sizes)
    return rank
