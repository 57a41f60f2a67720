"""Audits a data set with a model, using every process of the job."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.alignment.aligner import NO_FACE
from facenoise.alignment.locator import NOT_LISTED
from facenoise.alignment.on_demand import AlignedPhotos
from facenoise.auditing.judging import audit_store, stored
from facenoise.auditing.junk import describe, embed_blanks, embed_patterns
from facenoise.auditing.memorising import OwnTraining
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.images import Images
from facenoise.distributed import gather_rows, is_main
from facenoise.embedding.embedded_set import Embedder
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.store import EmbeddingStore

_BY_PIXELS = {"blank": Reason.BLANK, "unreadable": Reason.UNREADABLE}
_BY_ALIGNER = {NO_FACE: Reason.NO_FACE, NOT_LISTED: Reason.NO_LANDMARKS}


def audit_set(
    embedder: Embedder,
    batches: Iterable[Tensor],
    data: Dataset,
    device: torch.device,
    scratch: Path | None,
    training: OwnTraining | None = None,
) -> Audit | None:
    """Audit a data set, and return the audit on rank 0 and None on the other ranks. Each rank judges its classes.

    Args:
        embedder: The model.
        batches: The model's unit embeddings of all the images, in order and the same on every rank.
        data: The images and their given labels.
        device: The device to compute on.
        scratch: A folder for this rank's temporary files of embeddings. None means the system's folder.
        training: How the model was trained on these images, if it was.
    """
    with stored(batches, data.labels, len(data.classes), device, scratch) as embeddings:
        without_face = examples_without_face(embedder, embeddings, data.images)
        audit = audit_store(embeddings, data.labels, data.classes, without_face, training)
    if not is_main():
        return None
    _refine_junk_reasons(audit.reasons, data.images)
    return audit


def examples_without_face(embedder: Embedder, embeddings: EmbeddingStore, images: Images) -> Tensor:
    """Return (n, d) the model's embeddings of pictures that show no face. With an .npz, n may be 0."""
    if isinstance(embedder, ImageEmbedder):
        return embed_patterns(embedder)
    in_file = embedder.without_face if embedder else None
    examples = gather_rows(torch.empty(0, embeddings.width) if in_file is None else torch.from_numpy(in_file).float())
    return examples if len(examples) else embed_blanks(embeddings, images)


def _refine_junk_reasons(reasons: np.ndarray, images: Images) -> None:
    """Make the (N,) `reasons` of the junk images more specific, from their pixels or the aligner's result."""
    for i, encoded in images.stream(np.flatnonzero(np.isin(reasons, JUNK))):
        reasons[i] = _BY_PIXELS.get(describe(encoded), reasons[i])
        if isinstance(images, AlignedPhotos) and (problem := images.problem(i)):
            reasons[i] = _BY_ALIGNER.get(problem, Reason.UNREADABLE)
