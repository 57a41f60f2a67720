"""Applies an overlap, either by leaving another set's people out of a set, or by merging the two sets."""

import numpy as np

from facenoise.auditing.names import numbered_names
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.changes import Change, Changes
from facenoise.data.dataset import NO_LABEL, Dataset, unlabelled_class
from facenoise.data.formats.text import folded
from facenoise.data.images import TEXT, Selection
from facenoise.evaluation.pair_set import linked_people
from facenoise.overlaps.tables import PEOPLE, OverlapFolder
from facenoise.progress import log

_MOST_STRAY_SHARE = 0.25  # An added identity goes whole if more of its images show people of the other set.


def leave_out(changes: Changes, overlap: OverlapFolder, side: str) -> None:
    """Drop the people and the pictures that the other set has, or may have. `changes` are those of the set `side`.

    A benchmark's person who stays in a training set inflates every score, while a look-alike who is dropped costs a
    few images. So the near misses go too.
    """
    data = changes.source
    _drop_unlabelled(changes)
    shared, near_misses = (changes.person[labels] for labels in overlap.matched_labels(side, data))
    changes.drop(np.isin(changes.labels, shared), "the person is in the other set")
    changes.drop(np.isin(changes.labels, near_misses), "the person may be in the other set")
    changes.drop(np.isin(np.arange(len(data)), overlap.shared_images(side, data)), "the picture is in the other set")

    # The overlap never compared the identities that an audit added, but it did compare their images one by one.
    is_stray = np.isin(np.arange(len(data)), overlap.strays(side, data))
    is_added = changes.labels >= len(data.classes)
    is_suspect = is_stray | np.isin(changes.person[data.labels], np.union1d(shared, near_misses))
    sizes = np.bincount(changes.labels[is_added], minlength=len(changes.classes))
    suspects = np.bincount(changes.labels[is_added & is_suspect], minlength=len(changes.classes))
    is_stray |= is_added & (suspects > _MOST_STRAY_SHARE * sizes)[changes.labels]
    changes.drop(is_stray, "it shows a person of the other set under another label")

    if count := len(np.setdiff1d(near_misses, shared)):
        message = "Identities that are left out as near misses: %s. To keep one, delete its rows in %s."
        log.info(message, f"{count:,}", overlap.path / PEOPLE)


def merge(
    first: Changes, second: Changes, overlap: OverlapFolder, sides: tuple[str, str], *, drop_duplicates: bool
) -> None:
    """Give two sets one list of classes, with one class for each person. A shared person keeps the first set's name.

    Args:
        first: The changes to the first set so far.
        second: The changes to the second set. None must have been recorded yet.
        overlap: The overlap of the two sets.
        sides: Which of the overlap's sides, "a" or "b", each set is.
        drop_duplicates: Whether to drop the second set's copy of a picture that the first set keeps under the same
            label.
    """
    for changes in (first, second):
        _drop_unlabelled(changes)
    offset = len(first.classes)
    in_first = first.person[overlap.matched_labels(sides[0], first.source)[0]]
    in_second = overlap.matched_labels(sides[1], second.source)[0] + offset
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


def _drop_unlabelled(changes: Changes) -> None:
    """Drop the images that an overlap compared, but that no audit has given a label."""
    if (label := unlabelled_class(changes.classes)) >= 0:
        changes.drop(changes.labels == label, "it has no label")


def joined(first: Dataset, second: Dataset) -> Dataset:
    """Return the concatenation of two sets that have the same classes."""
    images = Selection([first.images, second.images], np.arange(len(first) + len(second)))
    return Dataset(images, np.concatenate([first.labels, second.labels]), first.classes)


def _lowest_linked(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """Return (count,) the lowest number that each number is connected to, by the links from `starts` to `ends`."""
    groups = linked_people(np.stack([starts, ends], axis=1), np.ones(len(starts), bool), count)
    return np.unique(groups, return_index=True)[1][groups]


def _distinct_names(first: np.ndarray, second: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Return the names of both sets. A name that the second set uses for somebody else gets a suffix like " (2)"."""
    names = np.concatenate([first, second]).astype(TEXT)
    in_first = set(map(folded, first)) - {NO_LABEL}
    clashing = [i for i in range(len(first), len(names)) if person[i] == i and folded(names[i]) in in_first]
    renamed = numbered_names(names[clashing].tolist(), names)
    names[clashing] = renamed
    if renamed:
        log.warning(
            "Names that the two sets use for different people: %s. The second set's were renamed, for example to '%s'.",
            f"{len(renamed):,}",
            renamed[0],
        )
    return names
