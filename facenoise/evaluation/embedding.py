"""Embeddings of a pair set's images, from any kind of model."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from facenoise.data.formats.row_files import ChosenRows
from facenoise.data.loading.augment import to_inputs
from facenoise.devices import pick_device
from facenoise.distributed import gather_json, gather_rows, is_main, own_span
from facenoise.embedding.embedded_set import cached_embeddings
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.opening import embed_batches
from facenoise.embedding.precomputed import PrecomputedEmbeddings
from facenoise.errors import UserError
from facenoise.evaluation.pair_set import ListedImages, PairSet, Templates
from facenoise.progress import track

_BATCH = 64
_POOLED_AT_ONCE = 1 << 13


def embed_pair_set(
    embedder: ImageEmbedder | PrecomputedEmbeddings, pair_set: PairSet, *, keep: bool = False
) -> np.ndarray:
    """(images, d) each image's embedding plus its mirror's, not normalised. All ranks call this, and share the work.

    A pair set of templates gets a row for each template. With `keep`, its images' embeddings go through the cache.

    Raises:
        UserError: If an image is missing or bad. Skipping it would change the test.
    """
    if pair_set.templates:
        return _embed_templates(embedder, pair_set, pair_set.templates, keep=keep)
    if isinstance(embedder, PrecomputedEmbeddings):
        if not isinstance(pair_set.source, ListedImages):
            raise UserError(f"{pair_set.name} has images without paths, so {embedder.path} cannot serve. Give a model.")
        return embedder.rows_of_listed(pair_set.source.paths, pair_set.name)

    own = own_span(len(pair_set.images))
    span = slice(own.start, max(own.stop, own.start + 1))  # Even an idle rank must learn the width.
    decoded = pair_set.decode(embedder.size_for(pair_set.images), span)
    starts = range(span.start, span.stop, _BATCH)
    parts = []
    for _ in track(starts, len(starts), f"Embedding {pair_set.name}"):
        pixels = torch.from_numpy(np.stack(list(islice(decoded, _BATCH))))
        parts.append(embedder.mirrored(to_inputs(pixels.to(embedder.device))).cpu())
    return gather_rows(torch.cat(parts)[: own.stop - own.start]).numpy()


def _embed_templates(
    embedder: ImageEmbedder | PrecomputedEmbeddings, pair_set: PairSet, templates: Templates, *, keep: bool
) -> np.ndarray:
    """Return (templates, d) weighted sums. The embeddings are not normalised, so a poor image's counts for less."""
    images = pair_set.images
    if isinstance(embedder, PrecomputedEmbeddings):
        batches = _in_batches(embedder.rows_of(images, by_path=True))
    elif keep:
        # The checksums have to read every file anyway, so a broken one is reported before hours of embedding.
        broken = gather_json(np.flatnonzero(images.contents.sizes == 0)[:1].tolist() if is_main() else None)[0]
        if broken:
            raise _unreadable(pair_set, images.name(broken[0]))
        batches = _in_batches(cached_embeddings(embedder, images, pick_device(), unit=False))
    else:
        batches = embed_batches(embedder, images, embedder.device, unit=False)

    sums = None
    unreadable = None
    done = 0
    for rows in batches:
        part = slice(done, done + len(rows))
        done = part.stop
        rows = rows.cpu().float()
        if unreadable is None and not rows.any(1).all():
            unreadable = images.name(part.start + int(rows.any(1).int().argmin()))
        sums = torch.zeros(len(templates), rows.shape[1]) if sums is None else sums
        weights = torch.from_numpy(templates.weights[part]).float()
        sums.index_add_(0, torch.from_numpy(templates.of_image[part]), weights[:, None] * rows)

    # With the cache, only rank 0 has seen any rows.
    unreadable, width = gather_json([unreadable, 0 if sums is None else sums.shape[1]])[0]
    if unreadable is not None and isinstance(embedder, PrecomputedEmbeddings):
        raise UserError(f"{embedder.path} has only zeros for {unreadable} of {pair_set.name}. Embed that image too.")
    if unreadable is not None:
        raise _unreadable(pair_set, unreadable)
    return gather_rows(sums if is_main() and sums is not None else torch.empty(0, width)).numpy()


def _unreadable(pair_set: PairSet, name: str) -> UserError:
    return UserError(f"{pair_set.name}: {name} cannot be read. Check its permissions, or restore it if it is damaged.")


def _in_batches(rows: ChosenRows | None) -> Iterator[Tensor]:
    if rows is not None:
        for start in range(0, rows.shape[0], _POOLED_AT_ONCE):
            yield torch.from_numpy(rows[start : start + _POOLED_AT_ONCE].astype(np.float32))
