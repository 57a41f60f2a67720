"""Reads an audit back, after a person has edited it and a spreadsheet has saved it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES, STAMP
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import (
    TRUTHS,
    as_path,
    folded,
    from_cell,
    line_error,
    printable,
    read_columns,
    whole_number,
)
from facenoise.data.images import TEXT
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES, OPEN
from facenoise.errors import UserError, require
from facenoise.files import read_json

NOBODY = -1  # The label of an image that shows none of the identities.

# What a user may type in samples.csv's `verdict`, and in identities.csv's `drop`.
_VERDICTS = {
    **{name + ending: noise_type for noise_type, name in enumerate(NOISE_TYPES) for ending in ("", "-set", " set")},
    "drop": OPEN,
}
_ANSWERS = TRUTHS | {"": False, "0": False, "n": False, "1": True, "y": True, "x": True, "drop": True}
_SHEET_ROWS = 1_048_576  # Excel and LibreOffice cut a longer file there.
_INT64_DIGITS = 18  # Any number of so many digits fits.


@dataclass(frozen=True)
class Edits:
    """What an audit's tables say about N images and c identities.

    Attributes:
        classes: (c,) the data's, then any that the user added.
        noise_types: (N,) each image's verdict: CLEAN, CLOSED or OPEN.
        labels: (N,) the class that each image shows, or `NOBODY`.
        person: (c,) the class that each is merged into, or itself.
        dropped: (c,) bool, whether the whole identity is to go.
    """

    classes: np.ndarray
    noise_types: np.ndarray
    labels: np.ndarray
    person: np.ndarray
    dropped: np.ndarray


class _IdentityRow(NamedTuple):
    line: int
    same_as: str
    dropped: bool


class _Names:
    """Finds a class by what a spreadsheet makes of its name: 007 becomes 7, and true becomes TRUE."""

    def __init__(self, classes: Iterable[str]) -> None:
        self.classes: list[str] = []
        self._exact: dict[str, int] = {}
        self._loose: dict[int | str, list[int]] = {}
        for name in classes:
            self.add(name)

    def add(self, name: str) -> int:
        """Add a class, and return its label."""
        label = len(self.classes)
        self.classes.append(name)
        written = printable(name)
        self._exact[written] = label
        self._loose.setdefault(self._loose_key(written), []).append(label)
        return label

    def matches(self, cell: str) -> list[int]:
        """The label whose name is exactly `cell`, or else all those that a spreadsheet could have made it of."""
        name = from_cell(cell)
        for spelling in (name, cell):
            if spelling in self._exact:
                return [self._exact[spelling]]
        return self._loose.get(self._loose_key(name), [])

    def find(self, cell: str, path: Path, line: int) -> int:
        """The one label that matches `cell`. Otherwise an error about that line."""
        found = self.matches(cell)
        if len(found) == 1:
            return found[0]
        problem = f"could be {' or '.join(self.classes[i] for i in found[:3])}" if found else "is no identity"
        cure = f"A new identity needs a row in {IDENTITIES}. If a spreadsheet changed the name, import it as text"
        raise line_error(path, line, f"'{cell}' {problem}. {cure}")

    @staticmethod
    def _loose_key(name: str) -> int | str:
        number = whole_number(name.strip())
        return folded(name) if number is None else number


def read_edits(folder: Path, data: Dataset) -> Edits:
    """Read samples.csv and identities.csv in the audit's `folder`.

    Raises:
        UserError: If a file is missing, the audit is not of `data`, or a row is missing or cannot be understood.
    """
    for name in (STAMP, SAMPLES, IDENTITIES):
        require((folder / name).is_file(), f"{folder} has no {name}. Give a folder that `facenoise audit` wrote.")
    stamp = read_json(folder / STAMP)
    require(
        stamp.get("fingerprint") == data.fingerprint(),
        f"{folder} is an audit of other data ({stamp.get('images')} images of {stamp.get('classes')} classes; this "
        f"has {len(data)} of {len(data.classes)}, and another fingerprint). Audit this data first.",
    )
    names = _Names(data.classes)
    rows = _read_identities(folder / IDENTITIES, names)
    person = _merge_identities(folder / IDENTITIES, rows, names)
    dropped = np.array([rows[label].dropped for label in range(len(names.classes))], bool)
    noise_types, labels = _read_samples(folder / SAMPLES, data, names)
    return Edits(np.array(names.classes, TEXT), noise_types, labels, person, dropped)


def read_duplicates(folder: Path, data: Dataset) -> np.ndarray:
    """(N,) the original of each copy in duplicates.csv, or −1. A user deletes the rows that are no copies.

    Raises:
        UserError: If a column is missing, or an id is not one of `data`'s.
    """
    path = folder / DUPLICATES
    originals = np.full(len(data), -1)
    for line, cells in read_columns(path, "id", "original_id"):
        copy, original = (_parse_id(cell, len(data), path, line) for cell in cells)
        originals[copy] = original
    return originals


def _read_identities(path: Path, names: _Names) -> dict[int, _IdentityRow]:
    """Every identity's row, by label. A row with an unknown name adds a class to `names`."""
    audited_classes = len(names.classes)
    rows = {}
    for line, (name, same_as, drop) in read_columns(path, "label", "same_as", "drop"):
        is_new = name != "" and not names.matches(name)
        label = names.add(from_cell(name)) if is_new else names.find(name, path, line)
        if label in rows:
            raise line_error(path, line, f"'{name}' has a row already. If a spreadsheet changed it, import it as text")
        dropped = _ANSWERS.get(drop.strip().lower())
        if dropped is None:
            raise line_error(path, line, f"drop is yes or no, not '{drop}'")
        rows[label] = _IdentityRow(line, same_as, dropped)
    seen = np.isin(np.arange(audited_classes), list(rows))
    _require_all_rows(path, seen, lambda label: names.classes[label])
    return rows


