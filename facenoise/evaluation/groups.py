"""Measures the error rates of each group of people, at one threshold for all groups."""

from pathlib import Path
from typing import Any

import numpy as np

from facenoise.data.formats.text import folded, from_cell, line_error, loose_key, read_columns
from facenoise.errors import require
from facenoise.evaluation.metrics import binomial_interval
from facenoise.evaluation.pair_set import ListedImages, PairSet
from facenoise.progress import log

Groups = dict[int | str, str]  # Each person's group, by `loose_key` of their name.


def read_groups(path: Path) -> Groups:
    """Read each person's group from a table with the columns `person` and `group`.

    Raises:
        UserError: If a cell is empty, or a person is in two groups.
    """
    groups: Groups = {}
    spellings: dict[str, str] = {}
    for line, (person, group) in read_columns(path, "person", "group"):
        if not (person.strip() and group.strip()):
            raise line_error(path, line, "expected a person and a group")
        group = spellings.setdefault(folded(group), group.strip())
        if groups.setdefault(loose_key(from_cell(person)), group) != group:
            raise line_error(path, line, f"'{person}' is in another group already")
    return groups


def rates_by_group(pair_set: PairSet, cosines: np.ndarray, threshold: float, groups: Groups) -> dict[str, Any]:
    """Return each group's false reject rate and false accept rate, in percent and with confidence intervals.

    A pair of people from two groups counts for neither.

    Raises:
        UserError: If the benchmark has no paths, or no path contains a listed person's folder.
    """
    require(isinstance(pair_set.source, ListedImages), f"{pair_set.name} names no people, so it cannot have groups.")
    assert isinstance(pair_set.source, ListedImages)
    group_of_image = np.array([_group_of(path, groups) for path in pair_set.source.paths])
    is_unlisted = group_of_image == ""
    example = pair_set.source.paths[int(is_unlisted.argmax())]
    require(not is_unlisted.all(), f"No image of {pair_set.name} is in a listed person's folder. One is {example}.")
    if is_unlisted.any():
        log.warning("%s images of %s are in no group, such as %s.", f"{is_unlisted.sum():,}", pair_set.name, example)

    is_wrong = (cosines > threshold) != pair_set.same
    rates = {}
    for group in np.unique(group_of_image[~is_unlisted]).tolist():
        is_within = (group_of_image == group)[pair_set.pairs].all(1)
        rates[group] = {
            "false_reject": _rate(is_wrong[is_within & pair_set.same]),
            "false_accept": _rate(is_wrong[is_within & ~pair_set.same]),
        }
    return rates


def _group_of(path: str, groups: Groups) -> str:
    """Return the group of the innermost folder in `path` that is a listed person's, or "" if there is none."""
    folders = map(loose_key, reversed(path.split("/")[:-1]))
    return next((groups[folder] for folder in folders if folder in groups), "")


def _rate(is_wrong: np.ndarray) -> dict[str, Any]:
    if not len(is_wrong):
        return {"pairs": 0, "percent": None, "interval": None}
    interval = binomial_interval(int(is_wrong.sum()), len(is_wrong))
    return {"pairs": len(is_wrong), "percent": 100 * float(is_wrong.mean()), "interval": interval}
