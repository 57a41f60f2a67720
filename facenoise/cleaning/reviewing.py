"""An audit that is open for review: its findings, its data, and what `pack` would do with it now."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.tables import read_stamp
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.applying import record_edits
from facenoise.cleaning.changes import Changes
from facenoise.cleaning.decisions import Decision, Decisions
from facenoise.cleaning.edits import read_edits
from facenoise.cleaning.opening import open_audit
from facenoise.data.formats.labels import split_column
from facenoise.data.formats.opening import open_photos
from facenoise.data.images import checksum_of
from facenoise.distributed import alone
from facenoise.errors import UserError, require


class Review:
    """The state of a review. Opening it reads only a few of the images, whereas `pack` reads them all.

    Args:
        folder: The audit's folder.
        source: The audited data. By default, it is looked for where it was when it was audited.

    Attributes:
        stamp: The content of audit.json.
        crops: The data as the model saw it, after any alignment.
        audit: The verdicts, before any edit or decision.
        edits: The tables as they stand, overruled by the `decisions`.
        changes: What `pack` would do.

    Raises:
        UserError: If the data is missing or has changed, or if a table has an edit that `pack` would refuse.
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

        stored = open_audit(folder, self.data)
        self.audit = stored.audit
        self._checksums = stored.checksums
        tables = read_edits(stored, self.data, drop_duplicates=True)
        self.drops_duplicates = bool(tables.copy_by_hand.any())  # `pack` then requires --drop-duplicates.
        self._tables = tables if self.drops_duplicates else replace(tables, originals=np.full(len(self.data), NOBODY))
        self.decisions = Decisions(stored, self.data)
        self._update()

    def decide(self, step: list[Decision]) -> None:
        """Save one step of decisions. Raise `UserError` if one of them is invalid."""
        self.decisions.add(step)
        self._update()

    def undo(self) -> None:
        """Take back the last step."""
        self.decisions.undo()
        self._update()

    def is_as_audited(self, i: int) -> bool:
        """Return whether image `i` still has the bytes that were audited."""
        audited = int(self._checksums[i]).to_bytes(8, "little")
        return checksum_of(self.data.images.read(np.array([i]))[0]) == audited

    def pack_command(self) -> str:
        """Return the shell command that applies the audit as it now stands."""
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
        record_edits(self.changes, self.audit, self.edits)


def _recorded_source(folder: Path, stamp: dict[str, Any]) -> Path:
    if not stamp.get("source"):
        raise UserError(f"{folder} does not say where its data is. Give that with --data.")
    source = Path(stamp["source"])
    require(split_column(source)[0].exists(), f"The data of {folder} is no longer at {source}. Give it with --data.")
    return source
