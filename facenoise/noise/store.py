"""A table with a row for each sample, read a part at a time: 10 million embeddings would take 10 GB of memory."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.distributed import all_sum

_CHUNK = 1 << 15  # Rows read at once from a file: 64 MB on the device, at 512 numbers a row.
_ARRAY_CHUNK = 1 << 12  # From an array, whose rows stay on the CPU: few enough to stay in its cache.


class _File:
    """Rows in fp16, in a file that has no name, and so vanishes however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.count = 0
        self.width = 0

    def append(self, rows: Tensor) -> None:
        self.file.write(rows.numpy().tobytes())
        self.count += len(rows)
        self.width = rows.shape[1]

    def as_array(self) -> np.ndarray:
        if not self.count:  # An empty file cannot be mapped.
            return np.empty((0, self.width), np.float16)
        self.file.flush()
        return np.memmap(self.file, np.float16, "r", shape=(self.count, self.width))

    def read(self, places: slice | np.ndarray) -> np.ndarray:
        if not isinstance(places, slice):
            return self.as_array()[places]
        # Not through the map, whose pages would all count as this process's memory after one pass.
        count = places.stop - places.start
        block = np.empty(count * self.width, np.float16)
        self.file.seek(places.start * self.width * block.itemsize)
        self.file.readinto(block.data)
        return block.reshape(count, self.width)


class _Array:
    """Rows in the caller's array or memory map, which is never written to."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.count, self.width = array.shape

    def as_array(self) -> np.ndarray:
        return self.array

    def read(self, places: slice | np.ndarray) -> np.ndarray:
        return np.array(self.array[places], np.float32)


class EmbeddingStore:
    """N rows of d numbers. They are read in fp32, on `device`, and through a view if one is set.

    A store is made in one of two ways:

    - `EmbeddingStore(kept, folder)`, and then `append`. The ranks share it, and each keeps some of the rows on disk,
      in fp16. A scan gives a row to the rank that owns the sample's given class, so a class's rows are all in one
      place. Every rank must call `chunks`, `rows` and `sample` together. A `with` block frees the file.
    - `EmbeddingStore(array)`. It wraps an array or a memory map, in this process alone.

    Attributes:
        count: N, which is also its `len`.
        device: Where rows are handed out.
    """

    def __init__(self, kept: Tensor | np.ndarray, folder: Path | None = None) -> None:
        """
        Args:
            kept: An (N,) bool tensor on the device: whether this rank keeps each of the rows to come. Or the rows
                themselves, as an (N, d) array of any number type.
            folder: Where to put the file. Default: the system's temporary folder.
        """
        self.count = len(kept)
        self._view: Callable[[Tensor], Tensor] = lambda rows: rows
        self._table: _File | _Array
        if isinstance(kept, np.ndarray):
            self.device = torch.device("cpu")
            self._table = _Array(kept)
            self._chunk = _ARRAY_CHUNK
        else:
            self.device = kept.device
            self._table = _File(folder)
            self._chunk = _CHUNK
            self._kept = kept.cpu()
            self._own_positions = kept.nonzero()[:, 0]
            self._appended = 0

    def __len__(self) -> int:
        return self.count

    def __enter__(self) -> "EmbeddingStore":
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._table, _File):
            self._table.file.close()

    @property
    def width(self) -> int:
        """d, or 0 until rows have been appended."""
        return self._table.width

    def append(self, rows: Tensor) -> None:
        """Takes the next (n, d) rows in order, the same on every rank. All must be appended before any is read."""
        assert isinstance(self._table, _File), "A wrapped array cannot grow."
        kept = self._kept[self._appended : self._appended + len(rows)]
        self._table.append(rows.detach().half().cpu()[kept])
        self._appended += len(rows)

    def view_through(self, function: Callable[[Tensor], Tensor]) -> None:
        """From now on, stored (n, d) rows are read as the (n, d) `function(rows)`. It may change them in place."""
        self._view = function

    # Reading any rows. The results are the same on every rank.

    def chunks(self, size: int = _CHUNK) -> Iterator[tuple[slice, Tensor]]:
        """(positions, their rows) for all rows in order, at most `size` at a time."""
        own_start = 0
        for span in _spans(self.count, min(size, self._chunk)):
            if not self._is_shared:
                yield span, self._read(span)
                continue
            own = slice(own_start, own_start + int(self._kept[span].sum()))
            own_start = own.stop
            offsets = self._own_positions[own] - span.start
            yield span, self._from_all_ranks(span.stop - span.start, offsets, self._read(own))

    def rows(self, positions: Tensor) -> Tensor:
        """The (n, d) rows at the (n,) `positions`, which are on `device`."""
        if not self._is_shared:
            return self._read(positions.numpy())
        offsets = self._kept[positions.cpu()].nonzero()[:, 0].to(self.device)
        places = torch.searchsorted(self._own_positions, positions[offsets])
        return self._from_all_ranks(len(positions), offsets, self._read(places.cpu().numpy()))

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Up to `count` distinct random positions, sorted, and their rows. `rng` must be the same on every rank."""
        drawn = rng.choice(self.count, min(count, self.count), replace=False)
        chosen = torch.from_numpy(np.sort(drawn)).to(self.device)
        sample = torch.zeros(len(chosen), self.width, device=self.device)
        for positions, rows in self.own_chunks():
            wanted = torch.isin(positions, chosen)
            sample[torch.searchsorted(chosen, positions[wanted])] = rows[wanted]
        return chosen, all_sum(sample) if self._is_shared else sample

    # Reading this rank's rows only. A wrapped array's rows are all its own.

    def own_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """(positions, their rows) for this rank's rows, in order."""
        for places in _spans(self._table.count, self._chunk):
            yield self._positions_of(places), self._read(places)

    def own_groups(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """(positions, their rows) for this rank's rows, one value of the (N,) `groups` at a time."""
        if not self._table.count:
            return
        positions = self._positions_of(slice(0, self._table.count))
        values, order = groups[positions].cpu().sort(stable=True)
        _, sizes = values.unique_consecutive(return_counts=True)
        for places in order.split(sizes.tolist()):
            yield positions[places], self._read(places.numpy())

    def own_sums(self, groups: Tensor, weights: Tensor, count: int) -> Tensor:
        """(count, d) the sum of this rank's rows in each of the (N,) `groups`, with the (N,) `weights`."""
        sums = torch.zeros(count, self.width, device=self.device)
        for positions, rows in self.own_chunks():
            sums.index_add_(0, groups[positions], weights[positions, None] * rows)
        return sums

    def own_array(self) -> np.ndarray:
        """This rank's rows as stored, with no view. Of a file, it is a memory map that outlives the store."""
        return self._table.as_array()

    # A *position* counts all N rows, and a *place* only the rows that this rank keeps.

    @property
    def _is_shared(self) -> bool:
        return isinstance(self._table, _File)

    def _positions_of(self, places: slice) -> Tensor:
        return self._own_positions[places] if self._is_shared else torch.arange(places.start, places.stop)

    def _read(self, places: slice | np.ndarray) -> Tensor:
        stored = torch.from_numpy(self._table.read(places))
        return self._view(stored.to(self.device).float())

    def _from_all_ranks(self, count: int, offsets: Tensor, own_rows: Tensor) -> Tensor:
        """`count` rows, of which each rank supplies those at its `offsets`."""
        return all_sum(own_rows.new_zeros(count, self.width).index_copy_(0, offsets, own_rows))


def _spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
