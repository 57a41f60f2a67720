"""Step 5 of docs/noise-model.md: clean, closed-set or open-set, from a mixture model of each image's two scores.

Three distributions explain both scores: *genuine*, of a face against its own person; *impostor*, against a random
person; and *best impostor*, the best against all other people.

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

_EM_STEPS = 15  # In each pass, which starts from the last one's mixture. Fixed, so that the cost is too.
_FIRST_SHARES = (0.6, 0.15, 0.05, 0.2)  # Where EM starts: a noise rate of 0.4, half of it open-set.
_MIN_SHARE = 1e-3  # Of each component, so that even a clean set's one wrong label can be found. Or one image's share.
_LOOK_ALIKE = 0.4  # A look-alike's score, between an impostor's (0) and the person's own (1).
_PLACED_POWER = 3  # Of P(nearest): a flip that is placed at even odds counts an eighth.
_PRIOR_FLIPS = (2, 0.1)  # Where none is placed, as if so many had been, and so many of them were to look-alikes.
_MIN_SPREAD = 0.8  # Of genuine scores, beside impostors'. With a weak embedder, a narrower one could fit any bump.
_ECHO_SLOPE = 2  # The most by which a belief's log odds rise for one deviation of a logistic score.
_SECOND_PERSON_LOG_ODDS = -10.0  # It outweighs the prior of a clean set, in which 999 labels of 1,000 are right.
_MATCH_LOG_ODDS = -2  # The prior that a face is its nearest other class's, whatever its own score: about 1 in 8.
_OVERLAP_DEVIATIONS = 2.33  # One impostor in 100 scores higher than this.
_SIZE_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # They stand for the size of a true class that is not known.
_EULER_GAMMA = 0.5772156649  # The mean of the standard Gumbel distribution.
_GUMBEL_LOWEST = -4  # Its left tail falls as exp(−exp(−z)), and would soon outweigh any other evidence.


class Moments(NamedTuple):
    mean: Tensor
    deviation: Tensor


class _Likelihood(NamedTuple):
    log_density: Tensor
    log_cdf: Tensor


@dataclass(frozen=True)
class Evidence:
    """All that is known of N images, besides the mixture's own numbers.

    Attributes:
        scores: Against the centroids.
        shift: (N,) how much higher than usual each face would score against its own person.
        rivals: (N,) how many other pictures of its class could be the only one of the class's person.
        is_second_person: (N,) whether it belongs to a group in its class that is clearly not the main person.
    """

    scores: Scores
    shift: Tensor
    rivals: Tensor
    is_second_person: Tensor

    def select(self, ids: Tensor) -> "Evidence":
        """The evidence on the images `ids`."""
        return Evidence(self.scores.select(ids), self.shift[ids], self.rivals[ids], self.is_second_person[ids])


@dataclass(frozen=True)
class Posterior:
    """What the mixture concludes about N images.

    Attributes:
        components: (N, 4) in the order of the table above.
        p_genuine: (N,) that the label is right, and the rest of the class shows the same person.
        p_nearest: (N,) that the label is wrong, and the nearest other class is the right one.
        p_matches_other: (N,) that the face is that class's, going by the other score alone.
    """

    components: Tensor
    p_genuine: Tensor
    p_nearest: Tensor
    p_matches_other: Tensor

    @property
    def probabilities(self) -> Tensor:
        """(N, 3) clean, closed-set and open-set."""
        p_clean, p_flipped_at_random, p_flipped_to_look_alike, p_open = self.components.unbind(1)
        return torch.stack([p_clean, p_flipped_at_random + p_flipped_to_look_alike, p_open], dim=1)


@dataclass(frozen=True)
class Mixture:
    """The model's numbers.

    Attributes:
        impostor: Measured on random classes, and not fitted. That is what pins the noise rate down.
        best_impostor: Of the other scores of the clean images.
        same_person: By how much two photos of a person are more alike than strangers.
        spread: The deviation of genuine scores.
        shares: (4,) of the components.
        usual_images: (5,) quantiles of the images that a class is worth.
    """

    impostor: Moments
    best_impostor: Moments
    same_person: Tensor
    spread: Tensor
    shares: Tensor
    usual_images: Tensor

    @classmethod
    def first(cls, same_person: float, device: torch.device) -> "Mixture":
        """Where the first `fit` starts. It measures the other numbers before it uses them."""
        zero = torch.zeros((), device=device)
        unknown = Moments(zero, zero + 1)
        return cls(unknown, unknown, zero + same_person, zero, zero.new_tensor(_FIRST_SHARES), zero[None])

    def fit(self, evidence: Evidence, impostor_scores: Tensor, beliefs: Tensor, weights: Tensor) -> "Mixture":
        """A better mixture, by EM from this one.

        Args:
            evidence: On a sample of n images.
            impostor_scores: Any number of cosines of images to random other classes.
            beliefs: (n,) P(clean) so far.
            weights: (n,) how much each image counts.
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
        genuine_weights = posterior.p_genuine * weights + 1e-9
        usual = self.lead(self._images_if_supported(evidence.scores))
        surprises = self.surprises(evidence.scores) - evidence.shift
        growth = 1 + genuine_weights @ (surprises * usual) / (genuine_weights @ usual.square())
        spread = (genuine_weights @ surprises.square() / genuine_weights.sum()).sqrt()
        return replace(
            self,
            best_impostor=_moments(evidence.scores.other, posterior.components[:, 0] * weights),
            same_person=(self.same_person * growth.clamp(0.5, 2)).clamp(1e-3, 1),
            spread=spread.maximum(_MIN_SPREAD * self.impostor.deviation),
            shares=_shares(posterior, weights),
        )

    def lead(self, images: Tensor) -> Tensor:
        """By how much a face outscores an impostor against the centroid of so many other `images` of its person.

        If any two photos of a person have the cosine r, a sum of n has the length √(n + n(n − 1)r), and a further
        photo's product with it is nr.
        """
        r = self.same_person
        return r * (images / (1 + (images - 1) * r).clamp(min=1e-3)).sqrt()

    def surprises(self, scores: Scores) -> Tensor:
        """(N,) by how much each own score is above the usual genuine one, for a class of its size."""
        return self._own_excess(scores) - self.lead(self._images_if_supported(scores))

    def overlap(self, scores: Scores, weights: Tensor) -> Tensor:
        """The share of right labels that score no better than one wrong label in 100 does."""
        genuine = Moments(self.lead(self._images_if_supported(scores)), self.spread)
        under = _logistic(_OVERLAP_DEVIATIONS * self.impostor.deviation, genuine).log_cdf.exp()
        return weights @ under / weights.sum()

    def posterior(self, evidence: Evidence) -> Posterior:
        """Bayes' rule. Each term is the log of a likelihood over that of an open-set face."""
        scores = evidence.scores
        log_shares = self.shares.log()
        own = self._own_excess(scores)
        lead = (self.lead(self._images_if_supported(scores)) + evidence.shift).clamp(min=0)
        supported = scores.support.log() + self._over_impostor(own, Moments(lead, self.spread))
        # If no other image shows the class's person, this one or any of its rivals may, and no score says which.
        odds_of_rivals = evidence.rivals * (log_shares[0] - log_shares[3]).exp()
        alone = (-scores.support).log1p() - odds_of_rivals.log1p()
        clean = torch.logaddexp(supported, alone)
        clean_prior = _SECOND_PERSON_LOG_ODDS * evidence.is_second_person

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
        """(N,) each: the log ratios that the true class is the nearest other, and a farther; and `p_matches_other`."""
        scores = evidence.scores
        best = self.best_impostor
        base = self.impostor.mean + evidence.shift
        # Outside this span, the ratio would only reflect the shapes of two tails.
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
        """(N,) the own score over an impostor's, less its echo: the Onsager term of message passing.

        An image raises the belief in those classmates that happen to be like it, and they then raise its score. With
        a weak embedder, that would pass a class of strangers as one person.
        """
        deviation = self.impostor.deviation
        rise = self.lead(scores.own_images).minimum(_ECHO_SLOPE * deviation)
        return scores.own - self.impostor.mean - rise * scores.echo

    def _over_impostor(self, excess: Tensor, genuine: Moments) -> Tensor:
        # A score far above the genuine ones is no stranger's, whichever tail is the heavier.
        excess = excess.minimum(genuine.mean + 3 * genuine.deviation)
        as_impostor = _logistic(excess, Moments(torch.zeros_like(excess), self.impostor.deviation))
        return _logistic(excess, genuine).log_density - as_impostor.log_density

    @staticmethod
    def _images_if_supported(scores: Scores) -> Tensor:
        return (scores.own_images / scores.support.clamp(min=1e-3)).clamp(min=0.5)


