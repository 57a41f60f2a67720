"""The embeddings of a whole data set."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.images import Images
from facenoise.distributed import from_main, gather_json
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.embedding import embed_batches
from facenoise.models.precomputed import PrecomputedEmbeddings
from facenoise.noise.store import EmbeddingStore

_BATCH = 1 << 12


def embed_set(embedder: ImageEmbedder | PrecomputedEmbeddings, images: Images, device: torch.device) -> np.ndarray:
    """Embeds every image, or looks its embedding up. Every rank gets all of them.

    Args:
        embedder: A model, or embeddings that were computed before.
        images: The N images.
        device: Where a model runs.

    Returns:
        (N, d), with a zero row for an image that cannot be read. Computed rows are a memory map, in fp16.

    Raises:
        UserError: If precomputed embeddings lack an image.
    """
    if isinstance(embedder, PrecomputedEmbeddings):
        return embedder.rows_of(images.names(np.arange(len(images))))
    with EmbeddingStore(torch.ones(len(images), dtype=torch.bool)) as store:
        for rows in embed_batches(embedder, images, device):
            store.append(rows)
        return store.own_array()


def unit_batches(embeddings: np.ndarray | None, device: torch.device) -> Iterator[Tensor]:
    """Rank 0's (N, d) `embeddings` as unit vectors on every rank, a batch at a time. The others give None."""
    count, width = gather_json(None if embeddings is None else embeddings.shape)[0]
    for start in range(0, count, _BATCH):
        if embeddings is None:
            rows = torch.empty(min(_BATCH, count - start), width)
        else:
            # In fp64, since the squares of a vector's numbers may not fit in their own type.
            rows = F.normalize(torch.from_numpy(np.array(embeddings[start : start + _BATCH], np.float64)), eps=1e-300)
        yield from_main(rows.float().to(device))
