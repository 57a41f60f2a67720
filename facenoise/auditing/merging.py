"""Applies an overlap: leaves another set's people out of a set, or merges the two."""

import numpy as np

from facenoise.auditing.baseline import NOBODY
from facenoise.auditing.changes import Change, Changes
from facenoise.auditing.overlap_tables import OverlapFolder
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import folded
from facenoise.data.images import TEXT, Selection
from facenoise.evaluation.pair_set import linked_people
from facenoise.progress import log


def leave_out(changes: Changes, overlap: OverlapFolder, side: str) -> None:
    """Drops the people and the pictures that the other set has too. `changes` are those of the set `side`."""
    data = changes.source
    shared_people = changes.person[overlap.shared_labels(side, data)]
    changes.drop(np.isin(changes.labels, shared_people), "the person is in the other set")
    changes.drop(np.isin(np.arange(len(data)), overlap.shared_images(side, data)), "the picture is in the other set")


def merge(
    first: Changes, second: Changes, overlap: OverlapFolder, sides: tuple[str, str], *, drop_duplicates: bool
) -> None:
    """Gives two sets one list of classes, with one for each person. A shared person keeps the first set's name.

    Args:
        first: The changes so far of one set.
        second: Those of the other, which has none yet.
        overlap: Of the two.
        sides: Which of its sets they are.
        drop_duplicates: Drop the second set's copy of a picture, if the first set's stays under the same label.
    """
    offset = len(first.classes)
    in_first = first.person[overlap.shared_labels(sides[0], first.source)]
    in_second = overlap.shared_labels(sides[1], second.source) + offset
    person = _lowest_linked(in_first, in_second, offset + len(second.classes))
    first.classes = second.classes = _distinct_names(first.classes, second.classes, person)

    for changes, own_person in ((first, person[:offset]), (second, person[offset:])):
        stays = changes.labels != NOBODY
        labels = np.where(stays, own_person[changes.labels], NOBODY)
        unmerged = changes.labels + (offset if changes is second else 0)
        changes.record(labels, {Change("merge", "the person is in both sets"): stays & (labels != unmerged)})

    if drop_duplicates:
        originals = overlap.shared_images(sides[0], first.source)
        copies = overlap.shared_images(sides[1], second.source)
        copies = copies[first.labels[originals] == second.labels[copies]]
        second.drop(np.isin(np.arange(len(second.source)), copies), "near-duplicate")


def joined(first: Dataset, second: Dataset) -> Dataset:
    """The images of two sets that have the same classes, end to end."""
    images = Selection([first.images, second.images], np.arange(len(first) + len(second)))
    return Dataset(images, np.concatenate([first.labels, second.labels]), first.classes)


def _lowest_linked(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """(count,) the lowest number that each is linked to, through any chain of links from `starts` to `ends`."""
    groups = linked_people(np.stack([starts, ends], axis=1), np.ones(len(starts), bool), count)
    return np.unique(groups, return_index=True)[1][groups]


def _distinct_names(first: np.ndarray, second: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Both sets' names. If the second has one of the first's for somebody else, it gets " (2)" or the like."""
    names = [*first.tolist(), *second.tolist()]
    in_first = set(map(folded, first))
    taken = set(map(folded, names))
    renamed = []
    for label in range(len(first), len(names)):
        if person[label] != label or folded(names[label]) not in in_first:
            continue
        copy = 2
        while folded(f"{names[label]} ({copy})") in taken:
            copy += 1
        names[label] = f"{names[label]} ({copy})"
        taken.add(folded(names[label]))
        renamed.append(names[label])
    if renamed:
        log.warning(
            "Names that both sets have, for people who were not matched: %s. The second set's are now such as '%s'.",
            f"{len(renamed):,}",
            renamed[0],
        )
    return np.array(names, TEXT)
