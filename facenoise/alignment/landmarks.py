"""Landmark files in VGGFace2's format: a name without its suffix, then x and y of five points."""

import csv
import hashlib
import math
import re
import sqlite3
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.data.formats import text
from facenoise.errors import require

_COORDINATE_HEADINGS = [f"P{point}{axis}" for point in range(1, 6) for axis in "XY"]
_COORDINATES = len(_COORDINATE_HEADINGS)
HEADER = ["NAME_ID", *_COORDINATE_HEADINGS]

_SEPARATORS = "\t;|, "  # In the order tried. Commas and spaces come last, since names and decimals hold them too.
_TITLE_LINES = 50  # How far down the header or the first row may stand.
_LIKE_A_COORDINATE = re.compile(r"\D*[1-5]\D*|.*[XY]")  # Headings such as X1 and NOSEX.


class LandmarkTable:
    """A landmark file, indexed by name in a temporary database on disk: VGGFace2's has 3 million rows.

    Attributes:
        path: The file.
        sha256: A digest of its names and points, however they are written.

    Raises:
        UserError: If the file is missing or empty, or has a bad line.
    """

    def __init__(self, path: Path) -> None:
        require(path.is_file(), f"The landmark file {path} does not exist.")
        self.path = path
        self.database = sqlite3.connect("")
        self.database.execute("CREATE TABLE faces (name TEXT PRIMARY KEY, points BLOB) WITHOUT ROWID")
        digest = hashlib.sha256()
        for number, name, points in _read_rows(path):
            stored = np.array(points).tobytes()
            digest.update(name.encode() + stored)
            added = self.database.execute("INSERT OR IGNORE INTO faces VALUES (?, ?)", (name, stored)).rowcount
            if not added and np.any(self.find(name) != np.reshape(points, (5, 2))):
                raise text.line_error(path, number, f"{name} already has other landmarks")
        require(self.database.total_changes, f"{path} has no landmarks below its header.")
        self.sha256 = digest.hexdigest()

    def find(self, *names: str) -> np.ndarray | None:
        """The (5, 2) landmarks of the first of `names` that is listed, or None if none is."""
        for name in names:
            row = self.database.execute("SELECT points FROM faces WHERE name = ?", (name,)).fetchone()
            if row:
                return np.frombuffer(row[0]).reshape(5, 2)
        return None

    def example(self) -> str:
        """One listed name, to show in a message."""
        return self.database.execute("SELECT name FROM faces").fetchone()[0]


class _Layout(NamedTuple):
    first_row: int  # Its line number.
    separator: str
    columns: list[int] | None  # Where the name and each coordinate stand. None if just as in `HEADER`.


def _read_rows(path: Path) -> Iterator[tuple[int, str, list[float]]]:
    """(line number, name, ten coordinates) for each row."""
    layout = _find_layout(path)
    header = None
    for number, line in text.read_lines(path):
        fields = _split(line, layout.separator)
        if number < layout.first_row:
            header = fields
            continue
        if fields == header:  # Joined files repeat their header.
            continue
        name, *cells = _name_and_coordinates(fields, layout)
        points = [float(cell.replace(",", ".")) if text.is_number(cell) else math.nan for cell in cells]
        complete = len(points) == _COORDINATES and all(map(math.isfinite, points))
        if not name or not complete or (not layout.columns and _has_extra_number(fields)):
            raise text.line_error(path, number, "expected a name, then x and y of five points")
        yield number, text.as_path(text.from_cell(name)), points


def _name_and_coordinates(fields: list[str], layout: _Layout) -> list[str]:
    if layout.columns:
        return [fields[column] if column < len(fields) else "" for column in layout.columns]
    name = layout.separator.join(fields[:-_COORDINATES])  # It may hold the separator without quotes.
    return [name, *fields[-_COORDINATES:]]


def _has_extra_number(fields: list[str]) -> bool:
    """Whether a number, as of a face box, stands between the name and the last ten."""
    return len(fields) > len(HEADER) and text.is_number(fields[-_COORDINATES - 1])


def _find_layout(path: Path) -> _Layout:
    """Try each separator on each line, until one gives a header or a row."""
    expected = ",".join(HEADER)
    for number, line in islice(text.read_lines(path), _TITLE_LINES):
        for separator in _SEPARATORS:
            fields = _split(line, separator)
            headings = [re.sub(r"[\W_]", "", field).upper() for field in fields]
            if set(_COORDINATE_HEADINGS) <= set(headings):
                return _Layout(number + 1, separator, _find_columns(headings))
            if len(fields) < len(HEADER):
                continue
            mostly_numbers = sum(map(text.is_number, fields)) > _COORDINATES // 2
            if mostly_numbers:
                if _has_extra_number(fields):
                    raise text.line_error(path, number, f"too many numbers; name the columns {expected}")
                return _Layout(number, separator, None)
            if any(map(_LIKE_A_COORDINATE.fullmatch, headings)):
                # Other files list five x and then five y, so another header's order cannot be trusted.
                raise text.line_error(path, number, f"the header must name the columns {expected}")
    raise text.line_error(path, 1, f"this is no landmark file: expected the columns {expected}")


def _find_columns(headings: list[str]) -> list[int] | None:
    coordinates = [headings.index(heading) for heading in _COORDINATE_HEADINGS]
    first_other = min(set(range(len(headings) + 1)) - set(coordinates))
    name = headings.index("NAMEID") if "NAMEID" in headings else first_other
    columns = [name, *coordinates]
    return None if columns == list(range(len(headings))) else columns


def _split(line: str, separator: str) -> list[str]:
    fields = next(csv.reader([line.strip(separator)], delimiter=separator, skipinitialspace=True))
    return [field.strip() for field in fields]
