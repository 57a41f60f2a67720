"""Embeddings of a pair set's images, from any kind of model."""

from itertools import islice

import numpy as np
import torch

from facenoise.data.loading.augment import to_inputs
from facenoise.distributed import gather_rows, own_span
from facenoise.errors import UserError
from facenoise.evaluation.pair_set import ListedImages, PairSet
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.precomputed import PrecomputedEmbeddings
from facenoise.progress import track

_BATCH = 64


def embed_pair_set(embedder: ImageEmbedder | PrecomputedEmbeddings, pair_set: PairSet) -> np.ndarray:
    """(images, d) each image's embedding plus its mirror's, not normalised. All ranks call this, and share the work.

    Raises:
        UserError: If an image is missing or bad. Skipping it would change the test.
    """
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
