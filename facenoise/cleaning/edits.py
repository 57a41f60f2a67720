"""Turns a user's edits of an audit's tables into decisions. Every edit is either obeyed or refused, never ignored."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.auditing.cells import ANSWERS, Names, image_id, read_rows, require_all_rows
from facenoise.auditing.findings import StoredAudit
from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.decisions import IDENTITY, IMAGE, Decision, Step
from facenoise.cleaning.outcome import Outcome
from facenoise.cleaning.sample_edits import read_samples
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import from_cell, line_error
from facenoise.errors import UserError
from facenoise.noise.split_identities import follow_to_roots


class IdentityRow(NamedTuple):
    """The cells of a row of identities.csv that a user might edit."""

    line: int
    same_as: str
    dropped: bool
    second_person: str


def read_edits(stored: StoredAudit, data: Dataset) -> Step:
    """Return the decisions that a user made by editing the tables of an audit of `data`.

    Raises:
        UserError: If a table is missing, or an edit cannot be obeyed.
    """
    audit = stored.audit
    path = stored.folder / IDENTITIES
    names = Names(audit.classes)
    rows = read_identities(path, names)
    _require_same_second_person(path, rows, stored.second_person)

    added = range(len(audit.classes), len(names.classes))
    edits = [Decision(IDENTITY, label, "create", name=names.classes[label]) for label in added]
    edits += _merges(path, rows, names, np.pad(audit.same_as, (0, len(added)), constant_values=NOBODY))
    edits += [Decision(IDENTITY, label, "drop") for label, row in rows.items() if row.dropped]
    edits += read_samples(stored, data, names)
    _require_added_are_used(path, rows, names, unused=set(added) - {edit.other for edit in edits})
    edits += _copies(stored, data, names)
    if edits:
        _require_edits_hold(stored.folder, data, Outcome(audit, edits))
    return edits


def _merges(path: Path, rows: dict[int, IdentityRow], names: Names, written: np.ndarray) -> Step:
    """Return the decisions for the edits of the column same_as, in which the audit wrote the (c,) labels `written`."""
    undone = []
    made = []
    for label, row in sorted(rows.items()):
        before = int(written[label])
        after = names.find_edited(row.same_as, before, path, row.line)
        if before not in (after, NOBODY):
            undone.append(Decision(IDENTITY, label, "separate", before))
        if after not in (before, label, NOBODY):
            made.append(Decision(IDENTITY, label, "same_as", after))
    return undone + made


def read_identities(path: Path, names: Names) -> dict[int, IdentityRow]:
    """Return the row of every identity, by label. A row with an unknown name adds an identity to `names`."""
    audited_classes = len(names.classes)
    rows = {}
    for line, cells in read_rows(path, "label", "same_as", "drop", optional=("second_person",)):
        name = cells["label"]
        is_new = name.strip() and not names.matches(name)
        label = names.add(from_cell(name)) if is_new else names.find(name, path, line)
        if label in rows:
            raise line_error(path, line, f"'{name}' has a row already. If a spreadsheet changed it, import it as text")

        dropped = ANSWERS.get(cells["drop"].strip().lower())
        if dropped is None:
            raise line_error(path, line, f"drop is yes or no, not '{cells['drop']}'")
        rows[label] = IdentityRow(line, cells["same_as"], dropped, cells["second_person"].strip().lower())

    seen = np.isin(np.arange(audited_classes), list(rows))
    cure = "To drop an identity, set drop to yes. To rename it, add a row with the new name, and make that its same_as."
    require_all_rows(path, seen, lambda label: names.classes[label], cure)
    return rows


def _require_same_second_person(path: Path, rows: dict[int, IdentityRow], written: np.ndarray) -> None:
    """Refuse an edit of the column second_person, because the user would expect it to have an effect."""
    for label, row in rows.items():
        if row.second_person and label < len(written) and ANSWERS.get(row.second_person) != written[label]:
            problem = f"changing second_person has no effect. Edit the images' rows in {SAMPLES}"
            raise line_error(path, row.line, problem)


def _require_added_are_used(path: Path, rows: dict[int, IdentityRow], names: Names, unused: set[int]) -> None:
    """Refuse an added row that drops or merges an identity with no images, because its name is probably mistyped."""
    for label in sorted(unused):
        row = rows[label]
        if row.dropped or row.same_as.strip():
            raise line_error(path, row.line, f"'{names.classes[label]}' has no images to drop or merge. Check the name")


def _require_edits_hold(folder: Path, data: Dataset, edited: Outcome) -> None:
    """Refuse an edit in one table that another table would undo."""
    stays = edited.labels != NOBODY
    kept_in_vain = edited.by_hand & (edited.placed != NOBODY) & edited.is_dropped[edited.placed]
    if kept_in_vain.any():
        name = data.images.source_name(int(kept_in_vain.argmax()))
        raise UserError(
            f"{folder / SAMPLES} was edited to keep {name}, but {IDENTITIES} drops the identity that it would be in. "
            "Make its verdict drop, move it, or keep the identity."
        )
    has_no_label = (
        edited.by_hand & (edited.placed != NOBODY) & (edited.person[edited.placed] == edited.audit.unlabelled)
    )
    if has_no_label.any():
        name = data.images.source_name(int(has_no_label.argmax()))
        raise UserError(f"{folder / SAMPLES} was edited to keep {name}, which has no label. Give it a suggested_label.")
    listed_in_vain = edited.copy_by_hand & stays
    if listed_in_vain.any():
        name = data.images.source_name(int(listed_in_vain.argmax()))
        raise UserError(
            f"{folder / DUPLICATES} was edited to drop {name}, but its original does not stay under the same label. "
            f"Delete that row. To drop the image all the same, make its verdict drop in {SAMPLES}."
        )


def _copies(stored: StoredAudit, data: Dataset, names: Names) -> Step:
    """Return the decisions for the rows of duplicates.csv that were deleted, and then for those added or changed."""
    path = stored.folder / DUPLICATES
    if not path.is_file():
        return []
    originals = read_duplicates(path, data, names)
    edited = np.flatnonzero(originals != stored.audit.duplicate_of).tolist()
    deleted = [Decision(IMAGE, i, "distinct") for i in edited if stored.audit.duplicate_of[i] != NOBODY]
    return deleted + [Decision(IMAGE, i, "copy", int(originals[i])) for i in edited if originals[i] != NOBODY]


def read_duplicates(path: Path, data: Dataset, names: Names) -> np.ndarray:
    """Return (N,) the original of each copy that duplicates.csv lists, and `NOBODY` for the other images."""

    def checked_id(cells: dict[str, str], prefix: str, line: int) -> int:
        """Return the id of the copy or of the original. Its label may be left out, but must not disagree."""
        i = image_id(cells[f"{prefix}id"], cells[f"{prefix}path"], data.images, path, line)
        label = cells[f"{prefix}label"]
        if label.strip() and data.labels[i] not in names.matches(label):
            raise line_error(path, line, f"image {i} is not labelled '{label}'. To move it, edit {SAMPLES}")
        return i

    originals = np.full(len(data), NOBODY)
    descriptions = ("path", "label", "original_path", "original_label")
    for line, cells in read_rows(path, "id", "original_id", optional=descriptions):
        copy = checked_id(cells, "", line)
        original = checked_id(cells, "original_", line)
        if originals[copy] not in (NOBODY, original):
            raise line_error(path, line, f"the id {copy} has a row already")
        originals[copy] = original

    # Images that are listed as copies of each other would all be dropped.
    ends = follow_to_roots(np.where(originals == NOBODY, np.arange(len(data)), originals))
    in_loop = ends[originals[ends] != NOBODY]
    if len(in_loop):
        raise UserError(f"{path} makes image {in_loop.max()} a copy of itself. Delete the row of the one to keep.")
    return originals
