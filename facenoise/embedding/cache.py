"""The embeddings that a model has computed before, found by each image's bytes."""

import zlib
from pathlib import Path

import numpy as np

from facenoise.data.dataset import positions_in
from facenoise.data.formats.row_files import ChosenRows, RowFile
from facenoise.files import locked

# An image's checksum, and a CRC of that checksum together with its embedding.
_ENTRY = np.dtype([("image", "<u8"), ("crc", "<u4")])
_CHECKED_AT_ONCE = 1 << 14  # Rows.


class EmbeddingCache:
    """Two files that only grow: an entry for each image, and the embeddings in the same order. Jobs may share them.

    Writes are not synced, so a power cut can leave zeros or old data anywhere in either file. A row whose CRC is wrong
    counts as absent, so its image is embedded again and gets a new row.

    Args:
        folder: A folder that belongs to one model.
        width: d, the size of an embedding.
        number: The type of its numbers.
    """

    def __init__(self, folder: Path, width: int, number: str = "<f2") -> None:
        self.folder = folder
        self.width = width
        self.number = np.dtype(number)
        self._entries = folder / "checksums"
        self._embeddings = folder / "embeddings"
        self._entries.touch()
        self._embeddings.touch()
        self._sound_rows = np.empty(0, np.int64)  # These have been checked already.

    def __len__(self) -> int:
        """Return the number of rows that are whole in both files. A killed job can leave either file with more."""
        entries = self._entries.stat().st_size // _ENTRY.itemsize
        embeddings = self._embeddings.stat().st_size // (self.width * self.number.itemsize)
        return min(entries, embeddings)

    def add(self, checksums: np.ndarray, embeddings: np.ndarray) -> None:
        """Keep the (n, d) `embeddings` of the images with the (n,) `checksums`."""
        embeddings = np.ascontiguousarray(embeddings, self.number)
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
        table = RowFile(self._embeddings, self.number, (len(entries), self.width))
        is_unchecked = positions_in(checksums, entries["image"]) >= 0
        is_unchecked[self._sound_rows] = False
        unchecked = np.flatnonzero(is_unchecked)
        parts = (unchecked[start : start + _CHECKED_AT_ONCE] for start in range(0, len(unchecked), _CHECKED_AT_ONCE))
        sound = (rows[_crcs(entries["image"][rows], table[rows]) == entries["crc"][rows]] for rows in parts)
        self._sound_rows = np.concatenate([self._sound_rows, *sound])

        among_sound = positions_in(entries["image"][self._sound_rows], checksums)
        return ChosenRows(table, np.append(self._sound_rows, -1)[among_sound])  # Position −1 picks the appended −1.


def _crcs(checksums: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Return the (n,) CRC-32 of each of the (n,) `checksums` followed by its row of the (n, d) `embeddings`."""
    rows = np.hstack([checksums.copy()[:, None].view(np.uint8), embeddings.view(np.uint8)])
    return np.fromiter(map(zlib.crc32, rows), np.uint32, len(rows))


def _append(path: Path, kept: int, values: np.ndarray) -> None:
    """Write `values` after the file's first `kept` items."""
    with path.open("ab") as file:
        file.truncate(kept * values.itemsize)
        file.write(values.tobytes())
