"""Reads and writes the lists and tables that people edit by hand or in a spreadsheet."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TextIO

from facenoise.data.images import PHOTO_SUFFIXES
from facenoise.errors import UserError, require

MAX_LINE = 65_536  # The limit in characters keeps a file without line ends from being read into memory whole.
TOP_LINES = 200  # This many lines are read to recognise a list's form. The header or the first row must be among them.
# These words stand for yes and no. Some pair lists mark a non-match with -1. The callers handle 0 and 1 as numbers.
TRUTHS = {"true": True, "yes": True, "same": True, "false": False, "no": False, "different": False, "-1": False}
# pandas and other tools give these headings to a column that only numbers the rows.
ROW_NUMBERS = ("", "unnamed:_0", "index", "idx", "row", "#", "no", "__index_level_0__")

_SUFFIX = "(?:" + "|".join(map(re.escape, PHOTO_SUFFIXES)) + ")"
# This matches an image suffix at the end of a field.
_PATH_END = re.compile(_SUFFIX + r"""(?=["'\s,;|]|$)""", re.IGNORECASE)
# The decimal mark may be a point or a comma.
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,3})?", re.IGNORECASE)
# A spreadsheet may run a cell that starts with one of these characters. Apostrophes before it are matched too, so that
# `from_cell` removes exactly the one that `csv_cell` added.
_FORMULA = re.compile(r"'*[-=+@ ]")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\\\udc80-\udcff]")
_LFS_POINTER = b"version https://git-lfs"
_SEPARATORS = "\t;,|"
# A spreadsheet's empty row holds only these characters. The last is DOS's end-of-file mark.
_BLANK = _SEPARATORS + '" \x1a'

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")

Line = tuple[int, str]  # The line number and the text.
Row = tuple[int, list[str]]  # The line number and the fields.


def read_lines(path: Path) -> Iterator[Line]:
    """Yield each line of a UTF-8 file, stripped, except for blank lines and `# ` comments.

    Raises:
        UserError: If the file is not UTF-8 text, or a line is longer than `MAX_LINE`.
    """
    return ((number, line.strip()) for number, line in _content_lines(path))


def _content_lines(path: Path) -> Iterator[Line]:
    """Yield the lines of `read_lines` with their leading tabs, which stand for empty first fields."""
    lines = _all_lines(path)
    return ((number, line.rstrip()) for number, line in lines if not _is_blank(line) and not line.startswith("# "))


