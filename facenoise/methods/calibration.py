"""Fits the two numbers that turn a head's logits into Extended T's posterior g: a temperature, and the meta logit."""

import math
from typing import NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor

from facenoise.methods.sparse_transition import Likelihoods

NO_META = -1e4  # A meta logit that gives the meta class no probability.
_TINY = 1e-30


class Calibration(NamedTuple):
    log_likelihood: float  # Of the given labels. First, so that `max` picks the likeliest.
    inverse_temperature: float
    meta_logit: float
    meta_probability: float


def calibration_at(inverse_temperature: float, likelihoods: Likelihoods, open_rate: float) -> Calibration:
    """The meta logit that gives the meta class its share, and how well the labels then fit.

    Args:
        inverse_temperature: By which the logits were multiplied.
        likelihoods: Of a sample of the given labels, from those logits.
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
    """(B,) (T*ᵀg)_y"""
    from_listed = torch.sigmoid(likelihoods.logsumexp - meta_logit) * likelihoods.if_listed
    from_unlisted = torch.sigmoid(meta_logit - likelihoods.logsumexp) * likelihoods.if_unlisted
    return (from_listed + from_unlisted).clamp(min=_TINY)


def meta_logit_for(logsumexps: Tensor, share: float) -> float:
    """The one logit that gives the meta class a mean probability of `share`, beside each sample's other logits."""
    if share < 1e-6:
        return NO_META
    log_odds = math.log(share / (1 - share))
    too_low = float(logsumexps.min()) + log_odds - 1
    too_high = float(logsumexps.max()) + log_odds + 1
    return brentq(lambda logit: _mean_meta_probability(logsumexps, logit) - share, too_low, too_high, xtol=1e-4)


def _mean_meta_probability(logsumexps: Tensor, meta_logit: float) -> float:
    return float(torch.sigmoid(meta_logit - logsumexps).mean())
