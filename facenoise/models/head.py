"""The head, cosine or linear. Each rank holds the centres of its own span of the classes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.devices import send
from facenoise.distributed import all_sum, own_span, world_size
from facenoise.errors import require
from facenoise.models.logits import ABSENT, Columns, Head, Logits
from facenoise.seeding import uniform_by_id

_DRAWN_AT_ONCE = 4096
Sample = tuple[Columns, Tensor]  # Partial FC's columns for one step, and which of them are live.


class ShardedHead(nn.Module):
    def __init__(self, options: Head, classes: int, embedding_size: int) -> None:
        super().__init__()
        require(classes >= world_size(), f"{classes} classes cannot be shared by {world_size()} processes. Use fewer.")
        self.options, self.classes, self.owned = options, classes, own_span(classes)
        # Every rank draws every block and keeps its own, so the start does not depend on the number of ranks.
        self.embedding_size, linear = embedding_size, options.kind == "linear"
        centres = torch.empty(self.owned.stop - self.owned.start, options.sub_centres * embedding_size + linear)
        for start in range(0, classes, _DRAWN_AT_ONCE):
            spread = (3 * embedding_size) ** -0.5 if linear else 0.01  # The first is that of nn.Linear.
            block = spread * torch.randn(min(_DRAWN_AT_ONCE, classes - start), centres.shape[1])
            mine = block[max(self.owned.start - start, 0) : max(self.owned.stop - start, 0)]
            centres[max(start - self.owned.start, 0) :][: len(mine)] = mine
        self.centres = nn.Parameter(centres)  # A class's sub-centres lie side by side in its row; a bias ends it.
        self._sample: Sample | None = None

    def forward(self, embeddings: Tensor) -> Logits:
        """`embeddings` must be the same on every rank."""
        if self._sample and self.training:
            columns, live = self._sample
            centres = self.centres[columns.classes - self.owned.start]
            return Logits(self._block(embeddings, centres).where(live, ABSENT), self.options, columns)
        return Logits(self._block(embeddings, self.centres), self.options, self._all_columns())

    def _all_columns(self) -> Columns:
        owned = torch.arange(self.owned.start, self.owned.stop, device=self.centres.device)
        return Columns(self.classes, self.owned, owned)

    def sub_cosines(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """(B, K) each sample's cosine to every sub-centre of its class."""
        rows, _, owned = self._all_columns().find(labels)
        centres = self.centres[rows].view(len(labels), -1, self.embedding_size)
        return all_sum(F.cosine_similarity(centres, embeddings[:, None], dim=2) * owned[:, None])

    def _block(self, embeddings: Tensor, centres: Tensor) -> Tensor:
        if self.options.kind == "linear":
            return F.linear(embeddings, centres[:, :-1], centres[:, -1])
        scaled = self.options.scale * F.normalize(embeddings, eps=1e-6)
        rows = centres.view(-1, embeddings.shape[1])
        if len(scaled) < rows.shape[1]:  # Divide whichever is smaller, the logits or the centres.
            block = scaled @ rows.T / rows.norm(dim=1).clamp(min=1e-6)
        else:
            block = scaled @ F.normalize(rows, eps=1e-6).T
        return block if self.options.sub_centres == 1 else block.view(len(block), len(centres), -1).amax(2)

    @contextmanager
    def using(self, sample: Sample | None) -> Iterator[None]:
        """The loop wraps each step in this, so that Partial FC can keep the batch's classes."""
        self._sample = sample
        try:
            yield
        finally:
            self._sample = None

    def draw(self, labels: Tensor, seed: int) -> Sample | None:
        """The batch's classes, and one from each run of about 1 / rate classes: the same on any number of ranks.

        So that shapes are fixed, repeats and other ranks' classes get columns too, and are masked as not live.
        """
        if self.options.sample_rate == 1:
            return None
        start, size = self.owned.start, len(self.centres)
        count = math.ceil(self.options.sample_rate * self.classes)
        runs = np.arange(start * count // self.classes, min(self.owned.stop * count // self.classes + 1, count))
        drawn = ((runs + uniform_by_id(seed, runs, 1)[:, 0]) * self.classes / count).astype(np.int64)
        local = torch.cat([send(drawn, labels.device), labels]) - start
        slots = local.where((local >= 0) & (local < size), size)  # One spare slot takes the other ranks' classes.
        numbers = torch.arange(len(slots), device=labels.device)
        places = labels.new_full((size + 1,), -1).scatter_reduce(0, slots, numbers, "amax")
        live = (places[slots] == numbers) & (slots < size)
        return Columns(self.classes, self.owned, slots.clamp(max=size - 1) + start, places[:size]), live
