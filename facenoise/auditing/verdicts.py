"""The result of an audit, for each image and each identity, and the function that makes it from embeddings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from facenoise.auditing.duplicates import find_duplicates
from facenoise.data.dataset import distinct
from facenoise.data.images import TEXT
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES, OPEN, noise_rates
from facenoise.devices import pick_device
from facenoise.errors import require
from facenoise.noise.audit_estimate import AuditEstimate, estimate_for_audit
from facenoise.noise.search import Searcher, local_searcher
from facenoise.noise.views import centred_view, unit_view
from facenoise.progress import log

_TWO_OR_MORE = 1.5  # For a soft count of images.
_DEFAULT_TYPICAL_SCORE = 0.9  # If no image is clean. It is high, so that only very close copies are reported.


@dataclass(frozen=True)
class Audit:
    """What an audit found. Arrays have a row for each of N images, or for each of c identities.

    `verdict`, `suggested_label`, `noise_rate` and `second_person` are derived from these.

    Attributes:
        classes: (c,) the distinct labels.
        same_as: (c,) the position in `classes` of the same person's main name, or −1.
        duplicate_of: (N,) the first image of which this is a near-copy, or −1.
        probabilities: (N, 3) clean, closed-set and open-set.
        reliable: False if the embedder is too weak for its verdicts to be believed.
        given: (N,) each image's label, as a position in `classes`.
        nearest_other: (N,) the nearest other person's position in `classes`.
        own_scores: (N,) the cosine to the rest of the given person's images.
        checked: (c,) False if the identity has too few images to check.
        stranger_images: (c,) the most of the identity's open-set images that are one person. It is a soft count.
    """

    classes: np.ndarray
    same_as: np.ndarray
    duplicate_of: np.ndarray
    probabilities: np.ndarray
    reliable: bool
    given: np.ndarray
    nearest_other: np.ndarray
    own_scores: np.ndarray
    checked: np.ndarray
    stranger_images: np.ndarray

    @cached_property
    def noise_types(self) -> np.ndarray:
        """(N,) each image's likeliest noise type: `CLEAN`, `CLOSED` or `OPEN`."""
        return self.probabilities.argmax(1).astype(np.uint8)

    @property
    def verdict(self) -> np.ndarray:
        """(N,) "clean", "closed" (another listed person) or "open" (nobody listed)."""
        return np.array(NOISE_TYPES, TEXT)[self.noise_types]

    @property
    def suggested_label(self) -> np.ndarray:
        """(N,) the likely label where the verdict is "closed", and the given one elsewhere."""
        return self.classes[np.where(self.noise_types == CLOSED, self.nearest_other, self.given)]

    @cached_property
    def counts(self) -> np.ndarray:
        """(c, 3) each identity's images by verdict."""
        types = len(NOISE_TYPES)
        return np.bincount(types * self.given + self.noise_types, minlength=types * len(self.classes)).reshape(
            -1, types
        )

    @cached_property
    def noise_rate(self) -> np.ndarray:
        """(c,) the share of each identity's images that are not clean; NaN if it has too few to check."""
        wrong = self.counts[:, CLOSED] + self.counts[:, OPEN]
        return np.where(self.checked, wrong / self.counts.sum(1).clip(min=1), np.nan)

    @cached_property
    def second_person(self) -> np.ndarray:
        """(c,) whether two or more of the identity's wrong images show one other person, listed or not."""
        classes = len(self.classes)
        is_closed = self.noise_types == CLOSED
        flips, repeats = np.unique(self.given[is_closed] * classes + self.nearest_other[is_closed], return_counts=True)
        has_listed_person = np.isin(np.arange(classes), flips[repeats > 1] // classes)
        has_stranger = np.minimum(self.stranger_images, self.counts[:, OPEN]) > _TWO_OR_MORE
        return self.checked & (has_listed_person | has_stranger)

    def summary(self) -> dict[str, Any]:
        """The counts and rates of the whole set, as audit.json has them."""
        images = len(self.given)
        totals = self.counts.sum(0).tolist()
        return {
            "images": images,
            "classes": len(self.classes),
            **dict(zip(NOISE_TYPES, totals, strict=True)),
            **noise_rates(totals[CLOSED] / images, totals[OPEN] / images),
            "with_second_person": int(self.second_person.sum()),
            "same_as_another": int((self.same_as >= 0).sum()),
            "too_few_to_judge": int((~self.checked).sum()),
            "duplicates": int((self.duplicate_of >= 0).sum()),
            "reliable": self.reliable,
        }


def audit_embeddings(embeddings: Any, labels: Any) -> Audit:
    """Finds the wrong labels in a set, from the embeddings of its images. It writes no file.

    Args:
        embeddings: (N, d) numbers, of any length and type. A memory map is read a part at a time. A row of zeros
            marks an unreadable image.
        labels: (N,) each image's identity, as numbers or text.

    Returns:
        For each image: `verdict` ("clean", "closed" or "open"), `suggested_label`, `probabilities` of the three
        verdicts, and `duplicate_of`. For each identity in `classes`: `noise_rate`, `second_person` and `same_as`.

    Raises:
        UserError: If the shapes do not match, an embedding is not finite, or fewer than 2 identities have a readable
            image.
    """
    embeddings = np.asarray(embeddings)
    labels = np.asarray(labels)
    require(
        embeddings.ndim == 2 and labels.shape == embeddings.shape[:1] and embeddings.dtype.kind in "fi",
        f"An audit takes (N, d) numbers and (N,) labels, not {embeddings.shape} and {labels.shape}.",
    )
    classes, given = distinct(labels)
    return audit_labels(embeddings, given, classes, local_searcher(pick_device()))


def audit_labels(embeddings: np.ndarray, given: np.ndarray, classes: np.ndarray, searcher: Searcher) -> Audit:
    """As `audit_embeddings`, where the (N,) labels `given` are positions in `classes`, and `searcher` searches."""
    require(len(classes) >= 2, "An audit needs images of at least 2 identities.")
    labels = torch.from_numpy(given.astype(np.int64))
    centred = centred_view(embeddings)
    estimate = estimate_for_audit(unit_view(embeddings), centred, labels, len(classes), searcher)

    log.info("Looking for near-duplicates.")
    duplicate_of = find_duplicates(centred, estimate.nearest_classes, _typical_score(estimate))

    is_second_name = estimate.main_class != torch.arange(len(classes))
    checked_images = labels[estimate.checked].bincount(minlength=len(classes))
    return Audit(
        classes=classes,
        same_as=estimate.main_class.where(is_second_name, -1).numpy(),
        duplicate_of=duplicate_of.numpy(),
        probabilities=estimate.probabilities.numpy(),
        reliable=estimate.reliable,
        given=labels.numpy(),
        nearest_other=estimate.nearest_other.numpy(),
        own_scores=estimate.own_scores.numpy(),
        checked=checked_images.numpy() > 0,
        stranger_images=estimate.stranger_images.numpy(),
    )


def _typical_score(estimate: AuditEstimate) -> float:
    """The median cosine of a clean image to the rest of its person's."""
    is_clean = estimate.checked & (estimate.probabilities[:, CLEAN] > 0.5)
    return float(estimate.own_scores[is_clean].median().nan_to_num(_DEFAULT_TYPICAL_SCORE))
