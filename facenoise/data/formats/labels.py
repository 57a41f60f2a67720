"""Finds the column of a table that has the labels, and parses its cells."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from facenoise.data.dataset import remap
from facenoise.data.formats import text
from facenoise.errors import UserError, require, suggest
from facenoise.progress import log

COLUMN_MARK = "::"  # In a data set's path, the name of the label column follows this.
_LABEL = "label"  # A column with this heading is preferred to all others.
_OF_PEOPLE = re.compile(r"(label|class|cls|identity|person|subject|celeb|celebrity)(s|_?id|_?name|_?index|_?idx)?")
_NOT_OF_PEOPLE = (
    *("split", "set", "subset", "fold", "gender", "sex", "age", "race", "ethnicity", "score", "quality"),
    *("caption", "prompt", "description", "emotion", "expression", "pose", "url"),
)
_FEW_VALUES = 10  # A column with at most this many values may be an attribute, such as real or fake.
_MANY_ROWS = 100  # With at least this many rows, a different value in every row cannot be an accident.
# The most distinct values to keep from each column.
_SAMPLED_VALUES = 1000
_LONGEST_NAME = 6  # A value with more words than this is a caption.
# Captions, unlike names, have an article or a preposition before a lower-case word, or Chinese punctuation.
_CAPTION_SIGNS = re.compile(r"^([Aa]n?|[Tt]he|[Tt]his) [a-z]| (an?|of|with|in|on|at|is|wearing) [a-z]|[\uff0c\u3002]")
# Spreadsheets, pandas and R write these for a missing value. "Nan" is left out, because it is a name.
_NO_VALUE = re.compile(r"#[A-Z/0]+[!?]|#N/A|#+|Err:\d+|nan|NaN|NA|<NA>|[Nn]/[Aa]|NULL|null|None")
_ABRIDGED_FROM = 10**11  # A spreadsheet shows a number of 12 digits or more as 1.23E+15, and saves what it shows.


class LabelColumn:
    """The column that identifies the person. It is chosen by its heading, and then checked against its values.

    Give each row to `observe`, and then call `check`.

    Args:
        source: The data set's path, for messages.
        headings: The headings of all columns except the image's.
        named: The heading that the user gave, if any. Its values are not checked.
        candidates: The likely headings to choose from, if the caller can narrow them down.

    Attributes:
        heading: The heading of the chosen column.
        rivals: Other columns whose headings also suggest a person. `observe` needs their cells too.

    Raises:
        UserError: If no column could identify the person, or several could.
    """

    def __init__(
        self, source: Path, headings: Sequence[str], named: str | None, candidates: Sequence[str] = ()
    ) -> None:
        self._source = source
        self._is_named = named is not None
        self.heading = self._find(headings, named) if named is not None else self._choose(candidates or headings)
        others = [] if self._is_named else [heading for heading in headings if heading != self.heading]
        self.rivals = [heading for heading in others if _suggests_person(heading)]
        self._values: dict[str, set[str]] = {heading: set() for heading in (self.heading, *self.rivals)}
        self._rows = 0
        if others and text.as_heading(self.heading) != _LABEL:
            log.info("%s: the labels are taken from '%s'. %s", source, self.heading, self._how_to_name())

    def observe(self, row: Mapping[str, object]) -> None:
        """Record one row for `check`. `row` maps each heading to its cell."""
        self._rows += 1
        for heading, values in self._values.items():
            if len(values) < _SAMPLED_VALUES:
                values.add(str(row.get(heading)))

    def check(self, classes: int) -> None:
        """Raise `UserError` if the observed values, which form this many `classes`, do not look like people."""
        if self._is_named:
            return
        for rival in self.rivals:
            if classes <= _FEW_VALUES and len(self._values[rival]) > 2 * classes:
                raise UserError(
                    f"{self._source}: either '{self.heading}' or '{rival}' could have the person, and the first has "
                    f"only {classes} values. {self._how_to_name()}"
                )
        if _suggests_person(self.heading):
            return
        values = self._values[self.heading]
        captions = sorted(filter(_is_caption, values))
        if 2 * len(captions) > len(values):
            problem = f"it holds captions, such as {captions[0][:60]!r}"
        elif classes == self._rows >= _MANY_ROWS:
            problem = "it has another value for every image"
        else:
            return
        raise UserError(
            f"{self._source}: only '{self.heading}' could have the person, but {problem}. The set needs a label for "
            f"each person. If that is one, give the data as {self._source}{COLUMN_MARK}{self.heading}"
        )

    def _find(self, headings: Sequence[str], named: str) -> str:
        found = [heading for heading in headings if text.as_heading(heading) == text.as_heading(named)]
        require(found, f"{self._source} has no column '{named}'. {suggest(named, headings)}")
        return found[0]

    def _choose(self, headings: Sequence[str]) -> str:
        key_of = {heading: text.as_heading(heading) for heading in headings}
        not_row_numbers = [heading for heading in headings if key_of[heading] not in text.ROW_NUMBERS]
        candidates = (
            [heading for heading in headings if key_of[heading] == _LABEL]
            or [heading for heading in headings if _suggests_person(heading)]
            or not_row_numbers
            or [heading for heading in headings if key_of[heading]]
        )
        if len(candidates) == 1 and key_of[candidates[0]] not in _NOT_OF_PEOPLE:
            return candidates[0]
        require(candidates, f"{self._source} has images but no labels. Add a column '{_LABEL}' with each one's person.")
        listed = ", ".join(f"'{heading}'" for heading in candidates)
        raise UserError(
            f"{self._source}: cannot tell which column has the person. Those that could: {listed}. "
            f"{self._how_to_name()}"
        )

    def _how_to_name(self) -> str:
        return f"To name the column, give the data as {self._source}{COLUMN_MARK}COLUMN"


def split_column(path: Path) -> tuple[Path, str | None]:
    """Split faces.parquet::celeb_id into the path and the column's name. An existing path is never split."""
    location, mark, column = str(path).rpartition(COLUMN_MARK)
    return (Path(location), column) if mark and not path.exists() else (path, None)


