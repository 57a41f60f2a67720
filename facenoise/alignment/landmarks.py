"""Reads landmark files, such as VGGFace2's, CelebA's and RFW's. A row has a photo's name and five (x, y) points."""

import hashlib
import math
import re
import sqlite3
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.alignment.warp import misfit
from facenoise.data.formats import text
from facenoise.data.images import BadImage
from facenoise.errors import UserError, require

_COORDINATE_HEADINGS = [f"P{point}{axis}" for point in range(1, 6) for axis in "XY"]
# In CelebA's headings, "left" means the left of the image, so the points are in the same order as VGGFace2's.
_CELEBA_POINTS = ("LEFTEYE", "RIGHTEYE", "NOSE", "LEFTMOUTH", "RIGHTMOUTH")
_OTHER_HEADINGS = {
    "IMAGEID": "NAMEID",
    **{f"{name}{axis}": f"P{point}{axis}" for point, name in enumerate(_CELEBA_POINTS, 1) for axis in "XY"},
}
_COORDINATES = len(_COORDINATE_HEADINGS)
HEADER = ["NAME_ID", *_COORDINATE_HEADINGS]

# The separators are tried in this order. Commas and spaces come last, because names and decimals contain them too.
_SEPARATORS = "\t;|, "
_LIKE_A_COORDINATE = re.compile(r"\D*[1-5]\D*|.*[XY]")  # This matches headings such as X1 and NOSEX.
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_CHECKED_ROWS = 50  # This many rows are enough to tell the order of a file's coordinates.
_CLEARLY_BETTER = 1.5  # Another interpretation of a row is chosen only if it fits a face this many times better.


class LandmarkTable:
    """A landmark file, indexed by name. The index is a temporary file, because VGGFace2's has 3 million rows.

    Attributes:
        path: The file.
        sha256: A digest of the names and points, which does not depend on how the file is formatted.

    Raises:
        UserError: If the file is missing or empty, or has a bad line.
    """

    def __init__(self, path: Path) -> None:
        require(path.is_file(), f"The landmark file {path} does not exist.")
        self.path = path
        self.database = sqlite3.connect("")
        self.database.execute("CREATE TABLE faces (name TEXT PRIMARY KEY, points BLOB) WITHOUT ROWID")
        # Absolute names are also stored reversed, so that the index can find a path by its ending.
        self.database.execute("CREATE TABLE endings (backwards TEXT PRIMARY KEY, points BLOB) WITHOUT ROWID")
        _require_interleaved(path)
        digest = hashlib.sha256()
        for number, name, points in _read_rows(path):
            stored = np.array(points).tobytes()
            digest.update(name.encode() + stored)
            added = self.database.execute("INSERT OR IGNORE INTO faces VALUES (?, ?)", (name, stored)).rowcount
            if not added and np.any(self.find(name) != np.reshape(points, (5, 2))):
                raise text.line_error(path, number, f"{name} already has other landmarks")
            if added and _ABSOLUTE.match(name):
                self.database.execute("INSERT INTO endings VALUES (?, ?)", (name[::-1], stored))
        require(self.database.total_changes, f"{path} has no landmarks below its header.")
        self.sha256 = digest.hexdigest()

    def find(self, *names: str) -> np.ndarray | None:
        """Return the (5, 2) landmarks of the first of `names` that is listed, or None if none is listed.

        Some files, such as RFW's, list absolute paths on their author's machine. Such a path matches any name that it
        ends with.

        Raises:
            UserError: If several absolute paths end in the name.
        """
        for name in names:
            row = self.database.execute("SELECT points FROM faces WHERE name = ?", (name,)).fetchone()
            if row:
                return np.frombuffer(row[0]).reshape(5, 2)
        for name in names:
            # "0" is the character after "/", so this range holds exactly the paths that have a "/" before the name.
            query = "SELECT backwards, points FROM endings WHERE backwards >= ? AND backwards < ? LIMIT 2"
            rows = self.database.execute(query, (f"{name[::-1]}/", f"{name[::-1]}0")).fetchall()
            if len(rows) > 1:
                first, second = (backwards[::-1] for backwards, _ in rows)
                raise UserError(f"In {self.path}, {name} could be {first} or {second}. Give a folder further up.")
            if rows:
                return np.frombuffer(rows[0][1]).reshape(5, 2)
        return None

    def example(self) -> str:
        """Return one listed name, to show in a message."""
        return self.database.execute("SELECT name FROM faces").fetchone()[0]


class _Layout(NamedTuple):
    """The arrangement of the rows and columns in a landmark file."""

    first_row: int  # The line number of the first row.
    separator: str
    # The columns of the name and of each coordinate, or None if they are in the order of `HEADER`.
    columns: list[int] | None


