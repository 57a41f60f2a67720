"""A cache of the embeddings that a model has computed, keyed by each image's checksum."""

import zlib
from pathlib import Path

import numpy as np

from facenoise.data.dataset import positions_in
from facenoise.data.formats.row_files import ChosenRows, RowFile
from facenoise.files import locked

# An image's checksum, and a CRC of that checksum together with its embedding.
_ENTRY = np.dtype([("image", "<u8"), ("crc", "<u4")])
_CHECKED_AT_ONCE = 1 << 14  # The number of rows whose CRCs are checked at once, which bounds the memory.


class EmbeddingCache:
    """Two append-only files, which jobs may share: an entry for each image, and the embeddings in the same order.

    Writes are not synced, so a power cut can leave zeros or old data anywhere in either file. A row whose CRC is wrong
    counts as absent, so its image is embedded again and gets a new row.

    Args:
        folder: A folder that belongs to one model.
        width: d, the size of an embedding.
        dtype: The type in which the embeddings are stored.
    """

    def __init__(self, folder: Path, width: int, dtype: str = "<f2") -> None:
        self.folder = folder
        self.width = width
        self.dtype = np.dtype(dtype)
        self._entries = folder / "checksums"
        self._embeddings = folder / "embeddings"
        self._entries.touch()
        self._embeddings.touch()
        self._valid_rows = np.empty(0, np.int64)  # The rows whose CRCs have been checked and are right.

    def __len__(self) -> int:
        """Return the number of rows that are complete in both files. A killed job can leave more in either file."""
        entries = self._entries.stat().st_size // _ENTRY.itemsize
        embeddings = self._embeddings.stat().st_size // (self.width * self.dtype.itemsize)
        return min(entries, embeddings)

    def add(self, checksums: np.ndarray, embeddings: np.ndarray) -> None:
        """Store the (n, d) `embeddings` of the images with the (n,) `checksums`."""
        embeddings = np.ascontiguousarray(embeddings, self.dtype)
        entries = np.empty(len(checksums), _ENTRY)
        entries["image"] = checksums
        entries["crc"] = _crcs(entries["image"], embeddings)
        with locked(self.folder):
            count = len(self)
            _append(self._embeddings, count * self.width, embeddings)
            _append(self._entries, count, entries)

    def look_up(self, checksums: np.ndarray) -> ChosenRows:
        """Return the (N, d) embeddings of the images with the (N,) `checksums`.

        An image that is unknown, or whose row is damaged, has the position −1.
        """
        entries = np.fromfile(self._entries, _ENTRY, len(self))
        table = RowFile(self._embeddings, self.dtype, (len(entries), self.width))
        is_unchecked = positions_in(checksums, entries["image"]) >= 0
        is_unchecked[self._valid_rows] = False
        unchecked = np.flatnonzero(is_unchecked)
        parts = (unchecked[start : start + _CHECKED_AT_ONCE] for start in range(0, len(unchecked), _CHECKED_AT_ONCE))
        valid = (rows[_crcs(entries["image"][rows], table[rows]) == entries["crc"][rows]] for rows in parts)
        self._valid_rows = np.concatenate([self._valid_rows, *valid])

        among_valid = positions_in(entries["image"][self._valid_rows], checksums)
        return ChosenRows(table, np.append(self._valid_rows, -1)[among_valid])  # Position −1 picks the appended −1.


def _crcs(checksums: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Return the (n,) CRC-32 of each of the (n,) `checksums` followed by its row of the (n, d) `embeddings`."""
    rows = np.hstack([checksums.copy()[:, None].view(np.uint8), embeddings.view(np.uint8)])
    return np.fromiter(map(zlib.crc32, rows), np.uint32, len(rows))


def _append(path: Path, kept: int, values: np.ndarray) -> None:
    """Write `values` after the file's first `kept` items."""
    with path.open("ab") as file:
        file.truncate(kept * values.itemsize)
        file.write(values.tobytes())
