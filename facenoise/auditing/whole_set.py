"""Audits a data set with a model, using every process of the job."""

from pathlib import Path

import torch

from facenoise.auditing.verdicts import Audit, audit_labels
from facenoise.data.dataset import Dataset
from facenoise.devices import all_cores
from facenoise.distributed import is_main
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.embedding import embed_batches
from facenoise.models.precomputed import PrecomputedEmbeddings
from facenoise.noise.embedded_set import embed_set
from facenoise.noise.shared_search import serve_searches, shared_searcher


def audit_set(
    embedder: ImageEmbedder | PrecomputedEmbeddings | None, data: Dataset, device: torch.device, scratch: Path | None
) -> Audit | None:
    """The audit on rank 0, and None on the others, which share its two costly parts: embedding and search.

    Args:
        embedder: Precomputed embeddings are needed on rank 0 only. The others then give None.
        data: The images and their given labels.
        device: Where to embed and search.
        scratch: A folder for rank 0's temporary file of embeddings.
    """
    if not is_main():
        if isinstance(embedder, ImageEmbedder):
            for _ in embed_batches(embedder, data.images, device):
                pass  # Rank 0 keeps them.
        serve_searches(device)
        return None
    assert embedder
    embeddings = embed_set(embedder, data.images, device, scratch)
    with all_cores(), shared_searcher(device) as searcher:
        return audit_labels(embeddings, data.labels, data.classes, searcher)
