"""Writes a data set as an audit and an overlap order it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.baseline import NOBODY
from facenoise.auditing.changes import CHANGES, Changes
from facenoise.auditing.cleaning import apply_audit
from facenoise.auditing.edits import check_reliable, read_stamp
from facenoise.auditing.merging import joined, leave_out, merge
from facenoise.auditing.overlap_tables import SIDES, OverlapFolder
from facenoise.data.dataset import Dataset
from facenoise.data.formats.sources import open_photos, require_crops
from facenoise.data.formats.writing import write_set
from facenoise.distributed import alone
from facenoise.errors import require

_SECOND_CHANGES = "changes_merged.csv"


@dataclass(frozen=True)
class Orders:
    """`pack`'s options of these names."""

    audit: Path | None
    overlap: Path | None
    merge: Path | None
    drop_duplicates: bool
    force: bool
    bom: bool


@dataclass
class _Part:
    """One of the sets that go into the result."""

    changes: Changes
    aligned_with: dict[str, str] | None = None  # If its images are raw photos.

    def kept(self, layout: str) -> Dataset:
        data = self.changes.source
        if layout == "records" and self.aligned_with is not None:
            with alone():
                data = as_crops(data, AlignOptions(**self.aligned_with))
        elif layout == "records":
            require_crops(data.images)
        return self.changes.applied_to(data)


def pack_changed(source: Path, destination: Path, layout: str, orders: Orders) -> dict[str, int]:
    """Applies the audit and then the overlap, says what changes, and writes the set. Returns `pack`'s counts."""
    first = _Part(Changes(open_photos(source)))
    if orders.audit:
        apply_audit(first.changes, orders.audit, drop_duplicates=orders.drop_duplicates, force=orders.force)
        first.aligned_with = read_stamp(orders.audit).get("aligned_with")
    second = _apply_overlap(first, source, orders.overlap, orders) if orders.overlap else None

    data = first.kept(layout)
    notes = {CHANGES: first.changes.lines()}
    counts = Counter(first.changes.counts())
    if second:
        data = joined(data, second.kept(layout))
        notes[_SECOND_CHANGES] = second.changes.lines()
        counts.update(second.changes.counts())
    return write_set(data, destination, layout, notes, bom=orders.bom) | counts


def _apply_overlap(first: _Part, source: Path, folder: Path, orders: Orders) -> _Part | None:
    """Adds to the changes of `first`. Returns the other set, if that is to be merged in."""
    overlap = OverlapFolder.open(folder)
    check_reliable("overlap", folder, overlap.stamp, force=orders.force)
    side = overlap.side_of(first.changes.source, source)
    if first.aligned_with is None:
        first.aligned_with = overlap.stamp[side]["aligned_with"]
    cause = "With the audit, the overlap" if orders.audit else "The overlap"
    if not orders.merge:
        leave_out(first.changes, overlap, side)
        require((first.changes.labels != NOBODY).any(), f"The other set has everybody in {source}, so nothing is left.")
        first.changes.announce(cause)
        return None

    other = open_photos(orders.merge)
    other_side = overlap.side_of(other, orders.merge, tuple(each for each in SIDES if each != side))
    second = _Part(Changes(other), overlap.stamp[other_side]["aligned_with"])
    merge(first.changes, second.changes, overlap, (side, other_side), drop_duplicates=orders.drop_duplicates)
    first.changes.announce(f"In {source}, {cause.lower()}")
    second.changes.announce(f"In {orders.merge}, the overlap")
    return second
