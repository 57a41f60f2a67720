"""Applies an audit to its data: drop, relabel, merge."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.auditing.baseline import NOBODY
from facenoise.auditing.edits import Edits, read_edits
from facenoise.auditing.reasons import JUNK
from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_line
from facenoise.data.noise_types import OPEN
from facenoise.errors import UserError, require
from facenoise.progress import log

CHANGES = "changes.csv"
_UNCHANGED = -1
_JUNK_REASONS = {reason.text for reason in JUNK}
_NAMED_IDENTITIES = 5  # In a warning.


class _Change(NamedTuple):
    action: str
    reason: str
    is_verdict: bool = False  # If so, and the image is junk, the reason in its row is more exact.


class Cleaning:
    """What an audit's tables, as a user has left them, do to each image.

    Args:
        data: The audited data set, of N images.
        audit: The folder that `facenoise audit` wrote.
        drop_duplicates: Also drop a near-duplicate, if its original stays under the same label.
        force: Accept an audit that says it is unreliable.

    Attributes:
        classes: The data's, then any that the user added.
        labels: (N,) each image's new position in `classes`, or `NOBODY` if it is dropped.

    Raises:
        UserError: If the audit is unreliable or of other data, has a bad edit, or drops every image.
    """

    def __init__(self, data: Dataset, audit: Path, *, drop_duplicates: bool = False, force: bool = False) -> None:
        edits = read_edits(audit, data, drop_duplicates=drop_duplicates, force=force)
        labels = _merged_labels(edits)
        is_copy = (edits.originals != NOBODY) & (labels[edits.originals] == labels)
        _require_edits_hold(audit, data, edits, labels, is_copy)
        self.source = data
        self.classes = edits.classes
        self.labels = np.where(is_copy, NOBODY, labels)
        require((self.labels != NOBODY).any(), f"The audit in {audit} drops every image. Check its verdicts.")

        samples = edits.samples
        is_moved = samples.labels != data.labels
        is_merged = labels != data.labels
        # An image is listed under the first of these that applies to it.
        applies = {
            _Change("drop", "manual drop"): samples.by_hand & (samples.labels == NOBODY),
            _Change("drop", "open-set", is_verdict=True): (samples.noise_types == OPEN) & (samples.labels == NOBODY),
            _Change("drop", "closed-set, with no suggested label"): samples.labels == NOBODY,
            _Change("drop", "its identity is dropped"): labels == NOBODY,
            _Change("drop", "manual drop of a duplicate"): is_copy & edits.copy_by_hand,
            _Change("drop", "near-duplicate"): is_copy,
            _Change("relabel", "manual relabel"): is_moved & samples.by_hand,
            _Change("relabel", "it shows another identity"): is_moved,
            _Change("merge", "manual merge"): is_merged & edits.merged_by_hand[data.labels],
            _Change("merge", "two names of one person"): is_merged,
        }
        self._edits = edits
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
        for i, action, reason in self._changed_images():
            old_label = self.classes[self.source.labels[i]]
            new_label = None if self.labels[i] == NOBODY else self.classes[self.labels[i]]
            yield csv_line([i, self.source.images.source_name(i), old_label, action, new_label, reason])

    def announce(self) -> None:
        """Log how many images change for each reason. Warn if most of them do, or if an identity is left empty."""
        images = len(self.source)
        tally = Counter((action, reason) for _, action, reason in self._changed_images())
        log.info("The audit changes %s of %s images.", f"{tally.total():,}", f"{images:,}")
        for (action, reason), count in sorted(tally.items()):
            log.info("  %s %s: %s", action, f"{count:,}", reason)
        if overruled := self._edits.samples.by_hand.sum():
            log.info("Rows of %s that were edited by hand: %s.", SAMPLES, f"{overruled:,}")

        if tally.total() > images / 2:
            share = f"{tally.total() / images:.0%}"
            log.warning("The audit changes %s of the set. Look at its report before you train on the result.", share)
        emptied = self._emptied_identities()
        if len(emptied):
            share = f"{len(emptied):,} of {len(self.source.classes):,}"
            examples = ", ".join(self.classes[emptied[:_NAMED_IDENTITIES]])
            log.warning("Identities left with no image: %s, such as %s.", share, examples)

    def _changed_images(self) -> Iterator[tuple[int, str, str]]:
        """(id, action, reason) of each image that changes."""
        for i in map(int, np.flatnonzero(self._change_of != _UNCHANGED)):
            change = self._changes[self._change_of[i]]
            own_reason = self._edits.samples.reasons[i]
            yield i, change.action, own_reason if change.is_verdict and own_reason in _JUNK_REASONS else change.reason

    def _emptied_identities(self) -> np.ndarray:
        """The labels that had images and have none left, either under their own name or one they were merged into."""
        sizes = np.bincount(self.labels[self.labels != NOBODY], minlength=len(self.classes))
        is_empty = self._edits.dropped | (sizes[self._edits.person] == 0)
        had_images = np.bincount(self.source.labels, minlength=len(self.classes)) > 0
        return np.flatnonzero(had_images & is_empty)


def _merged_labels(edits: Edits) -> np.ndarray:
    """(N,) each image's label once identities are merged, or `NOBODY` if it or its identity is dropped."""
    labels = edits.samples.labels
    person = edits.person[labels]
    dropped = (labels == NOBODY) | edits.dropped[labels] | edits.dropped[person]
    return np.where(dropped, NOBODY, person)


def _require_edits_hold(audit: Path, data: Dataset, edits: Edits, labels: np.ndarray, is_copy: np.ndarray) -> None:
    """Refuses an edit in one table that another table would undo. `labels` is from `_merged_labels`."""
    kept_in_vain = edits.samples.by_hand & (edits.samples.labels != NOBODY) & (labels == NOBODY)
    if kept_in_vain.any():
        name = data.images.source_name(int(kept_in_vain.argmax()))
        raise UserError(
            f"{audit / SAMPLES} was edited to keep {name}, but {IDENTITIES} drops the identity that it would be in. "
            "Make its verdict drop, move it, or keep the identity."
        )
    listed_in_vain = edits.copy_by_hand & ~is_copy & (labels != NOBODY)
    if listed_in_vain.any():
        name = data.images.source_name(int(listed_in_vain.argmax()))
        raise UserError(
            f"{audit / DUPLICATES} was edited to drop {name}, but its original does not stay under the same label. "
            f"Delete that row. To drop the image all the same, make its verdict drop in {SAMPLES}."
        )
