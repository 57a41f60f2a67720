"""Step 6 of docs/noise-model.md: classes that show one face, such as one person listed under two names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.noise.score_mixture import Mixture
from facenoise.noise.scores import Centroids

_MIN_SIZE = 1.2  # A soft count above this stands for more than one photo.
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
_COMPARABLE_SHARE = 0.2  # A second person contests a class with this share of the main person's photos.
# A second person is taken for the owner if at most this share of the other classes hold a similar stranger,
_RARE_STRANGERS = 0.1
_SIMILAR_STRANGER = 0.5  # which is one with at least this share of the second person's relative support.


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

    def same_face_groups(self, sizes: Tensor) -> Tensor:
        """Return (c,) for each class, the class that has the most images of its main face. That may be itself."""
        ranks = sizes.argsort(stable=True).argsort()
        is_larger_match = (self.level > SAME_FACE) & (ranks[self.classes] > ranks[:, None])
        column = ranks[self.classes].where(is_larger_match, -1).argmax(1, keepdim=True)
        return follow_to_roots(self.classes.gather(1, column)[:, 0].where(is_larger_match.any(1), _all(sizes)))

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


def is_comparable(second: Tensor, main: Tensor) -> Tensor:
    """Return whether a `second` person has enough photos in a class, beside its `main` person's, to own it.

    Any stranger's face forms a group of one, so only the photos beyond `_MIN_SIZE` count.
    """
    return second - _MIN_SIZE > _COMPARABLE_SHARE * main


def is_likely_owner(second: Tensor, main: Tensor, is_ordinary: Tensor) -> Tensor:
    """Return (c,) whether each class's second person is its owner, should its main face prove to be an intruder's.

    That is so unless recurring strangers are common in the set. Then a second person is no sign of an owner.

    Args:
        second: (c,) the photos of the commonest unlisted person in each class.
        main: (c,) the photos of its main person.
        is_ordinary: (c,) the classes that show how common recurring strangers are.
    """
    ratios = (second / main.clamp(min=1)).where(second > _MIN_SIZE, 0)
    usual_ratios = ratios[is_ordinary].sort().values
    with_similar_stranger = len(usual_ratios) - torch.searchsorted(usual_ratios, _SIMILAR_STRANGER * ratios)
    return (ratios > 0) & (with_similar_stranger <= _RARE_STRANGERS * len(usual_ratios))


def best_in_group(groups: Tensor, scores: Tensor) -> Tensor:
    """Return (c,) for each class, the class with the highest of the (c,) `scores` in its one of the (c,) `groups`."""
    by_score = scores.argsort(stable=True)
    best_rank = torch.zeros_like(groups).scatter_reduce_(0, groups, by_score.argsort(), "amax")
    return by_score[best_rank[groups]]


def follow_to_roots(parents: Tensor) -> Tensor:
    """Where each chain ends, if position i points to `parents[i]` and an end points to itself."""
    while not torch.equal(parents, parents[parents]):
        parents = parents[parents]
    return parents


def _all(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)
