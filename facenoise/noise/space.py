"""The embeddings under audit, read in chunks, less their mean."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_CHUNK = 1 << 12  # Small enough to stay in the cache.
_FITTED_ON = 50_000


def _scaled(rows: Tensor, length: Tensor | int) -> Tensor:
    """In place."""
    return rows.mul_(length / rows.norm(dim=1, keepdim=True).clamp(min=1e-12))


class Space:
    """`embeddings` may be a memory map of any float type. A row of zeros is an unreadable image, and stays zero."""

    def __init__(self, embeddings: np.ndarray) -> None:
        self.embeddings, self.width = embeddings, embeddings.shape[1]
        self.sample = torch.arange(0, len(embeddings), len(embeddings) // _FITTED_ON + 1)
        self.origin = self.unit(self.sample).mean(0)

    def unit(self, at: slice | Tensor) -> Tensor:
        rows = np.array(self.embeddings[at if isinstance(at, slice) else at.numpy()], np.float32)
        return _scaled(torch.from_numpy(rows), 1)

    def rows(self, at: slice | Tensor) -> Tensor:
        unit = self.unit(at)
        readable = unit.norm(dim=1, keepdim=True) > 0
        return _scaled(unit.sub_(self.origin), readable)

    def spans(self) -> Iterator[slice]:
        return (slice(start, start + _CHUNK) for start in range(0, len(self.embeddings), _CHUNK))

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        return ((at, self.rows(at)) for at in self.spans())

    def sums(self, labels: Tensor, weights: Tensor, classes: int) -> Tensor:
        sums = torch.zeros(classes, self.width)
        for at, rows in self.chunks():
            sums.index_add_(0, labels[at], weights[at, None] * rows)
        return sums
