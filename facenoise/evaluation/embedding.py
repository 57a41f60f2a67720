"""Embeds the images of a pair set with any kind of model."""

from itertools import islice

import numpy as np
import torch

from facenoise.data.loading.augment import to_inputs
from facenoise.devices import CPU, pick_device
from facenoise.distributed import gather_json, gather_rows, is_main, own_span
from facenoise.embedding.embedded_set import Embedder, embed_batches, unit_batches
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.errors import UserError
from facenoise.evaluation.pair_set import ListedImages, PairSet, Templates
from facenoise.progress import track

_BATCH = 64


def embed_pair_set(embedder: Embedder, pair_set: PairSet, *, cached: bool = False) -> np.ndarray:
    """Return (images, d) each image's embedding plus its mirror image's, not normalised.

    Every rank calls this, and the ranks share the work. A pair set of templates gets a row for each template instead.
    With `cached`, the embeddings of the templates' images are kept in the cache.

    Raises:
        UserError: If an image is missing or unreadable. Skipping it would change the benchmark.
    """
    if pair_set.templates:
        return _embed_templates(embedder, pair_set, pair_set.templates, cached=cached)
    if not isinstance(embedder, ImageEmbedder):
        if not isinstance(pair_set.source, ListedImages):
            raise UserError(f"{pair_set.name} has images without paths, so an .npz does not work. Give a model.")
        rows = embedder.rows_of_listed(pair_set.source.paths, pair_set.name) if embedder else None
        return np.concatenate(list(unit_batches(rows, CPU, unit=False)))

    # Unlike `embed_batches`, this stops at any bad image, and also takes images that have the model's own input size.
    own = own_span(len(pair_set.images))
    span = slice(own.start, max(own.stop, own.start + 1))  # A rank with no images embeds one, to learn the width.
    decoded = pair_set.decode(embedder.size_for(pair_set.images), span)
    starts = range(span.start, span.stop, _BATCH)
    parts = []
    for _ in track(starts, len(starts), f"Embedding {pair_set.name}"):
        pixels = torch.from_numpy(np.stack(list(islice(decoded, _BATCH))))
        parts.append(embedder.mirrored(to_inputs(pixels.to(embedder.device))).cpu())
    return gather_rows(torch.cat(parts)[: own.stop - own.start]).numpy()


def _embed_templates(embedder: Embedder, pair_set: PairSet, templates: Templates, *, cached: bool) -> np.ndarray:
    """Return (templates, d) weighted sums. The embeddings keep their lengths, so a poor image counts for less."""
    images = pair_set.images
    if isinstance(embedder, ImageEmbedder):
        problem = "cannot be read. Check its permissions, or restore it if it is damaged."
        if cached:
            # The cache reads every file for its checksum, so a broken file is reported before hours of embedding.
            broken = gather_json(np.flatnonzero(images.contents.sizes == 0)[:1].tolist() if is_main() else None)[0]
            if broken:
                raise UserError(f"{pair_set.name}: {images.name(broken[0])} {problem}")
        device = pick_device() if cached else embedder.device
        batches = embed_batches(embedder, images, device, unit=False, cached=cached)
    else:
        problem = "has only zeros in the .npz. Embed that image too."
        batches = unit_batches(embedder.rows_by_path(images) if embedder else None, CPU, unit=False)

    sums = torch.empty(0)
    done = 0
    for rows in batches:
        rows = rows.cpu().float()
        if not rows.any(1).all():
            raise UserError(f"{pair_set.name}: {images.name(done + int(rows.any(1).int().argmin()))} {problem}")
        sums = sums if done else torch.zeros(len(templates), rows.shape[1])
        part = slice(done, done + len(rows))
        weights = torch.from_numpy(templates.weights[part]).float()
        sums.index_add_(0, torch.from_numpy(templates.of_image[part]), weights[:, None] * rows)
        done = part.stop
    return sums.numpy()
