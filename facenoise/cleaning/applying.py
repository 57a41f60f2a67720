"""Records which images an audit drops, relabels and merges, and why."""

from pathlib import Path

import numpy as np

from facenoise.auditing.cells import require_table
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.tables import DUPLICATES, read_stamp
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.changes import Change, Changes
from facenoise.cleaning.edits import read_edits
from facenoise.cleaning.opening import check_reliable, open_audit
from facenoise.cleaning.outcome import Outcome
from facenoise.cleaning.record import Record
from facenoise.data.noise_types import OPEN
from facenoise.errors import require
from facenoise.progress import log

_OWN_REASONS_TO_MOVE = (Reason.SECOND_PERSON, Reason.RECURRING_STRANGER, Reason.UNLABELLED_MATCH, Reason.UNLABELLED_NEW)


def apply_audit(changes: Changes, audit: Path, *, drop_duplicates: bool = False, force: bool = False) -> None:
    """Record and log what an audit does to each image, after the user's decisions.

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
    if drop_duplicates:
        require_table(audit / DUPLICATES)
    record = Record(stored, data, read_edits(stored, data))
    outcome = Outcome(stored.audit, record.decisions, drop_duplicates=drop_duplicates)
    _announce(record, outcome)

    record_outcome(changes, outcome)
    require((changes.labels != NOBODY).any(), f"The audit in {audit} drops every image. Check its verdicts.")
    changes.announce("The audit")
    changes.warn_of_emptied(outcome.dropped)


def record_outcome(changes: Changes, outcome: Outcome) -> None:
    """Record the `outcome` of each image, with its reason. `changes` must be empty."""
    changes.classes = outcome.names
    changes.person = outcome.person
    changes.faces = outcome.faces
    changes.record(outcome.labels, _reasons(outcome))


def _announce(record: Record, outcome: Outcome) -> None:
    """Log the numbers of decisions, and warn if a review undoes something that was typed in a table."""
    record.warn_of_lost()
    if record.edits:
        log.info("Decisions from edits of the tables: %s.", f"{len(record.edits):,}")
    if record.steps:
        log.info("Decisions from the review: %s.", f"{sum(map(len, record.steps)):,}")
    if not (record.edits and record.steps):
        return
    edited = Outcome(outcome.audit, record.edits)
    identities = len(edited.names)
    undone = (
        np.sum(edited.by_hand & (outcome.placed != edited.placed))
        + np.sum(edited.merged_by_hand & (outcome.same_as[:identities] != edited.same_as))
        + np.sum(edited.dropped & ~outcome.dropped[:identities])
    )
    if undone:
        log.warning("Edits of the tables that are overruled by a decision in %s: %s.", record.path, f"{undone:,}")


def _reasons(outcome: Outcome) -> dict[Change, np.ndarray]:
    """Return (N,) a mask for each kind of change, in order of priority."""
    audit = outcome.audit
    given = audit.given
    is_unplaced = outcome.placed == NOBODY
    is_open_set = (audit.noise_types == OPEN) & is_unplaced
    is_moved = outcome.placed != given
    is_merged = outcome.labels != given
    is_renamed = outcome.names[: len(audit.classes)] != audit.classes
    return {
        Change("drop", "manual drop"): outcome.by_hand & is_unplaced,
        **{Change("drop", junk.text): is_open_set & (audit.reasons == junk) for junk in JUNK},
        Change("drop", "open-set"): is_open_set,
        Change("drop", "closed-set, with no suggested label"): is_unplaced,
        Change("drop", "manual drop of a duplicate"): outcome.is_dropped_copy & outcome.copy_by_hand,
        Change("drop", "near-duplicate"): outcome.is_dropped_copy,
        Change("drop", "no label"): outcome.person[outcome.placed] == audit.unlabelled,
        Change("drop", "its identity is dropped"): outcome.labels == NOBODY,
        Change("relabel", "manual relabel"): is_moved & outcome.by_hand,
        **{Change("relabel", reason.text): is_moved & (audit.reasons == reason) for reason in _OWN_REASONS_TO_MOVE},
        Change("relabel", "it shows another identity"): is_moved,
        Change("merge", "manual merge"): is_merged & outcome.merged_by_hand[given],
        Change("merge", "two names of one person"): is_merged,
        Change("relabel", "manual rename"): is_renamed[given],
    }
