"""Labels that a table gives as text: which column has them, and what each cell means."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facenoise.data.dataset import remap
from facenoise.data.formats import text
from facenoise.errors import UserError
from facenoise.progress import log

LABEL = "label"  # The heading that settles it.
_OF_PEOPLE = re.compile(r"(label|class|cls|identity|person|subject)(s|_?id|_?name|_?index|_?idx)?")
_NOT_OF_PEOPLE = ("split", "set", "subset", "fold", "gender", "sex", "age", "race", "ethnicity", "score", "quality")
# What a spreadsheet, pandas or R writes where there is no value. Nan, spelt so, is a name.
_NO_VALUE = re.compile(r"#[A-Z/0]+[!?]|#N/A|#+|Err:\d+|nan|NaN|NA|<NA>|[Nn]/[Aa]|NULL|null|None")
_ABRIDGED_FROM = 10**11  # A spreadsheet shows a number of 12 digits or more as 1.23E+15, and saves what it shows.


def label_column(source: Path, headings: Sequence[str]) -> str:
    """Which of the `headings`, of the columns beside the image's, has the person.

    Raises:
        UserError: If none could, or several.
    """
    by_key = {heading: text.as_heading(heading) for heading in headings}
    others = [heading for heading in headings if by_key[heading] not in text.ROW_NUMBERS]
    named = [heading for heading in others if by_key[heading] == LABEL]
    likely = [heading for heading in others if _OF_PEOPLE.fullmatch(by_key[heading])]
    possible = others or [heading for heading in headings if by_key[heading]]
    candidates = named or likely or possible
    if len(candidates) == 1 and by_key[candidates[0]] not in _NOT_OF_PEOPLE:
        if len(headings) > 1 and not named:
            log.info(
                "%s: the labels are taken from '%s'. To choose another, name that '%s'.", source, candidates[0], LABEL
            )
        return candidates[0]
    listed = ", ".join(f"'{heading}'" for heading in candidates) or "none"
    raise UserError(
        f"{source}: cannot tell which column has the person. Those that could: {listed}. "
        f"Name the right one, and no other, '{LABEL}'."
    )


def parse_label(cell: str) -> str:
    """A name as it is, and a number in its plain form.

    Raises:
        ValueError: If it is no label. The message is a clause.
    """
    if not cell or _NO_VALUE.fullmatch(cell):
        raise ValueError(f"the label '{cell}' stands for a missing value, and is nobody's")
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
    """As `remap`, for the (N,) labels from `parse_label` of the images `paths`.

    Raises:
        UserError: If most are numbers and some are not. Such as "unknown" would become one person.
    """
    numeric = np.strings.isdecimal(given)
    if numeric.all():
        return remap(given.astype(np.int64))  # So that 2 sorts before 10.
    if numeric.mean() >= 0.5:
        odd = numeric.argmin()
        raise UserError(f"{source}: the labels are numbers, but {paths[odd]} has '{given[odd]}'. Correct that.")
    return remap(given)
