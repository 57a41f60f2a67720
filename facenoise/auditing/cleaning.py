"""Applies an audit to its data: drop, relabel, merge."""

from pathlib import Path

import numpy as np

from facenoise.auditing.baseline import NOBODY
from facenoise.auditing.changes import Change, Changes
from facenoise.auditing.edits import Edits, read_edits
from facenoise.auditing.reasons import JUNK
from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES
from facenoise.data.dataset import Dataset
from facenoise.data.noise_types import OPEN
from facenoise.errors import UserError, require
from facenoise.progress import log


def apply_audit(changes: Changes, audit: Path, *, drop_duplicates: bool = False, force: bool = False) -> None:
    """Records what an audit's tables, as a user has left them, do to each image, and logs it.

    Args:
        changes: Of the audited data set, with none recorded yet.
        audit: The folder that `facenoise audit` wrote.
        drop_duplicates: Also drop a near-duplicate, if its original stays under the same label.
        force: Accept an audit that says it is unreliable.

    Raises:
        UserError: If the audit is unreliable or of other data, has a bad edit, or drops every image.
    """
    data = changes.source
    edits = read_edits(audit, data, drop_duplicates=drop_duplicates, force=force)
    labels = _merged_labels(edits)
    is_copy = (edits.originals != NOBODY) & (labels[edits.originals] == labels)
    _require_edits_hold(audit, data, edits, labels, is_copy)

    changes.classes = edits.classes
    changes.person = edits.person
    changes.record(np.where(is_copy, NOBODY, labels), _reasons(edits, data.labels, labels, is_copy))
    require((changes.labels != NOBODY).any(), f"The audit in {audit} drops every image. Check its verdicts.")

    changes.announce("The audit")
    if overruled := edits.samples.by_hand.sum():
        log.info("Rows of %s that were edited by hand: %s.", SAMPLES, f"{overruled:,}")
    changes.warn_of_emptied(edits.dropped)


def _reasons(edits: Edits, given: np.ndarray, labels: np.ndarray, is_copy: np.ndarray) -> dict[Change, np.ndarray]:
    """(N,) where each kind of change applies. `labels` is from `_merged_labels`."""
    samples = edits.samples
    is_open_set = (samples.noise_types == OPEN) & (samples.labels == NOBODY)
    is_moved = samples.labels != given
    is_merged = labels != given
    return {
        Change("drop", "manual drop"): samples.by_hand & (samples.labels == NOBODY),
        **{Change("drop", junk.text): is_open_set & (samples.reasons == junk.text) for junk in JUNK},
        Change("drop", "open-set"): is_open_set,
        Change("drop", "closed-set, with no suggested label"): samples.labels == NOBODY,
        Change("drop", "its identity is dropped"): labels == NOBODY,
        Change("drop", "manual drop of a duplicate"): is_copy & edits.copy_by_hand,
        Change("drop", "near-duplicate"): is_copy,
        Change("relabel", "manual relabel"): is_moved & samples.by_hand,
        Change("relabel", "it shows another identity"): is_moved,
        Change("merge", "manual merge"): is_merged & edits.merged_by_hand[given],
        Change("merge", "two names of one person"): is_merged,
    }


def _merged_labels(edits: Edits) -> np.ndarray:
    """(N,) each image's label once identities are merged, or `NOBODY` if it or its identity is dropped."""
    labels = edits.samples.labels
    person = edits.person[labels]
    dropped = (labels == NOBODY) | edits.dropped[labels] | edits.dropped[person]
    return np.where(dropped, NOBODY, person)


def _require_edits_hold(audit: Path, data: Dataset, edits: Edits, labels: np.ndarray, is_copy: np.ndarray) -> None:
    """Refuses an edit in one table that another table would undo. `labels` is from `_merged_labels`."""
    kept_in_vain = edits.samples.by_hand & (edits.samples.labels != NOBODY) & (labels == NOBODY)
    if kept_in_vain.any():
        name = data.images.source_name(int(kept_in_vain.argmax()))
        raise UserError(
            f"{audit / SAMPLES} was edited to keep {name}, but {IDENTITIES} drops the identity that it would be in. "
            "Make its verdict drop, move it, or keep the identity."
        )
    listed_in_vain = edits.copy_by_hand & ~is_copy & (labels != NOBODY)
    if listed_in_vain.any():
        name = data.images.source_name(int(listed_in_vain.argmax()))
        raise UserError(
            f"{audit / DUPLICATES} was edited to drop {name}, but its original does not stay under the same label. "
            f"Delete that row. To drop the image all the same, make its verdict drop in {SAMPLES}."
        )
