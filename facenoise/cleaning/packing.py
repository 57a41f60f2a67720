"""Writes a data set after applying an audit, an overlap, or both."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.tables import read_stamp
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.cleaning.applying import apply_audit
from facenoise.cleaning.changes import CHANGES, Changes
from facenoise.cleaning.merging import joined, leave_out, merge
from facenoise.cleaning.opening import check_reliable, open_audit
from facenoise.data.dataset import Dataset
from facenoise.data.formats.opening import open_photos
from facenoise.data.formats.writing import CROP_LAYOUTS, write_set
from facenoise.data.placement import is_assumed_aligned, sample_placement
from facenoise.distributed import alone
from facenoise.errors import require
from facenoise.evaluation.holding_out import write_with_hold_out
from facenoise.overlaps.tables import SIDES, OverlapFolder
from facenoise.progress import log

_SECOND_CHANGES = "changes_merged.csv"


@dataclass(frozen=True)
class Orders:
    """The options of `pack` that change the data set. `pack` documents them."""

    audit: Path | None
    overlap: Path | None
    merge: Path | None
    drop_duplicates: bool
    force: bool
    bom: bool
    hold_out: int


@dataclass
class _Part:
    """One of the sets that go into the result."""

    changes: Changes
    aligned_with: dict[str, str] | None = None  # The stored `AlignOptions`, if any of its images had to be aligned.

    def kept(self, layout: str) -> Dataset:
        """Return the images that stay, under their new labels. In the `CROP_LAYOUTS`, they are crops."""
        data = self.changes.source
        if layout in CROP_LAYOUTS and self.aligned_with is not None:
            with alone():
                data = as_crops(data, AlignOptions(**self.aligned_with), self.changes.faces)
        elif layout in CROP_LAYOUTS and not is_assumed_aligned():
            # These are the very images that were checked, so doubt is no reason to refuse them now.
            placement = sample_placement(data.images)
            if placement.is_doubtful:
                log.warning("%s They are packed as they were checked.", placement.describe(data.images))
        return self.changes.applied_to(data)


def pack_changed(source: Path, destination: Path, layout: str, orders: Orders) -> dict[str, int]:
    """Apply the audit and then the overlap, log what changes, and write the set. Return `pack`'s counts."""
    stamp = read_stamp(orders.audit) if orders.audit else {}
    overlap = OverlapFolder.open(orders.overlap) if orders.overlap else None
    first = _Part(Changes(open_photos(source, _image_counts(stamp, overlap))))
    audit = None
    if orders.audit:
        apply_audit(first.changes, orders.audit, drop_duplicates=orders.drop_duplicates, force=orders.force)
        first.aligned_with = stamp.get("aligned_with")
        if orders.hold_out:
            audit = open_audit(orders.audit, first.changes.source).audit
    second = _apply_overlap(first, source, overlap, orders) if overlap else None

    data = first.kept(layout)
    notes = {CHANGES: first.changes.lines()}
    counts = Counter(first.changes.counts())
    if second:
        data = joined(data, second.kept(layout))
        notes[_SECOND_CHANGES] = second.changes.lines()
        counts.update(second.changes.counts())
    if not orders.hold_out:
        return write_set(data, destination, layout, notes, bom=orders.bom) | counts
    is_usable = np.ones(len(data), bool)
    if audit:
        of_first = _suits_a_benchmark(audit, first.changes)
        is_usable[: len(of_first)] = of_first
    return write_with_hold_out(data, destination, orders.hold_out, is_usable, notes, bom=orders.bom) | counts


def _suits_a_benchmark(audit: Audit, changes: Changes) -> np.ndarray:
    """Return, for each image that stays, whether it is no near-duplicate and its person surely has only one label."""
    doubtful = np.flatnonzero(audit.near_miss != NOBODY)
    doubtful = changes.person[np.concatenate([doubtful, audit.near_miss[doubtful]])]
    suits = (audit.duplicate_of == NOBODY) & ~np.isin(changes.labels, doubtful)
    return suits[changes.labels != NOBODY]


def _image_counts(audit_stamp: dict[str, Any], overlap: OverlapFolder | None) -> list[int]:
    """Return the numbers of images that the audit and the overlap recorded."""
    stamps = [audit_stamp, *(overlap.stamp[side] for side in SIDES if overlap)]
    return [stamp["images"] for stamp in stamps if "images" in stamp]


def _apply_overlap(first: _Part, source: Path, overlap: OverlapFolder, orders: Orders) -> _Part | None:
    """Add to the changes of `first`. Return the other set, if that is to be merged in."""
    check_reliable("overlap", overlap.path, overlap.stamp, force=orders.force)
    side = overlap.side_of(first.changes.source, source)
    if first.aligned_with is None:
        first.aligned_with = overlap.stamp[side]["aligned_with"]
        first.changes.faces = overlap.chosen_faces(side)
    cause = "With the audit, the overlap" if orders.audit else "The overlap"
    if not orders.merge:
        leave_out(first.changes, overlap, side)
        require((first.changes.labels != NOBODY).any(), f"The other set has everybody in {source}, so nothing is left.")
        first.changes.announce(cause)
        return None

    other = open_photos(orders.merge, _image_counts({}, overlap))
    other_side = overlap.side_of(other, orders.merge, tuple(each for each in SIDES if each != side))
    second = _Part(Changes(other), overlap.stamp[other_side]["aligned_with"])
    second.changes.faces = overlap.chosen_faces(other_side)
    merge(first.changes, second.changes, overlap, (side, other_side), drop_duplicates=orders.drop_duplicates)
    first.changes.announce(f"In {source}, {cause.lower()}")
    second.changes.announce(f"In {orders.merge}, the overlap")
    return second
