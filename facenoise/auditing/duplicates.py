"""Images that are nearly the same picture."""

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.split_identities import follow_to_roots

_REACH = 128  # Each sorted image is compared with at least so many after it. More miss fewer copies, and cost more.
_WINDOW = 32 * _REACH  # Images that are read at once.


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
        for start in range(0, len(order), _WINDOW):
            ids = order[start : start + _WINDOW + _REACH]
            pairs = ids[_close_pairs(faces.rows(ids), threshold)]
            first_copy.scatter_reduce_(0, pairs.amax(1), pairs.amin(1), "amin")
    first_copy = follow_to_roots(from_main(first_copy))
    return first_copy.where(first_copy != every_id, -1)


def _close_pairs(rows: Tensor, threshold: float) -> Tensor:
    """(m, 2) places among the (n, d) `rows` whose cosine is past `threshold`: each block with itself and the next."""
    padded = F.pad(rows, (0, 0, 0, -len(rows) % _REACH + _REACH))
    blocks = padded[:-_REACH].view(-1, _REACH, rows.shape[1])
    cosines = blocks @ padded.unfold(0, 2 * _REACH, _REACH)
    cosines.diagonal(dim1=1, dim2=2).zero_()
    block, row = (cosines.amax(2) > threshold).nonzero().T  # Few rows have a copy, and this is much the quicker test.
    which, column = (cosines[block, row] > threshold).nonzero().T
    return _REACH * block[which, None] + torch.stack([row[which], column], dim=1)
