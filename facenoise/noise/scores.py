"""Step 3 of docs/noise-model.md: scores each image against the class centroids."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from facenoise.distributed import from_main, gather_rows, own_span
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.search import index

# Each class is compared with this many nearest classes, including itself. A person with more names than that is linked
# through chains.
_NEIGHBOURS = 5
_IMPOSTOR_DRAWS = 4  # The random classes for each sampled image. A few suffice to estimate a mean and a deviation.
_LEAST_BELIEF = 1e-3  # This floor gives a centroid even to a class whose labels all seem wrong.
_MOST_BELIEF = 1 - 1e-4  # This ceiling keeps log(1 − belief) finite.


def class_totals(labels: Tensor, values: Tensor, classes: int) -> Tensor:
    """Return (c,) the sum of the (N,) `values` in each class.

    All ranks take rank 0's result, because a GPU adds in a varying order.
    """
    totals = torch.zeros(classes, dtype=torch.double, device=labels.device).index_add_(0, labels, values.double())
    return from_main(totals.float())


@dataclass(frozen=True)
class Scores:
    """The scores of N images, which are the input of the mixture model. Every attribute is (N,).

    Attributes:
        own: The cosine to the centroid of the given class's other images.
        other: The cosine to the centroid of the nearest other class.
        nearest_other: The label of the nearest other class.
        own_images: The effective number of images behind the own score, Σ belief².
        other_images: The effective number of images behind the other score.
        other_popularity: The size of the nearest other class divided by the mean size. It serves as a prior, because a
            wrong label is more likely to show a person who has many images.
        support: The probability that at least one other image of the given class shows that class's person.
        echo: How strongly the image has influenced the beliefs in the other images of its class, and through them its
            own score.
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
        """Return the scores of the images `ids`."""
        return Scores(*(getattr(self, field.name)[ids] for field in fields(self)))


class Centroids:
    """The centroid of each class, in which each image is weighted by its belief. Every rank holds all of them.

    Args:
        faces: N whitened embeddings.
        labels: (N,) the class of each image.
        classes: The number of classes, c.
        beliefs: (N,) the probability that each image shows its class's person.
        votes: (N,) 1 for an ordinary image, 1/k for each of k copies, and 0 for an image that must not count.

    Attributes:
        directions: (c, d) the unit centroids. A class with no votes has a row of zeros.
        lengths: (c,) the lengths of the weighted sums, before they were normalised.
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
        """Return (c,) the expected number of pictures of each class's own person."""
        return self._totals(self.beliefs)

    @cached_property
    def squares(self) -> Tensor:
        """Return (c,) Σ belief², the number of certain images that would give an equally good centroid."""
        return self._totals(self.beliefs.square())

    @cached_property
    def neighbours(self) -> tuple[Tensor, Tensor]:
        """Return (c, k) the cosines of each class to its nearest classes, and (c, k) their labels."""
        cosines, classes = index(self.directions, _NEIGHBOURS)(self.directions[own_span(self.classes)])
        return gather_rows(cosines, self.classes), gather_rows(classes, self.classes)

    def same_person(self) -> Tensor:
        """Return the mean cosine between two pictures of a class's person, with every picture weighted alike."""
        pairs = (self.sizes.square() - self.squares).clamp(min=0)
        weights = (pairs > 0.5) * self.sizes / pairs.clamp(min=0.5)
        return (weights @ (self.lengths.square() - self.squares) / (weights @ pairs).clamp(min=1e-6)).clamp(0.01, 1)

    def cosines(self, rows: Tensor, classes: Tensor) -> Tensor:
        """Return (n, k) the cosine of each of the (n, d) `rows` to the classes in its row of the (n, k) `classes`."""
        return torch.stack([(self.directions.index_select(0, column) * rows).sum(1) for column in classes.T], dim=1)

    def impostor_scores(self, ids: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the cosines of the images `ids`, with the embeddings `rows`, to random other classes."""
        scores = []
        for _ in range(_IMPOSTOR_DRAWS):
            others = torch.from_numpy(rng.integers(len(self.labels), size=len(ids))).to(ids.device)
            drawn = self.labels[others]
            is_impostor = (drawn != self.labels[ids]) & (self.votes[ids] > 0) & (self.votes[others] > 0)
            scores.append((rows * self.directions[drawn]).sum(1)[is_impostor])
        return torch.cat(scores)

    def score(self, candidates: Tensor, main_class: Tensor) -> Scores:
        """Score every image against its own class, and against the `main_class` of each of its `candidates`."""

        def score_chunk(ids: Tensor, rows: Tensor) -> Tensor:
            labels = self.labels[ids]
            # An image and its copies are left out of their own centroid. Otherwise a wrong label would confirm itself.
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
        """Return (N,) the sum of the non-negative `values` over the other pictures in each image's class."""
        return (self._totals(values)[self.labels] - values).clamp(min=0)
