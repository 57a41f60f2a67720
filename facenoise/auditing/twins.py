"""Classes that show the same person."""

import torch
from scipy.stats import binom
from torch import Tensor

from facenoise.auditing.search import searcher
from facenoise.auditing.space import Space

_MIN_WEIGHT = 1.2  # More than one image.
_LEVEL = 0.6  # Between a class's usual nearest other class (0) and the same person (1).


def find_twins(space: Space, labels: Tensor, weights: Tensor, classes: int) -> tuple[Tensor, Tensor]:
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
    rank = totals.argsort(stable=True).argsort()
    ratios, column = ratios.where(rank[others] > rank[:, None], -1).max(1)
    lesser = (ratios > usual + _LEVEL * (1 - usual)).nonzero()[:, 0]
    return lesser, others[lesser, column[lesser]]


def is_second_name(here: Tensor, there: Tensor, size: Tensor, clean_rate: float, closed_rate: float) -> Tensor:
    """Whether a class of `size` images, with `here` of a person who has `there` elsewhere, is that person's too.

    It is if flips cannot explain so many, and they fill the class about as a class's own person does.
    """
    by_chance = torch.from_numpy(binom.sf(here.round() - 1, (here + there).round(), closed_rate / 2))
    return (by_chance < 0.1) & (here >= min(2 * closed_rate, 0.4) * (here + there)) & (here >= 0.6 * clean_rate * size)
