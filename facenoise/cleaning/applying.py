"""Applies an audit to its data: drop, relabel, merge."""

from pathlib import Path

import numpy as np

from facenoise.auditing.findings import NOBODY
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES
from facenoise.cleaning.changes import Change, Changes
from facenoise.cleaning.decisions import DECISIONS, Decisions
from facenoise.cleaning.edits import Edits, open_audit, read_tables
from facenoise.data.dataset import Dataset
from facenoise.data.noise_types import OPEN
from facenoise.errors import UserError, require
from facenoise.progress import log


def apply_audit(changes: Changes, audit: Path, *, drop_duplicates: bool = False, force: bool = False) -> None:
    """Records what an audit's tables and decisions, as a user has left them, do to each image, and logs it.

    Args:
        changes: Of the audited data set, with none recorded yet.
        audit: The folder that `facenoise audit` wrote.
        drop_duplicates: Also drop a near-duplicate, if its original stays under the same label.
        force: Accept an audit that says it is unreliable.

    Raises:
        UserError: If the audit is unreliable or of other data, has a bad edit, or drops every image.
    """
    data = changes.source
    stamp, baseline = open_audit(audit, data, force=force)
    edits = read_tables(audit, stamp, baseline, data, drop_duplicates=drop_duplicates)
    _require_edits_hold(audit, data, edits)
    if edited := edits.samples.by_hand.sum():
        log.info("Rows of %s that were edited by hand: %s.", SAMPLES, f"{edited:,}")
    if (audit / DECISIONS).exists():
        edits = _overruled(edits, Decisions(audit, data, baseline))

    record_edits(changes, edits)
    require((changes.labels != NOBODY).any(), f"The audit in {audit} drops every image. Check its verdicts.")
    changes.announce("The audit")
    changes.warn_of_emptied(edits.dropped)


def record_edits(changes: Changes, edits: Edits) -> None:
    """Records in `changes`, which has none yet, what the `edits` do to each image."""
    labels, is_copy = _outcome(edits)
    changes.classes = edits.classes
    changes.person = edits.person
    changes.record(np.where(is_copy, NOBODY, labels), _reasons(edits, changes.source.labels, labels, is_copy))


def _overruled(edits: Edits, decisions: Decisions) -> Edits:
    """The edits after the decisions. It warns where a decision undoes what somebody typed in a table."""
    decided = decisions.applied_to(edits)
    log.info("Decisions from the review: %s.", f"{sum(map(len, decisions.steps)):,}")
    undone = (
        np.sum(edits.samples.by_hand & (decided.samples.labels != edits.samples.labels))
        + np.sum(edits.merged_by_hand & (decided.same_as != edits.same_as))
        + np.sum(edits.dropped & ~decided.dropped)
    )
    if undone:
        log.warning("Edits of the tables that a decision in %s overrules: %s.", decisions.path, f"{undone:,}")
    return decided


def _reasons(edits: Edits, given: np.ndarray, labels: np.ndarray, is_copy: np.ndarray) -> dict[Change, np.ndarray]:
    """(N,) where each kind of change applies. `labels` and `is_copy` are the `_outcome`."""
    samples = edits.samples
    is_open_set = (samples.noise_types == OPEN) & (samples.labels == NOBODY)
    is_moved = samples.labels != given
    is_merged = labels != given
    return {
        Change("drop", "manual drop"): samples.by_hand & (samples.labels == NOBODY),
        **{Change("drop", junk.text): is_open_set & (samples.reasons == junk) for junk in JUNK},
        Change("drop", "open-set"): is_open_set,
        Change("drop", "closed-set, with no suggested label"): samples.labels == NOBODY,
        Change("drop", "its identity is dropped"): labels == NOBODY,
        Change("drop", "manual drop of a duplicate"): is_copy & edits.copy_by_hand,
        Change("drop", "near-duplicate"): is_copy,
        Change("relabel", "manual relabel"): is_moved & samples.by_hand,
        Change("relabel", Reason.SECOND_PERSON.text): is_moved & (samples.reasons == Reason.SECOND_PERSON),
        Change("relabel", "it shows another identity"): is_moved,
        Change("merge", "manual merge"): is_merged & edits.merged_by_hand[given],
        Change("merge", "two names of one person"): is_merged,
    }


def _outcome(edits: Edits) -> tuple[np.ndarray, np.ndarray]:
    """(N,) each image's label after merges, or `NOBODY` if it or its identity is dropped; (N,) if it goes as a copy."""
    labels = edits.samples.labels
    person = edits.person[labels]
    dropped = (labels == NOBODY) | edits.dropped[labels] | edits.dropped[person]
    labels = np.where(dropped, NOBODY, person)
    return labels, (edits.originals != NOBODY) & (labels[edits.originals] == labels)


def _require_edits_hold(audit: Path, data: Dataset, edits: Edits) -> None:
    """Refuses an edit in one table that another table would undo."""
    labels, is_copy = _outcome(edits)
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
