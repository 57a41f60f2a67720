"""Turns a loader into training batches, scans and validation scores. Each rank loads its part of every batch."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.data.augment import Augment
from facenoise.data.loader import Loader
from facenoise.distributed import gather_rows, own_span, world_size
from facenoise.models.net import Net
from facenoise.models.small import Shrink
from facenoise.ops.rows import Rows
from facenoise.plugin import Batch
from facenoise.progress import track
from facenoise.seeding import derive, generator


@dataclass(frozen=True)
class Feed:
    loader: Loader
    labels: Tensor  # On the device.
    batch_size: int  # Over all ranks.
    augment: Augment | None = None
    shrink: Shrink | None = None

    @property
    def steps(self) -> int:
        """The last, short batch is dropped. A set smaller than a batch is one batch."""
        return max(len(self.loader) // self.batch_size, 1)

    def _load(self, batches: Sequence[np.ndarray]) -> Generator[tuple[Tensor, np.ndarray, Tensor], None, None]:
        """The ids that all ranks loaded; and this rank's ids and images."""
        for ids, images in self.loader.load([batch[own_span(len(batch))] for batch in batches]):
            yield gather_rows(torch.from_numpy(ids)).to(self.labels.device, non_blocking=True), ids, images

    def batches(self, seed: int, round_index: int, first_step: int) -> Generator[Batch, None, None]:
        order = generator(seed, "order", round_index).permutation(len(self.loader))
        by_step = order[: self.steps * self.batch_size].reshape(self.steps, -1)
        with closing(self._load(list(by_step[first_step:]))) as loaded:
            for ids, own_ids, images in loaded:
                if self.shrink:
                    images = self.shrink(images)
                if self.augment:
                    images = self.augment.apply(images, own_ids, derive(seed, "augment", round_index))
                yield Batch(images=images, ids=ids, labels=self.labels[ids])

    def _in_order(self, function: Callable[[Tensor], Tensor], ids: np.ndarray, title: str) -> Iterator[Tensor]:
        """`function`'s rows for each batch of `ids`, the same on every rank. An unreadable image's row is zero."""
        wanted = np.split(ids, range(self.batch_size, len(ids), self.batch_size))
        padded = [np.resize(batch, max(len(batch), world_size())) for batch in wanted]  # No rank goes without.
        with closing(self._load(padded)) as batches:
            for batch, (loaded, _, images) in zip(wanted, track(batches, len(wanted), title), strict=True):
                rows = function(images)
                # A backbone gives this rank's rows; a whole net has gathered them already.
                rows = (rows if len(rows) == len(loaded) else gather_rows(rows))[: len(batch)]
                yield rows * (loaded[: len(batch)] == torch.from_numpy(batch).to(rows.device))[:, None]

    @torch.no_grad()
    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None, classes: int, scratch: Path) -> Rows:
        ids, owned = np.arange(len(self.loader)) if ids is None else ids, own_span(classes)
        labels = self.labels[ids]
        rows = Rows((labels >= owned.start) & (labels < owned.stop), scratch)
        for part in self._in_order(function, ids, "Scanning"):
            rows.append(part)
        return rows

    @torch.no_grad()
    def accuracy(self, net: Net) -> float:
        """The share of samples whose nearest centre is their given label's."""
        # Counted from 1, so that an unreadable image's zero matches no label.
        nearest = self._in_order(lambda images: net(images).topk(1)[1] + 1, np.arange(len(self.loader)), "Validating")
        return int((torch.cat(list(nearest))[:, 0] == self.labels + 1).sum()) / len(self.loader)
