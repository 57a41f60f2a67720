"""Reads an audit's tables into arrays, for notebooks and programs."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.auditing.cells import ANSWERS, parse_number, require_table
from facenoise.auditing.tables import COLUMNS, DUPLICATES, IDENTITIES, SAMPLES, read_stamp
from facenoise.data.formats.text import from_cell, read_columns
from facenoise.data.images import TEXT
from facenoise.files import StrPath

Table = dict[str, np.ndarray]
_ROWS_AT_ONCE = 1 << 16  # Only this many rows exist as Python objects at any time.
_KEYS = {SAMPLES: "id", IDENTITIES: "label", DUPLICATES: "id"}  # The column by which each table's header is found.
# For each type of column: the function that parses a cell, and the type of the resulting array.
_PARSERS: dict[type, tuple[Callable[[str], Any], Any]] = {
    str: (from_cell, TEXT),
    float: (parse_number, np.float64),
    int: (lambda cell: np.nan_to_num(parse_number(cell)), np.int64),
    bool: (lambda cell: ANSWERS.get(cell.strip().lower(), False), bool),
}


@dataclass(frozen=True)
class AuditTables:
    """An audit as its folder holds it. Each table maps a column's name to an array, which `pandas.DataFrame` accepts.

    Attributes:
        summary: The content of audit.json, such as `noise_rate` and `reliable`.
        samples: The rows of samples.csv, one for each image.
        identities: The rows of identities.csv, one for each identity.
        duplicates: The rows of duplicates.csv, one for each near-duplicate.
    """

    summary: dict[str, Any]
    samples: Table
    identities: Table
    duplicates: Table


def read_audit(folder: StrPath) -> AuditTables:
    """Read the tables of an audit. The audited images are not needed.

    The tables are returned as they stand, with any edits. Decisions from `review` are not applied: `pack` does that.

    Args:
        folder: The folder that `audit` wrote, or the folder `audit/` of a run.

    Returns:
        The summary and the three tables. Names are text, even if they look like numbers. Columns of yes and no are
        booleans. An empty cell is "" in a column of text, 0 in a column of counts, and NaN in a column of scores.

    Raises:
        UserError: If the folder holds no audit, or one of its tables is missing.
    """
    folder = Path(folder)
    return AuditTables(read_stamp(folder), *(read_table(folder / name) for name in (SAMPLES, IDENTITIES, DUPLICATES)))


def read_table(path: Path, *only: str) -> Table:
    """Return the columns of one of an audit's tables. If some are named in `only`, return those and the first."""
    require_table(path)
    key = _KEYS[path.name]
    types = {heading: kind for heading, kind in COLUMNS[path.name].items() if not only or heading in (key, *only)}
    headings = (key, *(heading for heading in types if heading != key))
    rows = (cells for _, cells in read_columns(path, key, optional=headings[1:]))

    parts = {heading: [np.empty(0, _PARSERS[kind][1])] for heading, kind in types.items()}
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        for heading, cells in zip(headings, zip(*chunk, strict=True), strict=True):
            parse, dtype = _PARSERS[types[heading]]
            parts[heading].append(np.array(list(map(parse, cells)), dtype))
    return {heading: np.concatenate(arrays) for heading, arrays in parts.items()}
