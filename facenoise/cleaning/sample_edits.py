"""Reads samples.csv back: where each image is to go, and whether the audit or a user said so."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.auditing.cells import Names, parse_id, read_rows, require_all_rows, require_path
from facenoise.auditing.findings import NOBODY, Baseline
from facenoise.auditing.reasons import Reason
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import line_error
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES, OPEN

# What a user may type as a verdict.
_VERDICTS = {
    **{name + ending: noise_type for noise_type, name in enumerate(NOISE_TYPES) for ending in ("", "-set", " set")},
    "drop": OPEN,
}
_PROBABILITIES = tuple(f"p_{name}" for name in NOISE_TYPES)
_ROUNDING = 0.051  # A spreadsheet saves a number as it shows it, which may be with one decimal.


@dataclass(frozen=True)
class SampleEdits:
    """What samples.csv says about N images.

    Attributes:
        noise_types: (N,) the verdict in the table: CLEAN, CLOSED or OPEN.
        labels: (N,) the class that each image shows, or `NOBODY`.
        by_hand: (N,) whether a user overruled the audit. All false for an audit with no baseline.
        reasons: (N,) the audit's `Reason` for each. An audit with no baseline gives none.
    """

    noise_types: np.ndarray
    labels: np.ndarray
    by_hand: np.ndarray
    reasons: np.ndarray


class _Row(NamedTuple):
    """The cells of a row that decide an image's fate."""

    label: int
    noise_type: int
    suggested: int  # Or NOBODY.


def read_samples(path: Path, data: Dataset, names: Names, baseline: Baseline | None) -> SampleEdits:
    """Read the samples.csv at `path`, of an audit of `data`. `names` has the identities, added ones included.

    Raises:
        UserError: If a row is missing, cannot be understood, or has edits that contradict each other.
    """
    noise_types = np.zeros(len(data), np.uint8)
    labels = np.full(len(data), NOBODY)
    by_hand = np.zeros(len(data), bool)
    seen = np.zeros(len(data), bool)
    columns = ("id", "path", "label", "verdict", "suggested_label")
    for line, cells in read_rows(path, *columns, optional=_PROBABILITIES):
        i = parse_id(cells["id"], len(data), path, line)
        if seen[i]:
            raise line_error(path, line, f"the id {i} has a row already")
        seen[i] = True
        require_path(cells["path"], data.images, i, path, line)

        given = int(data.labels[i])
        if baseline:
            written = _Row(given, int(baseline.noise_types[i]), int(baseline.suggested[i]))
            row = _parse_row(cells, written.label, written.suggested, names, path, line)
            if row == written:
                _require_same_probabilities(cells, baseline.probabilities[i].tolist(), path, line)
            by_hand[i] = row != written
        else:
            row = _parse_row(cells, given, NOBODY, names, path, line)
            written = _infer_written(row, given, cells)

        noise_types[i] = row.noise_type
        labels[i] = _destination(row, written, path, line)
        if by_hand[i] and row.noise_type == CLOSED and labels[i] == NOBODY:  # It could mean "leave it", or "drop it".
            raise line_error(path, line, "a closed image needs a suggested_label. Or make its verdict clean, or drop")
    require_all_rows(path, seen, data.images.source_name, "To drop an image, make its verdict drop.")
    reasons = baseline.reasons if baseline else np.full(len(data), Reason.NONE)
    return SampleEdits(noise_types, labels, by_hand, reasons)


def unedited_samples(baseline: Baseline) -> SampleEdits:
    """What `read_samples` gives for the table as the audit wrote it."""
    labels = baseline.labels()
    return SampleEdits(baseline.noise_types, labels, np.zeros(len(labels), bool), baseline.reasons)


def _parse_row(cells: dict[str, str], given: int, suggested: int, names: Names, path: Path, line: int) -> _Row:
    """`given` and `suggested` are the labels that the audit wrote."""
    noise_type = _VERDICTS.get(cells["verdict"].strip().lower())
    if noise_type is None:
        cure = "Type clean to keep the image under its label, or drop"
        raise line_error(path, line, f"the verdict is clean, closed or open, not '{cells['verdict']}'. {cure}")
    label = names.find_edited(cells["label"], given, path, line)
    if label == NOBODY and noise_type != OPEN:
        raise line_error(path, line, "the label is empty. To drop the image, make its verdict drop")
    suggestion = names.find_edited(cells["suggested_label"], suggested, path, line)
    return _Row(given if label == NOBODY else label, noise_type, suggestion)


def _destination(row: _Row, written: _Row, path: Path, line: int) -> int:
    """The label that the image gets, or `NOBODY`. A cell that differs from what was `written` overrules the rest."""
    asked = set()
    if row.label != written.label:
        asked.add(row.label)
    if row.suggested not in (written.suggested, NOBODY):
        asked.add(row.suggested)

    by_verdict = {CLEAN: row.label, CLOSED: row.suggested, OPEN: NOBODY}[row.noise_type]
    # "closed" says only that the image is somebody else's, and either of the other cells may say whose.
    if row.noise_type not in (written.noise_type, CLOSED):
        asked.add(by_verdict)

    if len(asked) > 1:
        cure = "To move the image, make the verdict closed and name one identity. To keep or drop it, name none"
        raise line_error(path, line, f"the edits of label, verdict and suggested_label disagree. {cure}")
    return asked.pop() if asked else by_verdict


def _infer_written(row: _Row, given: int, cells: dict[str, str]) -> _Row:
    """What an audit with no baseline wrote. Its verdict was the likeliest, and only "closed" had a suggestion."""
    probabilities = [_probability(cells[column]) for column in _PROBABILITIES]
    if all(probability is None for probability in probabilities):  # The user removed those columns.
        noise_type = row.noise_type if row.suggested == NOBODY else CLOSED
    else:
        # Where the point separates thousands, a spreadsheet makes 10000 of 1.0000.
        noise_type = int(np.argmax([1 if probability is None else probability for probability in probabilities]))
    return _Row(given, noise_type, row.suggested if noise_type == CLOSED else NOBODY)


def _require_same_probabilities(cells: dict[str, str], written: list[float], path: Path, line: int) -> None:
    for column, expected in zip(_PROBABILITIES, written, strict=True):
        found = _probability(cells[column])
        if found is not None and abs(found - expected) > _ROUNDING:
            problem = f"{column} was {expected:.2f}, and changing it has no effect. Edit the verdict"
            raise line_error(path, line, problem)


def _probability(cell: str) -> float | None:
    """The number from 0 to 1 in `cell`, if it holds one."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if 0 <= number <= 1 else None
