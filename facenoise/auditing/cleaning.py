"""Applies an audit to its data: drop, relabel, merge."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.auditing.edits import NOBODY, Edits, read_duplicates, read_edits
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_line
from facenoise.data.noise_types import OPEN
from facenoise.errors import require

CHANGES = "changes.csv"
_UNCHANGED = -1


class _Change(NamedTuple):
    action: str
    reason: str


class Cleaning:
    """What an audit's tables, as a user has left them, do to each image.

    Args:
        data: The audited data set, of N images.
        audit: The folder that `facenoise audit` wrote.
        drop_duplicates: Also drop a near-duplicate, if its original stays under the same label.

    Attributes:
        classes: The data's, then any that the user added.
        labels: (N,) each image's new position in `classes`, or `NOBODY` if it is dropped.

    Raises:
        UserError: If the audit is of other data, has a bad edit, or drops every image.
    """

    def __init__(self, data: Dataset, audit: Path, *, drop_duplicates: bool = False) -> None:
        edits = read_edits(audit, data)
        labels = _merged_labels(edits)
        is_copy = _is_copy(read_duplicates(audit, data), labels) if drop_duplicates else np.zeros(len(data), bool)
        self.source = data
        self.classes = edits.classes
        self.labels = np.where(is_copy, NOBODY, labels)
        require((self.labels != NOBODY).any(), f"The audit in {audit} drops every image. Check its verdicts.")

        # An image is listed under the first of these that applies to it.
        applies = {
            _Change("drop", "open-set"): edits.noise_types == OPEN,
            _Change("drop", "closed-set, with no suggested label"): edits.labels == NOBODY,
            _Change("drop", "its identity is dropped"): labels == NOBODY,
            _Change("drop", "near-duplicate"): is_copy,
            _Change("relabel", "it shows another identity"): edits.labels != data.labels,
            _Change("merge", "two names of one person"): labels != data.labels,
        }
        self._changes = list(applies)
        self._change_of = np.select(list(applies.values()), range(len(applies)), default=_UNCHANGED)

    def cleaned(self) -> Dataset:
        """The images that stay, under their new labels. Some classes may be left empty."""
        relabelled = replace(self.source, labels=self.labels.astype(np.int32), classes=self.classes)
        return relabelled.select(np.flatnonzero(self.labels != NOBODY))

    def counts(self) -> dict[str, int]:
        """The numbers of images `dropped`, `relabelled` and `merged`."""

        def count(action: str) -> int:
            numbers = [number for number, change in enumerate(self._changes) if change.action == action]
            return int(np.isin(self._change_of, numbers).sum())

        return {"dropped": count("drop"), "relabelled": count("relabel"), "merged": count("merge")}

    def lines(self) -> Iterator[str]:
        """The lines of changes.csv: a header, and one for each image that changes."""
        yield "id,path,label,action,new_label,reason\n"
        for i in map(int, np.flatnonzero(self._change_of != _UNCHANGED)):
            change = self._changes[self._change_of[i]]
            old_label = self.classes[self.source.labels[i]]
            new_label = None if self.labels[i] == NOBODY else self.classes[self.labels[i]]
            yield csv_line([i, self.source.images.name(i), old_label, change.action, new_label, change.reason])


def _merged_labels(edits: Edits) -> np.ndarray:
    """(N,) each image's label once identities are merged, or `NOBODY` if it or its identity is dropped."""
    person = edits.person[edits.labels]
    dropped = (edits.labels == NOBODY) | edits.dropped[edits.labels] | edits.dropped[person]
    return np.where(dropped, NOBODY, person)


def _is_copy(originals: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N,) whether the image copies an earlier one that has the same label."""
    has_earlier_original = (originals >= 0) & (originals < np.arange(len(labels)))
    return has_earlier_original & (labels[originals] == labels)
