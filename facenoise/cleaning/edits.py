"""Reads an audit back, after a person has edited it and a spreadsheet has saved it. No edit is ignored."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from facenoise.auditing.cells import ANSWERS, Names, parse_id, read_rows, require_all_rows, require_path, require_table
from facenoise.auditing.contested import with_new_labels
from facenoise.auditing.findings import BASELINE, NOBODY, Baseline, find_difference, read_baseline
from facenoise.auditing.tables import AUDIT_FORMAT, DUPLICATES, IDENTITIES, SAMPLES, STAMP
from facenoise.cleaning.sample_edits import SampleEdits, read_samples, unedited_samples
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import from_cell, line_error
from facenoise.data.images import TEXT
from facenoise.errors import UserError, require
from facenoise.files import read_json, sha256_of
from facenoise.progress import log


@dataclass(frozen=True)
class Edits:
    """What an audit's tables say about N images and c identities.

    Attributes:
        classes: (c,) the data's, then the audit's new identities, then any that the user added.
        samples: Where each image is to go, before identities are merged or dropped.
        same_as: (c,) the class that each is to be merged into, or `NOBODY`.
        merged_by_hand: (c,) bool, whether a user typed its `same_as`.
        dropped: (c,) bool, whether the whole identity is to go.
        originals: (N,) the image that each is a copy of, if copies are to be dropped. Otherwise `NOBODY`.
        copy_by_hand: (N,) bool, whether a user named that original.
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
        """(c,) the class that each ends up in, after any chain of merges."""
        return _merge_identities(self.same_as, self.merged_by_hand)


class _IdentityRow(NamedTuple):
    line: int
    same_as: str
    dropped: bool


def open_audit(folder: Path, data: Dataset, *, force: bool) -> tuple[dict[str, Any], Baseline | None]:
    """Return the audit.json and the baseline of the audit in `folder`, once it is known to apply to `data`.

    Args:
        folder: What `facenoise audit` wrote.
        data: The data set to clean. All its images are read.
        force: Accept an unreliable audit.

    Raises:
        UserError: If a file is missing, or the audit is unreliable or not of `data`.
    """
    stamp = read_stamp(folder)
    check_reliable("audit", folder, stamp, force=force)
    baseline = read_baseline(folder / BASELINE) if "baseline" in stamp else None  # Older audits have none.
    _require_same_data(folder, stamp, baseline, data)
    return stamp, baseline


def read_tables(
    folder: Path, stamp: dict[str, Any], baseline: Baseline | None, data: Dataset, *, drop_duplicates: bool
) -> Edits:
    """Read the tables of an audit of `data`. The table of duplicates counts only with `drop_duplicates`.

    Raises:
        UserError: If a table is missing, or an edit cannot be obeyed.
    """
    audited_classes = with_new_labels(data.classes, baseline.found_in) if baseline else data.classes
    names = Names(audited_classes)
    rows = _read_identities(folder / IDENTITIES, names, baseline)
    same_as, merged_by_hand = _read_same_as(folder / IDENTITIES, rows, names, baseline)
    require_table(folder / SAMPLES)
    if baseline and sha256_of(folder / SAMPLES) == stamp["samples_sha256"]:  # A million rows take long to parse.
        samples = unedited_samples(baseline)
    else:
        samples = read_samples(folder / SAMPLES, data, names, baseline)
    _require_added_are_used(folder / IDENTITIES, rows, names, len(audited_classes), samples.labels, same_as)
    originals, copy_by_hand = _copies(folder / DUPLICATES, data, names, baseline, drop_duplicates=drop_duplicates)
    return Edits(
        classes=np.array(names.classes, TEXT),
        samples=samples,
        same_as=same_as,
        merged_by_hand=merged_by_hand,
        dropped=np.array([rows[label].dropped for label in range(len(names.classes))], bool),
        originals=originals,
        copy_by_hand=copy_by_hand,
    )


def read_stamp(folder: Path) -> dict[str, Any]:
    """An audit's audit.json."""
    require((folder / STAMP).is_file(), f"{folder} has no {STAMP}. Give a folder that `facenoise audit` wrote.")
    return read_json(folder / STAMP, AUDIT_FORMAT)


def check_reliable(kind: str, folder: Path, stamp: dict[str, Any], *, force: bool) -> None:
    """Refuses an unreliable "audit" or "overlap", or with `force` only warns of it."""
    if stamp.get("reliable"):
        return
    cause = stamp.get("unreliable_because")
    problem = f'The {kind} in {folder} is unreliable: "{cause}"' if cause else f"The {kind} in {folder} is unreliable."
    require(force, f"{problem} Applying it could ruin the set. Use another model, or give --force.")
    log.warning("%s It is applied because of --force.", problem)


def _require_same_data(folder: Path, stamp: dict[str, Any], baseline: Baseline | None, data: Dataset) -> None:
    difference = None
    if baseline:
        difference = find_difference(baseline, data)
    elif stamp.get("fingerprint") != data.fingerprint():
        audited = f"{stamp.get('images')} images of {stamp.get('classes')} classes"
        difference = f"{audited}; this has {len(data)} of {len(data.classes)}, and another fingerprint"
    require(not difference, f"{folder} is an audit of other data ({difference}). Audit this data first.")
    if not baseline:
        log.warning("This older audit has no checksums. Every path and label is checked, but only some images' bytes.")


