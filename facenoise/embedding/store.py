"""A table of embeddings that stays on disk, because 10 million embeddings would take 10 GB of memory."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.distributed import all_sum, own_span

_CHUNK = 1 << 15  # The number of rows read at once. At 512 numbers a row, they take 64 MB on the device.
_CPU_CHUNK = 1 << 12  # A CPU reads fewer rows at once, so that they stay in its cache.


class _File:
    """A temporary file of fp16 rows. It has no name, so it vanishes however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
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
            return np.asarray(self.as_array()).take(places, axis=0)
        # A slice is read directly. After one pass through a map, all its pages would count as this process's memory.
        count = places.stop - places.start
        block = np.empty(count * self.width, np.float16)
        self.file.seek(places.start * self.width * block.itemsize)
        self.file.readinto(block.data)
        return block.reshape(count, self.width)


class EmbeddingStore:
    """N rows of d numbers, divided among the ranks. Each rank keeps its rows on disk in fp16, and reads them in fp32.

    Create a store, `append` all the rows, and then read them. A `with` block frees the file. Every rank must make the
    same calls in the same order, except for the methods whose names start with `own_`.

    Attributes:
        count: N, which is also the store's `len`.
        device: The device on which rows are returned.
    """

    def __init__(self, kept: Tensor, folder: Path | None = None) -> None:
        """Create an empty store.

        Args:
            kept: (N,) whether this rank will keep each row. The tensor's device becomes the store's.
            folder: The folder for the file. The default is the system's temporary folder.
        """
        self.count = len(kept)
        self.device = kept.device
        self._table = _File(folder)
        self._chunk = _CHUNK if kept.is_cuda else min(_CHUNK, _CPU_CHUNK)
        self._kept = kept.cpu()
        self._own_positions = kept.nonzero()[:, 0]
        self._appended = 0

    @classmethod
    def by_class(cls, labels: Tensor, classes: int, folder: Path | None = None) -> "EmbeddingStore":
        """Return an empty store for samples with the (N,) `labels`, which keeps each class's rows on one rank."""
        owned = own_span(classes)
        return cls((labels >= owned.start) & (labels < owned.stop), folder)

    def __len__(self) -> int:
        return self.count

    def __enter__(self) -> "EmbeddingStore":
        return self

    def __exit__(self, *_: object) -> None:
        self._table.file.close()

    @property
    def width(self) -> int:
        """The size d of a row, or 0 until rows have been appended."""
        return self._table.width

    def append(self, rows: Tensor) -> None:
        """Add the next (n, d) rows. Every rank passes the same rows, and keeps its share."""
        kept = self._kept[self._appended : self._appended + len(rows)]
        self._table.append(rows.detach().half().cpu()[kept])
        self._appended += len(rows)

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "EmbeddingStore":
        """Return a new store in the same folder, in which each (n, d) chunk of rows is replaced by `function(rows)`."""
        result = EmbeddingStore(self._kept.to(self.device), self._table.folder)
        for _, rows in self.own_chunks():
            result._table.append(function(rows).half().cpu())
        return result

    # These methods read any rows, and return the same result on every rank.

    def chunks(self, size: int = _CHUNK) -> Iterator[tuple[slice, Tensor]]:
        """Yield (positions, rows) for all the rows in order, at most `size` at a time."""
        own_start = 0
        for span in _spans(self.count, min(size, self._chunk)):
            own = slice(own_start, own_start + int(self._kept[span].sum()))
            own_start = own.stop
            offsets = self._own_positions[own] - span.start
            yield span, self._from_all_ranks(span.stop - span.start, offsets, self._read(own))

    def rows(self, positions: Tensor) -> Tensor:
        """Return the (n, d) rows at the (n,) `positions`, which are on `device`."""
        offsets = self._kept[positions.cpu()].nonzero()[:, 0].to(self.device)
        places = torch.searchsorted(self._own_positions, positions[offsets])
        return self._from_all_ranks(len(positions), offsets, self._read(places.cpu().numpy()))

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return up to `count` distinct random positions, sorted, and their rows. `rng` must agree across ranks."""
        drawn = rng.choice(self.count, min(count, self.count), replace=False)
        chosen = torch.from_numpy(np.sort(drawn)).to(self.device)
        sample = torch.zeros(len(chosen), self.width, device=self.device)
        for positions, rows in self.own_chunks():
            wanted = torch.isin(positions, chosen)
            sample[torch.searchsorted(chosen, positions[wanted])] = rows[wanted]
        return chosen, all_sum(sample)

    def for_each_row(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return the (N, ...) results of `function(positions, rows)`, which each rank applies to its chunks."""
        results = None
        for positions, rows in self.own_chunks():
            part = function(positions, rows)
            if results is None:
                results = part.new_zeros(self.count, *part.shape[1:])
            results[positions] = part
        assert results is not None
        return all_sum(results)

    def sums(self, groups: Tensor, weights: Tensor, count: int) -> Tensor:
        """Return the (count, d) weighted sum of each group's rows, given each row's (N,) `groups` and `weights`."""
        sums = torch.zeros(count, self.width, device=self.device)
        for positions, rows in self.own_chunks():
            sums.index_add_(0, groups[positions], weights[positions, None] * rows)
        return all_sum(sums)

    # These methods read only this rank's rows.

    def own_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (positions, rows) for this rank's rows, in order. A rank with no rows yields one empty chunk."""
        for places in _spans(self._table.count, self._chunk):
            yield self._own_positions[places], self._read(places)

    def own_groups(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (positions, rows) for this rank's rows, once for each value in the (N,) `groups` except −1."""
        values, order = groups[self._own_positions].cpu().sort(stable=True)
        is_wanted = values >= 0
        if not is_wanted.any():
            return
        _, sizes = values[is_wanted].unique_consecutive(return_counts=True)
        for places in order[is_wanted].split(sizes.tolist()):
            yield self._own_positions[places], self._read(places.numpy())

    def own_array(self) -> np.ndarray:
        """Return this rank's rows in fp16, as a memory map that outlives the store."""
        return self._table.as_array()

    # A *position* is an index among all N rows. A *place* is an index among the rows that this rank keeps.

    def _read(self, places: slice | np.ndarray) -> Tensor:
        return torch.from_numpy(self._table.read(places)).to(self.device).float()

    def _from_all_ranks(self, count: int, offsets: Tensor, own_rows: Tensor) -> Tensor:
        """Return `count` rows, to which each rank contributes its `own_rows` at its `offsets`."""
        return all_sum(own_rows.new_zeros(count, self.width).index_copy_(0, offsets, own_rows))


def _spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))