def _all_lines(path: Path) -> Iterator[Line]:
    """Yield every line of a UTF-8 file without its line end. The file may start with a byte-order mark."""
    cure = "For a data set, give a folder that has one folder of images for each person."
    require(not is_image_path(path.name), f"{path} is a single image, not a data set or a list. {cure}")
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(MAX_LINE + 1), "")
            for number, line in enumerate(lines, 1):
                if len(line) > MAX_LINE or "\0" in line:
                    raise line_error(path, number, f"this is not UTF-8 text in lines under {MAX_LINE:,} characters")
                yield number, line.rstrip("\n")
    except UnicodeDecodeError:
        if path.suffix.lower() in _SPREADSHEETS:
            raise UserError(f"{path} is a spreadsheet. Save it as CSV in UTF-8, and give that file.") from None
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def refuse_lfs_pointer(path: Path) -> None:
    """Raise `UserError` if the file is the short text that Git leaves in place of a large file."""
    with path.open("rb") as file:
        is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    require(not is_pointer, f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def _is_blank(line: str) -> bool:
    return not line.strip().strip(_BLANK)


def line_error(path: Path, number: int, problem: str) -> UserError:
    """Return the error to raise for a bad line. `problem` is a clause without a full stop."""
    return UserError(f"{path}, line {number}: {problem}. Correct the file and run again.")


def is_image_path(field: str) -> bool:
    return field.lower().endswith(PHOTO_SUFFIXES)


def names_image(line: str) -> bool:
    """Return whether `line` contains an image's path."""
    return bool(_PATH_END.search(line))


def images_in_first_row(path: Path) -> int:
    """Return the number of images on the first line that names any, or 0 if no line near the top does."""
    counts = (len(_PATH_END.findall(line)) for _, line in islice(read_lines(path), TOP_LINES))
    return next(filter(None, counts), 0)


def as_path(field: str) -> str:
    """Return a listed path with forward slashes, and without a leading ./ prefix."""
    return field.replace("\\", "/").removeprefix("./")


def folded(text: str) -> str:
    """Return a form of a name for comparisons that ignore letter case and the encoding of accents and spaces."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def loose_key(name: str) -> int | str:
    """Return the `folded` name, or its value if it is a number, because a spreadsheet turns 001 into 1."""
    number = whole_number(name.strip())
    return folded(name) if number is None else number


def is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def whole_number(field: str) -> int | None:
    """Return 7 for 7, 007, 7.0, 7,0 or 7e0. Return None for a fraction, a negative number or text."""
    if not is_number(field):
        return None
    value = Decimal(field.replace(",", "."))
    fits_int64 = 0 <= value < 2**63
    return int(value) if fits_int64 and value % 1 == 0 else None


def split_words(line: str) -> list[str]:
    """Split a line at every kind of separator. This suits lists whose fields contain none, as LFW's and CFP's."""
    return re.findall(rf'[^\s"{_SEPARATORS}]+', line)


def read_table(path: Path) -> tuple[list[str], Iterator[Row]]:
    """Read a list in which each row names an image, whatever its separator.

    The lines above the first such row are a title or the header. The image's suffix shows where a path ends, so paths
    may contain spaces and commas without quotes.

    Returns:
        The headings, normalised by `as_heading`, or [] if there is no header. Then the rows, without trailing empty
        fields.

    Raises:
        UserError: If no line near the top names an image.
    """
    top = list(islice(_content_lines(path), TOP_LINES))
    sample = [line for _, line in top if names_image(line)]
    require(sample, f"{path} lists no images: no line has a path that ends in .jpg, .png or the like.")
    first_row = next(place for place, (_, line) in enumerate(top) if names_image(line))
    separator = _separator(sample[0].strip())
    # In "50 Cent/1.jpg 3", the 50 is part of the path. Other lines show this by starting with fewer numbers.
    leading = min(map(_leading_numbers, sample))
    if leading and separator == " " and len({line.split()[0] for line in sample}) == 1:  # One folder may fill the top.
        leading = min(_leading_numbers(line) for _, line in _content_lines(path) if names_image(line))
    header_line = top[first_row - 1][1] if first_row else ""
    first_fields = _split_row(sample[0], separator, leading)
    header = _header(header_line, separator, first_fields)
    # A table from a spreadsheet may start in a later column.
    indent = min(next(i for i, cell in enumerate(cells) if cell) for cells in (first_fields, header or first_fields))

    def rows() -> Iterator[Row]:
        for number, line in islice(_content_lines(path), first_row, None):
            if line != header_line:  # Concatenated files repeat their header.
                fields = _split_row(line, separator, leading)
                yield number, fields if any(fields[:indent]) else fields[indent:]

    return header[indent:], rows()


def _header(line: str, separator: str, first_row: list[str]) -> list[str]:
    """Return the headings in `line`, which is above the first row, or [] if the line is a title."""
    header = [as_heading(cell) for cell in _split_row(line, separator, 0)] if line else []
    if sum(map(bool, header)) < 2 or (separator == " " and len(header) != len(first_row)):
        return []
    # The last columns may have empty headings.
    header += [""] * min(len(_split_csv(line, separator)) - len(header), len(first_row) - len(header))
    # R writes row names in a first column that has no heading.
    has_row_names = len(first_row) == len(header) + 1 and is_number(first_row[0]) and header[0]
    return ["", *header] if has_row_names else header


def as_heading(cell: str) -> str:
    """Return a heading in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def read_columns(path: Path, *wanted: str, optional: tuple[str, ...] = ()) -> Iterator[Row]:
    """Yield each row's cells under the headings `wanted`, in that order. Lines above the header are skipped.

    The cells under the `optional` headings follow. They are empty if the table has no such column.

    Raises:
        UserError: If no line near the top has all the wanted headings, a heading is repeated, or a quote is never
            closed.
    """
    lines = _all_lines(path)
    header_line, separator, headings = _find_header(path, lines, wanted)
    names = wanted + optional
    require(all(headings.count(name) <= 1 for name in names), f"{path} repeats a column. Remove one.")
    padding = [""] * len(headings)  # A row may end early.
    # An absent column gets the position -1, which is in the padding.
    columns = [headings.index(name) if name in headings else -1 for name in names]
    for number, line in lines:
        if line != header_line and not _is_blank(line):
            cells = _whole_row(path, number, line, lines, separator) + padding
            yield number, [cells[column] for column in columns]


def _find_header(path: Path, lines: Iterator[Line], wanted: tuple[str, ...]) -> tuple[str, str, list[str]]:
    """Return the header's line, its separator and its headings. `lines` is left at the row below the header."""
    for _, line, separator, cells in possible_splits(lines, _SEPARATORS, _split_csv):
        headings = [as_heading(cell) for cell in cells]
        if set(wanted) <= set(headings):
            return line, separator, headings
    raise UserError(f"{path} has no header with the columns {', '.join(wanted)}. Put it back.")


def _whole_row(path: Path, number: int, line: str, following: Iterator[Line], separator: str) -> list[str]:
    """Return the cells of the row that starts with `line`. A quoted cell may continue in the `following` lines."""

    def lines() -> Iterator[str]:
        yield f"{line}\n"
        # The CSV reader asks for another line only while a quote is open.
        yield from (f"{continuation}\n" for _, continuation in following)
        raise EOFError

    try:
        return next(csv.reader(lines(), delimiter=separator, skipinitialspace=True))
    except (EOFError, csv.Error):  # The open cell has reached the end of the file, or the reader's size limit.
        raise line_error(path, number, "a quote is never closed") from None


def possible_splits(
    lines: Iterator[Line], separators: str, split: Callable[[str, str], list[str]]
) -> Iterator[tuple[int, str, str, list[str]]]:
    """Split each of the first `lines` at each of the `separators`, so that the caller can look for a header.

    Yields:
        The line number, the line, the separator, and the fields from `split(line, separator)`.
    """
    for number, line in islice(lines, TOP_LINES):
        for separator in separators:
            yield number, line, separator, split(line, separator)


def _split_csv(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def split_fields(line: str, separator: str) -> list[str]:
    """Return the fields of a CSV line, stripped of spaces."""
    return [field.strip() for field in _split_csv(line, separator)]


def _split_row(line: str, separator: str, leading: int) -> list[str]:
    """Return a row's fields, without trailing empty fields. `leading` columns of numbers precede its first path."""
    if separator == " ":
        line = line.strip()
        if '"' not in line and names_image(line):
            return _split_around_paths(line, leading)
        line = line.replace("\t", " ")
    fields = split_fields(line, separator)
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _separator(line: str) -> str:
    """Return the separator of a line that names an image, which is the character that follows the path."""
    after_path = _PATH_END.split(line)[1].lstrip('" ')
    if after_path:
        return after_path[0] if after_path[0] in _SEPARATORS else " "
    # The only path ends the line, so the separator is whatever follows the first field.
    found = [mark for mark in _SEPARATORS if mark in line]
    number_then_space = re.match(rf"[\d.]+ +[^{_SEPARATORS} ]", line)
    return found[0] if found and not number_then_space else " "


def _leading_numbers(line: str) -> int:
    """Return how many numbers, or words such as "true", are at the start of a line that names an image."""
    return next(i for i, word in enumerate(line.split()) if not (is_number(word) or word.lower() in TRUTHS))


def _split_around_paths(line: str, leading: int) -> list[str]:
    """Split at spaces, except inside a path or in a person's name at the end."""
    *fields, rest = line.split(maxsplit=leading)
    while suffix := _PATH_END.search(rest):
        fields.append(rest[: suffix.end()].strip())
        rest = rest[suffix.end() :]
    words = rest.split()
    if words and not any(map(is_number, words)):
        return [*fields, " ".join(words)]
    return [*fields, *words]


def printable(name: str) -> str:
    """Return `name` as one line of valid UTF-8. Control characters, stray bytes and backslashes become %XX."""
    return _UNPRINTABLE.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", name)


def csv_cell(cell: str | float | None) -> str:
    """Return a CSV cell. Text is quoted, and gets a leading apostrophe if a spreadsheet would run it as a formula."""
    if cell is None:
        return ""
    if not isinstance(cell, str):
        return str(cell)
    guard = "'" if _FORMULA.match(cell) else ""
    escaped = printable(cell).replace('"', '""')
    return f'"{guard}{escaped}"'


def csv_line(cells: Iterable[str | float | None]) -> str:
    """Return one row of a CSV file, with its line end. None becomes an empty cell."""
    return ",".join(map(csv_cell, cells)) + "\n"


def new_csv(path: Path, *, bom: bool = False) -> TextIO:
    """Open a CSV file for writing. Excel needs the `bom` to read UTF-8, but many other programs misread it."""
    return path.open("w", encoding="utf-8-sig" if bom else "utf-8", newline="")


def from_cell(cell: str) -> str:
    """Return a cell's text without the leading apostrophe that `csv_cell` added."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
