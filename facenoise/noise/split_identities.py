"""Step 6 of docs/noise-model.md: classes that show one face, such as one person listed under two names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.noise.score_mixture import Mixture
from facenoise.noise.scores import Centroids

_MIN_SIZE = 1.2  # More than one image.
_PRIOR_PAIRS = 2  # A class's mean cosine starts from so many pairs' worth of the whole set's.
_DOUBT = 2  # A similarity must pass its level by so many standard errors.
_MAX_USUAL_SIMILARITY = 0.6  # Where most classes are split, the usual nearest other class is the same person.
# Levels of similarity, between a class's usual nearest other (0) and the same person (1).
SAME_FACE = 0.5
NEAR_MISS = 0.25
# A merge needs so many times the images that flips would explain, but never more than the cap. Higher values miss
# more split identities, and lower ones merge more classes that flips have flooded.
_FLIP_MARGIN = 2
_MAX_NEEDED_RATIO = 0.31


@dataclass(frozen=True)
class ClassNeighbours:
    """The k nearest classes of each of c classes.

    Attributes:
        classes: (c, k) which they are.
        similarity: (c, k) the mean cosine across the two classes over that within them. Two photos of one person
            are as alike across two classes as within one, so it is near 1 however few the images.
        level: (c, k) the least that it surely is, between the usual nearest other class (0) and one person (1).
            It is −1 for the class itself.
    """

    classes: Tensor
    similarity: Tensor
    level: Tensor

    @classmethod
    def of(cls, centroids: Centroids, mixture: Mixture) -> "ClassNeighbours":
        """Compares the `centroids` among themselves. Every rank calls this."""
        cosines, neighbours = centroids.neighbours
        fidelities = fidelity(centroids, mixture.same_person)
        if_one_person = fidelities[:, None] * fidelities[neighbours]
        similarity, surely = similarities(cosines, if_one_person, mixture.impostor.deviation)

        is_large = centroids.sizes > _MIN_SIZE
        is_pair = is_large[:, None] & is_large[neighbours] & (neighbours != _all(neighbours)[:, None])
        to_nearest = similarity.where(is_pair, 0).amax(1)[is_large]
        return cls(neighbours, similarity, levels(surely, to_nearest).where(is_pair, -1))

    def greatest_with_same_face(self, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """(c,) the class with the most images of each class's face, which may be itself; and (c,) their similarity.

        A much-photographed person floods several classes. Each is weighed against that person's own.
        """
        ranks = sizes.argsort(stable=True).argsort()
        is_greater = (self.level > SAME_FACE) & (ranks[self.classes] > ranks[:, None])
        column = ranks[self.classes].where(is_greater, -1).argmax(1, keepdim=True)
        greater = self.classes.gather(1, column)[:, 0].where(is_greater.any(1), _all(sizes))
        return follow_to_roots(greater), self.similarity.gather(1, column)[:, 0]

    def near_misses(self) -> tuple[Tensor, Tensor]:
        """(c,) the class that is unusually like each, or −1; and (c,) their similarity."""
        level, column = self.level.max(1, keepdim=True)
        nearest = self.classes.gather(1, column).where(level > NEAR_MISS, -1)
        return nearest[:, 0], self.similarity.gather(1, column)[:, 0]


def similarities(cosines: Tensor, if_one_person: Tensor, deviation: Tensor | float) -> tuple[Tensor, Tensor]:
    """The similarity of pairs of classes, and the least that it surely is.

    Args:
        cosines: Between their centroids.
        if_one_person: What those would be for one person: the product of the two classes' `fidelity`.
        deviation: Of the cosines between strangers.
    """
    standard_error = deviation * (1 - if_one_person.square()).sqrt()
    return cosines / if_one_person, (cosines - _DOUBT * standard_error) / if_one_person


def levels(similarity: Tensor, to_nearest_other: Tensor) -> Tensor:
    """`similarity` on a scale from the median of `to_nearest_other`, which is 0, to the same person, which is 1."""
    usual = to_nearest_other.median().clamp(0, _MAX_USUAL_SIMILARITY) if len(to_nearest_other) else 0
    return (similarity - usual) / (1 - usual)


def fidelity(centroids: Centroids, same_person: Tensor | float) -> Tensor:
    """(c,) each centroid's cosine to the one that endless photos of its person would give."""
    pairs = centroids.sizes.square() - centroids.squares
    cosine_sums = centroids.lengths.square() - centroids.squares
    cosine_within = ((cosine_sums + _PRIOR_PAIRS * same_person) / (pairs + _PRIOR_PAIRS)).clamp(min=1e-3)
    return (cosine_within.sqrt() * centroids.sizes / centroids.lengths.clamp(min=1e-6)).clamp(0.05, 1)


def is_split_identity(here: Tensor, elsewhere: Tensor, purity: Tensor, flip_odds: Tensor) -> Tensor:
    """Whether each of n classes is a second name of a person: it is if flipped labels cannot explain its images.

    Args:
        here: (n,) the class's images of the person.
        elsewhere: (n,) that person's images in other classes.
        purity: (n,) from 0 to 1. It falls with the faces that no class claims, which may be the class's real owner.
        flip_odds: Closed-set images for each clean one, in the whole set.

    Returns:
        (n,) bool.
    """
    return here / elsewhere * purity > (_FLIP_MARGIN * flip_odds).clamp(max=_MAX_NEEDED_RATIO)


def follow_to_roots(parents: Tensor) -> Tensor:
    """Where each chain ends, if position i points to `parents[i]` and an end points to itself."""
    while not torch.equal(parents, parents[parents]):
        parents = parents[parents]
    return parents


def _all(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)
