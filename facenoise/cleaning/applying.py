"""Works out which images an audit drops, relabels and merges."""

from pathlib import Path

import numpy as np

from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.tables import DUPLICATES, IDENTITIES, SAMPLES, read_stamp
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.cleaning.changes import Change, Changes
from facenoise.cleaning.decisions import DECISIONS, Decisions
from facenoise.cleaning.edits import Edits, read_edits
from facenoise.cleaning.opening import check_reliable, open_audit
from facenoise.data.dataset import Dataset
from facenoise.data.noise_types import OPEN
from facenoise.errors import UserError, require
from facenoise.progress import log


def apply_audit(changes: Changes, audit: Path, *, drop_duplicates: bool = False, force: bool = False) -> None:
    """Record and log what an audit does to each image, after the user's edits and decisions.

    Args:
        changes: The changes to the audited data set. None must have been recorded yet.
        audit: The folder that `facenoise audit` wrote.
        drop_duplicates: Whether to drop a near-duplicate whose original stays under the same label.
        force: Whether to accept an audit that is unreliable.

    Raises:
        UserError: If the audit is unreliable, is of other data, has a bad edit, or drops every image.
    """
    data = changes.source
    check_reliable("audit", audit, read_stamp(audit), force=force)
    stored = open_audit(audit, data)
    stored.require_same_images(data)
    edits = read_edits(stored, data, drop_duplicates=drop_duplicates)
    _require_edits_hold(audit, data, edits)
    if edited := edits.samples.by_hand.sum():
        log.info("Rows of %s that were edited by hand: %s.", SAMPLES, f"{edited:,}")
    if (audit / DECISIONS).exists():
        edits = _overruled(edits, Decisions(stored, data))

    record_edits(changes, stored.audit, edits)
    require((changes.labels != NOBODY).any(), f"The audit in {audit} drops every image. Check its verdicts.")
    changes.announce("The audit")
    changes.warn_of_emptied(edits.dropped)


def record_edits(changes: Changes, audit: Audit, edits: Edits) -> None:
    """Record what the `edits` of `audit` do to each image. `changes` must be empty."""
    labels, is_copy = _outcome(edits)
    changes.classes = edits.classes
    changes.person = edits.person
    changes.record(np.where(is_copy, NOBODY, labels), _reasons(audit, edits, labels, is_copy))


def _overruled(edits: Edits, decisions: Decisions) -> Edits:
    """Return the edits after the decisions, and warn if a decision undoes something that was typed in a table."""
    decided = decisions.applied_to(edits)
    log.info("Decisions from the review: %s.", f"{sum(map(len, decisions.steps)):,}")
    undone = (
        np.sum(edits.samples.by_hand & (decided.samples.labels != edits.samples.labels))
        + np.sum(edits.merged_by_hand & (decided.same_as != edits.same_as))
        + np.sum(edits.dropped & ~decided.dropped)
    )
    if undone:
        log.warning("Edits of the tables that are overruled by a decision in %s: %s.", decisions.path, f"{undone:,}")
    return decided


def _reasons(audit: Audit, edits: Edits, labels: np.ndarray, is_copy: np.ndarray) -> dict[Change, np.ndarray]:
    """Return (N,) a mask for each kind of change, in order of priority. `labels` and `is_copy` come from `_outcome`."""
    samples = edits.samples
    given = audit.given
    is_open_set = (audit.noise_types == OPEN) & (samples.labels == NOBODY)
    is_moved = samples.labels != given
    is_merged = labels != given
    return {
        Change("drop", "manual drop"): samples.by_hand & (samples.labels == NOBODY),
        **{Change("drop", junk.text): is_open_set & (audit.reasons == junk) for junk in JUNK},
        Change("drop", "open-set"): is_open_set,
        Change("drop", "closed-set, with no suggested label"): samples.labels == NOBODY,
        Change("drop", "its identity is dropped"): labels == NOBODY,
        Change("drop", "manual drop of a duplicate"): is_copy & edits.copy_by_hand,
        Change("drop", "near-duplicate"): is_copy,
        Change("relabel", "manual relabel"): is_moved & samples.by_hand,
        Change("relabel", Reason.SECOND_PERSON.text): is_moved & (audit.reasons == Reason.SECOND_PERSON),
        Change("relabel", "it shows another identity"): is_moved,
        Change("merge", "manual merge"): is_merged & edits.merged_by_hand[given],
        Change("merge", "two names of one person"): is_merged,
    }


def _outcome(edits: Edits) -> tuple[np.ndarray, np.ndarray]:
    """Return (N,) each image's label after the merges, or `NOBODY`, and (N,) whether it goes as a duplicate."""
    labels = edits.samples.labels
    person = edits.person[labels]
    dropped = (labels == NOBODY) | edits.dropped[labels] | edits.dropped[person]
    labels = np.where(dropped, NOBODY, person)
    return labels, (edits.originals != NOBODY) & (labels[edits.originals] == labels)


def _require_edits_hold(audit: Path, data: Dataset, edits: Edits) -> None:
    """Refuse an edit in one table that another table would undo."""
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
