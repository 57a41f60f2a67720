"""The result of an audit, for each image and for each identity."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from facenoise.alignment.photo_faces import PhotoFaces
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.data.dataset import unlabelled_class
from facenoise.data.images import TEXT
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES, OPEN, noise_rates

NOBODY = -1  # This stands for a label or an image's id where there is none.
_TWO_OR_MORE = 1.5  # The threshold on a soft count of images.
_SURE = 0.9  # A verdict with less than this probability is borderline.


@dataclass(frozen=True)
class Audit:
    """The findings of an audit. Each array has a row for each of N images, or for each of c identities.

    The properties, such as `verdict` and `suggested_label`, are derived from these attributes.

    Attributes:
        classes: (c,) the distinct given labels, followed by the labels of the m new identities.
        found_in: (m,) the listed class that holds the most photos of each new identity.
        same_as: (c,) the position in `classes` of the identity that each identity is merged into, or −1.
        near_miss: (c,) for an identity that is not merged, another identity that is unusually similar, or −1.
        similarity: (c,) the similarity to `same_as` or `near_miss`. It is near 1 for one person, and near 0 for two.
        checked: (c,) whether the identity has enough images to be checked.
        stranger_images: (c,) a soft count of the pictures of the most frequent unlisted person in the identity.
        given: (N,) each image's label, as a position in `classes`.
        noise_types: (N,) the verdicts: `CLEAN`, `CLOSED` or `OPEN`.
        reasons: (N,) the `Reason` for each verdict.
        probabilities: (N, 3) the probabilities of clean, closed-set and open-set. A closed-set image whose true class
            is uncertain gets the verdict "open", so that it is dropped instead of moved.
        own_scores: (N,) the cosine to the given person's other images.
        nearest_other: (N,) the position in `classes` of the nearest other person.
        other_scores: (N,) the cosine to that person's images.
        shows_stranger: (N,) whether the image is open-set, and shows its identity's most frequent unlisted person.
        duplicate_of: (N,) the best copy of the picture, if the image is a worse copy of it, and otherwise −1.
        overlap: The score overlap, which is the share of right labels that score like wrong ones.
        unreliable_because: Why the verdicts should not be acted on, and what to do instead. It is None if they are
            reliable.
        faces: The faces in each image, and which of them was judged. It is None if that is not known.
    """

    classes: np.ndarray
    found_in: np.ndarray
    same_as: np.ndarray
    near_miss: np.ndarray
    similarity: np.ndarray
    checked: np.ndarray
    stranger_images: np.ndarray
    given: np.ndarray
    noise_types: np.ndarray
    reasons: np.ndarray
    probabilities: np.ndarray
    own_scores: np.ndarray
    nearest_other: np.ndarray
    other_scores: np.ndarray
    shows_stranger: np.ndarray
    duplicate_of: np.ndarray
    overlap: float
    unreliable_because: str | None
    faces: PhotoFaces | None = None

    @classmethod
    def unjudged(cls, classes: np.ndarray, given: np.ndarray) -> "Audit":
        """Return an audit that accepts every label unchecked, and in which an image without a label is open-set."""
        noise_types = np.where(given == unlabelled_class(classes), OPEN, CLEAN).astype(np.uint8)
        return cls(
            classes=classes,
            found_in=np.empty(0, np.int64),
            same_as=np.full(len(classes), NOBODY),
            near_miss=np.full(len(classes), NOBODY),
            similarity=np.zeros(len(classes), np.float32),
            checked=np.zeros(len(classes), bool),
            stranger_images=np.zeros(len(classes), np.float32),
            given=given.astype(np.int64),
            noise_types=noise_types,
            reasons=np.full(len(given), Reason.TOO_FEW, np.uint8),
            probabilities=np.eye(len(NOISE_TYPES), dtype=np.float32)[noise_types],
            own_scores=np.zeros(len(given), np.float32),
            nearest_other=given.astype(np.int64),
            other_scores=np.zeros(len(given), np.float32),
            shows_stranger=np.zeros(len(given), bool),
            duplicate_of=np.full(len(given), NOBODY),
            overlap=1,
            unreliable_because=None,
        )

    @property
    def reliable(self) -> bool:
        """Return whether the verdicts can be acted on."""
        return self.unreliable_because is None

    @property
    def listed(self) -> int:
        """Return the number of identities that the data itself has. The new identities are numbered from here."""
        return len(self.classes) - len(self.found_in)

    @cached_property
    def unlabelled(self) -> int:
        """Return the position in `classes` of the class of images that have no label, or −1 if there are none."""
        return unlabelled_class(self.classes)

    @cached_property
    def origins(self) -> np.ndarray:
        """Return (m,) the `Reason` why each new identity was made."""
        origins = np.full(len(self.classes), Reason.RECURRING_STRANGER, np.uint8)
        origins[self.nearest_other[self.reasons == Reason.SECOND_PERSON]] = Reason.SECOND_PERSON
        return np.where(self.found_in == self.unlabelled, Reason.UNLABELLED_NEW, origins[self.listed :])

    @cached_property
    def contested(self) -> np.ndarray:
        """Return (c,) whether each identity held a second person who might own its name, and is now a new identity."""
        has_new_person = self.given[self.reasons == Reason.SECOND_PERSON]
        return np.bincount(has_new_person, minlength=len(self.classes)) > 0

    @cached_property
    def borderline(self) -> np.ndarray:
        """Return (N,) whether each image deserves a look: its label is in doubt, or it could perhaps be moved."""
        p_clean = self.probabilities[:, CLEAN]
        p_verdict = np.where(self.noise_types == CLEAN, p_clean, 1 - p_clean)
        return (p_verdict < _SURE) | (self.reasons == Reason.PERHAPS_OTHER)

    @property
    def verdict(self) -> np.ndarray:
        """Return (N,) "clean", "closed" (the image shows another identity in `classes`) or "open" (it shows none)."""
        return np.array(NOISE_TYPES, TEXT)[self.noise_types]

    @property
    def suggested_label(self) -> np.ndarray:
        """Return (N,) the probable true label where the verdict is "closed", and the given label elsewhere."""
        return self.classes[np.where(self.noise_types == CLOSED, self.nearest_other, self.given)]

    @cached_property
    def final_labels(self) -> np.ndarray:
        """Return (N,) each image's position in `classes` after relabelling, or `NOBODY` if the image is dropped."""
        is_moved = (self.noise_types == CLOSED) & (self.nearest_other != self.given)
        return np.select([self.noise_types == CLEAN, is_moved], [self.given, self.nearest_other], NOBODY)

    @property
    def person(self) -> np.ndarray:
        """Return (c,) the position in `classes` of the name that each identity has after the merges."""
        return np.where(self.same_as >= 0, self.same_as, np.arange(len(self.classes)))

    @cached_property
    def counts(self) -> np.ndarray:
        """Return (c, 3) the number of each identity's images that have each verdict."""
        types = len(NOISE_TYPES)
        return np.bincount(types * self.given + self.noise_types, minlength=types * len(self.classes)).reshape(
            -1, types
        )

    @cached_property
    def noise_rate(self) -> np.ndarray:
        """Return (c,) the share of each identity's images that are not clean, or NaN if it has too few to check."""
        wrong = self.counts[:, CLOSED] + self.counts[:, OPEN]
        return np.where(self.checked, wrong / self.counts.sum(1).clip(min=1), np.nan)

    @cached_property
    def second_person(self) -> np.ndarray:
        """Return (c,) whether two or more different pictures in each identity show the same other person."""
        classes = len(self.classes)
        is_closed = self.noise_types == CLOSED
        pictures = np.where(self.duplicate_of < 0, np.arange(len(self.given)), self.duplicate_of)[is_closed]
        flips = self.given[is_closed] * classes + self.nearest_other[is_closed]
        flips, repeats = np.unique(np.unique(np.stack([flips, pictures]), axis=1)[0], return_counts=True)
        has_listed_person = np.isin(np.arange(classes), flips[repeats > 1] // classes)
        shown = np.bincount(self.given[self.shows_stranger], minlength=classes)
        has_stranger = np.minimum(self.stranger_images, shown) > _TWO_OR_MORE
        return self.checked & (has_listed_person | has_stranger)

    def summary(self) -> dict[str, Any]:
        """Return the counts and rates of the whole set, as audit.json stores them.

        The counts of verdicts and the noise rates cover only the images that have a label.
        """
        images = len(self.given)
        has_name = np.arange(len(self.classes)) != self.unlabelled
        totals = self.counts[has_name].sum(0).tolist()
        labelled = max(sum(totals), 1)
        return {
            "images": images,
            "classes": int(has_name[: self.listed].sum()),
            **dict(zip(NOISE_TYPES, totals, strict=True)),
            **noise_rates(totals[CLOSED] / labelled, totals[OPEN] / labelled),
            "unlabelled": images - sum(totals),
            "unlabelled_matched": int((self.reasons == Reason.UNLABELLED_MATCH).sum()),
            "unlabelled_clustered": int((self.reasons == Reason.UNLABELLED_NEW).sum()),
            "several_faces": int((self.faces.counts > 1).sum()) if self.faces else 0,
            "with_second_person": int(self.second_person.sum()),
            "contested": int(self.contested.sum()),
            "new_identities": len(self.found_in),
            "same_as_another": int((self.same_as >= 0).sum()),
            "too_few_to_judge": int((~self.checked & has_name).sum()),
            "duplicates": int((self.duplicate_of >= 0).sum()),
            "near_misses": int((self.near_miss >= 0).sum()),
            "borderline": int(self.borderline.sum()),
            "junk": {reason.text: count for reason in JUNK if (count := int((self.reasons == reason).sum()))},
            "overlap": self.overlap,
            "reliable": self.reliable,
            "unreliable_because": self.unreliable_because,
        }
