"""The embeddings of a whole data set."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from facenoise.data.images import Images
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.embedding import embed_batches
from facenoise.models.precomputed import PrecomputedEmbeddings


def embed_set(
    embedder: ImageEmbedder | PrecomputedEmbeddings, images: Images, device: torch.device, scratch: Path | None = None
) -> np.ndarray:
    """(N, d) a row for each image, which is zero if it cannot be read. Computed rows are kept on disk, in `scratch`."""
    if isinstance(embedder, PrecomputedEmbeddings):
        return embedder.rows_of(images.names(np.arange(len(images))))
    with tempfile.TemporaryFile(dir=scratch) as file:
        for rows in embed_batches(embedder, images, device):
            file.write(rows.half().cpu().numpy().tobytes())
        file.flush()
        return np.memmap(file, np.float16, "r", shape=(len(images), rows.shape[1]))
