"""The `Dataset` class, which holds images with their labels, and helpers for arrays of labels."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from facenoise.data.images import TEXT, FileImages, Images, Selection

# This many images are quick to read. Runs and audits store fingerprints, so the number must never change.
_FINGERPRINTED_IMAGES = 64
NO_LABEL = "(no label)"  # The name of the class that holds the images which have no label. Only an audit accepts them.


@dataclass(frozen=True)
class Dataset:
    """A data set of N images in c classes, independent of its file format.

    Attributes:
        images: The encoded images, read on demand.
        labels: (N,) int32, the label of each image, from 0 to c - 1.
        classes: (c,) text, the name of each class in the source.
        faults: Sentences about problems that do not stop training.
    """

    images: Images
    labels: np.ndarray
    classes: np.ndarray
    faults: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def class_sizes(self) -> np.ndarray:
        """Return (c,) the number of images in each class."""
        return np.bincount(self.labels, minlength=len(self.classes))

    def select(self, positions: np.ndarray) -> "Dataset":
        """Return the samples at `positions`, with the same classes."""
        return replace(self, images=Selection([self.images], positions), labels=self.labels[positions])

    def labelled_part(self) -> "Dataset":
        """Return the set without the class `NO_LABEL` and its images."""
        label = unlabelled_class(self.classes)
        if label < 0:
            return self
        kept = np.flatnonzero(self.labels != label)
        part = self.select(kept)
        images = (
            FileImages(self.images.root, self.images.paths[kept])
            if isinstance(self.images, FileImages)
            else part.images
        )
        return Dataset(images, part.labels - (part.labels > label), np.delete(self.classes, label), self.faults)

    def without_empty_classes(self) -> "Dataset":
        """Return the same samples without the empty classes. The remaining classes are renumbered from 0."""
        labels, kept = remap(self.labels)
        return replace(self, labels=labels, classes=self.classes[kept.astype(np.int64)])

    def fingerprint(self) -> str:
        """Return a digest of every label and of a sample of the images. It does not depend on the set's location."""
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        for encoded in self.images.read(self.images.spread(_FINGERPRINTED_IMAGES)):
            digest.update(encoded)
        return digest.hexdigest()


def unlabelled_class(classes: np.ndarray) -> int:
    """Return the position of `NO_LABEL` in the (c,) `classes`, or -1 if it is absent."""
    positions = np.flatnonzero(classes.astype(TEXT) == NO_LABEL)
    return int(positions[0]) if len(positions) else -1


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values, and the position of each of `values` among them."""
    # `return_index` makes NumPy use a stable sort. Its quicksort crashes on some orders of text.
    found, _, positions = np.unique(values, return_index=True, return_inverse=True)
    return found, positions


def positions_in(available: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the position in `available` of each of `wanted`, or -1 if it is absent."""
    keys, codes = distinct(np.concatenate([available, wanted]))
    position_of_key = np.full(len(keys), -1)
    position_of_key[codes[: len(available)]] = np.arange(len(available))
    return position_of_key[codes[len(available) :]]


def remap(given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the (N,) `given` labels from 0 in sorted order. Return the (N,) numbers and the (c,) class names."""
    classes, labels = distinct(given)
    return labels.astype(np.int32), classes.astype(TEXT)


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """Return (N,) the number of earlier samples that have each sample's label."""
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    class_starts = np.cumsum(sizes) - sizes
    rank = np.empty(len(labels), np.int64)
    rank[order] = np.arange(len(labels)) - np.repeat(class_starts, sizes)
    return rank
