"""Turns a loader into training batches, scans and scores. Each rank loads its part of every batch."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from facenoise.data.loading.augment import Augment
from facenoise.data.loading.loader import Loader, pad_for_ranks
from facenoise.devices import send
from facenoise.distributed import gather_rows, own_span, rank, rank_spans, world_size
from facenoise.embedding.store import EmbeddingStore
from facenoise.errors import require
from facenoise.networks.small import Shrink
from facenoise.plugin import Batch, Stream
from facenoise.progress import track
from facenoise.seeding import derive, generator


class _Loaded(NamedTuple):
    """The ids may differ from those asked for, as the next image stands in for a bad one."""

    ids: Tensor  # (B,) of all ranks, on the device
    own_ids: np.ndarray  # (b,)
    images: Tensor  # (b, 3, H, W)


@dataclass(frozen=True)
class Feed:
    loader: Loader
    labels: Tensor  # (N,) on the device
    batch_size: int  # Over all ranks.
    augment: Augment | None = None
    shrink: Shrink | None = None

    def steps(self, streams: Sequence[Stream]) -> int:
        """How many steps a round of these streams has. The last, short batch is dropped."""
        return max(len(self._members(streams[0])) // self._size(streams[0]), 1)

    def batches(
        self, seed: int, round_index: int, first_step: int, streams: Sequence[Stream] = (Stream(),)
    ) -> Generator[Batch, None, None]:
        """A round's augmented batches, from `first_step` on. They depend on the seed and the round alone."""
        rng = generator(seed, "order", round_index)
        steps = self.steps(streams)
        orders = [self._order(stream, steps, rng)[first_step:] for stream in streams]
        round_seed = derive(seed, "augment", round_index)
        has_repeats = any(stream.weights is not None for stream in streams)
        with closing(self._load(list(zip(*orders, strict=True)))) as loaded:
            for step, parts in enumerate(loaded, first_step):
                view_seed = derive(seed, "augment", round_index, step) if has_repeats else round_seed
                first, *others = (self._batch(*pair, view_seed) for pair in zip(streams, parts, strict=True))
                yield replace(first, others=tuple(others))

    def _size(self, stream: Stream) -> int:
        """A set smaller than a batch is one batch. Batch norm needs 2 images on each rank."""
        whole = min(self.batch_size, len(self.loader))
        return max(round(whole * stream.share), 2 * world_size())

    def _members(self, stream: Stream) -> np.ndarray:
        if stream.members is None or not stream.members.any():
            return np.arange(len(self.loader))
        return np.flatnonzero(stream.members.cpu())

    def _order(self, stream: Stream, steps: int, rng: np.random.Generator) -> np.ndarray:
        """(steps, B) ids, from as many shuffled passes over the members as it takes."""
        members = self._members(stream)
        wanted = steps * self._size(stream)
        passes = []
        for _ in range(math.ceil(wanted / len(members))):
            order = members[rng.permutation(len(members))]
            if stream.weights is not None:
                order = _in_proportion(order, stream.weights.cpu().numpy()[order], rng)
            passes.append(self._in_runs(order, stream.per_class, rng) if stream.per_class > 1 else order)
        return np.concatenate(passes)[:wanted].reshape(steps, -1)

    def _in_runs(self, ids: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
        """`ids` sorted by label, cut into runs of `length`, and the runs shuffled."""
        by_label = ids[np.argsort(self.labels.cpu().numpy()[ids], kind="stable")]
        run_of = (np.arange(len(ids)) + rng.integers(length)) // length
        place_of_run = rng.permutation(run_of[-1] + 1)
        return by_label[np.argsort(place_of_run[run_of], kind="stable")]

    def _batch(self, stream: Stream, loaded: _Loaded, seed: int) -> Batch:
        views = tuple(
            self.augment.apply(loaded.images, loaded.own_ids, seed + view) if self.augment else loaded.images
            for view in range(stream.views)
        )
        labels = self.labels if stream.labels is None else stream.labels
        return Batch(views=views, ids=loaded.ids, labels=labels[loaded.ids])

    def _load(self, steps: Sequence[Sequence[np.ndarray]]) -> Generator[list[_Loaded], None, None]:
        """Each step wants one or more batches of ids, which go through the loader as one."""
        own_ids = [np.concatenate([batch[own_span(len(batch))] for batch in step]) for step in steps]
        for step, (ids, images) in zip(steps, self.loader.load(own_ids), strict=True):
            if self.shrink:
                images = self.shrink(images)
            loaded = []
            start = 0
            for batch in step:
                part = slice(start, start + len(batch[own_span(len(batch))]))
                all_ids = gather_rows(send(ids[part], self.labels.device), total=len(batch))
                loaded.append(_Loaded(all_ids, ids[part], images[part]))
                start = part.stop
            yield loaded

    @torch.no_grad()
    def scan(
        self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None, classes: int, scratch: Path
    ) -> EmbeddingStore:
        """`function(images)` for each of `ids`, in a file in `scratch`. A rank keeps the rows of its own classes."""
        if ids is None:
            ids = np.arange(len(self.loader))
        store = EmbeddingStore.by_class(self.labels[ids], classes, scratch)
        for rows in self._in_order(lambda batch: function(batch.images), ids, "Scanning"):
            store.append(rows)
        return store

    @torch.no_grad()
    def score(self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None) -> Tensor:
        """(len(ids), K) `function`'s rows, on the device."""
        if ids is None:
            ids = np.arange(len(self.loader))
        return torch.cat(list(self._in_order(function, ids, "Scoring")))

    def accuracy(self, predict: Callable[[Tensor], Tensor]) -> float:
        """The share of the images whose label `predict` gives."""
        is_right = self.score(lambda batch: (predict(batch.images) == batch.labels)[:, None])
        return int(is_right.sum()) / len(self.loader)

    def _in_order(self, function: Callable[[Batch], Tensor], ids: np.ndarray, title: str) -> Iterator[Tensor]:
        """`function`'s rows for each batch of `ids`, the same on every rank. An unreadable image's row is zero."""
        batches = np.split(ids, range(self.batch_size, len(ids), self.batch_size))
        padded = [[pad_for_ranks(batch)] for batch in batches]
        with closing(self._load(padded)) as steps:
            for wanted, [loaded] in zip(batches, track(steps, len(batches), title), strict=True):
                rows = function(Batch(views=(loaded.images,), ids=loaded.ids, labels=self.labels[loaded.ids]))
                if len(rows) != len(loaded.ids):  # A backbone gives this rank's rows; a whole net has gathered them.
                    rows = gather_rows(rows, total=len(loaded.ids))
                readable = loaded.ids[: len(wanted)] == send(wanted, rows.device)
                yield rows[: len(wanted)] * readable[:, None]


def _in_proportion(ids: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As many draws as there are `ids`, shuffled, in which each comes as often as its weight asks, give or take one.

    This is systematic resampling. Independent draws would miss a third of even the best samples in each pass.
    """
    ends = weights.cumsum(dtype=np.float64)
    if not ends[-1] > 0:
        return ids
    points = (np.arange(len(ids)) + rng.random()) * (ends[-1] / len(ids))
    return rng.permutation(ids[np.searchsorted(ends[:-1], points, side="right")])


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Batches of nearly one size. Each takes a share of every rank's images, so that no image has to move."""
    if parts == 1:
        return [batch]
    spans = rank_spans(len(batch.ids))
    require(
        min(span.stop - span.start for span in spans) >= 2 * parts,
        f"schedule.accumulate={parts} leaves a process under the 2 images at a time that batch norm needs. Lower it.",
    )
    others = [split_batch(other, parts) for other in batch.others]
    own_start = spans[rank()].start
    batches = []
    for part in range(parts):
        pieces = [_piece(span, part, parts) for span in spans]
        own = slice(pieces[rank()].start - own_start, pieces[rank()].stop - own_start)
        batches.append(
            replace(
                batch,
                views=tuple(view[own] for view in batch.views),
                ids=torch.cat([batch.ids[piece] for piece in pieces]),
                labels=torch.cat([batch.labels[piece] for piece in pieces]),
                others=tuple(split[part] for split in others),
            )
        )
    return batches


def _piece(span: slice, part: int, parts: int) -> slice:
    size = span.stop - span.start
    return slice(span.start + size * part // parts, span.start + size * (part + 1) // parts)
