"""Robust generative classifier (Lee et al. 2019): replaces a trained network's classifier."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.methods.class_ranks import rank_in_class
from facenoise.methods.stages import stage
from facenoise.plugin import Batch, Method, MethodOptions, NonNegative, Round, Run, Setup, Share, plain_loss, require

# As in the authors' code, the stages' weights are fitted on this share of the validation set, and with this learning
# rate.
_VALIDATION_SHARE = 0.5
_MIXING_LR = 0.02
_MIXING_STEPS = 200  # Each step uses all the chosen validation samples.


@dataclass(frozen=True, kw_only=True)
class RoG(MethodOptions):
    """Cross entropy, followed by a new classifier that is made of Gaussians.

    It needs a linear head and a validation split.

    1. For the (N, d) features h of each backbone stage, fit class means μ and a shared covariance Σ to a random share
       of each class.
    2. Keep each class's samples with the smallest Mahalanobis distance as inliers, and fit again.
    3. Give each stage the posterior softmax_k(μ_kᵀΣ⁺h − μ_kᵀΣ⁺μ_k / 2).
    4. Mix the stages' posteriors, with weights that are fitted on the noisy validation split.

    Departure from the authors' code: step 4 uses held-out training images, and not test images.

    Attributes:
        keep: The share of each class that counts as inliers.
        refits: The number of times that step 2 runs.
    """

    keep: Share = 0.7
    refits: NonNegative[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.keep > 0, "method.keep must be above 0.")

    def build(self, setup: Setup) -> Method:
        require(
            setup.has_validation, "RoG weights its layers on held-out data. Set data.validation, to 0.1 for example."
        )
        return RoGMethod(setup, self)


class Gaussians(NamedTuple):
    """One Gaussian for each class, with a shared covariance Σ."""

    means: Tensor  # (c, d)
    precision: Tensor  # (d, d) Σ⁺

    def distances(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's (N,) squared Mahalanobis distance from the mean of its class."""
        residuals = features - self.means[labels]
        return (residuals @ self.precision * residuals).sum(1)


def nearest_in_class(distances: Tensor, labels: Tensor, share: float) -> Tensor:
    """Return an (N,) mask of the `share` of each class that has the smallest distances."""
    return rank_in_class(distances, labels) < share * labels.bincount()[labels]


def robust_gaussians(
    features: Tensor, labels: Tensor, classes: int, first: Tensor, keep: float, refits: int
) -> Gaussians:
    """Fit Gaussians to the (N,) mask `first`, and refit them `refits` times to the nearest `keep` of each class."""
    features = features.double()
    gaussians = _fit_gaussians(features[first], labels[first], classes)
    for _ in range(refits):
        inliers = nearest_in_class(gaussians.distances(features, labels), labels, keep)
        gaussians = _fit_gaussians(features[inliers], labels[inliers], classes)
    return gaussians


def _fit_gaussians(features: Tensor, labels: Tensor, classes: int) -> Gaussians:
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    sizes = labels.bincount(minlength=classes)
    means = sums / sizes.clamp(min=1)[:, None]
    residuals = features - means[labels]
    covariance = residuals.T @ residuals / sizes.sum()
    return Gaussians(means, torch.linalg.pinv(covariance, rtol=1e-8, hermitian=True))


class RoGMethod(Method):
    """RoG's state and steps.

    Attributes:
        widths: The number of features at each of the backbone's stages.
        weights: (c, Σ widths) the weights Σ⁺μ of each stage's classifier, concatenated.
        biases: (stages, c) the biases −μᵀΣ⁺μ / 2.
        mixture: (stages,) the weights of the stages' posteriors. They are all zero until they are fitted.
    """

    def __init__(self, setup: Setup, options: RoG) -> None:
        super().__init__(setup)
        require(
            self.net.is_linear, "RoG replaces the classifier, which an embedder discards. It needs head.kind=linear."
        )
        self.options = options
        self.widths = self.net.stage_widths
        self.weights = nn.Buffer(torch.zeros(setup.classes, sum(self.widths)))
        self.biases = nn.Buffer(torch.zeros(len(self.widths), setup.classes))
        self.mixture = nn.Buffer(torch.zeros(len(self.widths)))

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        optim = schedule.optim(self.net)
        train = stage("train", range(schedule.epochs), optim=optim, loss=partial(plain_loss, self.net))
        return [*train, Round(stage="fit", epoch=schedule.epochs, prepare=self.fit)]

    def posteriors(self, features: Tensor) -> Tensor:
        """Return the (B, stages, c) softmax of μᵀΣ⁺h − μᵀΣ⁺μ / 2, for each stage's features h."""
        stages = self._by_stage(features)
        return torch.stack([F.linear(part, weights, biases).softmax(1) for part, weights, biases in stages], dim=1)

    def _by_stage(self, features: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return each stage's features, with views of its weights and biases."""
        return list(zip(features.split(self.widths, 1), self.weights.split(self.widths, 1), self.biases, strict=True))

    def fit(self, run: Run) -> None:
        last_stage = self._fit_classifiers(run)
        self._fit_mixture(run, last_stage)

    def _fit_classifiers(self, run: Run) -> Gaussians:
        """Set `weights` and `biases`, and return the last stage's Gaussians."""
        labels = self.setup.labels
        options = self.options
        features = run.score(lambda batch: self.net.stage_features(batch.images))
        random_keys = torch.from_numpy(run.rng.random(len(labels))).to(labels.device)
        first = nearest_in_class(random_keys, labels, options.keep)
        for part, weights, biases in self._by_stage(features):
            means, precision = robust_gaussians(part, labels, self.setup.classes, first, options.keep, options.refits)
            weights.copy_(means @ precision)
            biases.copy_(-(means @ precision * means).sum(1) / 2)
        return Gaussians(means, precision)

    def _fit_mixture(self, run: Run, last_stage: Gaussians) -> None:
        """Fit `mixture` on the validation samples that are nearest to their class's mean in the last stage."""

        def features_and_label(batch: Batch) -> Tensor:
            return torch.cat([self.net.stage_features(batch.images), batch.labels[:, None]], dim=1)

        held_out = run.score(features_and_label, validation=True)
        features = held_out[:, :-1]
        labels = held_out[:, -1].long()
        distances = last_stage.distances(features[:, -self.widths[-1] :], labels)
        inliers = nearest_in_class(distances, labels, _VALIDATION_SHARE)
        posteriors = self.posteriors(features[inliers])
        likelihoods = posteriors[torch.arange(len(posteriors)), :, labels[inliers]]
        self.mixture.copy_(_best_mixture(likelihoods))

    def predict(self, images: Tensor) -> Tensor:
        if not self.mixture.any():
            return super().predict(images)
        return (self.mixture @ self.posteriors(self.net.stage_features(images))).argmax(1)


def _best_mixture(likelihoods: Tensor) -> Tensor:
    """Return the (stages,) mixture weights that make the labels likeliest, given their (n, stages) `likelihoods`."""
    logits = likelihoods.new_zeros(likelihoods.shape[1], requires_grad=True)
    adam = torch.optim.Adam([logits], lr=_MIXING_LR)
    for _ in range(_MIXING_STEPS):
        loss = -(likelihoods @ logits.softmax(0) + 1e-12).log().mean()
        (logits.grad,) = torch.autograd.grad(loss, logits)
        adam.step()
    return logits.detach().softmax(0)
