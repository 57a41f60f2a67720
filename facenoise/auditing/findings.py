"""Stores an audit's original findings beside its tables, in baseline.npz.

Users edit the tables. Comparing against these findings reveals their edits, and also any change to the data.
"""

import zipfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.photo_faces import PhotoFaces
from facenoise.auditing.names import with_new_labels
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import folded, printable
from facenoise.errors import UserError

FINDINGS = "baseline.npz"
_IN_STAMP = ("overlap", "unreliable_because")  # These fields of an `Audit` are stored in audit.json.
_ARRAYS = [field.name for field in fields(Audit) if field.name not in ("classes", "faces", *_IN_STAMP)]


@dataclass(frozen=True)
class StoredAudit:
    """An audit of N images and c identities as it was written, before any edit or decision.

    Attributes:
        folder: The audit's folder.
        stamp: The content of its audit.json.
        audit: The verdicts.
        checksums: (N,) the checksums of the images that were audited.
        second_person: (c,) the column of that name, as it was written to identities.csv.
    """

    folder: Path
    stamp: dict[str, Any]
    audit: Audit
    checksums: np.ndarray
    second_person: np.ndarray

    def require_same_images(self, data: Dataset) -> None:
        """Raise `UserError` unless every image of `data` has the bytes that were audited. It reads them all."""
        _require_unchanged(
            self.checksums != data.images.contents.checksums, "the bytes or the order", self.folder, data
        )


def write_findings(folder: Path, audit: Audit, data: Dataset) -> None:
    """Store the findings of `audit` in `folder`. It reads every image of `data`."""
    np.savez(
        folder / FINDINGS,
        image_checksums=data.images.contents.checksums,
        name_checksums=name_checksums(data.classes),
        second_person=audit.second_person,
        **{name: getattr(audit, name) for name in _ARRAYS},
        **(audit.faces.as_arrays() if audit.faces else {}),
    )


def read_findings(folder: Path, stamp: dict[str, Any], data: Dataset) -> StoredAudit:
    """Return what `write_findings` stored. `stamp` is the content of the folder's audit.json.

    Raises:
        UserError: If the file is missing or damaged, or `data` has other labels than the audited set.
    """
    try:
        with (folder / FINDINGS).open("rb") as file, np.load(file) as npz:
            stored = {"found_in": np.empty(0, np.int64), **npz}  # Format 1 has no new identities.
        arrays = {name: stored[name] for name in _ARRAYS}
        faces = PhotoFaces.from_arrays(stored)
        checksums, names, second_person = (
            stored[key] for key in ("image_checksums", "name_checksums", "second_person")
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError(
            f"{folder / FINDINGS} is missing or damaged. It ties the audit to its data: restore it, or audit again."
        ) from None

    if (len(checksums), len(names)) != (len(data), len(data.classes)):
        audited = f"it had {len(checksums):,} images of {len(names):,} classes"
        raise other_data_error(folder, f"{audited}, and this set has {len(data):,} of {len(data.classes):,}")
    is_renamed = names != name_checksums(data.classes)
    _require_unchanged((arrays["given"] != data.labels) | is_renamed[data.labels], "the label", folder, data)

    classes = with_new_labels(data.classes, arrays["found_in"])
    audit = Audit(classes, **arrays, **{name: stamp[name] for name in _IN_STAMP}, faces=faces)
    return StoredAudit(folder, stamp, audit, checksums, second_person)


def other_data_error(folder: Path, difference: str) -> UserError:
    """Return the error for an audit that was made of other data. `difference` says how the two sets differ."""
    return UserError(f"{folder} is an audit of other data ({difference}). Audit this data first.")


def _require_unchanged(is_changed: np.ndarray, what: str, folder: Path, data: Dataset) -> None:
    if is_changed.any():
        example = data.images.source_name(int(is_changed.argmax()))
        raise other_data_error(
            folder, f"{what} changed for {is_changed.sum():,} of {len(data):,} images, such as {example}"
        )


def name_checksums(classes: np.ndarray) -> np.ndarray:
    """Return (c,) the CRC-32 of each name. Names are folded first, since file systems encode accents differently."""
    return np.fromiter((zlib.crc32(folded(printable(name)).encode()) for name in classes), np.uint32, len(classes))
