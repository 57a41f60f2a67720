"""Step 5 of docs/noise-model.md: a mixture model that classifies each label from the image's two scores.

The *own score* is an image's cosine to the rest of its given class, and the *other score* is its cosine to the nearest
other class.

Three distributions explain both scores. A *genuine* score compares a face with its own person, an *impostor* score
compares it with a random person, and the *best impostor* score is the highest against all other people.

    Component                  Own score                       Other score
    clean                      genuine                         best impostor
    flipped at random          impostor                        the larger of genuine and best impostor
    flipped to a look-alike    between impostor and genuine    the larger of genuine and best impostor
    open-set                   impostor                        best impostor
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.noise_types import CLOSED
from facenoise.noise.scores import Scores

# The EM steps in each pass of the estimator. Each pass starts from the previous mixture, so a few steps suffice.
_EM_STEPS = 15
# EM starts from these shares of the four components: a noise rate of 0.4, of which half is open-set.
_FIRST_SHARES = (0.6, 0.15, 0.05, 0.2)
# The floor on each component's share, so that a single wrong label in a clean set can still be found.
_MIN_SHARE = 1e-3
_LOOK_ALIKE = 0.4  # A look-alike's expected score, on a scale from an impostor's (0) to the person's own (1).
# When the share of flips that go to look-alikes is estimated, each flip is weighted by P(nearest) to this power.
_PLACED_POWER = 3
_PRIOR_FLIPS = 2
_PRIOR_LOOK_ALIKE_FLIPS = 0.1  # The prior on that share, as pseudo-counts: 0.1 of 2 flips go to a look-alike.
# The floor on the deviation of genuine scores, as a share of the impostors' deviation. With a weak embedder, a narrower
# component could fit any random bump.
_MIN_SPREAD = 0.8
# This caps the feedback that `_own_excess` subtracts. The feedback grows with the slope of a belief's log odds, and
# with logistic scores that slope is at most about 2 for each deviation.
_ECHO_SLOPE = 2
# This is added to the log odds of a right label for a face in a foreign group. It outweighs the prior of a clean set,
# in which 999 of 1,000 labels are right.
_FOREIGN_GROUP_LOG_ODDS = -10.0
# The log prior odds that a face belongs to its nearest other class, ignoring its own score. The probability is 12%.
_MATCH_LOG_ODDS = -2
# The likelihood ratio of the best of k faces is divided by k to this power. The theory gives 1, but real impostor
# scores have a heavier tail than the model's.
_TRIES_POWER = 1.5
OVERLAP_DEVIATIONS = 2.33  # The 99th percentile of impostor scores lies this many deviations above their mean.
# These quantiles of the class sizes represent the size of an unknown true class.
_SIZE_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_EULER_GAMMA = 0.5772156649  # The mean of the standard Gumbel distribution.
# The Gumbel distribution is cut off here. Its left tail falls as exp(−exp(−z)), which would outweigh all other
# evidence.
_GUMBEL_LOWEST = -4


class Moments(NamedTuple):
    mean: Tensor
    deviation: Tensor


class _Likelihood(NamedTuple):
    log_density: Tensor
    log_cdf: Tensor


@dataclass(frozen=True)
class Evidence:
    """Everything that is known about N images, apart from the mixture's parameters.

    Attributes:
        scores: The scores against the class centroids.
        shift: (N,) how much higher than usual each face is expected to score against its own person.
        rivals: (N,) the number of other pictures in the class that do not belong to another class.
        is_in_foreign_group: (N,) whether the image is in a group of faces that is clearly not its class's main person.
        faces_tried: (N,) the number of faces in the photo from which the best was chosen.
    """

    scores: Scores
    shift: Tensor
    rivals: Tensor
    is_in_foreign_group: Tensor
    faces_tried: Tensor

    def select(self, ids: Tensor) -> "Evidence":
        """Return the evidence on the images `ids`."""
        per_image = (self.shift, self.rivals, self.is_in_foreign_group, self.faces_tried)
        return Evidence(self.scores.select(ids), *(values[ids] for values in per_image))


@dataclass(frozen=True)
class Posterior:
    """The mixture's posterior probabilities for N images.

    Attributes:
        components: (N, 4) the probability of each component, in the order of the table at the top of this file.
        p_genuine: (N,) the probability that the label is right, and that the rest of the class shows the same person.
        p_nearest: (N,) the probability that the label is wrong, and that the nearest other class is right.
        p_matches_other: (N,) the probability that the face belongs to the nearest other class, judged by the other
            score alone.
    """

    components: Tensor
    p_genuine: Tensor
    p_nearest: Tensor
    p_matches_other: Tensor

    @property
    def probabilities(self) -> Tensor:
        """Return (N, 3) the probabilities of clean, closed-set and open-set."""
        p_clean, p_flipped_at_random, p_flipped_to_look_alike, p_open = self.components.unbind(1)
        return torch.stack([p_clean, p_flipped_at_random + p_flipped_to_look_alike, p_open], dim=1)


@dataclass(frozen=True)
class Mixture:
    """The parameters of the mixture model.

    Attributes:
        impostor: The moments of impostor scores. They are measured against random classes instead of being fitted,
            which makes the noise rate identifiable.
        best_impostor: The moments of the other scores of clean images.
        same_person: The mean cosine between two photos of a person, minus the mean cosine between strangers.
        spread: The standard deviation of genuine scores.
        shares: (4,) the prior probability of each component.
        usual_images: (5,) quantiles of the effective number of images in a class.
    """

    impostor: Moments
    best_impostor: Moments
    same_person: Tensor
    spread: Tensor
    shares: Tensor
    usual_images: Tensor

    @classmethod
    def first(cls, same_person: float, device: torch.device) -> "Mixture":
        """Return the mixture that the first `fit` starts from. Its placeholders are replaced before they are used."""
        zero = torch.zeros((), device=device)
        unknown = Moments(zero, zero + 1)
        return cls(unknown, unknown, zero + same_person, zero, zero.new_tensor(_FIRST_SHARES), zero[None])

    def fit(self, evidence: Evidence, impostor_scores: Tensor, beliefs: Tensor, weights: Tensor) -> "Mixture":
        """Return a better mixture, found by EM from this one.

        Args:
            evidence: The evidence on a sample of n images.
            impostor_scores: Any number of cosines between images and random other classes.
            beliefs: (n,) the current P(clean) of the sampled images.
            weights: (n,) the weight of each sampled image.
        """
        impostor = _moments(impostor_scores, torch.ones_like(impostor_scores))
        mixture = replace(
            self,
            impostor=impostor,
            best_impostor=_moments(evidence.scores.other, beliefs * weights),
            spread=self.spread.maximum(_MIN_SPREAD * impostor.deviation),
            usual_images=evidence.scores.own_images.quantile(beliefs.new_tensor(_SIZE_QUANTILES)),
        )
        for _ in range(_EM_STEPS):
            mixture = mixture._maximised(evidence, mixture.posterior(evidence), weights)
        return mixture

    def _maximised(self, evidence: Evidence, posterior: Posterior, weights: Tensor) -> "Mixture":
        """Return the mixture after one M-step."""
        genuine_weights = posterior.p_genuine * weights + 1e-9
        usual = self.lead(self._images_if_supported(evidence.scores))
        residuals = self.residuals(evidence.scores) - evidence.shift
        growth = 1 + genuine_weights @ (residuals * usual) / (genuine_weights @ usual.square())
        spread = (genuine_weights @ residuals.square() / genuine_weights.sum()).sqrt()
        return replace(
            self,
            best_impostor=_moments(evidence.scores.other, posterior.components[:, 0] * weights),
            same_person=(self.same_person * growth.clamp(0.5, 2)).clamp(1e-3, 1),
            spread=spread.maximum(_MIN_SPREAD * self.impostor.deviation),
            shares=_shares(posterior, weights),
        )

    def lead(self, images: Tensor) -> Tensor:
        """Return the expected margin of a genuine score over an impostor score, against a centroid of n `images`.

        If any two photos of a person have the cosine r, the sum of n photos has the length √(n + n(n − 1)r), and its
        inner product with a further photo is nr.
        """
        r = self.same_person
        return r * (images / (1 + (images - 1) * r).clamp(min=1e-3)).sqrt()

    def residuals(self, scores: Scores) -> Tensor:
        """Return (N,) each own score minus the usual genuine score in a class of that size."""
        return self._own_excess(scores) - self.lead(self._images_if_supported(scores))

    def overlap(self, scores: Scores, weights: Tensor) -> Tensor:
        """Return the score overlap: the share of right labels that score below the 99th percentile of impostors."""
        genuine = Moments(self.lead(self._images_if_supported(scores)), self.spread)
        under = _logistic(OVERLAP_DEVIATIONS * self.impostor.deviation, genuine).log_cdf.exp()
        return weights @ under / weights.sum()

    def posterior(self, evidence: Evidence) -> Posterior:
        """Apply Bayes' rule. Every term is a log-likelihood ratio against the open-set component."""
        scores = evidence.scores
        log_shares = self.shares.log()
        own = self._own_excess(scores)
        lead = (self.lead(self._images_if_supported(scores)) + evidence.shift).clamp(min=0)
        supported = scores.support.log() + self._over_impostor(own, Moments(lead, self.spread))
        # Any of a photo's k faces may be the owner, so its likelihood ratio is the mean of theirs. The best face
        # dominates that mean, which makes it about 1/k of the best face's ratio.
        supported = supported - _TRIES_POWER * evidence.faces_tried.log()
        # `support` is the probability that another image in the class shows its owner. If none does, then this image or
        # any of its rivals may be the owner's only photo, and the scores cannot tell which.
        odds_of_rivals = evidence.rivals * (log_shares[0] - log_shares[3]).exp()
        alone = (-scores.support).log1p() - odds_of_rivals.log1p()
        clean = torch.logaddexp(supported, alone)
        clean_prior = _FOREIGN_GROUP_LOG_ODDS * evidence.is_in_foreign_group

        look_alike = self._over_impostor(own, Moments(_LOOK_ALIKE * lead, self.impostor.deviation))
        nearest_is_true, another_is_true, p_matches_other = self._weigh_other_score(evidence)
        flipped = torch.logaddexp(nearest_is_true, another_is_true)

        log_ratios = torch.stack([clean + clean_prior, flipped, flipped + look_alike, torch.zeros_like(clean)], dim=1)
        components = (log_ratios + log_shares).softmax(1)
        return Posterior(
            components=components,
            p_genuine=components[:, 0] * (supported - clean).exp(),
            p_nearest=components[:, 1:3].sum(1) * (nearest_is_true - flipped).exp(),
            p_matches_other=p_matches_other,
        )

    def _weigh_other_score(self, evidence: Evidence) -> tuple[Tensor, Tensor, Tensor]:
        """Weigh the evidence of the other score.

        Returns:
            (N,) the log-likelihood ratio that the true class is the nearest other class; (N,) the log-likelihood ratio
                that it is a more distant class; and (N,) `Posterior.p_matches_other`.
        """
        scores = evidence.scores
        best = self.best_impostor
        base = self.impostor.mean + evidence.shift
        # The score is clamped, because further out the ratio would only compare the shapes of two tails.
        highest = (self.impostor.mean + self.same_person.sqrt() + 2 * self.spread).maximum(
            best.mean + 4 * best.deviation
        )
        other = scores.other.clamp(best.mean - best.deviation, highest)

        as_best_impostor = _gumbel(other, best)
        as_genuine = _logistic(other, Moments(base + self.lead(scores.other_images), self.spread))
        match = as_genuine.log_density - as_best_impostor.log_density
        nearest_is_true = match + as_best_impostor.log_cdf + scores.other_popularity.clamp(min=1e-3).log()

        in_usual_classes = Moments(base[:, None] + self.lead(self.usual_images), self.spread)
        another_is_true = _logistic(other[:, None], in_usual_classes).log_cdf.exp().mean(1).log()
        return nearest_is_true, another_is_true, torch.sigmoid(match + _MATCH_LOG_ODDS) * (scores.other > best.mean)

    def _own_excess(self, scores: Scores) -> Tensor:
        """Return (N,) the own score minus the impostor mean and the echo.

        An image raises the belief in the classmates that happen to resemble it, and they then raise its score. With a
        weak embedder, this feedback would make a class of strangers look like one person. Subtracting it is the Onsager
        correction of approximate message passing.
        """
        deviation = self.impostor.deviation
        rise = self.lead(scores.own_images).minimum(_ECHO_SLOPE * deviation)
        return scores.own - self.impostor.mean - rise * scores.echo

    def _over_impostor(self, excess: Tensor, genuine: Moments) -> Tensor:
        """Return the log-likelihood ratio of a score's `excess`: `genuine` against impostor."""
        # A score far above the genuine ones must not count as an impostor's, even if that tail is heavier.
        excess = excess.minimum(genuine.mean + 3 * genuine.deviation)
        as_impostor = _logistic(excess, Moments(torch.zeros_like(excess), self.impostor.deviation))
        return _logistic(excess, genuine).log_density - as_impostor.log_density

    @staticmethod
    def _images_if_supported(scores: Scores) -> Tensor:
        """Return (N,) the effective number of other images of the class's person, given that there is at least one."""
        return (scores.own_images / scores.support.clamp(min=1e-3)).clamp(min=0.5)


