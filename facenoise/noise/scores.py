"""Step 3 of docs/noise-model.md: each image's scores against the centroids of the classes."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from facenoise.distributed import from_main, gather_rows, own_span
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.search import index

_NEIGHBOURS = 5  # The classes that each is compared with, itself among them. Larger splits link up through chains.
_IMPOSTOR_DRAWS = 4  # Random classes for each sampled image. They fix only a mean and a deviation.
_LEAST_BELIEF = 1e-3  # So that a class whose labels all seem wrong still has a centroid.
_MOST_BELIEF = 1 - 1e-4  # So that log(1 − belief) is finite.


def class_totals(labels: Tensor, values: Tensor, classes: int) -> Tensor:
    """(c,) the sum of the (N,) `values` in each class. A GPU adds in no fixed order, so all ranks take rank 0's."""
    totals = torch.zeros(classes, dtype=torch.double, device=labels.device).index_add_(0, labels, values.double())
    return from_main(totals.float())


@dataclass(frozen=True)
class Scores:
    """What the mixture sees of N images. Each is (N,).

    Attributes:
        own: The cosine to the rest of the given class.
        other: The cosine to the nearest other class.
        nearest_other: That class.
        own_images: How many images of its person the rest of the given class is worth.
        other_images: The same, of the nearest other class.
        other_popularity: That class's size, over the mean size. A wrong label is likelier to show a common face.
        support: The probability that the rest of the given class shows its person at all.
        echo: How strongly the image has swayed the beliefs in its classmates, and so its own score.
    """

    own: Tensor
    other: Tensor
    nearest_other: Tensor
    own_images: Tensor
    other_images: Tensor
    other_popularity: Tensor
    support: Tensor
    echo: Tensor

    def select(self, ids: Tensor) -> "Scores":
        """The scores of the images `ids`."""
        return Scores(*(getattr(self, field.name)[ids] for field in fields(self)))


class Centroids:
    """The centroid of each class, in which an image counts as far as it is believed. Every rank has them all.

    Args:
        faces: N whitened embeddings.
        labels: (N,) the classes.
        classes: c.
        beliefs: (N,) the probability that each image shows its class's person.
        votes: (N,) 1, or 1/k for each of k copies, or 0 for an image that has no say.

    Attributes:
        directions: (c, d) unit vectors, or zero for a class with no vote.
        lengths: (c,) of the weighted sums.
    """

    def __init__(self, faces: EmbeddingStore, labels: Tensor, classes: int, beliefs: Tensor, votes: Tensor) -> None:
        self.faces = faces
        self.labels = labels
        self.classes = classes
        self.votes = votes
        self.beliefs = beliefs.clamp(_LEAST_BELIEF, _MOST_BELIEF) * (votes > 0)
        sums = faces.sums(labels, self.beliefs * votes, classes)
        self.lengths = sums.norm(dim=1)
        self.directions = sums.div_(self.lengths[:, None].clamp(min=1e-12))

    @cached_property
    def sizes(self) -> Tensor:
        """(c,) the expected number of pictures of each class's own person."""
        return self._totals(self.beliefs)

    @cached_property
    def squares(self) -> Tensor:
        """(c,) Σ belief². A centroid of doubtful images is as good as one of so many sure ones."""
        return self._totals(self.beliefs.square())

    @cached_property
    def neighbours(self) -> tuple[Tensor, Tensor]:
        """(c, a few) the cosines of each class to its nearest, and which they are. Each rank searches for its span."""
        cosines, classes = index(self.directions, _NEIGHBOURS)(self.directions[own_span(self.classes)])
        return gather_rows(cosines, self.classes), gather_rows(classes, self.classes)

    def cosines(self, rows: Tensor, classes: Tensor) -> Tensor:
        """(n, k) of each of the (n, d) `rows` to its own k of the (n, k) `classes`."""
        return torch.stack([(self.directions.index_select(0, column) * rows).sum(1) for column in classes.T], dim=1)

    def impostor_scores(self, ids: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        """Cosines of the images `ids`, whose embeddings are `rows`, to the classes of random other images."""
        scores = []
        for _ in range(_IMPOSTOR_DRAWS):
            others = torch.from_numpy(rng.integers(len(self.labels), size=len(ids))).to(ids.device)
            drawn = self.labels[others]
            is_impostor = (drawn != self.labels[ids]) & (self.votes[ids] > 0) & (self.votes[others] > 0)
            scores.append((rows * self.directions[drawn]).sum(1)[is_impostor])
        return torch.cat(scores)

    def score(self, candidates: Tensor, main_class: Tensor) -> Scores:
        """Scores every image against its class, and against the `main_class` of each of its `candidates`."""

        def score_chunk(ids: Tensor, rows: Tensor) -> Tensor:
            labels = self.labels[ids]
            # An image and its copies are left out of their own centroid, or a wrong label would confirm itself.
            rest = self.directions.index_select(0, labels) * self.lengths[labels, None] - self.beliefs[ids, None] * rows
            others = main_class[candidates[ids].long()]
            best = self.cosines(rows, others).where(others != labels[:, None], -1).max(1)
            rest_length = rest.norm(dim=1)
            own = (rows * rest).sum(1) / (rows.norm(dim=1) * rest_length).clamp(min=1e-8)
            return torch.stack([own, rest_length, best.values, best.indices.float()], dim=1)

        own, rest_length, other, column = self.faces.for_each_row(score_chunk).unbind(1)
        nearest_other = main_class[candidates.gather(1, column.long()[:, None])[:, 0].long()]
        beliefs = self.beliefs
        own_images = self._over_the_rest(beliefs.square())
        return Scores(
            own=own.where(own_images > _LEAST_BELIEF**2 / 2, 0),
            other=other,
            nearest_other=nearest_other,
            own_images=own_images,
            other_images=self.squares[nearest_other],
            other_popularity=self.sizes[nearest_other] / self.sizes[self.sizes > 0].mean(),
            support=-(-self._over_the_rest(-(-beliefs).log1p())).expm1(),  # 1 − Π(1 − belief)
            echo=beliefs * self._over_the_rest(beliefs * (1 - beliefs)) / rest_length.square().clamp(min=1),
        )

    def _totals(self, values: Tensor) -> Tensor:
        return class_totals(self.labels, values * self.votes, self.classes)

    def _over_the_rest(self, values: Tensor) -> Tensor:
        """(N,) the sum of `values`, which are not negative, over the other pictures of each image's class."""
        return (self._totals(values)[self.labels] - values).clamp(min=0)
