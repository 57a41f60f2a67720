"""Reads and writes large arrays a few rows at a time, in raw files and in .npz files."""

import struct
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# This header precedes each member of a zip file. It ends with the lengths of the member's name and extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class RowFile:
    """An array that starts `offset` bytes into the file `path`. Indexing it reads only the selected rows."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        # The file is mapped again each time, because the pages of a lasting map would count as this process's memory.
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[rows])


@dataclass(frozen=True)
class ChosenRows:
    """The rows of an (M, d) `table` at the (N,) `positions`, read only when sliced. Position −1 gives zeros."""

    table: RowFile | np.ndarray
    positions: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.positions), self.table.shape[1]

    def __getitem__(self, part: slice) -> np.ndarray:
        positions = self.positions[part]
        is_found = positions >= 0
        rows = np.zeros((len(positions), self.table.shape[1]), self.table.dtype)
        if is_found.any():
            rows[is_found] = self.table[positions[is_found]]
        return rows


def open_npz_array(path: Path, name: str) -> RowFile | np.ndarray:
    """Return the array `name` of an .npz file. It stays on disk if it is stored uncompressed, as by `np.savez`.

    Raises:
        KeyError: If there is no such array.
        ValueError: If the array holds Python objects, or is truncated.
    """
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{name}.npy")
        with archive.open(member) as file:
            if member.compress_type == zipfile.ZIP_STORED and np.lib.format.read_magic(file) == (1, 0):
                shape, is_by_column, dtype = np.lib.format.read_array_header_1_0(file)
                is_whole = member.file_size - file.tell() == dtype.itemsize * np.prod(shape) > 0
                if is_whole and shape and not is_by_column and not dtype.hasobject:
                    return RowFile(path, dtype, shape, _start_of_member(path, member) + file.tell())
            file.seek(0)
            return np.lib.format.read_array(file)


def _start_of_member(path: Path, member: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths: tuple[int, int] = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    return member.header_offset + _ZIP_HEADER.size + sum(lengths)


def write_npz_array(
    archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: tuple[int, ...], parts: Iterable[np.ndarray]
) -> None:
    """Add the array `name` to an open .npz file. `parts` yields its rows in order, so they need not fit in memory."""
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            file.write(part.astype(dtype).tobytes())
