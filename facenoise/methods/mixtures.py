"""Splitting per-sample losses with a Gaussian mixture, for DivideMix and EvidentialMix."""

import logging
import warnings
from collections.abc import Callable

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits
from torch import Tensor

from facenoise.methods.class_ranks import rank_in_class

log = logging.getLogger("facenoise")

_FITTED_ON = 50_000  # All of CIFAR, as in the papers. A larger set is sampled.
_CHUNK = 1 << 18  # Posteriors are computed for so many samples at once, which bounds the memory.
_AUTHORS_SETTINGS = {"max_iter": 10, "tol": 1e-2, "reg_covar": 5e-4}  # From DivideMix's code.


def split_losses(
    losses: Tensor, components: int, group_of: Callable[[np.ndarray], np.ndarray], groups: int, rng: np.random.Generator
) -> Tensor:
    """Scales the losses to [0, 1], fits a mixture to them, and sums its components' posteriors by group.

    Args:
        losses: (N,)
        components: How many Gaussians to fit.
        group_of: From the components' means to the group of each.
        groups: How many groups there are.
        rng: `run.rng`.

    Returns:
        (N, groups) posteriors. Losses that are all alike say nothing, so then every sample is in the first group.
    """
    spread = float(losses.max() - losses.min())
    if not spread > 1e-7:
        log.warning("Every sample has the same loss, so this epoch believes every label.")
        return torch.eye(groups, device=losses.device)[0].repeat(len(losses), 1)
    values = losses.double().cpu().numpy()
    scaled = (values[:, None] - values.min()) / spread
    sample = scaled[rng.permutation(len(scaled))[:_FITTED_ON]]
    components = min(components, len(np.unique(sample)))
    seed = int(rng.integers(2**31))
    mixture = GaussianMixture(components, covariance_type="spherical", random_state=seed, **_AUTHORS_SETTINGS)
    # Threads would add partial sums in no fixed order, and a resumed run must find the same split.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(sample)
        in_group = np.eye(groups)[group_of(mixture.means_[:, 0]).astype(int)]
        parts = [mixture.predict_proba(scaled[at : at + _CHUNK]) @ in_group for at in range(0, len(scaled), _CHUNK)]
    return torch.from_numpy(np.concatenate(parts)).to(losses.device, torch.float)


def low_posterior(losses: Tensor, rng: np.random.Generator) -> Tensor:
    """(N,) the posterior of the lower of two components."""
    return split_losses(losses, components=2, group_of=lambda means: means > means.min(), groups=2, rng=rng)[:, 0]


def scale_by_class(losses: Tensor, labels: Tensor) -> Tensor:
    """(N,) each loss's rank within its class, from 0 to 1.

    A weak network's losses differ more between classes than between types of noise, so any split of the losses
    themselves starves its hard classes.
    """
    highest_ranks = labels.bincount()[labels] - 1
    return rank_in_class(losses, labels) / highest_ranks.clamp(min=1)
