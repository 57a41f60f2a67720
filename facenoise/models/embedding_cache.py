"""The embeddings that a model has computed before, found by each image's bytes."""

from pathlib import Path

import numpy as np

from facenoise.data.dataset import positions_in
from facenoise.data.formats.row_files import ChosenRows, RowFile
from facenoise.files import locked

_CHECKSUM = np.dtype("<u8")


class EmbeddingCache:
    """Two files that only grow: images' checksums, and their embeddings in the same order. Jobs may share them.

    Args:
        folder: One model's own.
        width: d, the numbers in an embedding.
        number: Their type.
    """

    def __init__(self, folder: Path, width: int, number: str = "<f2") -> None:
        self.folder = folder
        self.width = width
        self.number = np.dtype(number)
        self._checksums = folder / "checksums"
        self._embeddings = folder / "embeddings"
        self._checksums.touch()
        self._embeddings.touch()

    def __len__(self) -> int:
        """The rows that are whole in both files. A kill can leave either with more."""
        checksums = self._checksums.stat().st_size // _CHECKSUM.itemsize
        embeddings = self._embeddings.stat().st_size // (self.width * self.number.itemsize)
        return min(checksums, embeddings)

    def add(self, checksums: np.ndarray, embeddings: np.ndarray) -> None:
        """Keeps the (n, d) `embeddings` of the images with the (n,) `checksums`."""
        with locked(self.folder):
            count = len(self)
            _append(self._embeddings, count * self.width, embeddings.astype(self.number))
            _append(self._checksums, count, checksums.astype(_CHECKSUM))

    def look_up(self, checksums: np.ndarray) -> ChosenRows:
        """(N, d) the embeddings of the images with the (N,) `checksums`. An unknown one has position −1."""
        count = len(self)
        known = np.fromfile(self._checksums, _CHECKSUM, count)
        return ChosenRows(RowFile(self._embeddings, self.number, (count, self.width)), positions_in(known, checksums))


def _append(path: Path, kept: int, values: np.ndarray) -> None:
    """Writes `values` after the file's first `kept` numbers."""
    with path.open("ab") as file:
        file.truncate(kept * values.itemsize)
        file.write(values.tobytes())
