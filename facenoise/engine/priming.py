"""Prepares a new run's networks before its first step, if it has a pretrained start or a teacher."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.embedding.store import EmbeddingStore
from facenoise.engine.teacher import Teacher
from facenoise.networks.head import ShardedHead
from facenoise.networks.imitation import Imitation

_FACES_FOR_PROJECTION = 8192  # The map from the teacher's space is fitted on at most this many faces.
_LEAST_TRUST = 1e-3  # Every face counts at least this much, so that a class with no trusted face still gets a centroid.
_SUB_CENTRE_NOISE = 0.3  # A class's sub-centres keep this share of their random start, so that they can diverge.


@torch.no_grad()
def start_at_centroids(head: ShardedHead, faces: EmbeddingStore, labels: Tensor, trust: Tensor) -> None:
    """Point each class centre at the centroid of the class's trusted faces, unless it comes from an earlier run.

    A random centre would drag a good network's embeddings towards it.

    Args:
        head: A margin head with its initial centres.
        faces: The network's N unit embeddings, of which this rank keeps those of its classes.
        labels: (N,) the given labels.
        trust: (N,) the probability that each label is right.
    """
    sums = head.centres.new_zeros(len(head.centres), head.embedding_size)
    for positions, rows in faces.own_chunks():
        sums.index_add_(0, labels[positions] - head.owned.start, trust[positions, None].clamp(min=_LEAST_TRUST) * rows)
    centres = head.centres.view(len(sums), -1, head.embedding_size)
    # The centres keep their lengths, because a length sets how fast a learning rate turns its centre.
    pointed = F.normalize(sums)[:, None] * centres.norm(dim=2, keepdim=True)
    if head.options.sub_centres > 1:
        pointed += _SUB_CENTRE_NOISE * centres
    is_new = sums.any(1)
    if head.is_inherited is not None:
        is_new &= ~head.is_inherited
    centres[is_new] = pointed[is_new]


def fit_imitation(
    imitation: Imitation, teacher: Teacher, student: EmbeddingStore | None, rng: np.random.Generator
) -> None:
    """Fit the map from the teacher's space. `student` has a pretrained student's unit embeddings, or is None."""
    positions, rows = teacher.embeddings.sample(_FACES_FOR_PROJECTION, rng)
    is_readable = rows.any(1)
    imitation.fit(rows[is_readable], student.rows(positions[is_readable]) if student else None)
