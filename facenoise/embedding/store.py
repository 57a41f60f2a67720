"""A table of embeddings that stays on disk, because 10 million embeddings would take 10 GB of memory."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.distributed import all_sum, own_span

_CHUNK = 1 << 15  # The number of rows read at once. At 512 numbers a row, they take 64 MB on the device.
_CPU_CHUNK = 1 << 12  # A CPU reads fewer rows at once, so that they stay in its cache.


class EmbeddingStore(AbstractContextManager["EmbeddingStore"]):
    """N rows of d numbers, divided among the ranks. Each rank keeps its rows on disk in fp16, and reads them in fp32.

    Create a store, `append` all the rows, and then read them. A `with` block frees the file. Every rank must make the
    same calls in the same order, except for the methods whose names start with `own_`.

    Attributes:
        count: N, which is also the store's `len`.
        device: The device on which rows are returned.
        kept: (N,) on the CPU, whether this rank keeps each row.
        width: The size d of a row, or 0 until rows have been appended.
    """

    def __init__(self, kept: Tensor, folder: Path | None = None) -> None:
        """Create an empty store.

        Args:
            kept: (N,) whether this rank will keep each row. The tensor's device becomes the store's.
            folder: The folder for the file. The default is the system's temporary folder.
        """
        self.count = len(kept)
        self.device = kept.device
        self.width = 0
        self._folder = folder
        # The file has no name, so it vanishes however the process ends.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._chunk = _CHUNK if kept.is_cuda else min(_CHUNK, _CPU_CHUNK)
        self.kept = kept.cpu()
        self._own_positions = kept.nonzero()[:, 0]
        self._appended = 0

    @classmethod
    def by_class(cls, labels: Tensor, classes: int, folder: Path | None = None) -> "EmbeddingStore":
        """Return an empty store for samples with the (N,) `labels`, which keeps each class's rows on one rank."""
        owned = own_span(classes)
        return cls((labels >= owned.start) & (labels < owned.stop), folder)

    def __len__(self) -> int:
        return self.count

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, rows: Tensor) -> None:
        """Add the next (n, d) rows. Every rank passes the same rows, and keeps its share."""
        kept = self.kept[self._appended : self._appended + len(rows)]
        self._write(rows.detach().half().cpu()[kept])
        self._appended += len(rows)

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "EmbeddingStore":
        """Return a new store in the same folder, in which each (n, d) chunk of rows is replaced by `function(rows)`."""
        result = EmbeddingStore(self.kept.to(self.device), self._folder)
        for _, rows in self.own_chunks():
            result._write(function(rows).half().cpu())
        return result

    def select(self, positions: Tensor) -> "EmbeddingStore":
        """Return a new store in the same folder, with the rows at the (n,) `positions`. Each stays on its rank."""
        result = EmbeddingStore(self.kept[positions.cpu()].to(self.device), self._folder)
        places = torch.searchsorted(self._own_positions, positions[result._own_positions]).cpu().numpy()
        for span in _spans(len(places), self._chunk):
            result._write(self._read(places[span]).half().cpu())
        return result

    # These methods read any rows, and return the same result on every rank.

    def chunks(self, size: int = _CHUNK) -> Iterator[tuple[slice, Tensor]]:
        """Yield (positions, rows) for all the rows in order, at most `size` at a time."""
        own_start = 0
        for span in _spans(self.count, min(size, self._chunk)):
            own = slice(own_start, own_start + int(self.kept[span].sum()))
            own_start = own.stop
            offsets = self._own_positions[own] - span.start
            yield span, self._from_all_ranks(span.stop - span.start, offsets, self._read(own))

    def rows(self, positions: Tensor) -> Tensor:
        """Return the (n, d) rows at the (n,) `positions`, which are on `device`."""
        offsets = self.kept[positions.cpu()].nonzero()[:, 0].to(self.device)
        places = torch.searchsorted(self._own_positions, positions[offsets])
        return self._from_all_ranks(len(positions), offsets, self._read(places.cpu().numpy()))

    def half_rows(self, positions: Tensor) -> Tensor:
        """Like `rows`, but in fp16, for so many rows that fp32 would take too much memory."""
        rows = torch.empty(len(positions), self.width, dtype=torch.half, device=self.device)
        for span in _spans(len(positions), self._chunk):
            rows[span] = self.rows(positions[span])
        return rows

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
        for places in _spans(len(self._own_positions), self._chunk):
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
        shape = (len(self._own_positions), self.width)
        if not shape[0]:  # An empty file cannot be mapped.
            return np.empty(shape, np.float16)
        self._file.flush()
        return np.memmap(self._file, np.float16, "r", shape=shape)

    # A *position* is an index among all N rows. A *place* is an index among the rows that this rank keeps.

    def _write(self, own_rows: Tensor) -> None:
        self._file.write(own_rows.numpy().tobytes())
        self.width = own_rows.shape[1]

    def _read(self, places: slice | np.ndarray) -> Tensor:
        if isinstance(places, slice):
            # A slice is read directly. After a pass through a map, all its pages would count as this process's memory.
            rows = np.empty((places.stop - places.start, self.width), np.float16)
            self._file.seek(places.start * self.width * rows.itemsize)
            self._file.readinto(rows.ravel().data)
        else:
            rows = np.asarray(self.own_array()).take(places, axis=0)
        return torch.from_numpy(rows).to(self.device).float()

    def _from_all_ranks(self, count: int, offsets: Tensor, own_rows: Tensor) -> Tensor:
        """Return `count` rows, to which each rank contributes its `own_rows` at its `offsets`."""
        return all_sum(own_rows.new_zeros(count, self.width).index_copy_(0, offsets, own_rows))


def _spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))
