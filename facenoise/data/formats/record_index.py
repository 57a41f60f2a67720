"""Checks the framing of every record in a .rec file, and finds its label. The result is cached."""

import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.caching import derived_folder
from facenoise.data.formats import recordio
from facenoise.errors import UserError, require
from facenoise.files import staged
from facenoise.progress import log, track

_CHUNK = 1 << 15  # This many records are scanned at once, which limits how much of the file is in memory.
# An .idx file of this many bytes has about 7,000 records. Scanning fewer is as quick as reading the cache.
_CACHE_FROM = 100_000
_CACHED = "index.npz"
# The scan reads these 4-byte words of a record: the magic number, the continuation code and length, the number of
# vector labels, the scalar label, and the first vector label.
_SCANNED_WORDS = np.array([0, 1, 2, 3, 8])


class RecordIndex(NamedTuple):
    """The records that hold an image, in order of key."""

    keys: np.ndarray  # (N,)
    offsets: np.ndarray  # (N,) in bytes
    labels: np.ndarray  # (N,) from 0 to c - 1
    classes: np.ndarray  # (c,) the label that the file stores for each class


def load_index(rec: Path, idx: Path, folder: Path | None = None) -> RecordIndex:
    """Return the index of a .rec file, from the cache or else from a scan of every record.

    Args:
        rec: The .rec file.
        idx: The .idx file, which lists each record's key and offset.
        folder: The folder in which to cache the result. The default is a cache entry for the files' current version.

    Raises:
        UserError: If either file is truncated or damaged, the files do not belong together, or a label is not a class
            number.
    """
    if idx.stat().st_size < _CACHE_FROM:
        return _scan(rec, idx)
    try:
        cached = (folder or derived_folder("records", str(rec.resolve()), [rec, idx])) / _CACHED
    except UserError as error:
        log.warning("%s Until then, %s is scanned at every start.", error, rec)
        return _scan(rec, idx)
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cached) as stored:
        return RecordIndex(*(stored[field] for field in RecordIndex._fields))

    index = _scan(rec, idx)
    try:
        with staged(cached) as scratch:
            np.savez(scratch, **index._asdict())
    except OSError as error:
        log.warning("Cannot cache the scan of %s (%s).", rec, error.strerror)
    return index


def _read_idx(idx: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and the offsets in an .idx file, in order of offset."""
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file, which is refused below.
            table = np.loadtxt(idx, dtype=np.int64, encoding="utf-8-sig", ndmin=2)
    except ValueError as error:
        reason = str(error).split(";")[0].rstrip(".")
        raise UserError(
            f"{idx} is cut or is not a record index: each line must be a key, a tab and an offset "
            f"({reason}). Get the .idx file that was written with {idx.stem}.rec."
        ) from None
    require(
        table.size and table.shape[1] == 2,
        f"{idx} has no lines of key, tab, offset. Get the .idx file that was written with {idx.stem}.rec.",
    )
    table = table[np.argsort(table[:, 1], kind="stable")]
    return table[:, 0].copy(), table[:, 1].copy()


class _BrokenAt(Exception):
    """The record at `position` in the scanned arrays is unusable. The message is worded to follow "the record"."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


def _scan(rec: Path, idx: Path) -> RecordIndex:
    keys, offsets = _read_idx(idx)
    try:
        labels, has_image = _read_labels(rec, offsets)
        _refuse_repeats(offsets, "is listed twice")

        order = np.flatnonzero(has_image)
        require(len(order), f"{rec} holds no images. Check that it is the training file.")
        order = order[np.argsort(keys[order], kind="stable")]
        keys = keys[order]
        offsets = offsets[order]
        labels = labels[order]
        _refuse_repeats(keys, "shares its key with another")
    except _BrokenAt as broken:
        raise UserError(
            f"{rec}: the record with key {keys[broken.position]} at offset {offsets[broken.position]} {broken}. "
            f"Either the file is cut or damaged, or {idx.name} belongs to another file. Copy or download both again."
        ) from None
    _require_class_numbers(rec, keys, labels)
    classes = np.unique(labels)
    return RecordIndex(keys, offsets, np.searchsorted(classes, labels).astype(np.int32), classes.astype(np.int64))


def _refuse_repeats(sorted_values: np.ndarray, reason: str) -> None:
    repeats = np.flatnonzero(np.diff(sorted_values) == 0)
    if len(repeats):
        raise _BrokenAt(repeats[0], reason)


def _require_class_numbers(rec: Path, keys: np.ndarray, labels: np.ndarray) -> None:
    is_class_number = (labels >= 0) & (labels < 2**63) & (labels == np.floor(labels))
    if not is_class_number.all():
        first = is_class_number.argmin()
        raise UserError(
            f"{rec}: the record with key {keys[first]} has the label {labels[first]:g}. "
            "Labels must be whole numbers from 0 up: correct the list and pack it again."
        )


def _read_labels(rec: Path, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each record's first label, and whether it holds an image. The last record must end the file."""
    size = rec.stat().st_size
    labels = np.empty(len(offsets), np.float32)
    has_image = np.empty(len(offsets), bool)
    starts = range(0, len(offsets), _CHUNK)
    with rec.open("rb") as file:
        for start in track(starts, len(starts), f"Scanning {rec.name}"):
            chunk = slice(start, start + _CHUNK)
            plain, labels[chunk], has_image[chunk] = _scan_plain(rec, size, offsets[chunk])
            # The other records are in several parts, or broken. The full reader joins the parts, or reports the fault.
            for position in (start + np.flatnonzero(~plain)).tolist():
                if not 0 <= offsets[position] < size:
                    raise _BrokenAt(position, recordio.CUT)
                try:
                    labels[position], payload = recordio.read_record(file, int(offsets[position]))
                except recordio.BrokenRecord as error:
                    raise _BrokenAt(position, str(error)) from None
                has_image[position] = bool(payload)
        recordio.read_record(file, int(offsets[-1]))
        unlisted_bytes = size - file.tell()
    if unlisted_bytes > 0:
        raise _BrokenAt(-1, f"is the last one listed, but {unlisted_bytes:,} bytes follow it")
    return labels, has_image


def _scan_plain(rec: Path, size: int, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scan a chunk of records. Return whether each is intact and in one part, its label, and if it has an image."""
    if size < 4:
        return np.zeros(len(offsets), bool), np.zeros(len(offsets)), np.zeros(len(offsets), bool)
    # The file is mapped again for each chunk, so that pages already read do not stay in this process's memory.
    words = np.memmap(rec, "<u4", mode="r", shape=size // 4)
    places = np.clip(offsets[:, None] // 4 + _SCANNED_WORDS, 0, len(words) - 1)
    magic, code_and_length, vector_length, scalar_label, first_vector_label = words[places].T

    length = (code_and_length & recordio.LENGTH_MASK).astype(np.int64)
    payload_bytes = length - recordio.HEADER.size - 4 * vector_length.astype(np.int64)
    ends = offsets + recordio.PART.size + length + -length % 4
    inside = (offsets >= 0) & (offsets % 4 == 0) & (ends <= size)
    in_one_part = code_and_length >> recordio.LENGTH_BITS == recordio.WHOLE
    plain = inside & (magic == recordio.MAGIC) & in_one_part & (payload_bytes >= 0)

    labels = np.where(vector_length > 0, first_vector_label, scalar_label).view("<f4")
    # An index record is recognised by its empty payload, because flat files use vector labels too.
    return plain, labels, payload_bytes > 0
