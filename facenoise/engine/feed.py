"""Turns a loader into training batches, scans and validation scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.data.augment import Augment
from facenoise.data.loader import Loader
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
    batch_size: int
    augment: Augment | None = None
    shrink: Shrink | None = None

    @property
    def steps(self) -> int:
        """The last, short batch is dropped. A set smaller than a batch is one batch."""
        return max(len(self.loader) // self.batch_size, 1)

    def batches(self, seed: int, round_index: int, first_step: int) -> Iterator[Batch]:
        order = generator(seed, "order", round_index).permutation(len(self.loader))
        by_step = order[: self.steps * self.batch_size].reshape(self.steps, -1)
        for ids, images in self.loader.load(list(by_step[first_step:])):
            if self.shrink:
                images = self.shrink(images)
            if self.augment:
                images = self.augment.apply(images, ids, derive(seed, "augment", round_index))
            on_device = torch.from_numpy(ids).to(self.labels.device, non_blocking=True)
            yield Batch(images=images, ids=on_device, labels=self.labels[on_device])

    def _in_order(
        self, title: str, chosen: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
        """The ids wanted, the ids loaded, and the images."""
        chosen = np.arange(len(self.loader)) if chosen is None else chosen
        wanted = np.split(chosen, range(self.batch_size, len(chosen), self.batch_size))
        for ids, (loaded, images) in zip(wanted, track(self.loader.load(wanted), len(wanted), title), strict=True):
            yield ids, loaded, images

    @torch.no_grad()
    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None, scratch: Path) -> Rows:
        """The row of an unreadable image is zero."""
        rows = Rows(self.labels.device, scratch)
        for wanted, loaded, images in self._in_order("Scanning", ids):
            rows.append(function(images) * torch.from_numpy(wanted == loaded).to(images.device)[:, None])
        return rows

    @torch.no_grad()
    def accuracy(self, net: Net) -> float:
        """The share of samples whose nearest centre is their given label's."""
        right = sum(
            (net(images).topk(1)[1][:, 0] == self.labels[torch.from_numpy(loaded)]).sum()
            for _, loaded, images in self._in_order("Validating")
        )
        return float(right) / len(self.loader)
