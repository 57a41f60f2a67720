"""Names the new identities that an audit finds."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from facenoise.data.dataset import NO_LABEL
from facenoise.data.formats.text import folded
from facenoise.data.images import TEXT


def with_new_labels(classes: np.ndarray, found_in: np.ndarray) -> np.ndarray:
    """Return the (c,) `classes`, followed by a label for each new identity that was (m,) `found_in` one of them.

    If the labels are numbers, a new label is the next free number. Otherwise it comes from `numbered_names`.
    """
    if not len(found_in):
        return classes
    if classes.dtype.kind in "biuf":
        return np.concatenate([classes, int(classes.max()) + 1 + np.arange(len(found_in))])
    names = classes.astype(TEXT)
    return np.concatenate([names, np.array(numbered_names(names[found_in].tolist(), names), TEXT)])


def numbered_names(wanted: list[str], existing: np.ndarray) -> list[str]:
    """Return each `wanted` name with the first suffix " (2)", " (3)" and so on that is free, ignoring letter case.

    `NO_LABEL` becomes "person 0001", "person 0002" and so on.
    """
    taken = set(map(folded, existing))
    untried = {name: _variants(name) for name in wanted}
    names = []
    for name in wanted:
        names.append(next(variant for variant in untried[name] if folded(variant) not in taken))
        taken.add(folded(names[-1]))
    return names


def _variants(name: str) -> Iterator[str]:
    if name == NO_LABEL:
        return (f"person {number:04d}" for number in count(1))
    return (f"{name} ({number})" for number in count(2))
