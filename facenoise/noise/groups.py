"""The largest group of like faces in each class, by pairwise votes. A centroid would blur two people into one."""

from collections.abc import Iterator
from itertools import islice, pairwise

import torch
from torch import Tensor

from facenoise.noise.store import EmbeddingStore

# Two faces are *linked* if their cosine passes a level, between a random pair's (0) and a typical nearest classmate's
# (1). A stricter level keeps look-alikes out of a group, and a looser one lets hard photos in.
STRICT = 0.65
LOOSE = 0.5

_WINDOW = 256  # All pairs in a window are compared, so the cost for each image grows with this.
_MEASURED_ON = 20_000  # About so many images fix the levels.
_TYPICAL_QUANTILE = 0.6  # Above the median, which wrong labels pull down.
# Membership rises from 0, for a face that links to 15% of the group, to 1 at 65%.
_MEMBERSHIP_SLOPE = 2
_MEMBERSHIP_OFFSET = 0.3


def windows(labels: Tensor) -> Iterator[Tensor]:
    """All ids by class, in runs of up to twice `_WINDOW`. Only a class longer than `_WINDOW` is cut, at random."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    sorted_labels, by_class = labels[shuffled].sort(stable=True)
    ids = shuffled[by_class]

    # Each even mark moves back to the start of its class, or of one of a long class's equal pieces.
    marks = torch.arange(0, len(labels), _WINDOW)
    class_starts = torch.searchsorted(sorted_labels, sorted_labels[marks])
    class_sizes = torch.searchsorted(sorted_labels, sorted_labels[marks], right=True) - class_starts
    pieces = (class_sizes + _WINDOW - 1) // _WINDOW
    piece_of_mark = (marks - class_starts) // _WINDOW
    cuts = class_starts + piece_of_mark * class_sizes // pieces
    return (ids[start:stop] for start, stop in pairwise([*cuts.unique().tolist(), len(labels)]))


class FaceGroups:
    """Finds groups of like faces. What counts as alike is measured on the set itself.

    Attributes:
        classmate_cosine: Of a typical image to the nearest other image of its class.
        random_cosine: The median of random pairs.
        softness: The width, in cosine, over which a link goes from absent to present.
    """

    def __init__(self, embeddings: EmbeddingStore, labels: Tensor) -> None:
        self.embeddings = embeddings
        to_classmates, to_random = _sample_cosines(embeddings, labels)
        self.classmate_cosine = float(to_classmates.quantile(_TYPICAL_QUANTILE)) if len(to_classmates) else 1.0
        self.random_cosine = float(to_random.median())
        median_deviation = float((to_random - self.random_cosine).abs().median())
        self.softness = max(median_deviation / 2, 1e-3)

    def cosine_at(self, level: float) -> float:
        """The cosine at which two faces are linked, for a level such as `STRICT`."""
        return self.random_cosine + level * (self.classmate_cosine - self.random_cosine)

    def largest(self, labels: Tensor, allowed: Tensor, level: float) -> Tensor:
        """How far each image belongs to the largest group of its class.

        Args:
            labels: (N,) the classes.
            allowed: (N,) from 0 to 1, how far each image may be in a group.
            level: `STRICT` or `LOOSE`.

        Returns:
            (N,) from 0 to `allowed`.
        """
        membership = torch.zeros_like(allowed)
        for ids in windows(labels):
            if allowed[ids].any():
                membership[ids] = self._largest_in_window(self.embeddings.rows(ids), labels[ids], allowed[ids], level)
        return membership

    def _largest_in_window(self, rows: Tensor, labels: Tensor, allowed: Tensor, level: float) -> Tensor:
        same_class = labels[:, None] == labels
        links = torch.sigmoid((rows @ rows.T - self.cosine_at(level)) / self.softness) * same_class

        # A class's group is the faces that link to its best-linked face.
        votes = allowed * (links @ allowed)
        best_linked = (same_class * (votes + 1e-9)).argmax(1)
        group = allowed * links.gather(1, best_linked[:, None])[:, 0]

        # One link may be chance, so membership goes by the share of the group that a face links to.
        linked_share = (links @ group) / (same_class.float() @ group).clamp(min=1e-6)
        return allowed * (_MEMBERSHIP_SLOPE * linked_share - _MEMBERSHIP_OFFSET).clamp(0, 1)


def _sample_cosines(embeddings: EmbeddingStore, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For a sample of the images: the cosine to the nearest classmate, if there is one, and to a random image."""
    generator = torch.Generator().manual_seed(0)
    stride = len(labels) // _MEASURED_ON + 1
    to_classmates = []
    to_random = []
    for ids in islice(windows(labels), 0, None, stride):
        rows = embeddings.rows(ids)
        is_classmate = (labels[ids, None] == labels[ids]).fill_diagonal_(False)
        nearest = (rows @ rows.T).where(is_classmate, -1).amax(1)
        to_classmates.append(nearest[is_classmate.any(1)])
        random_rows = embeddings.rows(torch.randint(len(labels), ids.shape, generator=generator))
        to_random.append((rows * random_rows).sum(1))
    return torch.cat(to_classmates), torch.cat(to_random)
