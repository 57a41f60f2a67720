"""Chooses what the audit's pages show, and in which order. The report stores a part of it, and the review serves all.

A *suspect* is an image whose verdict is not clean, and the other images are *accepted*. audit.js reads what is made
here.
"""

from functools import cached_property
from typing import Any

import numpy as np

from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES

ACCEPTED_SHOWN = 6  # The number of an identity's accepted faces that are shown beside its suspects.
SUSPECTS_SHOWN = 48  # The number of an identity's suspects that a list shows. The identity's own view has the rest.
_CARD_FIELDS = ("id", "path", "label", "verdict", "reason", "pClean", "own", "nearest", "other", "stranger")


class AuditViews:
    """Provides lists of an audit's images, as ids. `data` is the audited set, as crops."""

    def __init__(self, audit: Audit, data: Dataset) -> None:
        self.audit = audit
        self.data = data
        # An image of a new identity is listed twice: as a suspect in its folder, and as accepted in the new identity.
        moved = np.flatnonzero(audit.reasons == Reason.SECOND_PERSON)
        new_labels = audit.nearest_other[moved]
        self._by_class = np.concatenate(
            [
                np.lexsort((-audit.own_scores, audit.noise_types != CLEAN, audit.given)),
                moved[np.lexsort((-audit.other_scores[moved], new_labels))],
            ]
        )
        self.counts = audit.counts.copy()
        self.counts[:, CLEAN] += np.bincount(new_labels, minlength=len(audit.classes))
        self._starts = np.concatenate([[0], self.counts.sum(1).cumsum()])

    @cached_property
    def worst_first(self) -> np.ndarray:
        """Return the labels that have images: contested ones first, then by noise rate and number of suspects."""
        audit = self.audit
        wrong = audit.counts[:, 1:].sum(1)
        nothing_to_say = ~audit.checked & (wrong == 0)  # These identities come last.
        # `lexsort` sorts by its last key first.
        keys = (audit.same_as < 0, -wrong, -np.nan_to_num(audit.noise_rate), nothing_to_say, ~audit.contested)
        order = np.lexsort(keys)
        return order[self.counts.sum(1)[order] > 0]

    @cached_property
    def portraits(self) -> np.ndarray:
        """Return (c,) the most typical image of each identity."""
        return self._by_class[self._starts[:-1].clip(max=len(self._by_class) - 1)]

    def members(self, label: int) -> np.ndarray:
        """Return an identity's accepted images and then its suspects, each starting with the most typical."""
        return self._by_class[self._starts[label] : self._starts[label + 1]]

    def accepted(self, label: int, count: int = ACCEPTED_SHOWN) -> np.ndarray:
        """Return an evenly spaced selection of an identity's accepted images, starting with the most typical."""
        total = self.counts[label, CLEAN]
        shown = min(count, total)
        return self.members(label)[np.arange(shown) * total // max(shown, 1)]

    def suspects(self, label: int) -> np.ndarray:
        """Return an identity's suspects, grouped by the person that they show, with the largest group first."""
        audit = self.audit
        ids = self.members(label)[self.counts[label, CLEAN] :][::-1]
        nobody_in_particular = -2 - np.arange(len(ids))
        strangers = np.where(audit.shows_stranger[ids], -1, nobody_in_particular)
        person = np.where(audit.noise_types[ids] == CLOSED, audit.nearest_other[ids], strangers)
        _, group, sizes = np.unique(person, return_inverse=True, return_counts=True)
        return ids[np.lexsort((-person, -sizes[group]))]

    @cached_property
    def borderline(self) -> np.ndarray:
        """Return the images that deserve a manual look, the most doubtful first."""
        ids = np.flatnonzero(self.audit.borderline)
        return ids[np.argsort(np.abs(self.audit.probabilities[ids, CLEAN] - 0.5), kind="stable")]

    @cached_property
    def copies(self) -> np.ndarray:
        """Return (m, 2) each near-duplicate and its original. Pairs that are under two people's names come first."""
        audit = self.audit
        ids = np.flatnonzero(audit.duplicate_of >= 0)
        pairs = np.stack([ids, audit.duplicate_of[ids]], axis=1)
        labels = audit.given[pairs]
        people = audit.person[labels]
        return pairs[np.lexsort((labels[:, 0] == labels[:, 1], people[:, 0] == people[:, 1]))]

    def cards(self, ids: np.ndarray) -> list[tuple[Any, ...]]:
        """Return the facts that a page shows about each image, in the order of `_CARD_FIELDS`."""
        audit = self.audit
        columns = (
            ids.tolist(),
            self.data.images.source_names(ids),
            audit.given[ids].tolist(),
            audit.noise_types[ids].tolist(),
            audit.reasons[ids].tolist(),
            _rounded(audit.probabilities[ids, CLEAN]),
            _rounded(audit.own_scores[ids]),
            audit.nearest_other[ids].tolist(),
            _rounded(audit.other_scores[ids]),
            audit.shows_stranger[ids].astype(int).tolist(),
        )
        return list(zip(*columns, strict=True))

    def index(self) -> dict[str, Any]:
        """Return the facts that a page needs about every identity, and the key to reading a card."""
        audit = self.audit
        return {
            "names": audit.classes.tolist(),
            "order": self.worst_first.tolist(),
            "counts": self.counts.T.tolist(),
            "portraits": self.portraits.tolist(),
            "sameAs": audit.same_as.tolist(),
            "nearMiss": audit.near_miss.tolist(),
            "similarity": _rounded(audit.similarity),
            "second": audit.second_person.astype(int).tolist(),
            "contested": audit.contested.astype(int).tolist(),
            "foundIn": [-1] * audit.listed + audit.found_in.tolist(),
            "checked": audit.checked.astype(int).tolist(),
            "cardFields": _CARD_FIELDS,
            "verdicts": NOISE_TYPES,
            "reasons": [reason.text for reason in Reason],
        }


def _rounded(values: np.ndarray) -> list[float | None]:
    """Return the values for JSON, which has no NaN. An audit from the first release has NaN for its scores."""
    rounded = values.astype(float).round(2).astype(object)
    rounded[np.isnan(values)] = None
    return rounded.tolist()