def _shares(posterior: Posterior, weights: Tensor) -> Tensor:
    """(4,) the components' shares.

    A hard face under its right label scores like a flip to a look-alike, and with a weak embedder EM would take it
    for one. So the flips are divided between their two kinds as the surely placed ones are.
    """
    clean, closed, open_set = weights @ posterior.probabilities / weights.sum()
    look_alike_if_closed = posterior.components[:, 2] / posterior.probabilities[:, CLOSED].clamp(min=1e-9)
    is_placed = weights * posterior.p_nearest**_PLACED_POWER
    flips, look_alikes = _PRIOR_FLIPS
    look_alike = (is_placed @ look_alike_if_closed + look_alikes) / (is_placed.sum() + flips)
    shares = torch.stack([clean, closed * (1 - look_alike), closed * look_alike, open_set])
    return shares.maximum((1 / weights.sum()).clamp(min=_MIN_SHARE))


def _moments(values: Tensor, weights: Tensor) -> Moments:
    weights = (weights + 1e-9) / (weights + 1e-9).sum()
    mean = values @ weights
    return Moments(mean, ((values - mean).square() @ weights).sqrt().clamp(min=1e-3))


def _logistic(values: Tensor, moments: Moments) -> _Likelihood:
    """Real scores have tails heavier than a Gaussian's."""
    scale = moments.deviation * math.sqrt(3) / math.pi
    z = (values - moments.mean) / scale
    log_cdf = F.logsigmoid(z)
    return _Likelihood(log_density=2 * log_cdf - z - scale.log(), log_cdf=log_cdf)


def _gumbel(values: Tensor, moments: Moments) -> _Likelihood:
    """The distribution of the largest of many scores."""
    scale = moments.deviation * math.sqrt(6) / math.pi
    z = ((values - moments.mean) / scale + _EULER_GAMMA).clamp(min=_GUMBEL_LOWEST)
    return _Likelihood(log_density=-z - (-z).exp() - scale.log(), log_cdf=-(-z).exp())
