"""Clean, closed-set or open-set: a mixture model of two scores for each image. It is step 4 in docs/audit.md.

An image's *own* score is to the rest of its given class, and its *other* score is its best to any other class. Three
distributions explain both: *genuine*, of a face against its own person; *impostor*, against a random person; and
*best impostor*, the best against all other people.

    Component                  Own score                            Other score
    clean                      genuine                              best impostor
    flipped at random          impostor                             the larger of genuine and best impostor
    flipped to a look-alike    between impostor and best impostor   the larger of genuine and best impostor
    open-set                   impostor                             best impostor
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_FITTED_ON = 100_000  # Ample for a model of ten numbers.
_EM_STEPS = 30  # Fixed, so that the cost is too.
_FIRST_SHARES = (0.6, 0.1, 0.1, 0.2)  # Where EM starts: a noise rate of 0.4, half of it open-set.
_MIN_SHARE = 1e-4  # Of each component, so that overwhelming evidence can find even the one wrong label.
_RELIABLE_SEPARATION = 2  # In deviations. At this, one score in seven lies on the wrong side of the middle.
_MATCH_LOG_ODDS = -2  # The prior that a face is its nearest other class's, whatever its own score: about 1 in 8.
_EULER_GAMMA = 0.5772156649  # The mean of the standard Gumbel distribution.
_GUMBEL_LOWEST = -4  # Its left tail falls as exp(−exp(−z)), and would soon outweigh any other evidence.


@dataclass(frozen=True)
class Scores:
    """What the mixture sees of N images. Each is (N,).

    Attributes:
        own: The cosine to the rest of the given class.
        other: The cosine to the nearest other class.
        support: The probability that the rest of the given class shows its person at all.
        own_shift: How much higher than the average a face like this would score, if it is of the given class.
        other_shift: The same, if it is of the nearest other class.
    """

    own: Tensor
    other: Tensor
    support: Tensor
    own_shift: Tensor
    other_shift: Tensor

    def select(self, ids: Tensor) -> "Scores":
        """The scores of the images `ids`."""
        return Scores(*(getattr(self, field.name)[ids] for field in fields(self)))


@dataclass(frozen=True)
class Posterior:
    """What the mixture concludes.

    Attributes:
        probabilities: (N, 3) clean, closed-set and open-set.
        p_belongs_to_other: (N,) that the label is wrong, and the nearest other class is the right one.
        p_matches_other: (N,) that the face is that class's, going by the other score alone.
        separation: By how many deviations genuine scores lie above impostor scores.
    """

    probabilities: Tensor
    p_belongs_to_other: Tensor
    p_matches_other: Tensor
    separation: float

    @property
    def reliable(self) -> bool:
        """Whether the embedder tells people apart well enough for the probabilities to be believed."""
        return self.separation >= _RELIABLE_SEPARATION


class _Moments(NamedTuple):
    mean: Tensor
    deviation: Tensor


class _Likelihood(NamedTuple):
    log_density: Tensor
    log_cdf: Tensor


@dataclass(frozen=True)
class _Mixture:
    genuine: _Moments
    impostor: _Moments
    best_impostor: _Moments
    shares: Tensor  # (4,) of the components, in the order of the table above.

    def components(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """(N, 4) each component's posterior, and (N,) P(the nearest other class is the right one | closed-set)."""
        # Outside the span between the means, the tails' ratio would only reflect their shapes.
        highest = self.genuine.mean + 2 * self.genuine.deviation
        look_alike = _Moments(self.best_impostor.mean - self.best_impostor.deviation, self.impostor.deviation)
        own = scores.own.clamp(self.impostor.mean, highest)
        other = scores.other.clamp(look_alike.mean, highest)

        # From here on, each is the log of a likelihood over that of an open-set face.
        own_as_impostor = _logistic(own, self.impostor).log_density
        own_as_genuine = _logistic(own - scores.own_shift, self.genuine).log_density - own_as_impostor
        own_as_look_alike = _logistic(own, look_alike).log_density - own_as_impostor
        # A right label scores like an impostor too, if no other image of its class shows its person.
        clean = torch.logaddexp(scores.support.log() + own_as_genuine, (-scores.support).log1p())

        # A listed person's other score is the larger of a genuine one and the best impostor's.
        genuine = _logistic(other - scores.other_shift, self.genuine)
        best_impostor = _gumbel(other, self.best_impostor)
        genuine_is_larger = genuine.log_density - best_impostor.log_density + best_impostor.log_cdf
        impostor_is_larger = genuine.log_cdf
        flipped = torch.logaddexp(genuine_is_larger, impostor_is_larger)

        log_ratios = torch.stack([clean, flipped, flipped + own_as_look_alike, torch.zeros_like(clean)], dim=1)
        log_priors = self.shares.clamp(min=_MIN_SHARE).log()
        return (log_ratios + log_priors).softmax(1), (genuine_is_larger - flipped).exp()

    def p_matches_other(self, scores: Scores) -> Tensor:
        as_genuine = _logistic(scores.other - scores.other_shift, self.genuine).log_density
        as_best_impostor = _gumbel(scores.other, self.best_impostor).log_density
        is_high = scores.other > self.best_impostor.mean
        return torch.sigmoid(as_genuine - as_best_impostor + _MATCH_LOG_ODDS) * is_high

    def separation(self) -> float:
        pooled_deviation = ((self.genuine.deviation**2 + self.impostor.deviation**2) / 2).sqrt()
        return float((self.genuine.mean - self.impostor.mean) / pooled_deviation)


