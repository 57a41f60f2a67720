"""The head turns embeddings into logits. Each rank holds the centres of one contiguous shard of the classes."""

import math
from contextlib import AbstractContextManager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.devices import overriding, send
from facenoise.distributed import all_sum, own_span, world_size
from facenoise.errors import require
from facenoise.networks.logits import ABSENT, Columns, Head, Logits
from facenoise.networks.margins import quality_of
from facenoise.seeding import uniform_by_id

# The initial centres are drawn in blocks of this number of classes. Changing it would change every seeded run.
_CLASSES_PER_BLOCK = 4096
_CENTRE_STD = 0.01  # The standard deviation of a margin head's initial weights, as in arcface_torch.
# The initial value of a learned s. On noisy-celebs, s stays near 4 for the first epoch, in which a fixed 16 collapses.
_INITIAL_SCALE = 4.0
Sample = tuple[Columns, Tensor]  # The columns that Partial FC drew for one step, and whether each column is used.


class ShardedHead(nn.Module):
    """This rank's shard of a cosine or linear classifier.

    Attributes:
        owned: The range of classes that this rank holds.
        centres: A row for each owned class. A row holds the class's sub-centres side by side. In a linear head, the
            last number of a row is the bias.
        scale_logit: The logit of s / `options.scale` if s is learned, and otherwise None.
        is_inherited: Whether each owned class has taken its centre from an earlier run, or None if no class has.
    """

    def __init__(self, options: Head, classes: int, embedding_size: int, *, is_warm: bool = False) -> None:
        """Create random centres. If the backbone `is_warm`, a learned scale starts higher."""
        super().__init__()
        require(
            classes >= world_size(),
            f"{classes} classes cannot be shared by {world_size()} processes. Use fewer processes.",
        )
        self.options = options
        self.classes = classes
        self.embedding_size = embedding_size
        self.owned = own_span(classes)
        self.centres = nn.Parameter(self._initial_centres())
        # As a parameter, the scale is saved, summed over ranks and reset with the rest of its network.
        self.scale_logit: nn.Parameter | None = None
        if options.learn_scale and options.kind != "linear":
            first_share = 0.5 if is_warm else min(_INITIAL_SCALE / options.scale, 0.5)
            self.scale_logit = nn.Parameter(torch.tensor(first_share).logit())
        self.is_inherited: Tensor | None = None
        self._sample: Sample | None = None

    @property
    def scale(self) -> Tensor | float:
        """The current s, which is the recipe's `scale` or a learned share of it."""
        if self.scale_logit is None:
            return self.options.scale
        return self.options.scale * self.scale_logit.sigmoid()

    def _initial_centres(self) -> Tensor:
        """Return this rank's initial centres. Every rank draws all blocks, so the number of ranks has no effect."""
        width = self.options.sub_centres * self.embedding_size
        spread = _CENTRE_STD
        if self.options.kind == "linear":
            width += 1
            spread = (3 * self.embedding_size) ** -0.5  # This is the standard deviation of nn.Linear's weights.
        centres = torch.empty(self.owned.stop - self.owned.start, width)
        for start in range(0, self.classes, _CLASSES_PER_BLOCK):
            block = spread * torch.randn(min(_CLASSES_PER_BLOCK, self.classes - start), width)
            own = block[max(self.owned.start - start, 0) : max(self.owned.stop - start, 0)]
            first_row = max(start - self.owned.start, 0)
            centres[first_row : first_row + len(own)] = own
        return centres

    def forward(self, embeddings: Tensor) -> Logits:
        """Return the logits of the (B, d) `embeddings`, which must be the same on every rank."""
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
        """Return (B, K) each sample's cosine to every sub-centre of its class."""
        rows, _, owned = self._all_columns().find(labels)
        centres = self.centres[rows].view(len(labels), -1, self.embedding_size)
        return all_sum(F.cosine_similarity(centres, embeddings[:, None], dim=2) * owned[:, None])

    def _block(self, embeddings: Tensor, centres: Tensor, scale: Tensor | float) -> Tensor:
        if self.options.kind == "linear":
            return F.linear(embeddings, centres[:, :-1], centres[:, -1])
        scaled = scale * F.normalize(embeddings, eps=1e-6)
        rows = centres.view(-1, embeddings.shape[1])
        if len(scaled) < rows.shape[1]:  # Normalise whichever tensor is smaller, the logits or the centres.
            block = scaled @ rows.T / rows.norm(dim=1).clamp(min=1e-6)
        else:
            block = scaled @ F.normalize(rows, eps=1e-6).T
        return block if self.options.sub_centres == 1 else block.view(len(block), len(centres), -1).amax(2)

    def using(self, sample: Sample | None) -> AbstractContextManager[None]:
        """Limit the training logits to the classes in `sample`. The loop wraps each step in this, for Partial FC."""
        return overriding(self, "_sample", sample)

    def draw(self, labels: Tensor, seed: int) -> Sample | None:
        """Draw Partial FC's classes for one step, or return None if the head uses every class.

        The sample has the batch's classes, and one class from each stratum of about 1 / `sample_rate` consecutive
        classes. It does not depend on the number of ranks. To keep shapes fixed, repeated classes and the classes of
        other ranks get columns too, and are masked out.
        """
        if self.options.sample_rate == 1:
            return None
        start = self.owned.start
        size = len(self.centres)
        stratum_count = math.ceil(self.options.sample_rate * self.classes)
        first_stratum = start * stratum_count // self.classes
        last_stratum = min(self.owned.stop * stratum_count // self.classes, stratum_count - 1)
        strata = np.arange(first_stratum, last_stratum + 1)
        drawn = ((strata + uniform_by_id(seed, strata, 1)[:, 0]) * self.classes / stratum_count).astype(np.int64)

        rows = torch.cat([send(drawn, labels.device), labels]) - start  # Each column's row in `centres`.
        rows = rows.where((rows >= 0) & (rows < size), size)  # The classes of other ranks go to one spare row.
        columns = torch.arange(len(rows), device=labels.device)
        column_of_row = labels.new_full((size + 1,), -1).scatter_reduce(0, rows, columns, "amax")
        is_used = (column_of_row[rows] == columns) & (rows < size)
        return Columns(self.classes, self.owned, rows.clamp(max=size - 1) + start, column_of_row[:size]), is_used
