"""The cosine head. Each rank holds the centres of its own span of the classes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.distributed import own_span, world_size
from facenoise.errors import require
from facenoise.models.logits import ABSENT, Columns, Head, Logits
from facenoise.seeding import uniform_by_id

_DRAWN_AT_ONCE = 4096


class CosineHead(nn.Module):
    def __init__(self, options: Head, classes: int, embedding_size: int) -> None:
        super().__init__()
        require(classes >= world_size(), f"{classes} classes cannot be shared by {world_size()} processes. Use fewer.")
        self.options, self.classes, self.owned = options, classes, own_span(classes)
        # Every rank draws every block and keeps its own, so the start does not depend on the number of ranks.
        centres = torch.empty(self.owned.stop - self.owned.start, options.sub_centres * embedding_size)
        for start in range(0, classes, _DRAWN_AT_ONCE):
            block = 0.01 * torch.randn(min(_DRAWN_AT_ONCE, classes - start), centres.shape[1])
            mine = block[max(self.owned.start - start, 0) : max(self.owned.stop - start, 0)]
            centres[max(start - self.owned.start, 0) :][: len(mine)] = mine
        self.centres = nn.Parameter(centres)  # A class's sub-centres lie side by side in its row.
        self._sample: tuple[Columns, Tensor] | None = None

    def forward(self, embeddings: Tensor) -> Logits:
        """`embeddings` must be the same on every rank."""
        if self._sample and self.training:
            columns, live = self._sample
            centres = self.centres[columns.classes - self.owned.start]
            return Logits(self._block(embeddings, centres).where(live, ABSENT), self.options, columns)
        columns = Columns(self.owned, torch.arange(self.owned.start, self.owned.stop, device=embeddings.device))
        return Logits(self._block(embeddings, self.centres), self.options, columns)

    def _block(self, embeddings: Tensor, centres: Tensor) -> Tensor:
        scaled = self.options.scale * F.normalize(embeddings, eps=1e-6)
        block = scaled @ F.normalize(centres.view(-1, embeddings.shape[1]), eps=1e-6).T
        return block if self.options.sub_centres == 1 else block.view(len(block), len(centres), -1).amax(2)

    @contextmanager
    def step(self, labels: Tensor, seed: int) -> Iterator[None]:
        """The loop wraps each step in this, so that Partial FC can keep the batch's classes."""
        self._sample = self._draw(labels, seed) if self.options.sample_rate < 1 else None
        try:
            yield
        finally:
            self._sample = None

    def _draw(self, labels: Tensor, seed: int) -> tuple[Columns, Tensor]:
        """The batch's classes, and one from each run of about 1 / rate classes: the same on any number of ranks.

        So that shapes are fixed, repeats and other ranks' classes get columns too, and are masked as not live.
        """
        start, size = self.owned.start, len(self.centres)
        count = math.ceil(self.options.sample_rate * self.classes)
        runs = np.arange(start * count // self.classes, min(self.owned.stop * count // self.classes + 1, count))
        drawn = ((runs + uniform_by_id(seed, runs, 1)[:, 0]) * self.classes / count).astype(np.int64)
        local = torch.cat([torch.from_numpy(drawn).to(labels.device), labels]) - start
        slots = local.where((local >= 0) & (local < size), size)  # One spare slot takes the other ranks' classes.
        numbers = torch.arange(len(slots), device=labels.device)
        places = labels.new_full((size + 1,), -1).scatter_reduce(0, slots, numbers, "amax")
        live = (places[slots] == numbers) & (slots < size)
        return Columns(self.owned, slots.clamp(max=size - 1) + start, places[:size]), live