def _shares(posterior: Posterior, weights: Tensor) -> Tensor:
    """Return (4,) the prior probabilities of the components.

    A hard face with a right label scores like a flip to a look-alike, and with a weak embedder EM would confuse the
    two. So the split between the two kinds of flip is estimated only from flips whose true class is nearly certain.
    """
    clean, closed, open_set = weights @ posterior.probabilities / weights.sum()
    look_alike_if_closed = posterior.components[:, 2] / posterior.probabilities[:, CLOSED].clamp(min=1e-9)
    is_placed = weights * posterior.p_nearest**_PLACED_POWER
    look_alike = (is_placed @ look_alike_if_closed + _PRIOR_LOOK_ALIKE_FLIPS) / (is_placed.sum() + _PRIOR_FLIPS)
    shares = torch.stack([clean, closed * (1 - look_alike), closed * look_alike, open_set])
    return shares.maximum((1 / weights.sum()).clamp(min=_MIN_SHARE))


def _moments(values: Tensor, weights: Tensor) -> Moments:
    weights = (weights + 1e-9) / (weights + 1e-9).sum()
    mean = values @ weights
    return Moments(mean, ((values - mean).square() @ weights).sqrt().clamp(min=1e-3))


def _logistic(values: Tensor, moments: Moments) -> _Likelihood:
    """Evaluate a logistic distribution. It fits real scores better than a Gaussian, because their tails are heavy."""
    scale = moments.deviation * math.sqrt(3) / math.pi
    z = (values - moments.mean) / scale
    log_cdf = F.logsigmoid(z)
    return _Likelihood(log_density=2 * log_cdf - z - scale.log(), log_cdf=log_cdf)


def _gumbel(values: Tensor, moments: Moments) -> _Likelihood:
    """Evaluate a Gumbel distribution, which describes the maximum of many scores."""
    scale = moments.deviation * math.sqrt(6) / math.pi
    z = ((values - moments.mean) / scale + _EULER_GAMMA).clamp(min=_GUMBEL_LOWEST)
    return _Likelihood(log_density=-z - (-z).exp() - scale.log(), log_cdf=-(-z).exp())
