"""A table with a row for each sample, kept on disk: 10 million embeddings would take 10 GB of memory."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.distributed import all_sum

_CHUNK = 1 << 15


class EmbeddingStore:
    """Stored in fp16, and read back in fp32 chunks on the device. Each row is kept by one rank.

    A scan gives it to the rank that owns the sample's given class, so a class's rows are all in one place.
    """

    def __init__(self, kept: Tensor, folder: Path | None = None) -> None:
        """`kept` is (N,): whether this rank keeps each row."""
        self.device, self.count, self.width = kept.device, len(kept), 0
        self._kept, self._ids = kept.cpu(), kept.nonzero()[:, 0]
        self._appended = 0
        self._view: Callable[[Tensor], Tensor] = lambda rows: rows
        # The file has no name, so it vanishes however the process ends.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __len__(self) -> int:
        return self.count

    def __enter__(self) -> "EmbeddingStore":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, rows: Tensor) -> None:
        """The next rows in order, the same on every rank. All must be appended before any is read."""
        kept = self._kept[self._appended : self._appended + len(rows)]
        self._file.write(rows.detach().half().cpu()[kept].numpy().tobytes())
        self._appended, self.width = self._appended + len(rows), rows.shape[1]

    def view_through(self, function: Callable[[Tensor], Tensor]) -> None:
        """From now on, rows are read as `function(rows)`, of the same width."""
        self._view = function

    def _on_device(self, stored: np.ndarray) -> Tensor:
        return self._view(torch.from_numpy(stored).to(self.device).float())

    def _read(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        block = np.empty((stop - start) * self.width, np.float16)
        self._file.seek(2 * start * self.width)
        self._file.readinto(block.data)
        return self._ids[start:stop], self._on_device(block.reshape(stop - start, self.width))

    def chunks(self, size: int = _CHUNK) -> Iterator[tuple[slice, Tensor]]:
        """(positions, their rows) for all rows in order, at most `size` at a time, and the same on every rank."""
        size, read = min(size, _CHUNK), 0
        for start in range(0, self.count, size):
            at = slice(start, min(start + size, self.count))
            ids, rows = self._read(read, read := read + int(self._kept[at].sum()))
            yield at, all_sum(rows.new_zeros(at.stop - start, self.width).index_copy_(0, ids - start, rows))

    def own_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """(positions, their rows) for this rank's rows only."""
        for start in range(0, len(self._ids), _CHUNK):
            yield self._read(start, min(start + _CHUNK, len(self._ids)))

    def own_groups(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """(positions, their rows) for this rank's rows, one value of the (N,) `groups` at a time."""
        if not len(self._ids):
            return
        self._file.flush()
        table = np.memmap(self._file, np.float16, "r", shape=(len(self._ids), self.width))
        values, order = groups[self._ids].cpu().sort(stable=True)
        for places in order.split(values.unique_consecutive(return_counts=True)[1].tolist()):
            yield self._ids[places], self._on_device(table[places.numpy()])

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Up to `count` distinct random positions, sorted, and their rows: the same on every rank."""
        chosen = torch.from_numpy(np.sort(rng.choice(self.count, min(count, self.count), replace=False))).to(
            self.device
        )
        sample = torch.zeros(len(chosen), self.width, device=self.device)
        for ids, rows in self.own_chunks():
            wanted = torch.isin(ids, chosen)
            sample[torch.searchsorted(chosen, ids[wanted])] = rows[wanted]
        return chosen, all_sum(sample)
