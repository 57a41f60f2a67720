"""Checks every record's framing and finds its label, once. Later opens read a cached result."""

import hashlib
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.data.formats import recordio
from facenoise.errors import UserError, require
from facenoise.files import FORMAT, cache_folder, staged
from facenoise.progress import log, track

_CHUNK = 1 << 15
_CACHE_FROM = 10_000  # Records. Scanning fewer is as quick as reading a cache.


class RecordIndex(NamedTuple):
    """The records that hold an image, in order of key."""

    keys: np.ndarray
    offsets: np.ndarray
    labels: np.ndarray  # 0..c-1
    classes: np.ndarray  # (c,) the stored label of each


def load_index(rec: Path, idx: Path) -> RecordIndex:
    stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in (rec, idx)]
    cached = cache_folder() / "records" / f"{hashlib.sha256(repr((FORMAT, stamps)).encode()).hexdigest()}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cached) as stored:
        return RecordIndex(*(stored[field] for field in RecordIndex._fields))
    index = _scan(rec, idx)
    if len(index.keys) >= _CACHE_FROM:
        try:
            with staged(cached) as scratch:
                np.savez(scratch, **index._asdict())
        except OSError as error:
            log.warning("Cannot cache the scan of %s (%s). Set FACENOISE_CACHE to a writable folder.", rec, error)
    return index


def _read_idx(idx: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with warnings.catch_warnings(action="ignore"):  # numpy warns of an empty file; we refuse it.
            table = np.loadtxt(idx, dtype=np.int64, encoding="utf-8-sig", ndmin=2)
    except ValueError as error:
        reason = str(error).split(";")[0].rstrip(".")
        raise UserError(
            f"{idx} is cut or is not a record index: each line must be a key, a tab and an offset "
            f"({reason}). Restore the original file."
        ) from None
    require(table.size and table.shape[1] == 2, f"{idx} has no lines of key, tab, offset. Restore it.")
    table = table[np.argsort(table[:, 1], kind="stable")]
    return table[:, 0].copy(), table[:, 1].copy()


def _scan(rec: Path, idx: Path) -> RecordIndex:
    keys, offsets = _read_idx(idx)
    size = rec.stat().st_size

    def broken(at: int, reason: str) -> UserError:
        return UserError(
            f"{rec}: the record with key {keys[at]} at offset {offsets[at]} {reason}. Either the file is cut or "
            f"damaged, or {idx.name} belongs to another file. Copy or download both again."
        )

    labels, has_image = np.empty(len(keys), np.float32), np.empty(len(keys), bool)
    starts = range(0, len(keys), _CHUNK)
    with rec.open("rb") as file:
        for start in track(starts, len(starts), f"Scanning {rec.name}"):
            chunk = slice(start, start + _CHUNK)
            plain, labels[chunk], has_image[chunk] = _scan_plain(rec, size, offsets[chunk])
            # The rest are split or broken. The full reader joins them, or says what is wrong.
            for at in (start + np.flatnonzero(~plain)).tolist():
                try:
                    if not 0 <= offsets[at] < size:
                        raise recordio.BrokenRecord(recordio.CUT)
                    labels[at], payload = recordio.read_record(file, int(offsets[at]))
                except recordio.BrokenRecord as error:
                    raise broken(at, str(error)) from None
                has_image[at] = bool(payload)
        recordio.read_record(file, int(offsets[-1]))
        if file.tell() < size:
            raise broken(-1, f"is the last one listed, but {size - file.tell():,} bytes follow it")
    if len(twice := np.flatnonzero(np.diff(offsets) == 0)):
        raise broken(twice[0], "is listed twice")

    order = np.flatnonzero(has_image)
    require(len(order), f"{rec} holds no images. Check that it is the training file.")
    order = order[np.argsort(keys[order], kind="stable")]
    keys, offsets, labels = keys[order], offsets[order], labels[order]
    if len(twice := np.flatnonzero(np.diff(keys) == 0)):
        raise broken(twice[0], "shares its key with another")
    if len(odd := np.flatnonzero(~((labels >= 0) & (labels < 2**63) & (labels == np.floor(labels))))):
        raise UserError(
            f"{rec}: the record with key {keys[odd[0]]} has the label {labels[odd[0]]:g}. "
            "Labels must be whole numbers from 0 up: correct the list and pack it again."
        )
    classes = np.unique(labels)
    return RecordIndex(keys, offsets, np.searchsorted(classes, labels).astype(np.int32), classes.astype(np.int64))


def _scan_plain(rec: Path, size: int, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a chunk at once: whether each record is sound and in one part, its label, and if it has an image."""
    if size < 4:
        return np.zeros(len(offsets), bool), np.zeros(len(offsets)), np.zeros(len(offsets), bool)
    # Mapped afresh for each chunk, so that pages which were read do not stay in our memory.
    words = np.memmap(rec, "<u4", mode="r", shape=size // 4)
    columns = np.array([0, 1, 2, 3, 8])
    magic, word, count, scalar, vector = words[np.clip(offsets[:, None] // 4 + columns, 0, len(words) - 1)].T
    length = (word & recordio.LENGTH_MASK).astype(np.int64)
    payload = length - recordio.HEADER.size - 4 * count.astype(np.int64)
    inside = (offsets >= 0) & (offsets % 4 == 0) & (offsets + recordio.PART.size + length + -length % 4 <= size)
    plain = inside & (magic == recordio.MAGIC) & (word >> recordio.LENGTH_BITS == recordio.WHOLE) & (payload >= 0)
    # An index record is known by its empty payload: flat files use vector labels too.
    return plain, np.where(count > 0, vector, scalar).view("<f4"), payload > 0
