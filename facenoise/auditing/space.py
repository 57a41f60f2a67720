"""The embeddings under audit, read in chunks, less their mean."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 1 << 15
_FITTED_ON = 50_000


class Space:
    """`embeddings` may be a memory map of any float type. A row of zeros is an unreadable image, and stays zero."""

    def __init__(self, embeddings: np.ndarray) -> None:
        self.embeddings, self.width = embeddings, embeddings.shape[1]
        self.sample = torch.arange(0, len(embeddings), len(embeddings) // _FITTED_ON + 1)
        self.origin = self.unit(self.sample).mean(0)

    def unit(self, at: slice | Tensor) -> Tensor:
        return F.normalize(
            torch.from_numpy(np.array(self.embeddings[at if isinstance(at, slice) else at.numpy()], np.float32))
        )

    def rows(self, at: slice | Tensor) -> Tensor:
        unit = self.unit(at)
        return F.normalize((unit - self.origin) * unit.any(1, keepdim=True))

    def spans(self) -> Iterator[slice]:
        return (slice(start, start + _CHUNK) for start in range(0, len(self.embeddings), _CHUNK))

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        return ((at, self.rows(at)) for at in self.spans())

    def sums(self, labels: Tensor, weights: Tensor, classes: int) -> Tensor:
        sums = torch.zeros(classes, self.width)
        for at, rows in self.chunks():
            sums.index_add_(0, labels[at], weights[at, None] * rows)
        return sums
