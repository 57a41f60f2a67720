"""Fits the two numbers that turn a head's logits into Extended T's posterior g.

They are the inverse temperature, which multiplies the logits, and the logit of the meta class.
"""

import math
from typing import NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor

from facenoise.methods.sparse_transition import Likelihoods

NO_META = -1e4  # This meta logit gives the meta class zero probability.
_TINY = 1e-30


class Calibration(NamedTuple):
    """One candidate for the two numbers, with the mean probability that it gives the meta class."""

    # The mean log-likelihood of the given labels. It is the first field, so that `max` picks the best fit.
    log_likelihood: float
    inverse_temperature: float
    meta_logit: float
    meta_probability: float


def calibration_at(inverse_temperature: float, likelihoods: Likelihoods, open_rate: float) -> Calibration:
    """Return the calibration at one inverse temperature, with the meta logit that matches `open_rate`.

    Args:
        inverse_temperature: The factor that the logits were multiplied by.
        likelihoods: The likelihoods of a random subset of the given labels, computed from these scaled logits.
        open_rate: The share of the samples that show nobody listed.
    """
    meta_logit = meta_logit_for(likelihoods.logsumexp, open_rate)
    return Calibration(
        log_likelihood=float(label_probability(likelihoods, meta_logit).log().mean()),
        inverse_temperature=inverse_temperature,
        meta_logit=meta_logit,
        meta_probability=_mean_meta_probability(likelihoods.logsumexp, meta_logit),
    )


def label_probability(likelihoods: Likelihoods, meta_logit: Tensor | float) -> Tensor:
    """Return (T*ᵀg)_y, the (B,) probability of each given label y."""
    from_listed = torch.sigmoid(likelihoods.logsumexp - meta_logit) * likelihoods.if_listed
    from_unlisted = torch.sigmoid(meta_logit - likelihoods.logsumexp) * likelihoods.if_unlisted
    return (from_listed + from_unlisted).clamp(min=_TINY)


def meta_logit_for(logsumexps: Tensor, share: float) -> float:
    """Return the logit that gives the meta class a mean probability of `share`.

    `logsumexps` is (N,), and holds the logsumexp of each sample's logits for the listed classes.
    """
    if share < 1e-6:
        return NO_META
    share = min(share, 1 - 1e-3)  # No finite logit gives a probability of 1.
    log_odds = math.log(share / (1 - share))
    too_low = float(logsumexps.min()) + log_odds - 1
    too_high = float(logsumexps.max()) + log_odds + 1
    return brentq(lambda logit: _mean_meta_probability(logsumexps, logit) - share, too_low, too_high, xtol=1e-4)


def _mean_meta_probability(logsumexps: Tensor, meta_logit: float) -> float:
    return float(torch.sigmoid(meta_logit - logsumexps).mean())
