"""Clean, closed-set or open-set: a mixture model of two scores for each sample.

A sample's *own* score is to the rest of its given class, and its *rival* score is its best to any other class.
Three distributions explain both: g, of a face against its own person; n, against a random person; and m, the
best against all other people. docs/audit.md gives the model.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_FITTED_ON = 100_000
_STEPS = 30
_EULER = 0.5772156649
_FLOOR = 1e-4  # Of each kind's share, so that overwhelming evidence can find even the one wrong label.


@dataclass(frozen=True)
class Scores:
    own: Tensor  # (N,)
    rival: Tensor  # (N,)
    support: Tensor  # (N,) the probability that the rest of the class shows its person at all
    ease: Tensor  # (N,) how much higher than the average a face like this scores against its own person
    rival_ease: Tensor  # (N,) the same, if that person is the rival


@dataclass(frozen=True)
class Kinds:
    probabilities: Tensor  # (N, 3) clean, closed-set, open-set
    rival_is_true: Tensor  # (N,) the probability that the face is the rival's
    rival_matches: Tensor  # (N,) the same from the rival score alone, whatever the own score
    separation: float  # How many of their deviations g lies above n.

    @property
    def reliable(self) -> bool:
        return self.separation >= 2


def _moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    weights = (weights + 1e-9) / (weights + 1e-9).sum()
    mean = (values * weights).sum()
    return mean, ((values - mean).square() * weights).sum().sqrt().clamp(min=1e-3)


def _logistic(x: Tensor, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """The log density and the log distribution function. Real scores have tails heavier than a Gaussian's."""
    scale = deviation * 3**0.5 / torch.pi
    z = (x - mean) / scale
    return F.logsigmoid(z) + F.logsigmoid(-z) - scale.log(), F.logsigmoid(z)


def _gumbel(x: Tensor, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    scale = deviation * 6**0.5 / torch.pi
    z = ((x - mean) / scale + _EULER).clamp(min=-4)
    return -z - (-z).exp() - scale.log(), -(-z).exp()


@dataclass(frozen=True)
class _Model:
    genuine: tuple[Tensor, Tensor]
    random: tuple[Tensor, Tensor]
    best: tuple[Tensor, Tensor]
    shares: Tensor  # clean; flipped at random; flipped to a look-alike; open-set

    def log_odds(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """(N, 4) each component's log odds, and (N,) P(the rival is right | closed-set)."""
        # Outside the span between the means, the tails' ratio would only reflect their shapes.
        own = scores.own.clamp(self.random[0], self.genuine[0] + 2 * self.genuine[1])
        rival = scores.rival.clamp(self.best[0] - self.best[1], self.genuine[0] + 2 * self.genuine[1])
        chance = _logistic(own, *self.random)[0]
        fits = _logistic(own - scores.ease, *self.genuine)[0] - chance
        fits = torch.logaddexp(scores.support.log() + fits, (-scores.support).log1p())
        alike = _logistic(own, self.best[0] - self.best[1], self.random[1])[0] - chance
        # A listed person's rival score is the larger of a draw from g and a draw from m.
        (g, g_below), (m, m_below) = _logistic(rival - scores.rival_ease, *self.genuine), _gumbel(rival, *self.best)
        listed = torch.logaddexp(g - m + m_below, g_below)
        odds = torch.stack([fits, listed, listed + alike, torch.zeros_like(fits)], 1)
        return odds + self.shares.clamp(min=_FLOOR).log(), (g - m + m_below - listed).exp()


def infer_kinds(scores: Scores, null: Tensor, judged: Tensor) -> Kinds:
    """Fits the model to the `judged` samples by EM. `null` has scores of samples against random classes."""
    ids = judged.nonzero()[:, 0]
    if not (len(ids) and len(null)):
        nothing = torch.zeros_like(scores.own)
        return Kinds(torch.stack([1 - nothing, nothing, nothing], 1), nothing, nothing, 0.0)
    ids = ids[:: len(ids) // _FITTED_ON + 1]
    sample = Scores(scores.own[ids], scores.rival[ids], scores.support[ids], scores.ease[ids], scores.rival_ease[ids])
    random = _moments(null, torch.ones_like(null))
    clean = ((sample.own > random[0] + random[1]) & (sample.own > sample.rival)).float()
    shares = null.new_tensor([0.6, 0.1, 0.1, 0.2])
    for _ in range(_STEPS):
        genuine = _moments(sample.own - sample.ease, clean * sample.support)
        genuine = genuine[0].maximum(random[0] + random[1] / 4), genuine[1]
        model = _Model(genuine, random, _moments(sample.rival, clean), shares)
        posterior = model.log_odds(sample)[0].softmax(1)
        clean, shares = posterior[:, 0], posterior.mean(0)
    odds, placed = model.log_odds(scores)
    clean, at_random, to_alike, outside = odds.softmax(1).unbind(1)
    separation = float((genuine[0] - random[0]) / ((genuine[1] ** 2 + random[1] ** 2) / 2).sqrt())
    ratio = _logistic(scores.rival - scores.rival_ease, *genuine)[0] - _gumbel(scores.rival, *model.best)[0]
    matches, closed = torch.sigmoid(ratio - 2) * (scores.rival > model.best[0]), at_random + to_alike
    return Kinds(torch.stack([clean, closed, outside], 1), closed * placed, matches, separation)
