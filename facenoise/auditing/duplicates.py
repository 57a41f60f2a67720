"""Finds images that are nearly the same picture."""

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed import from_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.split_identities import follow_to_roots

# After sorting, each image is compared with at least this many that follow it. A larger number misses fewer copies, but
# takes longer.
_REACH = 128
_WINDOW = 32 * _REACH  # The number of embeddings that are read at once.


def find_duplicates(faces: EmbeddingStore, nearest_classes: Tensor, threshold: float) -> Tensor:
    """Find near-duplicates within and across classes, without comparing all pairs.

    Copies have the same nearest classes, and the same projection onto any line. Sorting by those two keys therefore
    puts copies next to each other.

    Args:
        faces: N whitened embeddings.
        nearest_classes: (N, k) the nearest classes of each image, the nearest first.
        threshold: The cosine above which two images are the same picture.

    Returns:
        (N,) the first image that each image is a copy of, or −1.
    """
    line = torch.randn(faces.width, generator=torch.Generator().manual_seed(0)).to(faces.device)
    along_line = faces.for_each_row(lambda _, rows: rows @ line).argsort(stable=True)

    every_id = torch.arange(len(faces), device=faces.device)
    first_copy = every_id.clone()
    # A copy in a tiny class is nearest to that class, and not to its original's. So a second sort uses the lower label
    # of the two nearest classes, which both images share.
    for classes in (nearest_classes[:, 0], nearest_classes[:, :2].amin(1)):
        order = along_line[classes[along_line].argsort(stable=True)]
        for start in range(0, len(order), _WINDOW):
            ids = order[start : start + _WINDOW + _REACH]
            pairs = ids[_close_pairs(faces.rows(ids), threshold)]
            first_copy.scatter_reduce_(0, pairs.amax(1), pairs.amin(1), "amin")
    first_copy = follow_to_roots(from_main(first_copy))
    return first_copy.where(first_copy != every_id, -1)


def _close_pairs(rows: Tensor, threshold: float) -> Tensor:
    """Return (m, 2) the pairs of `rows` whose cosine exceeds `threshold`, within each block and with the next block."""
    padded = F.pad(rows, (0, 0, 0, -len(rows) % _REACH + _REACH))
    blocks = padded[:-_REACH].view(-1, _REACH, rows.shape[1])
    cosines = blocks @ padded.unfold(0, 2 * _REACH, _REACH)
    cosines.diagonal(dim1=1, dim2=2).zero_()
    # Few rows have a copy, so finding those rows first is much faster.
    block, row = (cosines.amax(2) > threshold).nonzero().T
    which, column = (cosines[block, row] > threshold).nonzero().T
    return _REACH * block[which, None] + torch.stack([row[which], column], dim=1)
