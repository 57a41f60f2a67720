"""The record of what `pack` does to each image of a data set, and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from facenoise.alignment.photo_faces import PhotoFaces
from facenoise.auditing.verdicts import NOBODY
from facenoise.data.dataset import Dataset, unlabelled_class
from facenoise.data.formats.text import csv_line
from facenoise.progress import log

CHANGES = "changes.csv"
_UNCHANGED = -1
_NAMED_IDENTITIES = 5  # A warning names at most this many identities.
_COUNTED_AS = {"drop": "dropped", "relabel": "relabelled", "merge": "merged"}


class Change(NamedTuple):
    action: str  # "drop", "relabel" or "merge"
    reason: str


class Changes:
    """The changes to the N images of `data`. It starts empty. An audit, and then an overlap, `record` their changes.

    Attributes:
        classes: (c,) the data's identities, followed by any that were added.
        labels: (N,) each image's new position in `classes`, or `NOBODY` if the image is dropped.
        person: (c,) the identity that each identity has been merged into, or the identity itself.
        faces: The face that stands for each photo, if an audit or an overlap has chosen them.
    """

    def __init__(self, data: Dataset) -> None:
        self.source = data
        self.classes = data.classes
        self.labels = data.labels.astype(np.int64)
        self.person = np.arange(len(data.classes))
        self.faces: PhotoFaces | None = None
        self._changes: list[Change] = []
        self._change_of = np.full(len(data), _UNCHANGED, np.int8)

    def record(self, labels: np.ndarray, applies: dict[Change, np.ndarray]) -> None:
        """Set the new (N,) `labels`. Each image is listed under the first change in `applies` that covers it."""
        self.labels = labels
        for change, mask in reversed(applies.items()):
            self._change_of[mask] = len(self._changes)
            self._changes.append(change)

    def drop(self, mask: np.ndarray, reason: str) -> None:
        """Drop the images in the (N,) `mask`. An image that was dropped earlier keeps its earlier reason."""
        self.record(np.where(mask, NOBODY, self.labels), {Change("drop", reason): mask & (self.labels != NOBODY)})

    def applied_to(self, data: Dataset) -> Dataset:
        """Return the images that stay, under their new labels. `data` is the source or its crops."""
        relabelled = replace(data, labels=self.labels.astype(np.int32), classes=self.classes)
        return relabelled.select(np.flatnonzero(self.labels != NOBODY))

    def counts(self) -> dict[str, int]:
        """Return the numbers of images that are `dropped`, `relabelled` and `merged`."""
        counts = dict.fromkeys(_COUNTED_AS.values(), 0)
        for change, count in self._tally().items():
            counts[_COUNTED_AS[change.action]] += count
        return counts

    def lines(self) -> Iterator[str]:
        """Yield the lines of changes.csv: a header, and then a line for each image that changes."""
        yield "id,path,label,action,new_label,reason\n"
        for i in map(int, np.flatnonzero(self._change_of != _UNCHANGED)):
            action, reason = self._changes[self._change_of[i]]
            old_label = self.source.classes[self.source.labels[i]]
            new_label = None if self.labels[i] == NOBODY else self.classes[self.labels[i]]
            yield csv_line([i, self.source.images.source_name(i), old_label, action, new_label, reason])

    def announce(self, cause: str) -> None:
        """Log how many images `cause` changes for each reason, and warn if that is most of the set."""
        images = len(self.source)
        tally = self._tally()
        log.info("%s changes %s of %s images.", cause, f"{tally.total():,}", f"{images:,}")
        for (action, reason), count in sorted(tally.items()):
            log.info("  %s %s: %s", action, f"{count:,}", reason)
        has_label = self.source.labels != unlabelled_class(self.source.classes)  # The other images always change.
        changed = np.sum(has_label & (self._change_of != _UNCHANGED))
        if changed > has_label.sum() / 2:
            share = f"{changed / has_label.sum():.0%}"
            log.warning("%s changes %s of the set. Look at its report before you train on the result.", cause, share)

    def warn_of_emptied(self, dropped: np.ndarray) -> None:
        """Warn of identities that are (c,) `dropped`, or that have no image left even after the merges."""
        sizes = np.bincount(self.labels[self.labels != NOBODY], minlength=len(self.classes))
        had_images = np.bincount(self.source.labels, minlength=len(self.classes)) > 0
        had_images &= np.arange(len(self.classes)) != unlabelled_class(self.source.classes)
        emptied = np.flatnonzero(had_images & (dropped | (sizes[self.person] == 0)))
        if len(emptied):
            share = f"{len(emptied):,} of {len(self.source.classes):,}"
            examples = ", ".join(self.classes[emptied[:_NAMED_IDENTITIES]])
            log.warning("Identities left with no image: %s, such as %s.", share, examples)

    def _tally(self) -> Counter[Change]:
        tally: Counter[Change] = Counter()
        for number, change in enumerate(self._changes):
            tally[change] += int(np.count_nonzero(self._change_of == number))
        return +tally
