"""Images that are nearly the same picture."""

import torch
from torch import Tensor

from facenoise.noise.space import Space

_BLOCK = 256
_DISTANCE = 0.15  # A copy's distance is under this share of a typical photo's from the rest of its person.


def find_duplicates(space: Space, nearest: Tensor, typical: float) -> Tensor:
    """(N,) the first image of which each is a copy, or −1. `nearest` is (N, 2): each sample's nearest classes.

    Copies have the same nearest classes and the same projection on any line. So, sorted by those, they lie close.
    """
    threshold = max(1 - _DISTANCE * max(1 - typical, 1e-3), 0.9)
    line = torch.randn(space.width, generator=torch.Generator().manual_seed(0))
    along = torch.cat([rows @ line for _, rows in space.chunks()]).argsort(stable=True)
    first = torch.arange(len(nearest))
    for key in (nearest[:, 0], nearest.amin(1)):  # A copy in a tiny folder is nearest to that folder.
        order = along[key[along].argsort(stable=True)]
        for start in range(0, len(order), _BLOCK):
            ids = order[start : start + _BLOCK * 3 // 2]
            rows = space.rows(ids)
            copies, originals = (rows @ rows.T >= threshold).nonzero().T
            first.scatter_reduce_(0, ids[copies], ids[originals], "amin")
    while not torch.equal(first, first[first]):
        first = first[first]
    return first.where(first != torch.arange(len(first)), -1)
