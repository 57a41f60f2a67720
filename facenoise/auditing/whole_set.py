"""Audits a data set with a model, using every process of the job."""

from pathlib import Path

import numpy as np
import torch

from facenoise.auditing.judging import audit_store, stored
from facenoise.auditing.junk import describe, embed_blanks, embed_patterns
from facenoise.auditing.memorising import OwnTraining
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.images import Images
from facenoise.distributed import is_main
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.embedding import embed_batches
from facenoise.models.precomputed import PrecomputedEmbeddings
from facenoise.noise.embedded_set import embed_set, unit_batches


def audit_set(
    embedder: ImageEmbedder | PrecomputedEmbeddings | None,
    data: Dataset,
    device: torch.device,
    scratch: Path | None,
    training: OwnTraining | None = None,
) -> Audit | None:
    """The audit on rank 0, and None on the others. Each embeds its part of the images, and judges its own classes.

    Args:
        embedder: Precomputed embeddings are needed on rank 0 only. The others then give None.
        data: The images and their given labels.
        device: Where to embed and judge.
        scratch: A folder for this rank's temporary files of embeddings. Default: the system's.
        training: How the model was trained on these images, if it was.
    """
    if isinstance(embedder, ImageEmbedder):
        batches = embed_batches(embedder, data.images, device)
    else:
        batches = unit_batches(embed_set(embedder, data.images, device) if embedder else None, device)
    with stored(batches, data.labels, len(data.classes), device, scratch) as embeddings:
        if isinstance(embedder, ImageEmbedder):
            without_face = embed_patterns(embedder)
        else:
            without_face = embed_blanks(embeddings, data.images)
        audit = audit_store(embeddings, data.labels, data.classes, without_face, training)
    if not is_main():
        return None
    _look_at_junk(audit.reasons, data.images)
    return audit


def _look_at_junk(reasons: np.ndarray, images: Images) -> None:
    """Makes the (N,) `reasons` of the junk more exact, by its pixels."""
    exact = {"blank": Reason.BLANK, "unreadable": Reason.UNREADABLE}
    for i, encoded in images.stream(np.flatnonzero(np.isin(reasons, JUNK))):
        reasons[i] = exact.get(describe(encoded), reasons[i])
