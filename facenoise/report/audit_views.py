"""Chooses what the audit's pages show, and in which order. The report stores a part of it, and the review serves all.

A *suspect* is an image whose verdict is not clean, and the other images are *accepted*. audit.js reads what is made
here.
"""

import unicodedata
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from anyascii import anyascii

from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.data.dataset import Dataset
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES
from facenoise.report.html import beside, shell_command

ACCEPTED_SHOWN = 6  # The number of an identity's accepted faces that are shown beside its suspects.
SUSPECTS_SHOWN = 48  # The number of an identity's suspects that a list shows. The identity's own view has the rest.
_CARD_FIELDS = (
    *("id", "path", "label", "verdict", "reason", "pClean", "own", "nearest", "other", "stranger", "borderline"),
    *("faces", "size", "sharpness", "score"),
)
_ACCENTED_LATIN = "".join(map(chr, range(0xC0, 0x250)))  # A search may have these letters even if no name does.


class AuditViews:
    """Provides lists of an audit's images, as ids. `data` is the audited set, as crops."""

    def __init__(self, audit: Audit, data: Dataset) -> None:
        self.audit = audit
        self.data = data
        self.faces = audit.faces  # A review replaces this when the user chooses another face.
        # An image of a new identity is listed twice: as a suspect in its folder, and as accepted in the new identity.
        moved = np.flatnonzero(audit.final_labels >= audit.listed)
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
        return order[(self.counts.sum(1)[order] > 0) & (order != audit.unlabelled)]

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
    def lists(self) -> dict[str, np.ndarray]:
        """Return the lists that mix the images of many identities, by the name of their view."""
        audit = self.audit
        borderline = np.flatnonzero(audit.borderline)
        unlabelled = np.flatnonzero(audit.given == audit.unlabelled)
        counts, sizes, sharpness, scores = self._quality
        return {
            "borderline": borderline[np.argsort(np.abs(audit.probabilities[borderline, CLEAN] - 0.5), kind="stable")],
            "unlabelled": unlabelled[np.argsort(audit.final_labels[unlabelled], kind="stable")],
            "groups": np.flatnonzero(counts > 1),
            "smallest": _lowest_first(sizes),
            "blurriest": _lowest_first(sharpness),
            "faintest": _lowest_first(scores),
        }

    @cached_property
    def contests(self) -> np.ndarray:
        """Return (m, 2) each new identity that contests a folder, and that folder."""
        audit = self.audit
        ids = np.flatnonzero(audit.reasons == Reason.SECOND_PERSON)
        return np.unique(np.stack([audit.nearest_other[ids], audit.given[ids]], axis=1), axis=0)

    @cached_property
    def contested(self) -> np.ndarray:
        """Return the labels of the contested folders, the worst first."""
        return self.worst_first[self.audit.contested[self.worst_first]]

    @cached_property
    def proposed(self) -> np.ndarray:
        """Return the labels of the new identities that contest no folder, the largest first."""
        labels = np.setdiff1d(np.arange(self.audit.listed, len(self.audit.classes)), self.contests[:, 0])
        return labels[np.argsort(-self.counts[labels, CLEAN], kind="stable")]

    @cached_property
    def pairs(self) -> np.ndarray:
        """Return (m, 2) each identity that is merged or nearly so, and the other identity. The merges come first."""
        audit = self.audit
        others = np.where(audit.same_as >= 0, audit.same_as, audit.near_miss)
        labels = np.flatnonzero(others >= 0)
        is_merged = audit.same_as[labels] >= 0
        sizes = self.counts.sum(1)
        # Two near misses may name each other. Only the smaller one's pair is kept.
        labels = labels[np.lexsort((sizes[labels], -audit.similarity[labels].round(2), ~is_merged))]
        pairs = np.stack([labels, others[labels]], axis=1)
        return pairs[np.sort(np.unique(np.sort(pairs), axis=0, return_index=True)[1])]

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
            audit.borderline[ids].astype(int).tolist(),
            *(_rounded(values[ids]) for values in self._quality),
        )
        return list(zip(*columns, strict=True))

    def page_values(self, source: Path, folder: Path, paths: Iterable[str] = ()) -> dict[str, Any]:
        """Return what audit.html.jinja needs besides the summary.

        Args:
            source: The audited data.
            folder: The audit's folder.
            paths: The paths that the page itself will search.
        """
        audit = self.audit
        names = audit.classes.tolist()
        lesser = self.pairs[:, 0]
        is_merged = (audit.same_as[lesser] >= 0).tolist()
        index = {
            "names": names,
            "order": self.worst_first.tolist(),
            "counts": self.counts.T.tolist(),
            "portraits": self.portraits.tolist(),
            "second": audit.second_person.astype(int).tolist(),
            "checked": audit.checked.astype(int).tolist(),
            "foundIn": [NOBODY] * audit.listed + audit.found_in.tolist(),
            "contested": self.contested.tolist(),
            "proposed": self.proposed.tolist(),
            "contests": self.contests.tolist(),
            "pairs": list(zip(*self.pairs.T.tolist(), is_merged, _rounded(audit.similarity[lesser]), strict=True)),
            "unlabelled": audit.unlabelled,
            "letters": transliterations([_ACCENTED_LATIN, *names, *paths]),
            "cardFields": _CARD_FIELDS,
            "verdicts": NOISE_TYPES,
            "reasons": [reason.text for reason in Reason],
        }
        queues = {"contested": self.contested, "split": self.pairs, "proposed": self.proposed, "copies": self.copies}
        return {
            "index": index,
            "sizes": {view: len(items) for view, items in (queues | self.lists).items()},
            "pack_command": shell_command("pack", source, beside(source, "cleaned"), "--audit", folder),
        }

    @property
    def _quality(self) -> tuple[np.ndarray, ...]:
        """Return (N,) the number of faces, and the chosen face's size, sharpness and score. NaN means unknown."""
        faces = self.faces
        if faces is None:
            return (np.broadcast_to(np.nan, len(self.data)),) * 4
        return faces.counts, faces.chosen_sizes, faces.chosen_sharpness, faces.chosen_scores


def searchable(text: str) -> str:
    """Return a text in ASCII and in lower case, so that "walesa" finds Wałęsa. `plain` in audit.js does the same."""
    return anyascii(text).lower()


def transliterations(texts: Iterable[str]) -> dict[str, str]:
    """Return the ASCII form of every other character in the `texts`, in both letter cases."""
    text = unicodedata.normalize("NFC", "".join(text for text in texts if not text.isascii()))
    return {
        letter: anyascii(letter) for letter in sorted({*text, *text.lower(), *text.upper()}) if not letter.isascii()
    }


def _lowest_first(values: np.ndarray) -> np.ndarray:
    """Return the positions of the (N,) `values` that are known, in rising order of value."""
    return np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]


def _rounded(values: np.ndarray) -> list[float | None]:
    """Return the values for JSON, which has no NaN. An audit from the first release has NaN for its scores."""
    rounded = values.astype(float).round(2).astype(object)
    rounded[np.isnan(values)] = None
    return rounded.tolist()
