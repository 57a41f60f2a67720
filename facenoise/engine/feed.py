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
from facenoise.engine.teacher import Teacher
from facenoise.errors import require
from facenoise.networks.small import Shrink
from facenoise.plugin import Batch, Stream
from facenoise.progress import track
from facenoise.seeding import derive, generator


class _Loaded(NamedTuple):
    """A loaded batch. Its ids may differ from the requested ids, because the next image replaces an unreadable one."""

    ids: Tensor  # (B,) the ids of the global batch, on the device
    own_ids: np.ndarray  # (b,) the ids of this rank's images
    images: Tensor  # (b, 3, H, W)
    requested: np.ndarray  # (B,) the ids that were asked for


@dataclass(frozen=True)
class Feed:
    """A data set as a source of batches."""

    loader: Loader
    labels: Tensor  # (N,) on the device
    batch_size: int  # This is the global batch size, over all ranks.
    augment: Augment | None = None
    shrink: Shrink | None = None
    teacher: Teacher | None = None

    def steps(self, streams: Sequence[Stream]) -> int:
        """Return the number of steps in a round with these streams. An incomplete last batch is dropped."""
        return max(len(self._members(streams[0])) // self._size(streams[0]), 1)

    def batches(
        self, seed: int, round_index: int, first_step: int, streams: Sequence[Stream] = (Stream(),)
    ) -> Generator[Batch, None, None]:
        """Yield a round's augmented batches from `first_step` on.

        Their randomness comes from the seed and the round.
        """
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
        """Return the stream's batch size.

        A set smaller than a batch is one batch, but batch norm needs 2 images a rank.
        """
        whole = min(self.batch_size, len(self.loader))
        return max(round(whole * stream.share), 2 * world_size())

    def _members(self, stream: Stream) -> np.ndarray:
        if stream.members is None or not stream.members.any():
            return np.arange(len(self.loader))
        return np.flatnonzero(stream.members.cpu())

    def _order(self, stream: Stream, steps: int, rng: np.random.Generator) -> np.ndarray:
        """Return the (steps, B) ids of a round, from as many shuffled passes over the stream's members as it needs."""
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
        """Sort `ids` by label, cut them into runs of `length`, and return the runs in random order."""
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
        # The teacher's row for an unreadable image is zero, so the image that replaces it adds no distillation loss.
        teacher = self.teacher.rows(loaded.requested) if self.teacher else None
        return Batch(views=views, ids=loaded.ids, labels=labels[loaded.ids], teacher=teacher)

    def _load(self, steps: Sequence[Sequence[np.ndarray]]) -> Generator[list[_Loaded], None, None]:
        """Yield the loaded batches of each step. A step's batches of ids go through the loader together."""
        own_ids = [np.concatenate([batch[own_span(len(batch))] for batch in step]) for step in steps]
        for step, (ids, images) in zip(steps, self.loader.load(own_ids), strict=True):
            if self.shrink:
                images = self.shrink(images)
            loaded = []
            start = 0
            for batch in step:
                part = slice(start, start + len(batch[own_span(len(batch))]))
                all_ids = gather_rows(send(ids[part], self.labels.device), total=len(batch))
                loaded.append(_Loaded(all_ids, ids[part], images[part], batch))
                start = part.stop
            yield loaded

    @torch.no_grad()
    def scan(
        self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None, classes: int, scratch: Path
    ) -> EmbeddingStore:
        """Store `function(images)` for `ids` in a file in `scratch`.

        Each rank keeps the rows of its shard of classes.
        """
        if ids is None:
            ids = np.arange(len(self.loader))
        store = EmbeddingStore.by_class(self.labels[ids], classes, scratch)
        for rows in self._in_order(lambda batch: function(batch.images), ids, "Scanning"):
            store.append(rows)
        return store

    @torch.no_grad()
    def score(self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None) -> Tensor:
        """Return the (len(ids), K) rows that `function` computes, on the device."""
        if ids is None:
            ids = np.arange(len(self.loader))
        return torch.cat(list(self._in_order(function, ids, "Scoring")))

    def accuracy(self, predict: Callable[[Tensor], Tensor]) -> float:
        """Return the share of the images for which `predict` returns the given label."""
        is_right = self.score(lambda batch: (predict(batch.images) == batch.labels)[:, None])
        return int(is_right.sum()) / len(self.loader)

    def _in_order(self, function: Callable[[Batch], Tensor], ids: np.ndarray, title: str) -> Iterator[Tensor]:
        """Yield `function`'s rows for each batch of `ids`, equal on all ranks. An unreadable image's row is zero."""
        batches = np.split(ids, range(self.batch_size, len(ids), self.batch_size))
        padded = [[pad_for_ranks(batch)] for batch in batches]
        with closing(self._load(padded)) as steps:
            for wanted, [loaded] in zip(batches, track(steps, len(batches), title), strict=True):
                rows = function(Batch(views=(loaded.images,), ids=loaded.ids, labels=self.labels[loaded.ids]))
                # A backbone returns only this rank's rows, whereas a whole network has already gathered them.
                if len(rows) != len(loaded.ids):
                    rows = gather_rows(rows, total=len(loaded.ids))
                readable = loaded.ids[: len(wanted)] == send(wanted, rows.device)
                yield rows[: len(wanted)] * readable[:, None]


def _in_proportion(ids: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw len(ids) of the `ids` in proportion to their `weights`, and return the draws in random order.

    This is systematic resampling: each id is drawn its expected number of times, rounded up or down. Independent draws
    would miss about a third of even the best samples in each pass.
    """
    ends = weights.cumsum(dtype=np.float64)
    if not ends[-1] > 0:
        return ids
    points = (np.arange(len(ids)) + rng.random()) * (ends[-1] / len(ids))
    return rng.permutation(ids[np.searchsorted(ends[:-1], points, side="right")])


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Split a batch into `parts` of nearly equal size, for gradient accumulation.

    Each part takes a share of every rank's images, so that no image has to move between ranks.
    """
    if parts == 1:
        return [batch]
    spans = rank_spans(len(batch.ids))
    require(
        min(span.stop - span.start for span in spans) >= 2 * parts,
        f"schedule.accumulate={parts} leaves a process fewer than 2 images at a time, "
        "which is too few for batch norm. Lower it.",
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
                teacher=None if batch.teacher is None else torch.cat([batch.teacher[piece] for piece in pieces]),
                others=tuple(split[part] for split in others),
            )
        )
    return batches


def _piece(span: slice, part: int, parts: int) -> slice:
    size = span.stop - span.start
    return slice(span.start + size * part // parts, span.start + size * (part + 1) // parts)
