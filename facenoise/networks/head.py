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
from facenoise.networks.logits import ABSENT, Columns, Head, Logits
from facenoise.networks.margins import quality_of
from facenoise.seeding import uniform_by_id

_DRAWN_AT_ONCE = 4096  # Classes. It is part of what a seed means, so it must not change.
_CENTRE_SPREAD = 0.01  # Of a margin head's first weights, as in arcface_torch.
# Where a learned s starts. On noisy-celebs it stays near 4 for the first epoch, in which a fixed 16 collapses.
_FIRST_SCALE = 4.0
Sample = tuple[Columns, Tensor]  # Partial FC's columns for one step, and which of them are used.


class ShardedHead(nn.Module):
    """`centres` has a row for each owned class. Its sub-centres lie side by side, and a linear head's bias ends it."""

    def __init__(self, options: Head, classes: int, embedding_size: int) -> None:
        super().__init__()
        require(classes >= world_size(), f"{classes} classes cannot be shared by {world_size()} processes. Use fewer.")
        self.options = options
        self.classes = classes
        self.embedding_size = embedding_size
        self.owned = own_span(classes)
        self.centres = nn.Parameter(self._first_centres())
        # A parameter, so that it is saved, summed over ranks, and reset with its network like any other.
        self.scale_logit: nn.Parameter | None = None
        if options.learn_scale and options.kind != "linear":
            first_share = min(_FIRST_SCALE / options.scale, 0.5)
            self.scale_logit = nn.Parameter(torch.tensor(first_share).logit())
        self._sample: Sample | None = None

    @property
    def scale(self) -> Tensor | float:
        """s as it is now: the recipe's, or a learned share of that."""
        if self.scale_logit is None:
            return self.options.scale
        return self.options.scale * self.scale_logit.sigmoid()

    def _first_centres(self) -> Tensor:
        """Every rank draws every block and keeps its own, so the start does not depend on the number of ranks."""
        width = self.options.sub_centres * self.embedding_size
        spread = _CENTRE_SPREAD
        if self.options.kind == "linear":
            width += 1
            spread = (3 * self.embedding_size) ** -0.5  # That of nn.Linear.
        centres = torch.empty(self.owned.stop - self.owned.start, width)
        for start in range(0, self.classes, _DRAWN_AT_ONCE):
            block = spread * torch.randn(min(_DRAWN_AT_ONCE, self.classes - start), width)
            own = block[max(self.owned.start - start, 0) : max(self.owned.stop - start, 0)]
            first_row = max(start - self.owned.start, 0)
            centres[first_row : first_row + len(own)] = own
        return centres

    def forward(self, embeddings: Tensor) -> Logits:
        """From the (B, d) `embeddings`, which must be the same on every rank."""
        scale = self.scale
        learned_scale = scale if isinstance(scale, Tensor) else None
        quality = quality_of(embeddings) if self.options.is_adaptive else None
        if self._sample and self.training:
            columns, is_used = self._sample
            centres = self.centres[columns.classes - self.owned.start]
            block = self._block(embeddings, centres, scale).where(is_used, ABSENT)
            return Logits(block, self.options, columns, learned_scale, quality)
        block = self._block(embeddings, self.centres, scale)
        return Logits(block, self.options, self._all_columns(), learned_scale, quality)

    def _all_columns(self) -> Columns:
        owned = torch.arange(self.owned.start, self.owned.stop, device=self.centres.device)
        return Columns(self.classes, self.owned, owned)

    def sub_cosines(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """(B, K) each sample's cosine to every sub-centre of its class."""
        rows, _, owned = self._all_columns().find(labels)
        centres = self.centres[rows].view(len(labels), -1, self.embedding_size)
        return all_sum(F.cosine_similarity(centres, embeddings[:, None], dim=2) * owned[:, None])

    def _block(self, embeddings: Tensor, centres: Tensor, scale: Tensor | float) -> Tensor:
        if self.options.kind == "linear":
            return F.linear(embeddings, centres[:, :-1], centres[:, -1])
        scaled = scale * F.normalize(embeddings, eps=1e-6)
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

        So that shapes are fixed, repeats and other ranks' classes get columns too, and are masked out.
        """
        if self.options.sample_rate == 1:
            return None
        start = self.owned.start
        size = len(self.centres)
        run_count = math.ceil(self.options.sample_rate * self.classes)
        first_run = start * run_count // self.classes
        last_run = min(self.owned.stop * run_count // self.classes, run_count - 1)
        runs = np.arange(first_run, last_run + 1)
        drawn = ((runs + uniform_by_id(seed, runs, 1)[:, 0]) * self.classes / run_count).astype(np.int64)

        rows = torch.cat([send(drawn, labels.device), labels]) - start  # Of `centres`, one for each column.
        rows = rows.where((rows >= 0) & (rows < size), size)  # One spare row takes the other ranks' classes.
        columns = torch.arange(len(rows), device=labels.device)
        column_of_row = labels.new_full((size + 1,), -1).scatter_reduce(0, rows, columns, "amax")
        is_used = (column_of_row[rows] == columns) & (rows < size)
        return Columns(self.classes, self.owned, rows.clamp(max=size - 1) + start, column_of_row[:size]), is_used
