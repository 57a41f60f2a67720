"""A user's method with state, whose runs release 0.1.0 stored. Edit it only as an upgrade note tells users to."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from facenoise.plugin import Count, Method, MethodOptions, NoiseEstimate, Optim, Round, Share, Stream, weighted_mean
from facenoise.recipe import load_recipe


@dataclass(frozen=True, kw_only=True)
class Centroids(MethodOptions):
    """Weights each image by its cosine to its class's centroid, and by the probability of its label."""

    memory: Share = 0.5  # The weight of earlier scans.
    floor: Share = 0.1  # The least weight of an image.
    sampled: Count = 48  # How many embeddings estimate the mean.

    def build(self, setup):
        return CentroidsMethod(setup, self)


class CentroidsMethod(Method):
    def __init__(self, setup, options):
        super().__init__(setup)
        self.options = options
        self.trust = nn.Buffer(torch.ones(len(setup.labels)))
        self.scans = nn.Buffer(torch.tensor(0))

    def plan(self):
        epochs = self.setup.schedule.epochs
        main = self.setup.schedule.optim(self.net)
        rounds = [
            Round(stage="weight", epoch=epoch, optim=main, loss=self.loss, prepare=self.weigh if epoch else None)
            for epoch in range(epochs)
        ]
        polish = Round(
            stage="polish",
            epoch=epochs,
            optim=Optim.constant_adam(module=self.net.backbone, lr=1e-6),
            loss=self.loss,
            prepare=self.weigh,
            streams=lambda: [Stream(labels=self.setup.labels, share=0.5)],
        )
        return [*rounds, polish]

    def loss(self, batch):
        losses = self.net(batch.images).margin_loss(batch.labels)
        weights = self.trust[batch.ids].clamp(min=self.options.floor)
        return {"loss": weighted_mean(losses, weights)}

    def weigh(self, run):
        cosines = self.cosines_to_centroids(run)
        probabilities = run.score(self.label_probability)[:, 0]
        trust = (cosines.clamp(min=0) + probabilities) / 2
        self.trust.copy_(trust.lerp(self.trust, self.options.memory))
        self.scans.add_(1)
        run.log({"trust": float(self.trust.mean()), "scans": float(self.scans)})

    def cosines_to_centroids(self, run):
        labels = self.setup.labels
        cosines = torch.zeros_like(self.trust)
        with run.scan(lambda images: F.normalize(self.net.embed(images))) as embeddings:
            assert len(embeddings) == len(labels)
            _, sample = embeddings.sample(count=self.options.sampled, rng=run.rng)
            mean = sample.mean(0)
            sums = mean.new_zeros(self.setup.classes, len(mean))
            for positions, rows in embeddings.chunks():
                sums.index_add_(0, labels[positions], rows - mean)
            for positions, rows in embeddings.chunks(size=50):
                cosines[positions] = F.cosine_similarity(rows - mean, sums[labels[positions]])
        return cosines

    def label_probability(self, batch):
        logits = self.net.head(self.net.features(batch.images))
        return logits.times(1 / self.net.head.options.scale).probability(batch.labels)[:, None]

    def noise_estimate(self):
        wrong = 1 - self.trust
        kinds = torch.stack([self.trust, wrong / 2, wrong / 2], dim=1)
        rate = float(wrong.mean()) / 2
        return NoiseEstimate(closed_rate=rate, open_rate=rate, settled=True, trust=self.trust, kinds=kinds)


recipe = replace(load_recipe("ms1mv0_arcface"), method=Centroids())
