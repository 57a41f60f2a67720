"""Turns a loader into training batches, scans and scores. Each rank loads its part of every batch."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.data.loading.augment import Augment
from facenoise.data.loading.loader import Loader
from facenoise.distributed import gather_rows, own_span, world_size
from facenoise.models.small import Shrink
from facenoise.noise.store import EmbeddingStore
from facenoise.plugin import Batch, Stream
from facenoise.progress import track
from facenoise.seeding import derive, generator

_Loaded = tuple[Tensor, np.ndarray, Tensor]  # The ids that all ranks loaded; this rank's ids; its images.


@dataclass(frozen=True)
class Feed:
    loader: Loader
    labels: Tensor  # On the device.
    batch_size: int  # Over all ranks.
    augment: Augment | None = None
    shrink: Shrink | None = None

    def _size(self, stream: Stream) -> int:
        """A set smaller than a batch is one batch. Batch norm needs 2 images on each rank."""
        return max(round(min(self.batch_size, len(self.loader)) * stream.share), 2 * world_size())

    def _members(self, stream: Stream) -> np.ndarray:
        chosen = stream.members is not None and stream.members.any()
        return np.flatnonzero(stream.members.cpu()) if chosen else np.arange(len(self.loader))  # type: ignore[union-attr]

    def steps(self, streams: Sequence[Stream]) -> int:
        """The last, short batch is dropped."""
        return max(len(self._members(streams[0])) // self._size(streams[0]), 1)

    def _order(self, stream: Stream, steps: int, rng: np.random.Generator) -> np.ndarray:
        """(steps, B) ids, from as many shuffled passes over the members as it takes."""
        members, wanted, passes = self._members(stream), steps * self._size(stream), []
        for _ in range(-(-wanted // len(members))):
            order = members[rng.permutation(len(members))]
            if stream.per_class > 1:
                order = order[np.argsort(self.labels.cpu().numpy()[order], kind="stable")]
                runs = (np.arange(len(order)) + rng.integers(stream.per_class)) // stream.per_class
                order = order[np.argsort(rng.permutation(runs[-1] + 1)[runs], kind="stable")]
            passes.append(order)
        return np.concatenate(passes)[:wanted].reshape(steps, -1)

    def _load(self, steps: Sequence[Sequence[np.ndarray]]) -> Generator[list[_Loaded], None, None]:
        """Each step wants one or more batches of ids, which go through the loader as one."""
        own = [[batch[own_span(len(batch))] for batch in step] for step in steps]
        for parts, (ids, images) in zip(own, self.loader.load([np.concatenate(step) for step in own]), strict=True):
            sizes = [len(part) for part in parts]
            images = self.shrink(images) if self.shrink else images
            yield [
                (gather_rows(part).to(self.labels.device, non_blocking=True), part.numpy(), pixels)
                for part, pixels in zip(torch.from_numpy(ids).split(sizes), images.split(sizes), strict=True)
            ]

    def batches(
        self, seed: int, round_index: int, first_step: int, streams: Sequence[Stream] = (Stream(),)
    ) -> Generator[Batch, None, None]:
        rng, steps = generator(seed, "order", round_index), self.steps(streams)
        orders = [self._order(stream, steps, rng)[first_step:] for stream in streams]

        def batch(stream: Stream, ids: Tensor, own_ids: np.ndarray, images: Tensor) -> Batch:
            seeds = (derive(seed, "augment", round_index) + view for view in range(stream.views))
            views = tuple(self.augment.apply(images, own_ids, each) if self.augment else images for each in seeds)
            return Batch(views=views, ids=ids, labels=(self.labels if stream.labels is None else stream.labels)[ids])

        with closing(self._load(list(zip(*orders, strict=True)))) as loaded:
            for parts in loaded:
                first, *others = (batch(stream, *part) for stream, part in zip(streams, parts, strict=True))
                yield replace(first, others=tuple(others))

    def _in_order(self, function: Callable[[Batch], Tensor], ids: np.ndarray, title: str) -> Iterator[Tensor]:
        """`function`'s rows for each batch of `ids`, the same on every rank. An unreadable image's row is zero."""
        wanted = np.split(ids, range(self.batch_size, len(ids), self.batch_size))
        padded = [[np.resize(batch, max(len(batch), world_size()))] for batch in wanted]  # No rank goes without.
        with closing(self._load(padded)) as batches:
            for batch, [(loaded, _, images)] in zip(wanted, track(batches, len(wanted), title), strict=True):
                rows = function(Batch(views=(images,), ids=loaded, labels=self.labels[loaded]))
                # A backbone gives this rank's rows; a whole net has gathered them already.
                rows = (rows if len(rows) == len(loaded) else gather_rows(rows))[: len(batch)]
                yield rows * (loaded[: len(batch)] == torch.from_numpy(batch).to(rows.device))[:, None]

    @torch.no_grad()
    def scan(
        self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None, classes: int, scratch: Path
    ) -> EmbeddingStore:
        ids, owned = np.arange(len(self.loader)) if ids is None else ids, own_span(classes)
        labels = self.labels[ids]
        rows = EmbeddingStore((labels >= owned.start) & (labels < owned.stop), scratch)
        for part in self._in_order(lambda batch: function(batch.images), ids, "Scanning"):
            rows.append(part)
        return rows

    @torch.no_grad()
    def score(self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None) -> Tensor:
        return torch.cat(list(self._in_order(function, np.arange(len(self.loader)) if ids is None else ids, "Scoring")))

    def accuracy(self, predict: Callable[[Tensor], Tensor]) -> float:
        return int(self.score(lambda batch: (predict(batch.images) == batch.labels)[:, None]).sum()) / len(self.loader)
