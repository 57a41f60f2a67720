"""The result of an audit, for each image and each identity."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from facenoise.auditing.reasons import JUNK, Reason
from facenoise.data.images import TEXT
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES, OPEN, noise_rates

_TWO_OR_MORE = 1.5  # The threshold on a soft count of images.
_SURE = 0.9  # A verdict with less than this probability is borderline.


@dataclass(frozen=True)
class Audit:
    """What an audit found. Arrays have a row for each of N images, or for each of c identities.

    `verdict`, `suggested_label`, `noise_rate` and `second_person` are derived from these.

    Attributes:
        classes: (c,) the distinct given labels, followed by those of the m new identities.
        found_in: (m,) the contested identity in which each new identity was found.
        same_as: (c,) the position in `classes` of the same person's main name, or −1.
        near_miss: (c,) for an identity with no `same_as`, one that is unusually like it, or −1.
        similarity: (c,) to that `same_as` or `near_miss`: near 1 for one person, and near 0 for two.
        checked: (c,) False if the identity has too few images to check.
        stranger_images: (c,) the most of the identity's open-set pictures that are one person. It is a soft count.
        given: (N,) each image's label, as a position in `classes`.
        noise_types: (N,) the verdicts: `CLEAN`, `CLOSED` or `OPEN`.
        reasons: (N,) a `Reason` for each.
        probabilities: (N, 3) clean, closed-set and open-set. A closed-set face that cannot be placed for sure gets
            the verdict "open", so that it is dropped and not moved.
        own_scores: (N,) the cosine to the rest of the given person's images.
        nearest_other: (N,) the nearest other person's position in `classes`.
        other_scores: (N,) the cosine to that person's images.
        shows_stranger: (N,) whether it is open-set, and of that one person.
        duplicate_of: (N,) the first image of which this is a near-copy, or −1.
        overlap: The share of right labels that score like wrong ones.
        unreliable_because: Why the verdicts should not be acted on, and the cure; or None.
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

    @property
    def reliable(self) -> bool:
        """Whether the verdicts can be acted on."""
        return self.unreliable_because is None

    @property
    def listed(self) -> int:
        """The number of identities that the data itself has. The new identities are numbered from here."""
        return len(self.classes) - len(self.found_in)

    @cached_property
    def contested(self) -> np.ndarray:
        """(c,) whether the identity holds a second unlisted person who might own its name, and was kept apart."""
        has_new_person = self.given[self.reasons == Reason.SECOND_PERSON]
        return np.bincount(has_new_person, minlength=len(self.classes)) > 0

    @cached_property
    def borderline(self) -> np.ndarray:
        """(N,) whether a person should look: it is unsure whether the label is right, or the image could be moved."""
        p_clean = self.probabilities[:, CLEAN]
        p_verdict = np.where(self.noise_types == CLEAN, p_clean, 1 - p_clean)
        return (p_verdict < _SURE) | (self.reasons == Reason.PERHAPS_OTHER)

    @property
    def verdict(self) -> np.ndarray:
        """(N,) "clean", "closed" (another identity in `classes`) or "open" (nobody listed)."""
        return np.array(NOISE_TYPES, TEXT)[self.noise_types]

    @property
    def suggested_label(self) -> np.ndarray:
        """(N,) the likely label where the verdict is "closed", and the given one elsewhere."""
        return self.classes[np.where(self.noise_types == CLOSED, self.nearest_other, self.given)]

    @property
    def person(self) -> np.ndarray:
        """(c,) the position in `classes` of each identity's main name, which is mostly its own."""
        return np.where(self.same_as >= 0, self.same_as, np.arange(len(self.classes)))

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
        """(c,) whether two or more different pictures in the identity show one other person, listed or not."""
        classes = len(self.classes)
        is_closed = self.noise_types == CLOSED
        pictures = np.where(self.duplicate_of < 0, np.arange(len(self.given)), self.duplicate_of)[is_closed]
        flips = self.given[is_closed] * classes + self.nearest_other[is_closed]
        flips, repeats = np.unique(np.unique(np.stack([flips, pictures]), axis=1)[0], return_counts=True)
        has_listed_person = np.isin(np.arange(classes), flips[repeats > 1] // classes)
        has_stranger = np.minimum(self.stranger_images, self.counts[:, OPEN]) > _TWO_OR_MORE
        return self.checked & (has_listed_person | has_stranger)

    def summary(self) -> dict[str, Any]:
        """The counts and rates of the whole set, as audit.json has them."""
        images = len(self.given)
        totals = self.counts.sum(0).tolist()
        return {
            "images": images,
            "classes": self.listed,
            **dict(zip(NOISE_TYPES, totals, strict=True)),
            **noise_rates(totals[CLOSED] / images, totals[OPEN] / images),
            "with_second_person": int(self.second_person.sum()),
            "contested": int(self.contested.sum()),
            "new_identities": len(self.found_in),
            "same_as_another": int((self.same_as >= 0).sum()),
            "too_few_to_judge": int((~self.checked).sum()),
            "duplicates": int((self.duplicate_of >= 0).sum()),
            "near_misses": int((self.near_miss >= 0).sum()),
            "borderline": int(self.borderline.sum()),
            "junk": {reason.text: count for reason in JUNK if (count := int((self.reasons == reason).sum()))},
            "overlap": self.overlap,
            "reliable": self.reliable,
            "unreliable_because": self.unreliable_because,
        }
