"""Landmark files in VGGFace2's format: a name without its suffix, then x and y of five points."""

import csv
import hashlib
import math
import re
import sqlite3
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from facenoise.data.formats import text
from facenoise.errors import require

HEADER = ["NAME_ID", *(f"P{point}{axis}" for point in range(1, 6) for axis in "XY")]


class LandmarkTable:
    """Kept in a temporary database on disk: VGGFace2's file has 3 million rows."""

    def __init__(self, path: Path) -> None:
        require(path.is_file(), f"The landmark file {path} does not exist.")
        self.path, self.database, digest = path, sqlite3.connect(""), hashlib.sha256()
        self.database.execute("CREATE TABLE faces (name TEXT PRIMARY KEY, points BLOB) WITHOUT ROWID")
        for number, name, points in _read_rows(path):
            row = name, np.array(points).tobytes()
            digest.update(name.encode() + row[1])
            added = self.database.execute("INSERT OR IGNORE INTO faces VALUES (?, ?)", row).rowcount
            if not added and np.any(self.find(name) != np.reshape(points, (5, 2))):
                raise text.line_error(path, number, f"{name} already has other landmarks")
        require(self.database.total_changes, f"{path} has no landmarks below its header.")
        self.sha256 = digest.hexdigest()

    def find(self, *names: str) -> np.ndarray | None:
        """(5, 2) for the first of `names` that is listed."""
        for name in names:
            if row := self.database.execute("SELECT points FROM faces WHERE name = ?", (name,)).fetchone():
                return np.frombuffer(row[0]).reshape(5, 2)
        return None

    def example(self) -> str:
        return self.database.execute("SELECT name FROM faces").fetchone()[0]


def _read_rows(path: Path) -> Iterator[tuple[int, str, list[float]]]:
    first, separator, columns = _layout(path)
    header = None
    for number, line in text.read_lines(path):
        fields = _split(line, separator)
        if number < first or fields == header:  # Joined files repeat their header.
            header = fields if number < first else header
            continue
        # With no header, a name may hold the separator without quotes.
        chosen = [separator.join(fields[:-10]), *fields[-10:]] if not columns else _pick(fields, columns)
        values = [float(field.replace(",", ".")) if text.is_number(field) else math.nan for field in chosen[1:]]
        surplus = not columns and len(fields) > 11 and text.is_number(fields[-11])
        if len(values) != 10 or surplus or not chosen[0] or not all(map(math.isfinite, values)):
            raise text.line_error(path, number, "expected a name, then x and y of five points")
        yield number, text.as_path(text.from_cell(chosen[0])), values


def _layout(path: Path) -> tuple[int, str, list[int] | None]:
    """The first line of data, the separator, and where a header puts our columns."""
    for number, line in islice(text.read_lines(path), 50):
        for separator in "\t;|, ":
            fields = _split(line, separator)
            keys = [re.sub(r"[\W_]", "", field).upper() for field in fields]
            if set(HEADER[1:]) <= set(keys):
                points = [keys.index(key) for key in HEADER[1:]]
                name = keys.index("NAMEID") if "NAMEID" in keys else min(set(range(len(keys) + 1)) - set(points))
                return number + 1, separator, None if [name, *points] == list(range(len(keys))) else [name, *points]
            if len(fields) > 10 and sum(map(text.is_number, fields)) > 5:
                if len(fields) > 11 and text.is_number(fields[-11]):
                    raise text.line_error(path, number, f"too many numbers; name the columns {','.join(HEADER)}")
                return number, separator, None
            if len(fields) > 10 and any(re.fullmatch(r"\D*[1-5]\D*|.*[XY]", key) for key in keys):
                # Other files list five x and then five y, so another header's order cannot be trusted.
                raise text.line_error(path, number, f"the header must name the columns {','.join(HEADER)}")
    raise text.line_error(path, 1, f"this is no landmark file: expected the columns {','.join(HEADER)}")


def _split(line: str, separator: str) -> list[str]:
    fields = next(csv.reader([line.strip(separator)], delimiter=separator, skipinitialspace=True))
    return [field.strip() for field in fields]


def _pick(fields: list[str], columns: list[int]) -> list[str]:
    return [fields[column] if column < len(fields) else "" for column in columns]
