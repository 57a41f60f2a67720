"""Images that are nearly the same picture."""

import torch
from torch import Tensor

from facenoise.noise.audit_estimate import follow_to_roots
from facenoise.noise.store import EmbeddingStore

# Sorted images are compared in blocks that overlap by half a step. Longer ones miss fewer copies, and cost more.
_STEP = 256
_BLOCK = _STEP * 3 // 2
_DISTANCE = 0.15  # A copy's distance is under this share of a typical photo's from the rest of its person.
_MIN_COSINE = 0.9  # Of a copy, however far apart a weak embedder puts one person's photos.


def find_duplicates(embeddings: EmbeddingStore, nearest_classes: Tensor, typical_score: float) -> Tensor:
    """Finds near-copies without comparing all pairs.

    Copies have the same nearest classes and the same projection on any line. So, sorted by those, they lie close.

    Args:
        embeddings: N centred unit vectors.
        nearest_classes: (N, 2) each image's two nearest classes.
        typical_score: The cosine of a typical photo to the rest of its person's.

    Returns:
        (N,) the first image of which each is a copy, or −1.
    """
    typical_distance = max(1 - typical_score, 1e-3)
    threshold = max(1 - _DISTANCE * typical_distance, _MIN_COSINE)
    line = torch.randn(embeddings.width, generator=torch.Generator().manual_seed(0))
    along_line = torch.cat([rows @ line for _, rows in embeddings.chunks()]).argsort(stable=True)

    first_copy = torch.arange(len(embeddings))
    # A copy in a tiny folder is nearest to that folder, so the second sort goes by the lower of the two classes.
    for classes in (nearest_classes[:, 0], nearest_classes.amin(1)):
        order = along_line[classes[along_line].argsort(stable=True)]
        for start in range(0, len(order), _STEP):
            ids = order[start : start + _BLOCK]
            rows = embeddings.rows(ids)
            copies, originals = (rows @ rows.T >= threshold).nonzero().T
            first_copy.scatter_reduce_(0, ids[copies], ids[originals], "amin")
    first_copy = follow_to_roots(first_copy)
    return first_copy.where(first_copy != torch.arange(len(embeddings)), -1)
