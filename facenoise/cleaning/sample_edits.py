"""Turns a user's edits of samples.csv into decisions."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.auditing.cells import (
    Names,
    parse_id,
    parse_number,
    read_rows,
    require_all_rows,
    require_path,
    require_table,
)
from facenoise.auditing.findings import StoredAudit
from facenoise.auditing.tables import SAMPLES
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.decisions import IMAGE, Decision, Step
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import line_error
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES, OPEN
from facenoise.files import sha256_of

# These are the spellings that a user may type as a verdict.
_VERDICTS = {
    **{name + ending: noise_type for noise_type, name in enumerate(NOISE_TYPES) for ending in ("", "-set", " set")},
    "drop": OPEN,
}
PROBABILITIES = tuple(f"p_{name}" for name in NOISE_TYPES)
_ROUNDING = 0.051  # A spreadsheet saves a number as it displays it, which may be with only one decimal.


class SampleRow(NamedTuple):
    """The cells of a row that decide what happens to the image."""

    label: int
    noise_type: int
    suggested: int  # It is NOBODY if the cell is empty.


def read_samples(stored: StoredAudit, data: Dataset, names: Names) -> Step:
    """Return a decision for each edited row. `names` holds the identities, including any that the user added.

    Raises:
        UserError: If a row is missing, cannot be understood, or has edits that contradict each other.
    """
    path = stored.folder / SAMPLES
    audit = stored.audit
    labels = audit.final_labels
    require_table(path)
    if sha256_of(path) == stored.stamp["samples_sha256"]:  # Parsing millions of unedited rows would take minutes.
        return []

    decisions = []
    for i, line, cells in sample_rows(path, data):
        noise_type = int(audit.noise_types[i])
        written = SampleRow(int(data.labels[i]), noise_type, int(labels[i]) if noise_type == CLOSED else NOBODY)
        row = parse_row(cells, written.label, written.suggested, names, path, line)
        if row == written:
            _require_same_probabilities(cells, audit.probabilities[i].tolist(), path, line)
            continue
        label = destination(row, written, path, line)
        if row.noise_type == CLOSED and label == NOBODY:  # This could mean either "leave it" or "drop it".
            raise line_error(path, line, "a closed image needs a suggested_label. Or make its verdict clean, or drop")
        if label == written.label:
            decisions.append(Decision(IMAGE, i, "keep"))
        else:
            decisions.append(Decision(IMAGE, i, "drop" if label == NOBODY else "move", label))
    return decisions


def sample_rows(path: Path, data: Dataset) -> Iterator[tuple[int, int, dict[str, str]]]:
    """Yield the image's id, the line number and the cells of each row.

    Raises:
        UserError: Unless every image of `data` has exactly one row, with the right path.
    """
    seen = np.zeros(len(data), bool)
    for line, cells in read_rows(path, "id", "path", "label", "verdict", "suggested_label", optional=PROBABILITIES):
        i = parse_id(cells["id"], len(data), path, line)
        if seen[i]:
            raise line_error(path, line, f"the id {i} has a row already")
        seen[i] = True
        require_path(cells["path"], data.images, i, path, line)
        yield i, line, cells
    require_all_rows(path, seen, data.images.source_name, "To drop an image, make its verdict drop.")


def parse_row(cells: dict[str, str], given: int, suggested: int, names: Names, path: Path, line: int) -> SampleRow:
    """Parse a row in which the audit wrote the labels `given` and `suggested`."""
    noise_type = _VERDICTS.get(cells["verdict"].strip().lower())
    if noise_type is None:
        cure = "Type clean to keep the image under its label, or drop"
        raise line_error(path, line, f"the verdict is clean, closed or open, not '{cells['verdict']}'. {cure}")
    label = names.find_edited(cells["label"], given, path, line)
    if label == NOBODY and noise_type != OPEN:
        raise line_error(path, line, "the label is empty. To drop the image, make its verdict drop")
    suggestion = names.find_edited(cells["suggested_label"], suggested, path, line)
    return SampleRow(given if label == NOBODY else label, noise_type, suggestion)


def destination(row: SampleRow, written: SampleRow, path: Path, line: int) -> int:
    """Return the image's final label, or `NOBODY`. A cell that differs from the `written` row overrules the others."""
    requested = set()
    if row.label != written.label:
        requested.add(row.label)
    if row.suggested not in (written.suggested, NOBODY):
        requested.add(row.suggested)

    by_verdict = {CLEAN: row.label, CLOSED: row.suggested, OPEN: NOBODY}[row.noise_type]
    # The verdict "closed" says only that the image shows somebody else. Either of the other cells may say who.
    if row.noise_type not in (written.noise_type, CLOSED):
        requested.add(by_verdict)

    if len(requested) > 1:
        cure = "To move the image, make the verdict closed and name one identity. To keep or drop it, name none"
        raise line_error(path, line, f"the edits of label, verdict and suggested_label disagree. {cure}")
    return requested.pop() if requested else by_verdict


def _require_same_probabilities(cells: dict[str, str], written: list[float], path: Path, line: int) -> None:
    """Refuse an edited probability, because the user would expect it to have an effect."""
    for column, expected in zip(PROBABILITIES, written, strict=True):
        found = parse_number(cells[column])
        if 0 <= found <= 1 and abs(found - expected) > _ROUNDING:
            problem = f"{column} was {expected:.2f}, and changing it has no effect. Edit the verdict"
            raise line_error(path, line, problem)
