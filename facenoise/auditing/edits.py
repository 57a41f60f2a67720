"""Reads an audit back, after a person has edited it and a spreadsheet has saved it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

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
from facenoise.data.noise_types import CLOSED, NOISE_TYPES, OPEN
from facenoise.errors import require
from facenoise.files import read_json

_VERDICTS = {f"{name}{end}": kind for kind, name in enumerate(NOISE_TYPES) for end in ("", "-set", " set")} | {
    "drop": OPEN
}
_ANSWERS = TRUTHS | {"": False, "0": False, "n": False, "1": True, "y": True, "x": True, "drop": True}
_SHEET_ROWS = 1_048_576


@dataclass(frozen=True)
class Edits:
    classes: np.ndarray  # The data's, then any that the user added.
    kinds: np.ndarray  # (N,)
    labels: np.ndarray  # (N,) whose each image is, or −1 for nobody's
    person: np.ndarray  # (c,) the class that each is merged into, or itself
    dropped: np.ndarray  # (c,) bool


class _Names:
    """Finds a class by what a spreadsheet makes of its name: 007 becomes 7, and true becomes TRUE."""

    def __init__(self, classes: Iterable[str]) -> None:
        self.classes: list[str] = []
        self._exact: dict[str, int] = {}
        self._loose: dict[int | str, list[int]] = {}
        for name in classes:
            self.add(name)

    def add(self, name: str) -> int:
        self._exact[printable(name)] = position = len(self.classes)
        self._loose.setdefault(self._key(printable(name)), []).append(position)
        self.classes.append(name)
        return position

    @staticmethod
    def _key(name: str) -> int | str:
        return folded(name) if (number := whole_number(name.strip())) is None else number

    def matches(self, cell: str) -> list[int]:
        exact = self._exact.get(from_cell(cell), self._exact.get(cell))
        return self._loose.get(self._key(from_cell(cell)), []) if exact is None else [exact]

    def find(self, cell: str, path: Path, line: int) -> int:
        found = self.matches(cell)
        if len(found) == 1:
            return found[0]
        problem = f"could be {' or '.join(self.classes[i] for i in found[:3])}" if found else "is no identity"
        cure = f"A new identity needs a row in {IDENTITIES}. If a spreadsheet changed the name, import it as text"
        raise line_error(path, line, f"'{cell}' {problem}. {cure}")


def read_edits(folder: Path, data: Dataset) -> Edits:
    for name in (STAMP, SAMPLES, IDENTITIES):
        require((folder / name).is_file(), f"{folder} has no {name}. Give a folder that `facenoise audit` wrote.")
    stamp = read_json(folder / STAMP)
    require(
        stamp.get("fingerprint") == data.fingerprint(),
        f"{folder} is an audit of other data ({stamp.get('images')} images of {stamp.get('classes')} classes; this "
        f"has {len(data)} of {len(data.classes)}, and another fingerprint). Audit this data first.",
    )
    names = _Names(data.classes)
    person, dropped = _identities(folder / IDENTITIES, names)
    kinds, labels = _samples(folder / SAMPLES, data, names)
    return Edits(np.array(names.classes, TEXT), kinds, labels, person, dropped)


def read_duplicates(folder: Path, data: Dataset) -> np.ndarray:
    """(N,) the original of each copy, or −1. A user deletes the rows that are no copies."""
    original, path = np.full(len(data), -1), folder / DUPLICATES
    for line, cells in read_columns(path, "id", "original_id"):
        copy, source = (_id(cell, len(data), path, line) for cell in cells)
        original[copy] = source
    return original


def _identities(path: Path, names: _Names) -> tuple[np.ndarray, np.ndarray]:
    known, rows = len(names.classes), {}
    for line, (name, same_as, drop) in read_columns(path, "label", "same_as", "drop"):
        label = names.find(name, path, line) if names.matches(name) or not name else names.add(from_cell(name))
        if label in rows:
            raise line_error(path, line, f"'{name}' has a row already. If a spreadsheet changed it, import it as text")
        if drop.strip().lower() not in _ANSWERS:
            raise line_error(path, line, f"drop is yes or no, not '{drop}'")
        rows[label] = line, same_as, _ANSWERS[drop.strip().lower()]
    _require_all(
        path, np.isin(np.arange(known), list(rows)), iter(name for i, name in enumerate(names.classes) if i not in rows)
    )
    person, dropped = np.arange(len(names.classes)), np.zeros(len(names.classes), bool)

    def root(label: int) -> int:
        while person[label] != label:
            label = person[label]
        return label

    for label, (line, same_as, is_dropped) in rows.items():
        dropped[label] = is_dropped
        if same_as.strip():  # By roots, so that "A is B" with "B is A" makes no loop.
            person[root(label)] = root(names.find(same_as, path, line))
    return np.array([root(label) for label in range(len(person))]), dropped


def _samples(path: Path, data: Dataset, names: _Names) -> tuple[np.ndarray, np.ndarray]:
    kinds, labels, seen = np.zeros(len(data), np.uint8), np.full(len(data), -1), np.zeros(len(data), bool)
    for line, (id_, image, label, verdict, suggested) in read_columns(
        path, "id", "path", "label", "verdict", "suggested_label"
    ):
        i, kind = _id(id_, len(data), path, line), _VERDICTS.get(verdict.strip().lower())
        ours, theirs = printable(data.images.name(i)), as_path(from_cell(image))
        if seen[i]:
            raise line_error(path, line, f"the id {i} has a row already")
        if not f"/{folded(theirs)}".endswith(f"/{folded(ours)}"):
            raise line_error(path, line, f"image {i} is {ours}, not {theirs}. Was one column sorted alone")
        if kind is None:
            raise line_error(path, line, f"the verdict is clean, closed or open, not '{verdict}'")
        seen[i], kinds[i] = True, kind
        if kind == CLOSED and suggested.strip():
            labels[i] = names.find(suggested, path, line)
        elif kind not in (CLOSED, OPEN):
            labels[i] = data.labels[i] if data.labels[i] in names.matches(label) else names.find(label, path, line)
    _require_all(path, seen, (data.images.name(int(i)) for i in np.flatnonzero(~seen)))
    return kinds, labels


def _id(cell: str, count: int, path: Path, line: int) -> int:
    number = int(cell) if cell.isascii() and cell.isdigit() and len(cell) < 19 else whole_number(cell.strip())
    if number is None or number >= count:
        raise line_error(path, line, f"an id is a whole number under {count}, not '{cell}'")
    return number


def _require_all(path: Path, seen: np.ndarray, missing: Iterator[str]) -> None:
    """A missing row could mean "drop it", "leave it", or that the file was cut short."""
    cut = f" A spreadsheet keeps only {_SHEET_ROWS:,} rows." * (len(seen) >= _SHEET_ROWS)
    require(
        seen.all(),
        f"{path} lacks {(~seen).sum():,} of its {len(seen):,} rows, such as that of {next(missing, '')}.{cut} "
        "Keep every row, and edit its cells.",
    )
