"""The embeddings of a whole data set."""

from pathlib import Path

import numpy as np
import torch

from facenoise.data.images import Images
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.embedding import embed_batches
from facenoise.models.precomputed import PrecomputedEmbeddings
from facenoise.noise.store import EmbeddingStore


def embed_set(
    embedder: ImageEmbedder | PrecomputedEmbeddings, images: Images, device: torch.device, scratch: Path | None = None
) -> np.ndarray:
    """Embeds every image, or looks its embedding up.

    Args:
        embedder: A model, or embeddings that were computed before.
        images: The N images.
        device: Where a model runs.
        scratch: The folder for the temporary file of computed rows. Default: the system's.

    Returns:
        (N, d), with a zero row for an image that cannot be read. Computed rows are a memory map, in fp16.

    Raises:
        UserError: If precomputed embeddings lack an image.
    """
    if isinstance(embedder, PrecomputedEmbeddings):
        return embedder.rows_of(images.names(np.arange(len(images))))
    every_row = torch.ones(len(images), dtype=torch.bool)
    with EmbeddingStore(every_row, scratch) as store:
        for rows in embed_batches(embedder, images, device):
            store.append(rows)
        return store.own_array()
