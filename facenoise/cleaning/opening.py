"""Opens an audit's folder, and upgrades an audit from the first release, so that other code sees only one format."""

from pathlib import Path
from typing import Any

import numpy as np

from facenoise.auditing.cells import ANSWERS, Names, parse_number
from facenoise.auditing.findings import StoredAudit, other_data_error, read_findings
from facenoise.auditing.reasons import Reason
from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES, read_stamp
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.cleaning.edits import read_duplicates, read_identities
from facenoise.cleaning.sample_edits import PROBABILITIES, SampleRow, destination, parse_row, sample_rows
from facenoise.data.dataset import Dataset
from facenoise.data.images import TEXT
from facenoise.data.noise_types import CLEAN, CLOSED, NOISE_TYPES, OPEN
from facenoise.errors import require
from facenoise.files import sha256_of
from facenoise.noise.estimate import MIN_CLASS_SIZE
from facenoise.progress import log


def open_audit(folder: Path, data: Dataset) -> StoredAudit:
    """Open the audit of `data` that is in `folder`. The folder is never changed.

    Raises:
        UserError: If a file is missing or damaged, or `data` has other labels than the audited set.
    """
    stamp = read_stamp(folder)
    if "baseline" in stamp:
        return read_findings(folder, stamp, data)
    if stamp.get("fingerprint") != data.fingerprint():
        raise other_data_error(folder, "some images or labels differ")
    log.warning("This older audit has no checksums. Every path and label is checked, but only some images' bytes.")
    return rebuild_findings(folder, stamp, data)


def check_reliable(kind: str, folder: Path, stamp: dict[str, Any], *, force: bool) -> None:
    """Refuse an unreliable result, or only warn of it if `force` is set. `kind` names the command that wrote it."""
    if stamp.get("reliable"):
        return
    cause = stamp.get("unreliable_because")
    problem = f'The {kind} in {folder} is unreliable: "{cause}"' if cause else f"The {kind} in {folder} is unreliable."
    require(force, f"{problem} Applying it could ruin the set. Use another model, or give --force.")
    log.warning("%s It is applied because of --force.", problem)


def rebuild_findings(folder: Path, stamp: dict[str, Any], data: Dataset) -> StoredAudit:
    """Rebuild the findings of an audit from the first release, which stored only its tables.

    The user's edits cannot all be told from the original verdicts, so the tables as they stand become the verdicts.
    """
    names = Names(data.classes)
    rows = read_identities(folder / IDENTITIES, names)
    identities = [rows[label] for label in range(len(names.classes))]
    given = data.labels.astype(np.int64)
    noise_types, labels = _read_verdicts(folder / SAMPLES, data, names)
    has_duplicates = (folder / DUPLICATES).is_file()
    no_scores = np.full(len(data), np.nan, np.float32)
    audit = Audit(
        classes=np.array(names.classes, TEXT),
        found_in=np.empty(0, np.int64),
        same_as=np.array([names.find_edited(row.same_as, NOBODY, folder / IDENTITIES, row.line) for row in identities]),
        near_miss=np.full(len(identities), NOBODY),
        similarity=np.full(len(identities), np.nan),
        checked=np.bincount(given, minlength=len(identities)) >= MIN_CLASS_SIZE,
        stranger_images=np.zeros(len(identities)),
        given=given,
        noise_types=noise_types,
        reasons=np.full(len(data), Reason.NONE, np.uint8),
        probabilities=np.eye(len(NOISE_TYPES), dtype=np.float32)[noise_types],
        own_scores=no_scores,
        nearest_other=np.where(labels == NOBODY, given, labels),
        other_scores=no_scores,
        shows_stranger=np.zeros(len(data), bool),
        duplicate_of=read_duplicates(folder / DUPLICATES, data, names)
        if has_duplicates
        else np.full(len(data), NOBODY),
        overlap=stamp.get("overlap", 0),
        unreliable_because=None if stamp.get("reliable") else "The model can hardly tell these people apart.",
    )
    second_person = np.array([ANSWERS.get(row.second_person) for row in identities])
    stamp = stamp | {"samples_sha256": sha256_of(folder / SAMPLES)}
    return StoredAudit(folder, stamp, audit, data.images.contents.checksums, second_person)


def _read_verdicts(path: Path, data: Dataset, names: Names) -> tuple[np.ndarray, np.ndarray]:
    """Return (N,) the verdicts in an old samples.csv, and (N,) the label that each image gets, or `NOBODY`."""
    is_closed = np.zeros(len(data), bool)
    labels = np.full(len(data), NOBODY)
    for i, line, cells in sample_rows(path, data):
        given = int(data.labels[i])
        row = parse_row(cells, given, NOBODY, names, path, line)
        labels[i] = destination(row, _original_row(row, given, cells), path, line)
        is_closed[i] = row.noise_type != OPEN
    noise_types = np.select([labels == data.labels, is_closed | (labels != NOBODY)], [CLEAN, CLOSED], OPEN)
    return noise_types.astype(np.uint8), labels


def _original_row(row: SampleRow, given: int, cells: dict[str, str]) -> SampleRow:
    """Infer what the first release wrote in a row: the most probable verdict, with a suggestion only if "closed"."""
    probabilities = np.array([parse_number(cells[column]) for column in PROBABILITIES])
    if np.isnan(probabilities).all():  # The user has removed these columns.
        noise_type = row.noise_type if row.suggested == NOBODY else CLOSED
    else:
        # A spreadsheet that uses a full stop between thousands turns 1.0000 into 10000, or into text. Both must win.
        noise_type = int(np.nan_to_num(probabilities, nan=1).argmax())
    return SampleRow(given, noise_type, row.suggested if noise_type == CLOSED else NOBODY)
