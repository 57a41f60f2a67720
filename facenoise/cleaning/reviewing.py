"""An audit that is open for review: its findings, its data, and what `pack` would do with it now."""

from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.reasons import JUNK
from facenoise.auditing.tables import read_stamp
from facenoise.auditing.verdicts import NOBODY
from facenoise.auditing.whole_set import with_chosen_faces
from facenoise.cleaning.applying import record_outcome
from facenoise.cleaning.changes import Changes
from facenoise.cleaning.decisions import Step
from facenoise.cleaning.edits import read_edits
from facenoise.cleaning.opening import open_audit
from facenoise.cleaning.outcome import Outcome
from facenoise.cleaning.record import Record
from facenoise.data.dataset import NO_LABEL
from facenoise.data.formats.labels import split_column
from facenoise.data.formats.opening import open_photos
from facenoise.data.formats.text import folded, printable
from facenoise.data.images import checksum_of, decoding_error
from facenoise.distributed import alone
from facenoise.errors import UserError, require

_LONGEST_NAME = 200  # In bytes. A name may become a folder's, and file systems allow 255.


class Review:
    """The state of a review. Opening it reads only a few of the images, whereas `pack` reads them all.

    Args:
        folder: The audit's folder.
        source: The audited data. By default, it is looked for where it was when it was audited.

    Attributes:
        stamp: The content of audit.json.
        crops: The data as `pack` would write it: aligned, and with the chosen face of each photo.
        audit: The verdicts, before any edit or decision.
        record: The decisions so far.
        outcome: What becomes of each image and identity.
        changes: What `pack` would list in changes.csv.
        without_crop: The ids of the images that were kept, but that `pack` must skip because they have no crop.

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
        self.record = Record(stored, self.data, read_edits(stored, self.data))
        self.record.warn_of_lost()
        self._update()

    def decide(self, step: Step) -> None:
        """Save one step of decisions, unless it only repeats the last step, as a double click does.

        Raises:
            UserError: If a decision is invalid, or gives a name that cannot be used.
        """
        if self.record.steps[-1:] == [step]:
            return
        for decision in step:
            if decision.action in ("create", "rename"):
                self._require_usable(decision.name, is_new=decision.action == "create")
        self.record.add(step)
        self._update()

    def undo(self) -> None:
        """Take back the last step."""
        self.record.undo()
        self._update()

    def is_as_audited(self, i: int) -> bool:
        """Return whether image `i` still has the bytes that were audited."""
        audited = int(self._checksums[i]).to_bytes(8, "little")
        return checksum_of(self.data.images.read(np.array([i]))[0]) == audited

    def _require_usable(self, name: str, *, is_new: bool) -> None:
        is_plain = name == printable(name).strip() and 0 < len(name.encode()) <= _LONGEST_NAME
        require(is_plain, f"A name needs 1 to {_LONGEST_NAME} bytes, on one line and without a backslash.")
        is_taken = folded(name) in self.outcome.label_of or self.record.label_of(name) != NOBODY
        require(folded(name) != NO_LABEL, f"The name {NO_LABEL} is reserved for the photos that have none.")
        require(not (is_new and is_taken), f"An identity is or was called {name}. Choose another name.")

    def _update(self) -> None:
        self.outcome = Outcome(self.audit, self.record.decisions)
        self.changes = Changes(self.data)
        record_outcome(self.changes, self.outcome)
        self.crops = with_chosen_faces(self.crops, self.outcome.faces)
        stays = np.flatnonzero(self.outcome.by_hand & (self.outcome.labels != NOBODY))
        kept_junk = stays[np.isin(self.audit.reasons[stays], JUNK)]
        self.without_crop = {i for i, encoded in self.crops.images.stream(kept_junk) if decoding_error(encoded)}


def _recorded_source(folder: Path, stamp: dict[str, Any]) -> Path:
    if not stamp.get("source"):
        raise UserError(f"{folder} does not say where its data is. Give that with --data.")
    source = Path(stamp["source"])
    require(split_column(source)[0].exists(), f"The data of {folder} is no longer at {source}. Give it with --data.")
    return source
