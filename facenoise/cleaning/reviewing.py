"""An audit's folder, opened for review: its findings, its data, and what `pack` would now do."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.findings import BASELINE, NOBODY, read_baseline
from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import Audit
from facenoise.cleaning.applying import record_edits
from facenoise.cleaning.changes import Changes
from facenoise.cleaning.decisions import Decision, Decisions
from facenoise.cleaning.edits import Edits, read_stamp, read_tables
from facenoise.data.formats.labels import split_column
from facenoise.data.formats.opening import open_photos
from facenoise.data.images import checksum_of
from facenoise.data.noise_types import NOISE_TYPES
from facenoise.distributed import alone
from facenoise.errors import UserError, require
from facenoise.noise.estimate import MIN_CLASS_SIZE


class Review:
    """Opening one reads a few of the images, where `pack` reads all.

    Args:
        folder: The audit's.
        source: Its data. Default: where that was when it was audited.

    Attributes:
        stamp: Its audit.json.
        crops: The data, as the model saw it.
        audit: The verdicts, before any edit or decision.
        edits: The tables as they are, overruled by the `decisions`.
        changes: What `pack` would do.

    Raises:
        UserError: If the data is missing or is other data, or a table has an edit that `pack` would refuse.
    """

    def __init__(self, folder: Path, source: Path | None = None) -> None:
        self.folder = folder
        self.stamp = read_stamp(folder)
        self.source = source or _recorded_source(folder, self.stamp)
        self.data = self.crops = open_photos(self.source, [self.stamp["images"]])
        require(
            self.data.fingerprint() == self.stamp.get("fingerprint"),
            f"{folder} is not an audit of {self.source} as that is now, or is of a run with injected noise. "
            "Give the audited data with --data, or audit this data again.",
        )
        if self.stamp.get("aligned_with") is not None:
            with alone():
                self.crops = as_crops(self.data, AlignOptions(**self.stamp["aligned_with"]))

        baseline = read_baseline(folder / BASELINE) if "baseline" in self.stamp else None
        tables = read_tables(folder, self.stamp, baseline, self.data, drop_duplicates=True)
        self.audit = baseline.audit(self.data.classes, self.stamp) if baseline else self._older_audit(tables)
        self.drops_duplicates = bool(tables.copy_by_hand.any())  # `pack` would insist.
        self._tables = tables if self.drops_duplicates else replace(tables, originals=np.full(len(self.data), NOBODY))
        self.decisions = Decisions(folder, self.data, baseline)
        self._update()

    def decide(self, step: list[Decision]) -> None:
        """Saves one step of decisions. Raises `UserError` if one is unsound."""
        self.decisions.add(step)
        self._update()

    def undo(self) -> None:
        """Takes back the last step."""
        self.decisions.undo()
        self._update()

    def is_as_audited(self, i: int) -> bool:
        """Whether image `i` still has the bytes that were judged."""
        audited = int(self.decisions.checksums[i]).to_bytes(8, "little")
        return checksum_of(self.data.images.read(np.array([i]))[0]) == audited

    def pack_command(self) -> str:
        """The command that applies the audit as it now stands."""
        source = self.source.resolve()
        location, _ = split_column(source)
        words = [
            "facenoise",
            "pack",
            source,
            location.with_name(f"{location.stem}-cleaned"),
            "--audit",
            self.folder.resolve(),
        ]
        if self.drops_duplicates:
            words.append("--drop-duplicates")
        if not self.audit.reliable:
            words.append("--force")
        return shlex.join(map(str, words))

    def _update(self) -> None:
        self.edits = self.decisions.applied_to(self._tables)
        self.changes = Changes(self.data)
        record_edits(self.changes, self.edits)

    def _older_audit(self, tables: Edits) -> Audit:
        """One with no baseline has only its tables, and those have no scores."""
        given = self.data.labels.astype(np.int64)
        classes = len(self.data.classes)
        samples = tables.samples
        unknown = np.full(len(given), np.nan, np.float32)
        return Audit(
            classes=self.data.classes,
            found_in=np.empty(0, np.int64),
            same_as=np.where(tables.same_as < classes, tables.same_as, NOBODY)[:classes],
            near_miss=np.full(classes, NOBODY),
            similarity=np.full(classes, np.nan),
            checked=self.data.class_sizes() >= MIN_CLASS_SIZE,
            stranger_images=np.zeros(classes),
            given=given,
            noise_types=samples.noise_types,
            reasons=np.full(len(given), Reason.NONE, np.uint8),
            probabilities=np.eye(len(NOISE_TYPES), dtype=np.float32)[samples.noise_types],
            own_scores=unknown,
            nearest_other=np.where((samples.labels != NOBODY) & (samples.labels < classes), samples.labels, given),
            other_scores=unknown,
            shows_stranger=np.zeros(len(given), bool),
            duplicate_of=tables.originals,
            overlap=self.stamp.get("overlap", 0),
            unreliable_because=None if self.stamp.get("reliable") else "The model can hardly tell these people apart.",
        )


def _recorded_source(folder: Path, stamp: dict[str, Any]) -> Path:
    if not stamp.get("source"):
        raise UserError(f"{folder} does not say where its data is. Give that with --data.")
    source = Path(stamp["source"])
    require(split_column(source)[0].exists(), f"The data of {folder} is no longer at {source}. Give it with --data.")
    return source
