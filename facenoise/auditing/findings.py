"""What an audit saw and said, kept beside its tables. Against it, a changed image and a user's edit both show."""

import zipfile
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from facenoise.auditing.contested import with_new_labels
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import folded, printable
from facenoise.data.noise_types import CLEAN, CLOSED
from facenoise.errors import UserError

BASELINE = "baseline.npz"
NOBODY = -1  # In place of a label or an id, where there is none.


class Baseline(NamedTuple):
    """An audit of N images and c identities, before any edit. What has no comment is as in `Audit`."""

    image_checksums: np.ndarray  # (N,) as in `Images.contents`
    name_checksums: np.ndarray  # CRC-32 of the name of each identity that the data lists
    suggested: np.ndarray  # (N,) labels, or NOBODY
    second_person: np.ndarray
    found_in: np.ndarray
    same_as: np.ndarray
    near_miss: np.ndarray
    similarity: np.ndarray
    checked: np.ndarray
    stranger_images: np.ndarray
    given: np.ndarray
    noise_types: np.ndarray
    reasons: np.ndarray
    probabilities: np.ndarray
    own_scores: np.ndarray
    nearest_other: np.ndarray
    other_scores: np.ndarray
    shows_stranger: np.ndarray
    duplicate_of: np.ndarray

    def labels(self) -> np.ndarray:
        """Return (N,) the identity that the audit gives each image before any merge, or `NOBODY` if it drops it."""
        return np.where(self.noise_types == CLEAN, self.given, self.suggested)

    def audit(self, classes: np.ndarray, stamp: dict[str, Any]) -> Audit:
        """The whole audit again, given its data's `classes` and its audit.json."""
        arrays = {name: getattr(self, name) for name in _FROM_AUDIT}
        classes = with_new_labels(classes, self.found_in)
        return Audit(classes, overlap=stamp["overlap"], unreliable_because=stamp["unreliable_because"], **arrays)


_FROM_AUDIT = [field.name for field in fields(Audit) if field.name in Baseline._fields]


def write_baseline(path: Path, audit: Audit, data: Dataset) -> None:
    """Store the `Baseline` of `audit`. It reads every image of `data`."""
    baseline = Baseline(
        image_checksums=data.images.contents.checksums,
        name_checksums=name_checksums(data.classes),
        suggested=np.where(audit.noise_types == CLOSED, audit.nearest_other, NOBODY).astype(np.int32),
        second_person=audit.second_person,
        **{name: getattr(audit, name) for name in _FROM_AUDIT},
    )
    np.savez(path, **baseline._asdict())


def read_baseline(path: Path) -> Baseline:
    """What `write_baseline` stored.

    Raises:
        UserError: If the file is missing or damaged.
    """
    try:
        with path.open("rb") as file, np.load(file) as stored:
            arrays = {"found_in": np.empty(0, np.int64), **stored}  # Format 1 has no new identities.
            return Baseline(*(arrays[field] for field in Baseline._fields))
    except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError(
            f"{path} is missing or damaged. It ties the audit to its data: restore it, or audit again."
        ) from None


def find_difference(baseline: Baseline, data: Dataset) -> str | None:
    """A clause on how `data` differs from what was audited, or None. The last check reads every image."""
    images = len(baseline.given)
    classes = len(baseline.name_checksums)
    if (images, classes) != (len(data), len(data.classes)):
        return f"{images:,} images of {classes:,} classes; this has {len(data):,} of {len(data.classes):,}"

    def describe(changed: np.ndarray, what: str) -> str:
        example = data.images.source_name(int(changed.argmax()))
        return f"{what} changed for {changed.sum():,} of {images:,} images, such as {example}"

    renamed = baseline.name_checksums != name_checksums(data.classes)
    relabelled = (baseline.given != data.labels) | renamed[data.labels]
    if relabelled.any():
        return describe(relabelled, "the label")
    replaced = baseline.image_checksums != data.images.contents.checksums
    return describe(replaced, "the bytes or the order") if replaced.any() else None


def name_checksums(classes: np.ndarray) -> np.ndarray:
    """(c,) of the folded names, since a copy to another system may encode a folder's accents in another way."""
    return np.fromiter((zlib.crc32(folded(printable(name)).encode()) for name in classes), np.uint32, len(classes))
