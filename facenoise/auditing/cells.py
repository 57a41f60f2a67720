"""Reads the kinds of cell that the tables of audits and overlaps share: ids, paths, numbers and names."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from facenoise.auditing.tables import IDENTITIES, SAMPLES
from facenoise.auditing.verdicts import NOBODY
from facenoise.data.formats.text import (
    TRUTHS,
    as_path,
    folded,
    from_cell,
    line_error,
    loose_key,
    printable,
    read_columns,
    whole_number,
)
from facenoise.data.images import Images
from facenoise.errors import UserError, require

# These are the spellings that a user may type in a column of yes and no.
ANSWERS = TRUTHS | {"": False, "0": False, "n": False, "1": True, "y": True, "x": True, "drop": True}
_AUDIT_COLUMNS = f"verdict and label in {SAMPLES}, or same_as and drop in {IDENTITIES}"
_ADD_IDENTITY = f"A new identity needs a row in {IDENTITIES}"
_SHEET_ROWS = 1_048_576  # Excel and LibreOffice cut a longer file there.
_INT64_DIGITS = 18  # Every number with this many digits fits in an int64.
_SHEET_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".numbers")
# A user would expect cells under these headings to be obeyed. Any other added column is taken to hold notes.
_ORDERS = ("verdict", "suggested_label", "new_label", "same_as", "merge", "drop", "delete", "remove", "keep", "action")


class Names:
    """Finds an identity by its name, even after a spreadsheet has turned 007 into 7, or true into TRUE."""

    def __init__(self, classes: Iterable[str], if_unknown: str = _ADD_IDENTITY) -> None:
        self._if_unknown = if_unknown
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
        self._loose.setdefault(loose_key(written), []).append(label)
        return label

    def matches(self, cell: str) -> list[int]:
        """Return the label whose name is exactly `cell`, or else all labels that a spreadsheet might turn into it."""
        name = from_cell(cell)
        for spelling in (name, cell):
            if spelling in self._exact:
                return [self._exact[spelling]]
        return self._loose.get(loose_key(name), [])

    def find(self, cell: str, path: Path, line: int) -> int:
        """Return the only label that matches `cell`. If there is none, or several, raise an error about that line."""
        found = self.matches(cell)
        if len(found) == 1:
            return found[0]
        problem = f"could be {' or '.join(self.classes[i] for i in found[:3])}" if found else "is no identity"
        cure = f"{self._if_unknown}. If a spreadsheet changed the name, import it as text"
        raise line_error(path, line, f"'{cell}' {problem}. {cure}")

    def find_edited(self, cell: str, written: int, path: Path, line: int) -> int:
        """Like `find`, for a cell in which the audit wrote the label `written`. An empty cell gives `NOBODY`."""
        # A mangled name may match several identities. If the written one is among them, the cell was not edited.
        if written in self.matches(cell):
            return written
        return self.find(cell, path, line) if cell.strip() else NOBODY


def read_rows(
    path: Path, *wanted: str, optional: tuple[str, ...] = (), instead: str = _AUDIT_COLUMNS
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number, and the cells by heading, of each row in a table that a user may have edited.

    Raises:
        UserError: If a `wanted` column is missing, or if edits are in a place where they would not be read. That is a
            later copy of the table, or an added column such as `keep`. The message then says what to use `instead`.
    """
    require_table(path)
    headings = wanted + optional
    unread = tuple(heading for heading in _ORDERS if heading not in headings)
    for line, cells in read_columns(path, *wanted, optional=optional + unread):
        orders = cells[len(headings) :]
        if "".join(orders).strip():
            heading = next(heading for heading, cell in zip(unread, orders, strict=True) if cell.strip())
            raise line_error(path, line, f"this table's column '{heading}' would have no effect. Use {instead}")
        yield line, dict(zip(headings, cells, strict=False))


def require_table(path: Path) -> None:
    """Raise `UserError` if the table is missing, or if a copy such as samples.xlsx was saved after it."""
    require(path.is_file(), f"{path.parent} has no {path.name}. Restore it.")
    for copy in path.parent.glob(f"{path.stem}*"):
        is_later = copy.suffix.lower() in _SHEET_SUFFIXES and copy.stat().st_mtime > path.stat().st_mtime
        require(
            not is_later,
            f"{copy} was saved after {path.name}, which is the file that counts. "
            f"Save it as CSV over {path.name}, or move it out of the folder.",
        )


def parse_id(cell: str, count: int, path: Path, line: int) -> int:
    """Return the id in `cell`, which must be below `count`. Otherwise raise an error about that line."""
    # Nearly every id is plain, and `int` is much quicker than `whole_number`.
    is_plain = cell.isascii() and cell.isdigit() and len(cell) <= _INT64_DIGITS
    number = int(cell) if is_plain else whole_number(cell.strip())
    if number is None or number >= count:
        raise line_error(path, line, f"an id is a whole number under {count}, not '{cell}'")
    return number


def parse_number(cell: str) -> float:
    """Return the number in `cell`, which may have a decimal comma, or NaN if it holds none."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def image_id(id_cell: str, path_cell: str, images: Images, path: Path, line: int) -> int:
    """Return the id of the image in a row. The image's path may be left out, but must not disagree."""
    i = parse_id(id_cell, len(images), path, line)
    if path_cell.strip():
        require_path(path_cell, images, i, path, line)
    return i


def require_path(cell: str, images: Images, i: int, path: Path, line: int) -> None:
    """Raise an error about that line unless `cell` names image `i`. The path may start from a higher folder."""
    listed = as_path(from_cell(cell))
    for name_of in (images.source_name, images.name):  # The first release named every record by its key.
        if f"/{folded(listed)}".endswith(f"/{folded(printable(name_of(i)))}"):
            return
    causes = "Was the path edited, the image renamed, or one column sorted alone"
    raise line_error(path, line, f"image {i} is {printable(images.source_name(i))}, not {listed}. {causes}")


def require_all_rows(path: Path, seen: np.ndarray, name_of: Callable[[int], str], cure: str) -> None:
    """Refuse a table with a missing row, which could mean "drop it", "leave it", or that the file was cut short."""
    missing = np.flatnonzero(~seen)
    if not len(missing):
        return
    message = f"{path} lacks {len(missing):,} of its {len(seen):,} rows, such as that of {name_of(int(missing[0]))}."
    if len(seen) >= _SHEET_ROWS:
        message += f" A spreadsheet keeps only {_SHEET_ROWS:,} rows."
    raise UserError(f"{message} Keep every row, and edit its cells. {cure}")
