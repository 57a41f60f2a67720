"""Reads an audit's tables back after a user has edited them. Every edit is either obeyed or refused, never ignored."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.auditing.cells import ANSWERS, Names, image_id, read_rows, require_all_rows
from facenoise.auditing.findings import StoredAudit
from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.sample_edits import SampleEdits, read_samples
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import from_cell, line_error
from facenoise.data.images import TEXT
from facenoise.errors import UserError, require
from facenoise.noise.split_identities import follow_to_roots


@dataclass(frozen=True)
class Edits:
    """What an audit's tables say about N images and c identities.

    Attributes:
        classes: (c,) the data's identities, then the audit's new identities, then any that the user added.
        samples: The label of each image, before identities are merged or dropped.
        same_as: (c,) the identity that each identity is merged into, or `NOBODY`.
        merged_by_hand: (c,) whether a user typed the identity's `same_as`.
        dropped: (c,) whether the whole identity is dropped.
        originals: (N,) the image that each image is a copy of, if copies are to be dropped. Otherwise it is `NOBODY`.
        copy_by_hand: (N,) whether a user named the image's original.
    """

    classes: np.ndarray
    samples: SampleEdits
    same_as: np.ndarray
    merged_by_hand: np.ndarray
    dropped: np.ndarray
    originals: np.ndarray
    copy_by_hand: np.ndarray

    @cached_property
    def person(self) -> np.ndarray:
        """Return (c,) the identity that each identity ends up in, after any chain of merges."""
        every_label = np.arange(len(self.same_as))
        parents = np.where(self.same_as == NOBODY, every_label, self.same_as)
        while True:
            ends = follow_to_roots(parents)
            in_loop = np.unique(ends[parents[ends] != ends])
            if not len(in_loop):
                return ends
            # "A is B" together with "B is A" is a loop. Undo one of its merges, and preferably one of the audit's.
            by_audit = in_loop[~self.merged_by_hand[in_loop]]
            undone = (by_audit if len(by_audit) else in_loop)[-1]
            parents[undone] = undone


class IdentityRow(NamedTuple):
    """The cells of a row of identities.csv that a user might edit."""

    line: int
    same_as: str
    dropped: bool
    second_person: str


def read_edits(stored: StoredAudit, data: Dataset, *, drop_duplicates: bool) -> Edits:
    """Read the tables of an audit of `data`. The table of duplicates takes effect only with `drop_duplicates`.

    Raises:
        UserError: If a table is missing, or an edit cannot be obeyed.
    """
    audit = stored.audit
    path = stored.folder / IDENTITIES
    names = Names(audit.classes)
    rows = read_identities(path, names)
    _require_same_second_person(path, rows, stored.second_person)

    written = np.pad(audit.same_as, (0, len(names.classes) - len(audit.classes)), constant_values=NOBODY)
    same_as = np.full(len(names.classes), NOBODY)
    for label, row in rows.items():
        same_as[label] = names.find_edited(row.same_as, int(written[label]), path, row.line)

    samples = read_samples(stored, data, names)
    _require_added_are_used(path, rows, names, len(audit.classes), used=np.concatenate([samples.labels, same_as]))
    originals, copy_by_hand = _copies(stored, data, names, drop_duplicates=drop_duplicates)
    return Edits(
        classes=np.array(names.classes, TEXT),
        samples=samples,
        same_as=same_as,
        merged_by_hand=(same_as != NOBODY) & (same_as != written),
        dropped=np.array([rows[label].dropped for label in range(len(names.classes))], bool),
        originals=originals,
        copy_by_hand=copy_by_hand,
    )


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


def _require_added_are_used(
    path: Path, rows: dict[int, IdentityRow], names: Names, audited_classes: int, used: np.ndarray
) -> None:
    """Refuse an added row that drops or merges an identity with no images, because its name is probably mistyped."""
    added = np.arange(audited_classes, len(names.classes))
    for label in added[~np.isin(added, used)].tolist():
        row = rows[label]
        if row.dropped or row.same_as.strip():
            raise line_error(path, row.line, f"'{names.classes[label]}' has no images to drop or merge. Check the name")


def _copies(
    stored: StoredAudit, data: Dataset, names: Names, *, drop_duplicates: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Edits.originals` and `Edits.copy_by_hand`. Without `drop_duplicates`, an edited table is refused."""
    path = stored.folder / DUPLICATES
    no_copies = np.full(len(data), NOBODY)
    originals = read_duplicates(path, data, names) if drop_duplicates or path.is_file() else no_copies
    by_hand = (originals != NOBODY) & (originals != stored.audit.duplicate_of)
    if drop_duplicates:
        return originals, by_hand
    require(not by_hand.any(), f"{path} has added or changed rows, which count only with --drop-duplicates. Give that.")
    return no_copies, by_hand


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
