"""Local outlier factors within each class."""

import warnings

import numpy as np
import torch
from sklearn.neighbors import LocalOutlierFactor
from torch import Tensor

from facenoise.distributed import all_sum
from facenoise.noise.store import EmbeddingStore


def outlier_factors(features: EmbeddingStore, labels: Tensor) -> Tensor:
    """(N,) each sample's factor among its given class, with half the class as neighbours. 1 is typical."""
    factors = torch.zeros(len(labels), device=labels.device)
    for ids, rows in features.own_groups(labels):
        factors[ids] = 1.0
        if len(ids) > 2:
            detector = LocalOutlierFactor(len(ids) // 2, metric="precomputed")
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # About duplicate images.
                found = detector.fit(torch.cdist(rows, rows).cpu().numpy()).negative_outlier_factor_
            factors[ids] = torch.from_numpy(np.minimum(-found, 1e3)).to(factors)
    return all_sum(factors)


def outlier_scores(factors: Tensor, labels: Tensor) -> Tensor:
    """(N,) max(0, erf(z / √2)) of each factor's z-score within its class; 0 where the class has no spread."""

    def class_mean(values: Tensor) -> Tensor:
        return (labels.bincount(values.double()) / labels.bincount().clamp(min=1))[labels]

    deviations = factors - class_mean(factors)
    spread = class_mean(deviations.square()).sqrt()
    return torch.erf(deviations / (2**0.5 * spread)).clamp(min=0).where(spread > 1e-6, 0).float()
