"""How much higher or lower than the average a rightly labelled face can be expected to score."""

import torch
from torch import Tensor

from facenoise.noise.space import Space


def expected_ease(space: Space, own: Tensor, weights: Tensor, mates: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
    """Against the sample's own class, whose centroid has `mates` other images; and against one of `rivals` images.

    Two regressions on the `own` scores, by `weights`. They learn that a centroid of few images gives lower scores,
    and so do profiles and blurs.
    """
    ids = space.sample
    weights = weights[ids] + 1e-6
    roughness = 1 / (1 + torch.stack([mates, rivals]).clamp(min=1))
    centre, slope = _ridge(roughness[0, ids, None], own[ids], weights, 1e-3)
    by_size = (roughness - centre) * slope
    centre, slope = _ridge(space.unit(ids), (own - by_size[0])[ids], weights, 1)
    by_face = torch.cat([space.unit(at) @ slope for at in space.spans()]) - centre @ slope
    return by_face + by_size[0], by_face + by_size[1]


def _ridge(rows: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The rows' mean, and the slope."""
    centre, mean = (weights @ values / weights.sum() for values in (rows, targets))
    weighted = (rows - centre).T * weights
    moments = weighted @ (rows - centre) + penalty * torch.eye(len(centre))
    return centre, torch.linalg.solve(moments, weighted @ (targets - mean))