def _suggests_person(heading: str) -> bool:
    return bool(_OF_PEOPLE.fullmatch(text.as_heading(heading)))


def _is_caption(value: str) -> bool:
    return len(value.split()) > _LONGEST_NAME or bool(_CAPTION_SIGNS.search(value))


def parse_label(cell: str) -> str:
    """Return the label in a cell. A name is unchanged, and a number gets its plain form, so 007 and 7.0 become 7.

    Raises:
        ValueError: If the cell is not a label. The message is a clause without a full stop.
    """
    if not cell or _NO_VALUE.fullmatch(cell):
        raise ValueError(f"the label '{cell}' stands for a missing value")
    if "\N{REPLACEMENT CHARACTER}" in cell:
        raise ValueError(f"the label '{cell}' was not saved as UTF-8")
    if not text.is_number(cell):
        return cell
    whole = text.whole_number(cell)
    if whole is None:
        raise ValueError(f"the label {cell} is not a whole number from 0 up")
    mantissa, exponent, _ = cell.lower().partition("e")
    if exponent and whole >= _ABRIDGED_FROM and sum(map(str.isdigit, mantissa)) < len(str(whole)):
        raise ValueError(f"the label {cell} has lost its last digits, as in a spreadsheet. Import that column as text")
    return str(whole)


def number_labels(source: Path, given: np.ndarray, paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what `remap` returns, for the (N,) labels from `parse_label`. `paths` names the images in messages.

    Raises:
        UserError: If most labels are numbers and some are not, because a label such as "unknown" would become a person.
    """
    numeric = np.strings.isdecimal(given)
    if numeric.all():
        return remap(given.astype(np.int64))  # As numbers, 2 sorts before 10.
    if numeric.mean() >= 0.5:
        odd = numeric.argmin()
        raise UserError(f"{source}: the labels are numbers, but {paths[odd]} has '{given[odd]}'. Correct that.")
    return remap(given)
