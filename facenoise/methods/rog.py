"""Robust generative classifier (Lee et al. 2019): replaces a trained network's classifier."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.plugin import Batch, Method, MethodOptions, Round, Run, Setup, plain_loss

_MIXING_STEPS = 200


@dataclass(frozen=True, kw_only=True)
class RoG(MethodOptions):
    keep: float = 0.7  # The share of each class that is taken for inliers.
    refits: int = 2

    def __post_init__(self) -> None:
        self._check(shares="keep")
        require(self.keep > 0, "method.keep must be above 0.")

    def build(self, setup: Setup) -> Method:
        require(
            setup.has_validation, "RoG weights its layers on held-out data. Set data.validation, to 0.1 for example."
        )
        return RoGMethod(setup, self)


def nearest_in_class(distances: Tensor, labels: Tensor, share: float) -> Tensor:
    """(N,) whether a sample is among the `share` of its class with the least distance."""
    order = distances.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    sizes = labels.bincount()
    ranks = order.argsort() - (sizes.cumsum(0) - sizes)[labels]
    return ranks < share * sizes[labels]


def robust_gaussians(
    features: Tensor, labels: Tensor, classes: int, first: Tensor, keep: float, refits: int
) -> tuple[Tensor, Tensor]:
    """Class means and the shared precision, refitted on the nearest samples. `first` marks those to start from."""
    features, kept = features.double(), first
    for refit in range(refits + 1):
        sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels[kept], features[kept])
        means = sums / labels[kept].bincount(minlength=classes).clamp(min=1)[:, None]
        residuals = features - means[labels]
        precision = torch.linalg.pinv(residuals[kept].T @ residuals[kept] / kept.sum(), rtol=1e-8, hermitian=True)
        if refit < refits:
            kept = nearest_in_class((residuals @ precision * residuals).sum(1), labels, keep)
    return means, precision


class RoGMethod(Method):
    def __init__(self, setup: Setup, options: RoG) -> None:
        super().__init__(setup)
        require(
            self.net.is_linear, "RoG replaces the classifier, which an embedder discards. It needs head.kind=linear."
        )
        self.options, self.widths = options, self.net.stage_widths
        self.weights = nn.Buffer(torch.zeros(setup.classes, sum(self.widths)))
        self.biases = nn.Buffer(torch.zeros(len(self.widths), setup.classes))
        self.mixture = nn.Buffer(torch.zeros(len(self.widths)))  # All zero until it is fitted.

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        plain = partial(Round, stage="train", optim=schedule.optim(self.net), loss=partial(plain_loss, self.net))
        return [
            *(plain(epoch=e) for e in range(schedule.epochs)),
            Round(stage="fit", epoch=schedule.epochs, prepare=self.fit),
        ]

    def posteriors(self, features: Tensor) -> Tensor:
        """(B, stages, c) softmax of μᵀΣ⁺h − μᵀΣ⁺μ / 2"""
        parts = zip(features.split(self.widths, 1), self.weights.split(self.widths, 1), self.biases, strict=True)
        return torch.stack([F.linear(*part).softmax(1) for part in parts], 1)

    def fit(self, run: Run) -> None:
        labels, options = self.setup.labels, self.options

        def with_label(batch: Batch) -> Tensor:
            return torch.cat([self.net.stage_features(batch.images), batch.labels[:, None]], 1)

        features = run.score(lambda batch: self.net.stage_features(batch.images))
        first = nearest_in_class(torch.from_numpy(run.rng.random(len(labels))).to(labels.device), labels, options.keep)
        for part, weights, biases in zip(
            features.split(self.widths, 1), self.weights.split(self.widths, 1), self.biases, strict=True
        ):
            means, precision = robust_gaussians(part, labels, self.setup.classes, first, options.keep, options.refits)
            weights.copy_(means @ precision)
            biases.copy_(-(means @ precision * means).sum(1) / 2)

        held_out = run.score(with_label, validation=True)
        features, labels = held_out[:, :-1], held_out[:, -1].long()
        residuals = features[:, -self.widths[-1] :] - means[labels]
        near = nearest_in_class((residuals @ precision * residuals).sum(1), labels, 0.5)
        self.mixture.copy_(
            _best_mixture(self.posteriors(features[near])[torch.arange(int(near.sum())), :, labels[near]])
        )

    def predict(self, images: Tensor) -> Tensor:
        if not self.mixture.any():
            return super().predict(images)
        return (self.mixture @ self.posteriors(self.net.stage_features(images))).argmax(1)


def _best_mixture(likelihoods: Tensor) -> Tensor:
    """The weights of the (n, stages) `likelihoods` under which the labels are likeliest."""
    logits = likelihoods.new_zeros(likelihoods.shape[1], requires_grad=True)
    adam = torch.optim.Adam([logits], lr=0.02)
    for _ in range(_MIXING_STEPS):
        (logits.grad,) = torch.autograd.grad(-(likelihoods @ logits.softmax(0) + 1e-12).log().mean(), logits)
        adam.step()
    return logits.detach().softmax(0)
