"""A table with a row for each sample, kept on disk: 10 million embeddings would take 10 GB of memory."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_CHUNK = 1 << 15


class Rows:
    """Appended in order of sample id, stored in fp16, and read back in fp32 chunks on `device`."""

    def __init__(self, device: torch.device | str = "cpu", folder: Path | None = None) -> None:
        self.device, self.count, self.width = torch.device(device), 0, 0
        # The file has no name, so it vanishes however the process ends.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __len__(self) -> int:
        return self.count

    def __enter__(self) -> "Rows":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, rows: Tensor) -> None:
        self._file.seek(2 * self.count * self.width)
        self._file.write(rows.detach().half().cpu().numpy().tobytes())
        self.count, self.width = self.count + len(rows), rows.shape[1]

    def _read(self, start: int, stop: int) -> Tensor:
        block = np.empty((stop - start, self.width), np.float16)
        self._file.seek(2 * start * self.width)
        self._file.readinto(block.data)
        return torch.from_numpy(block).to(self.device).float()

    def chunks(self, size: int = _CHUNK) -> Iterator[tuple[slice, Tensor]]:
        """(ids, their rows), at most `size` at a time."""
        size = min(size, _CHUNK)
        for start in range(0, self.count, size):
            stop = min(start + size, self.count)
            yield slice(start, stop), self._read(start, stop)

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Up to `count` distinct random ids, sorted, and their rows."""
        chosen = np.sort(rng.choice(self.count, min(count, self.count), replace=False))
        ids = torch.from_numpy(chosen).to(self.device)
        parts = [rows[ids[(ids >= at.start) & (ids < at.stop)] - at.start] for at, rows in self.chunks()]
        return ids, torch.cat(parts)
