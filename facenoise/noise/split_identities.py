"""Classes that show the same person."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from facenoise.noise.search import Searcher
from facenoise.noise.space import Space

_MIN_WEIGHT = 1.2  # More than one image.
_LEVEL = 0.6  # Between a class's usual nearest other class (0) and the same person (1).


def find_twins(
    space: Space, labels: Tensor, weights: Tensor, classes: int, searcher: Searcher
) -> tuple[Tensor, Tensor]:
    """Classes whose main face is that of a class with more of it; and those classes.

    Two images of one person are as alike across two classes as within one. So the ratio of the two is near 1
    however few the images, where a look-alike's is far lower.
    """
    sums = space.sums(labels, weights, classes)
    totals, squares = (labels.bincount(values, classes) for values in (weights, weights.square()))
    pairs, alike = totals.square() - squares, sums.square().sum(1) - squares
    within = ((alike + 2 * alike.sum() / pairs.sum().clamp(min=1e-6)) / (pairs + 2)).clamp(min=1e-3)
    enough = totals > _MIN_WEIGHT
    means = sums / (totals.clamp(min=1e-3) * within.sqrt())[:, None] * enough[:, None]
    ratios, others = searcher(means, 4)(means)
    usual = (
        ratios.where(others != torch.arange(classes)[:, None], -1).amax(1)[enough].median().nan_to_num(0).clamp(0, 0.6)
    )
    linked = (ratios > usual + _LEVEL * (1 - usual)).nonzero()
    links = coo_array((np.ones(len(linked)), (linked[:, 0], others[*linked.T])), shape=(classes, classes))
    # A much-photographed person floods several classes. Each is weighed against that person's own, not the others.
    face = torch.from_numpy(connected_components(links, directed=False)[1]).long()
    order = totals.argsort(stable=True)
    greatest = order[torch.zeros_like(face).scatter_reduce(0, face, order.argsort(), "amax")][face]
    lesser = (greatest != torch.arange(classes)).nonzero()[:, 0]
    return lesser, greatest[lesser]


def is_second_name(here: Tensor, elsewhere: Tensor, purity: Tensor, flip_odds: float) -> Tensor:
    """Whether a class with `here` images of a person, who has `elsewhere` in others, is that person's too.

    It is if flips cannot explain so many. `purity` falls with the faces that no class claims: they may be the owner's.
    """
    return here / elsewhere * purity > min(2 * flip_odds, 0.31)
