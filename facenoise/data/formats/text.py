"""The lists that people write by hand, or open and save in a spreadsheet."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path

from facenoise.data.images import SUFFIXES
from facenoise.errors import UserError, require

MAX_LINE = 65_536

_SUFFIX = "(?:" + "|".join(map(re.escape, SUFFIXES)) + ")"
_PATH_END = re.compile(_SUFFIX + r"""(?=["'\s,;|]|$)""", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,3})?", re.IGNORECASE)
_FORMULA = re.compile(r"'*[-=+@ ]")
_SEPARATORS = "\t;,|"
TRUTHS = {"true": True, "yes": True, "same": True, "false": False, "no": False, "different": False, "-1": False}

Row = tuple[int, list[str]]  # line number, fields


def read_lines(path: Path, *, whole: bool = False) -> Iterator[tuple[int, str]]:
    """(line number, text) of each line that is neither empty nor a `# ` comment. `whole` keeps comments and spaces."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE or "\0" in line:
                    raise line_error(path, number, f"this is not UTF-8 text in lines under {MAX_LINE:,} characters")
                if line.strip().strip(_SEPARATORS + '" \x1a') and (whole or not line.startswith("# ")):
                    yield number, line.rstrip("\n") if whole else line.strip()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def line_error(path: Path, number: int, problem: str) -> UserError:
    return UserError(f"{path}, line {number}: {problem}. Correct the file and run again.")


def is_image_path(field: str) -> bool:
    return field.lower().endswith(SUFFIXES)


def names_image(line: str) -> bool:
    return bool(_PATH_END.search(line))


def as_path(field: str) -> str:
    return field.replace("\\", "/").removeprefix("./")


def folded(text: str) -> str:
    """For comparing names whatever their letter case, and however their accents and spaces are encoded."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def whole_number(field: str) -> int | None:
    """7, 007, 7.0, 7,0 and 7e0 are all 7. A fraction, a negative number or text gives None."""
    value = Decimal(field.replace(",", ".")) if is_number(field) else -1
    return int(value) if 0 <= value < 2**63 and value % 1 == 0 else None


def split_words(line: str) -> list[str]:
    """For lines whose fields hold no separator of any kind, such as LFW's and CFP's."""
    return re.findall(rf'[^\s"{_SEPARATORS}]+', line)


def read_table(path: Path) -> tuple[list[str], Iterator[Row]]:
    """The lower-cased header, if any, and the rows of a list in which each row names an image.

    Whatever stands above the first such row is a title or the header. The image's suffix shows where a path
    ends, so paths may hold spaces and commas without quotes.
    """
    top = list(islice(read_lines(path), 200))
    first = next((i for i, (_, line) in enumerate(top) if names_image(line)), None)
    require(first is not None, f"{path} lists no images: no line has a path that ends in .jpg, .png or the like.")
    sample = [line for _, line in top[first:]]
    separator = _separator(sample[0])
    # In "50 Cent/1.jpg 3" the 50 is no column, as other lines show.
    leading = min(_leading_numbers(line) for line in sample if names_image(line))

    def split(line: str) -> list[str]:
        if separator == " " and '"' not in line and names_image(line):
            return _split_around_paths(line, leading)
        line = line.replace("\t", " ") if separator == " " else line
        fields = [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        while not fields[-1]:
            fields.pop()
        return fields[next(i for i, field in enumerate(fields) if field) :]

    above = top[first - 1][1] if first else ""

    def rows() -> Iterator[Row]:
        for number, line in islice(read_lines(path), first, None):
            if line != above:  # Joined files repeat their header.
                yield number, split(line)

    return split(above.lower()) if above else [], rows()


def read_columns(path: Path, *wanted: str) -> Iterator[Row]:
    """The cells under the headings `wanted`, wherever those stand. Whatever is above the header is a title."""

    def split(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))

    lines = read_lines(path, whole=True)
    for _, header in islice(lines, 200):
        for separator in _SEPARATORS:
            headings = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in split(header, separator)]
            if set(wanted) <= set(headings):
                require(all(headings.count(name) == 1 for name in wanted), f"{path} repeats a column. Remove one.")
                places = [headings.index(name) for name in wanted]
                for number, line in lines:
                    if line != header:
                        cells = split(line, separator) + [""] * len(headings)
                        yield number, [cells[place] for place in places]
                return
    raise UserError(f"{path} has no header with the columns {', '.join(wanted)}. Put it back.")


def _separator(line: str) -> str:
    after = _PATH_END.split(line)[1].lstrip('" ')
    if after and after[0] in _SEPARATORS:
        return after[0]
    if after:
        return " "
    # The only path ends the line, so the separator is whatever follows the first field.
    found = [mark for mark in _SEPARATORS if mark in line]
    number_then_space = re.match(rf"[\d.]+ +[^{_SEPARATORS} ]", line)
    return found[0] if found and not number_then_space else " "


def _leading_numbers(line: str) -> int:
    return next(i for i, word in enumerate(line.split()) if not (is_number(word) or word.lower() in TRUTHS))


def _split_around_paths(line: str, leading: int) -> list[str]:
    *fields, rest = line.split(maxsplit=leading)
    while end := _PATH_END.search(rest):
        fields.append(rest[: end.end()].strip())
        rest = rest[end.end() :]
    words = rest.split()
    is_name = words and not any(map(is_number, words))
    return [*fields, *([" ".join(words)] if is_name else words)]


def printable(name: str) -> str:
    """A name that fits on a line of UTF-8: control characters, stray bytes and backslashes are written as %XX."""
    return re.sub(r"[\x00-\x1f\\\udc80-\udcff]", lambda found: f"%{ord(found[0]) & 0xFF:02X}", name)


def csv_cell(cell: str | float | None) -> str:
    """Text is quoted, and gets an apostrophe in front wherever a spreadsheet would run it as a formula."""
    if not isinstance(cell, str):
        return "" if cell is None else repr(cell)
    guarded = "'" * bool(_FORMULA.match(cell)) + printable(cell)
    return '"' + guarded.replace('"', '""') + '"'


def csv_line(cells: Iterable[str | float | None]) -> str:
    return ",".join(map(csv_cell, cells)) + "\n"


def from_cell(cell: str) -> str:
    """Takes off the apostrophe that `csv_line` put on."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