def fit_mixture(scores: Scores, impostor_scores: Tensor, checked: Tensor) -> Posterior:
    """Fits the mixture by EM, and applies it to every image.

    Args:
        scores: Of all N images.
        impostor_scores: Any number of cosines of images to random other classes.
        checked: (N,) bool, the images to fit it to.

    Returns:
        The posterior. With nothing to fit it to, every label is clean, and the result is not `reliable`.
    """
    ids = checked.nonzero()[:, 0]
    if not len(ids) or not len(impostor_scores):
        never = torch.zeros_like(scores.own)
        return Posterior(torch.stack([1 - never, never, never], dim=1), never, never, separation=0.0)
    stride = len(ids) // _FITTED_ON + 1
    mixture = _run_em(scores.select(ids[::stride]), impostor_scores)

    components, p_other_if_closed = mixture.components(scores)
    p_clean, p_flipped_at_random, p_flipped_to_look_alike, p_open = components.unbind(1)
    p_closed = p_flipped_at_random + p_flipped_to_look_alike
    return Posterior(
        probabilities=torch.stack([p_clean, p_closed, p_open], dim=1),
        p_belongs_to_other=p_closed * p_other_if_closed,
        p_matches_other=mixture.p_matches_other(scores),
        separation=mixture.separation(),
    )


def _run_em(scores: Scores, impostor_scores: Tensor) -> _Mixture:
    impostor = _moments(impostor_scores, torch.ones_like(impostor_scores))
    seems_clean = (scores.own > impostor.mean + impostor.deviation) & (scores.own > scores.other)
    p_clean = seems_clean.float()
    shares = impostor_scores.new_tensor(_FIRST_SHARES)
    lowest_genuine_mean = impostor.mean + impostor.deviation / 4  # Any lower, and the two could change places.
    for _ in range(_EM_STEPS):
        mean, deviation = _moments(scores.own - scores.own_shift, p_clean * scores.support)
        genuine = _Moments(mean.maximum(lowest_genuine_mean), deviation)
        mixture = _Mixture(genuine, impostor, _moments(scores.other, p_clean), shares)

        components, _ = mixture.components(scores)
        p_clean = components[:, 0]
        shares = components.mean(0)
    return mixture


def _moments(values: Tensor, weights: Tensor) -> _Moments:
    weights = (weights + 1e-9) / (weights + 1e-9).sum()
    mean = (values * weights).sum()
    variance = ((values - mean).square() * weights).sum()
    return _Moments(mean, variance.sqrt().clamp(min=1e-3))


def _logistic(values: Tensor, moments: _Moments) -> _Likelihood:
    """Real scores have tails heavier than a Gaussian's."""
    scale = moments.deviation * 3**0.5 / torch.pi
    z = (values - moments.mean) / scale
    return _Likelihood(log_density=F.logsigmoid(z) + F.logsigmoid(-z) - scale.log(), log_cdf=F.logsigmoid(z))


def _gumbel(values: Tensor, moments: _Moments) -> _Likelihood:
    """The distribution of the largest of many scores."""
    scale = moments.deviation * 6**0.5 / torch.pi
    z = ((values - moments.mean) / scale + _EULER_GAMMA).clamp(min=_GUMBEL_LOWEST)
    return _Likelihood(log_density=-z - (-z).exp() - scale.log(), log_cdf=-(-z).exp())
