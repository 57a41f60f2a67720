"""Applies an audit to its data: drop, relabel, merge."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from facenoise.auditing.edits import read_duplicates, read_edits
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_line
from facenoise.data.noise_types import OPEN
from facenoise.errors import require

CHANGES = "changes.csv"
_REASONS = (
    ("drop", "open-set"),
    ("drop", "closed-set, with no suggested label"),
    ("drop", "its identity is dropped"),
    ("drop", "near-duplicate"),
    ("relabel", "it shows another identity"),
    ("merge", "two names of one person"),
)


class Cleaning:
    def __init__(self, data: Dataset, audit: Path, *, drop_duplicates: bool = False) -> None:
        edits = read_edits(audit, data)
        self.source, self.classes = data, edits.classes
        nobody, person = edits.labels < 0, edits.person[edits.labels]
        labels = np.where(nobody | edits.dropped[edits.labels] | edits.dropped[person], -1, person)
        copies = np.zeros(len(data), bool)
        if drop_duplicates:  # Only where the original stays, under the same label.
            original = read_duplicates(audit, data)
            copies = (original >= 0) & (original < np.arange(len(data))) & (labels[original] == labels)
        causes = [edits.kinds == OPEN, nobody, labels < 0, copies, edits.labels != data.labels, labels != data.labels]
        self.reasons, self.labels = np.select(causes, range(len(causes)), -1), np.where(copies, -1, labels)
        require((self.labels >= 0).any(), f"The audit in {audit} drops every image. Check its verdicts.")

    def cleaned(self) -> Dataset:
        relabelled = replace(self.source, labels=self.labels.astype(np.int32), classes=self.classes)
        return relabelled.select(np.flatnonzero(self.labels >= 0))

    def counts(self) -> dict[str, int]:
        actions = np.bincount(self.reasons[self.reasons >= 0], minlength=len(_REASONS)).tolist()
        return {"dropped": sum(actions[:-2]), "relabelled": actions[-2], "merged": actions[-1]}

    def lines(self) -> Iterator[str]:
        yield "id,path,label,action,new_label,reason\n"
        for i in map(int, np.flatnonzero(self.reasons >= 0)):
            (action, reason), new = _REASONS[self.reasons[i]], self.labels[i]
            old = (i, self.source.images.name(i), self.classes[self.source.labels[i]])
            yield csv_line([*old, action, self.classes[new] if new >= 0 else None, reason])
