"""Images that are nearly the same picture."""

import torch
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.noise.split_identities import follow_to_roots
from facenoise.noise.store import EmbeddingStore

# Sorted images are compared in blocks that overlap by half a step. Longer ones miss fewer copies, and cost more.
_STEP = 256
_BLOCK = _STEP * 3 // 2


def find_duplicates(faces: EmbeddingStore, nearest_classes: Tensor, threshold: float) -> Tensor:
    """Finds near-copies, in any classes, without comparing all pairs.

    Copies have the same nearest classes and the same projection on any line. So, sorted by those, they lie close.

    Args:
        faces: N whitened embeddings.
        nearest_classes: (N, k) each image's nearest classes, the nearest first.
        threshold: The cosine past which two images are one picture.

    Returns:
        (N,) the first image of which each is a copy, or −1.
    """
    line = torch.randn(faces.width, generator=torch.Generator().manual_seed(0)).to(faces.device)
    along_line = faces.for_each_row(lambda _, rows: rows @ line).argsort(stable=True)

    every_id = torch.arange(len(faces), device=faces.device)
    first_copy = every_id.clone()
    # A copy in a tiny folder is nearest to that folder, so the second sort goes by the lower of the two classes.
    for classes in (nearest_classes[:, 0], nearest_classes[:, :2].amin(1)):
        order = along_line[classes[along_line].argsort(stable=True)]
        for start in range(0, len(order), _STEP):
            ids = order[start : start + _BLOCK]
            rows = faces.rows(ids)
            copies, originals = (rows @ rows.T > threshold).nonzero().T
            first_copy.scatter_reduce_(0, ids[copies], ids[originals], "amin")
    first_copy = follow_to_roots(from_main(first_copy))
    return first_copy.where(first_copy != every_id, -1)