def _merge_identities(path: Path, rows: dict[int, _IdentityRow], names: _Names) -> np.ndarray:
    """(c,) the class that each ends up in, by union-find, so that "A is B" with "B is A" makes no loop."""
    parent = np.arange(len(names.classes))

    def root(label: int) -> int:
        while parent[label] != label:
            label = parent[label]
        return label

    for label, row in rows.items():
        if row.same_as.strip():
            other = names.find(row.same_as, path, row.line)
            parent[root(label)] = root(other)
    return np.array([root(label) for label in range(len(parent))])


def _read_samples(path: Path, data: Dataset, names: _Names) -> tuple[np.ndarray, np.ndarray]:
    """Each image's noise type, and the class that it shows or `NOBODY`."""
    noise_types = np.zeros(len(data), np.uint8)
    labels = np.full(len(data), NOBODY)
    seen = np.zeros(len(data), bool)
    rows = read_columns(path, "id", "path", "label", "verdict", "suggested_label")
    for line, (id_cell, image, label, verdict, suggested) in rows:
        i = _parse_id(id_cell, len(data), path, line)
        if seen[i]:
            raise line_error(path, line, f"the id {i} has a row already")
        seen[i] = True

        expected = printable(data.images.name(i))
        listed = as_path(from_cell(image))
        if not f"/{folded(listed)}".endswith(f"/{folded(expected)}"):
            raise line_error(path, line, f"image {i} is {expected}, not {listed}. Was one column sorted alone")

        noise_type = _VERDICTS.get(verdict.strip().lower())
        if noise_type is None:
            raise line_error(path, line, f"the verdict is clean, closed or open, not '{verdict}'")
        noise_types[i] = noise_type
        if noise_type == CLEAN:
            # A mangled name may match several classes. If the given one is among them, it was not edited.
            unedited = data.labels[i] in names.matches(label)
            labels[i] = data.labels[i] if unedited else names.find(label, path, line)
        elif noise_type == CLOSED and suggested.strip():
            labels[i] = names.find(suggested, path, line)
    _require_all_rows(path, seen, data.images.name)
    return noise_types, labels


def _parse_id(cell: str, count: int, path: Path, line: int) -> int:
    # Nearly every id is plain, and `int` is much quicker than `whole_number`.
    is_plain = cell.isascii() and cell.isdigit() and len(cell) <= _INT64_DIGITS
    number = int(cell) if is_plain else whole_number(cell.strip())
    if number is None or number >= count:
        raise line_error(path, line, f"an id is a whole number under {count}, not '{cell}'")
    return number


def _require_all_rows(path: Path, seen: np.ndarray, name_of: Callable[[int], str]) -> None:
    """A missing row could mean "drop it", "leave it", or that the file was cut short."""
    missing = np.flatnonzero(~seen)
    if not len(missing):
        return
    message = f"{path} lacks {len(missing):,} of its {len(seen):,} rows, such as that of {name_of(int(missing[0]))}."
    if len(seen) >= _SHEET_ROWS:
        message += f" A spreadsheet keeps only {_SHEET_ROWS:,} rows."
    raise UserError(f"{message} Keep every row, and edit its cells.")