def _read_rows(path: Path) -> Iterator[tuple[int, str, list[float]]]:
    """Yield the line number, the name and the ten coordinates of each row."""
    layout = _find_layout(path)
    header = None
    for number, line in text.read_lines(path):
        fields = _split(line, layout.separator)
        if number < layout.first_row:
            header = fields
            continue
        if fields == header:  # Concatenated files repeat their header.
            continue
        name, *cells = _name_and_coordinates(fields, layout)
        points = _numbers(cells)
        complete = len(points) == _COORDINATES and all(map(math.isfinite, points))
        has_stray_number = not layout.columns and _has_extra_number(fields)
        if not name or not complete or has_stray_number:
            raise text.line_error(path, number, "expected a name, then x and y of five points")
        yield number, text.as_path(text.from_cell(name)), points


def _numbers(cells: list[str]) -> list[float]:
    return [float(cell.replace(",", ".")) if text.is_number(cell) else math.nan for cell in cells]


def _misfit(points: list[float] | np.ndarray) -> float:
    """Return how badly ten numbers fit a face when they are read as five (x, y) points."""
    try:
        return misfit(np.reshape(points, (5, 2)))
    except BadImage:
        return math.inf


def _require_interleaved(path: Path) -> None:
    """Refuse a file that lists five x and then five y, as MTCNN does, because every crop would be wrong."""
    rows = [points for _, _, points in islice(_read_rows(path), _CHECKED_ROWS)]
    votes = sum(_CLEARLY_BETTER * _misfit(np.reshape(points, (2, 5)).T) < _misfit(points) for points in rows)
    by_axis = ",".join([HEADER[0], *HEADER[1::2], *HEADER[2::2]])
    require(votes <= len(rows) / 2, f"{path} lists five x and then five y. Give it the header {by_axis}")


def _has_label_column(fields: list[str]) -> bool:
    """Return whether a row has RFW's form: a name, a class number and the points. Other files end in a score."""
    if len(fields) != len(HEADER) + 1 or text.whole_number(fields[1]) is None:
        return False
    return _CLEARLY_BETTER * _misfit(_numbers(fields[2:])) <= _misfit(_numbers(fields[1:-1]))


def _name_and_coordinates(fields: list[str], layout: _Layout) -> list[str]:
    if layout.columns:
        return [fields[column] if column < len(fields) else "" for column in layout.columns]
    name = layout.separator.join(fields[:-_COORDINATES])  # A name may contain the separator without quotes.
    return [name, *fields[-_COORDINATES:]]


def _has_extra_number(fields: list[str]) -> bool:
    """Return whether a number, such as part of a face box, stands between the name and the last ten fields."""
    return len(fields) > len(HEADER) and text.is_number(fields[-_COORDINATES - 1])


def _find_layout(path: Path) -> _Layout:
    """Return the file's layout. Each separator is tried on each line, until a header or a data row is found."""
    expected = ",".join(HEADER)
    for number, _, separator, fields in text.possible_splits(text.read_lines(path), _SEPARATORS, _split):
        headings = [re.sub(r"[\W_]", "", field).upper() for field in fields]
        headings = [_OTHER_HEADINGS.get(heading, heading) for heading in headings]
        if set(_COORDINATE_HEADINGS) <= set(headings):
            return _Layout(number + 1, separator, _find_columns(headings))
        if len(fields) < len(HEADER):
            continue
        mostly_numbers = sum(map(text.is_number, fields)) > _COORDINATES // 2
        if mostly_numbers:
            if _has_label_column(fields):
                return _Layout(number, separator, [0, *range(2, len(fields))])
            if _has_extra_number(fields):
                raise text.line_error(path, number, f"too many numbers; name the columns {expected}")
            return _Layout(number, separator, None)
        if any(map(_LIKE_A_COORDINATE.fullmatch, headings)):
            # Some files list five x and then five y, so the order under unknown headings cannot be trusted.
            raise text.line_error(path, number, f"the header must name the columns {expected}")
    raise text.line_error(path, 1, f"this is no landmark file: expected the columns {expected}")


def _find_columns(headings: list[str]) -> list[int] | None:
    coordinates = [headings.index(heading) for heading in _COORDINATE_HEADINGS]
    if len(headings) == _COORDINATES:  # The first column has no heading, as in CelebA's text files.
        return None if coordinates == sorted(coordinates) else [0, *(column + 1 for column in coordinates)]
    first_other = min(set(range(len(headings) + 1)) - set(coordinates))
    name = headings.index("NAMEID") if "NAMEID" in headings else first_other
    columns = [name, *coordinates]
    return None if columns == list(range(len(headings))) else columns


def _split(line: str, separator: str) -> list[str]:
    return text.split_fields(line.strip(separator), separator)