def _read_identities(path: Path, names: Names, baseline: Baseline | None) -> dict[int, _IdentityRow]:
    """Every identity's row, by label. A row with an unknown name adds a class to `names`."""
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
        rows[label] = _IdentityRow(line, cells["same_as"], dropped)

        second_person = cells["second_person"].strip().lower()
        has_finding = second_person and label < audited_classes
        if baseline and has_finding and ANSWERS.get(second_person) != baseline.second_person[label]:
            raise line_error(path, line, f"changing second_person has no effect. Edit the images' rows in {SAMPLES}")

    seen = np.isin(np.arange(audited_classes), list(rows))
    cure = "To drop an identity, set drop to yes. To rename it, add a row with the new name, and make that its same_as."
    require_all_rows(path, seen, lambda label: names.classes[label], cure)
    return rows


def _read_same_as(
    path: Path, rows: dict[int, _IdentityRow], names: Names, baseline: Baseline | None
) -> tuple[np.ndarray, np.ndarray]:
    """(c,) the label in each identity's `same_as` or `NOBODY`, and (c,) whether a user typed it."""
    written = np.full(len(names.classes), NOBODY)
    if baseline:
        written[: len(baseline.same_as)] = baseline.same_as
    same_as = np.full(len(names.classes), NOBODY)
    for label, row in rows.items():
        same_as[label] = names.find_edited(row.same_as, int(written[label]), path, row.line)
    is_typed = (same_as != NOBODY) & (same_as != written)
    return same_as, is_typed & (baseline is not None)


def _merge_identities(same_as: np.ndarray, by_hand: np.ndarray) -> np.ndarray:
    """(c,) the class that each ends up in, by union-find, so that "A is B" with "B is A" makes no loop."""
    parent = np.arange(len(same_as))

    def root(label: int) -> int:
        while parent[label] != label:
            label = parent[label]
        return label

    # In such a loop the first merge decides the name, so the user's go first.
    by_audit = (same_as != NOBODY) & ~by_hand
    for label in (*np.flatnonzero(by_hand), *np.flatnonzero(by_audit)):
        parent[root(label)] = root(same_as[label])
    merged = np.flatnonzero(parent != np.arange(len(parent)))
    parent[merged] = [root(label) for label in merged.tolist()]
    return parent


def _require_added_are_used(
    path: Path, rows: dict[int, _IdentityRow], names: Names, audited_classes: int, *uses: np.ndarray
) -> None:
    """A row that drops or merges an identity with no images most likely has a mistyped name."""
    added = np.arange(audited_classes, len(names.classes))
    for label in added[~np.isin(added, np.concatenate(uses))].tolist():
        row = rows[label]
        if row.dropped or row.same_as.strip():
            raise line_error(path, row.line, f"'{names.classes[label]}' has no images to drop or merge. Check the name")


def _copies(
    path: Path, data: Dataset, names: Names, baseline: Baseline | None, *, drop_duplicates: bool
) -> tuple[np.ndarray, np.ndarray]:
    """`Edits.originals` and `Edits.copy_by_hand`. Without `drop_duplicates`, the table is read only to notice edits."""
    no_copies = np.full(len(data), NOBODY)
    can_notice_edits = baseline is not None and path.is_file()
    originals = _read_duplicates(path, data, names) if drop_duplicates or can_notice_edits else no_copies
    written = baseline.duplicate_of if baseline else originals
    by_hand = (originals != NOBODY) & (originals != written)
    if drop_duplicates:
        return originals, by_hand
    require(not by_hand.any(), f"{path} has added or changed rows, which count only with --drop-duplicates. Give that.")
    return no_copies, by_hand


def _read_duplicates(path: Path, data: Dataset, names: Names) -> np.ndarray:
    """(N,) the original of each copy in duplicates.csv, or `NOBODY`. A user deletes the rows that are no copies."""

    def image_id(cells: dict[str, str], prefix: str, line: int) -> int:
        """The id of the copy or the original. Its path and label may be left out, but must not disagree."""
        i = parse_id(cells[f"{prefix}id"], len(data), path, line)
        if cells[f"{prefix}path"].strip():
            require_path(cells[f"{prefix}path"], data.images, i, path, line)
        label = cells[f"{prefix}label"]
        if label.strip() and data.labels[i] not in names.matches(label):
            raise line_error(path, line, f"image {i} is not labelled '{label}'. To move it, edit {SAMPLES}")
        return i

    originals = np.full(len(data), NOBODY)
    descriptions = ("path", "label", "original_path", "original_label")
    for line, cells in read_rows(path, "id", "original_id", optional=descriptions):
        copy = image_id(cells, "", line)
        original = image_id(cells, "original_", line)
        if originals[copy] not in (NOBODY, original):
            raise line_error(path, line, f"the id {copy} has a row already")
        originals[copy] = original
    _require_no_loop(path, originals)
    return originals


def _require_no_loop(path: Path, originals: np.ndarray) -> None:
    """Images that are listed as copies of each other would all be dropped."""
    # Each pass doubles the steps taken from copy to original. After N steps, only a loop has not ended.
    reached = originals
    for _ in range(len(originals).bit_length()):
        reached = np.where(reached == NOBODY, NOBODY, reached[reached])
    if (reached != NOBODY).any():
        raise UserError(f"{path} makes image {reached.max()} a copy of itself. Delete the row of the one to keep.")
