"""Splits per-sample losses with a Gaussian mixture, for DivideMix and EvidentialMix."""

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

_MAX_FITTED_SAMPLES = 50_000  # This covers all of CIFAR, as in the papers. A larger set is subsampled.
_CHUNK = 1 << 18  # Posteriors are computed for this many samples at a time, to bound the memory.
_AUTHORS_SETTINGS = {"max_iter": 10, "tol": 1e-2, "reg_covar": 5e-4}  # These come from DivideMix's code.


def split_losses(
    losses: Tensor, components: int, group_of: Callable[[np.ndarray], np.ndarray], groups: int, rng: np.random.Generator
) -> Tensor:
    """Scale the losses to [0, 1], fit a mixture to them, and sum the posteriors of its components by group.

    Args:
        losses: (N,) each sample's loss.
        components: The number of Gaussians to fit.
        group_of: A function that maps the components' means to their groups.
        groups: The number of groups.
        rng: The round's generator, `run.rng`.

    Returns:
        (N, groups) posteriors. If all losses are equal, every sample is in the first group.
    """
    spread = float(losses.max() - losses.min())
    if not spread > 1e-7:
        log.warning("Every sample has the same loss, so this epoch trusts every label.")
        return torch.eye(groups, device=losses.device)[0].repeat(len(losses), 1)
    values = losses.double().cpu().numpy()
    scaled = (values[:, None] - values.min()) / spread
    sample = scaled[rng.permutation(len(scaled))[:_MAX_FITTED_SAMPLES]]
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
    """Fit two Gaussians to the (N,) `losses`, and return the (N,) posterior of the component with the lower mean."""
    return split_losses(losses, components=2, group_of=lambda means: means > means.min(), groups=2, rng=rng)[:, 0]


def scale_by_class(losses: Tensor, labels: Tensor) -> Tensor:
    """Return the (N,) rank of each loss within its class, scaled to the range from 0 to 1.

    A weak network's losses differ more between classes than between noise types. A split of the raw losses would
    therefore leave the hard classes with no clean samples.
    """
    highest_ranks = labels.bincount()[labels] - 1
    return rank_in_class(losses, labels) / highest_ranks.clamp(min=1)
