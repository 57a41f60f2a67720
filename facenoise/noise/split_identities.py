"""Step 6 of docs/noise-model.md: finds classes that show the same face, such as one person under two names."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from facenoise.noise.scores import Centroids

_MIN_SIZE = 1.2  # A soft count above this stands for more than one photo.
_PRIOR_PAIRS = 2  # A class's mean cosine is shrunk towards the whole set's, with a prior that is worth this many pairs.
_DOUBT = 2  # The lower bound on a similarity lies this many standard errors below the estimate.
# The cap on the usual similarity to the nearest other class. Without it, a set in which most people have two names
# would treat one person's similarity as usual, and would merge nothing.
_MAX_USUAL_SIMILARITY = 0.6
# Thresholds on a scale from the usual nearest other class (0) to the same person (1).
SAME_FACE = 0.5
NEAR_MISS = 0.25
# A class is merged if (its images of the person ÷ the person's images elsewhere) × its purity exceeds this multiple of
# the set's odds of a flip, or exceeds the cap below. Higher values miss more second names, and lower values merge more
# flooded classes. Both were tuned on injected noise.
_FLIP_MARGIN = 2
_MAX_NEEDED_RATIO = 0.31
_COMPARABLE_SHARE = 0.2  # A second person contests a class with this share of the main person's photos.
# A runner-up is taken for the owner only if at most this share of ordinary classes hold a stranger of similar size.
_RARE_STRANGERS = 0.1
# A stranger's size is similar from this fraction of the runner-up's size. Both sizes are relative to the main face.
_SIMILAR_STRANGER = 0.5

_Array = TypeVar("_Array", Tensor, np.ndarray)


@dataclass(frozen=True)
class ClassNeighbours:
    """The k nearest classes of each of c classes.

    Attributes:
        classes: (c, k) the labels of the neighbours.
        similarity: (c, k) the mean cosine across the two classes, divided by the mean cosine within them. Photos of one
            person are as alike across two classes as within one, so their similarity is near 1 at any class size.
        level: (c, k) a lower bound on the similarity, on a scale from the usual nearest other class (0) to the same
            person (1). It is −1 for the class itself.
    """

    classes: Tensor
    similarity: Tensor
    level: Tensor

    @classmethod
    def of(cls, centroids: Centroids, same_person: Tensor | float, deviation: Tensor | float) -> "ClassNeighbours":
        """Compare the `centroids` with each other. Every rank must call this.

        Args:
            centroids: The classes.
            same_person: The mean cosine between two photos of a person.
            deviation: The standard deviation of the cosines between different people.
        """
        cosines, neighbours = centroids.neighbours
        fidelities = fidelity(centroids, same_person)
        if_one_person = fidelities[:, None] * fidelities[neighbours]
        similarity, surely = similarities(cosines, if_one_person, deviation)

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

    def similarity_to(self, others: Tensor) -> Tensor:
        """Return (c,) each class's similarity to its class in `others`, or else to its best neighbour."""
        column = self.level.where(self.classes != others[:, None], torch.inf).argmax(1, keepdim=True)
        return self.similarity.gather(1, column)[:, 0]

    def near_misses(self) -> tuple[Tensor, Tensor]:
        """Return (c,) the class that is unusually similar to each class, or −1, and (c,) the similarity of the two."""
        level, column = self.level.max(1, keepdim=True)
        nearest = self.classes.gather(1, column).where(level > NEAR_MISS, -1)
        return nearest[:, 0], self.similarity.gather(1, column)[:, 0]


def similarities(cosines: Tensor, if_one_person: Tensor, deviation: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the similarity of pairs of classes, and a lower confidence bound on it.

    Args:
        cosines: The cosines between the two centroids of each pair.
        if_one_person: The cosines that would be expected if both classes showed one person. That is the product of the
            two classes' `fidelity`.
        deviation: The standard deviation of the cosines between different people.
    """
    standard_error = deviation * (1 - if_one_person.square()).sqrt()
    return cosines / if_one_person, (cosines - _DOUBT * standard_error) / if_one_person


def levels(similarity: Tensor, to_nearest_other: Tensor) -> Tensor:
    """Rescale `similarity` so that the median of `to_nearest_other` becomes 0, and the same person stays at 1."""
    usual = to_nearest_other.median().clamp(0, _MAX_USUAL_SIMILARITY) if len(to_nearest_other) else 0
    return (similarity - usual) / (1 - usual)


def fidelity(centroids: Centroids, same_person: Tensor | float) -> Tensor:
    """Return (c,) the expected cosine between each centroid and its person's true mean."""
    pairs = centroids.sizes.square() - centroids.squares
    cosine_sums = centroids.lengths.square() - centroids.squares
    cosine_within = ((cosine_sums + _PRIOR_PAIRS * same_person) / (pairs + _PRIOR_PAIRS)).clamp(min=1e-3)
    return (cosine_within.sqrt() * centroids.sizes / centroids.lengths.clamp(min=1e-6)).clamp(0.05, 1)


def is_split_identity(here: Tensor, elsewhere: Tensor, purity: Tensor, flip_odds: Tensor) -> Tensor:
    """Return whether each of n classes is a second name of a person, because flips cannot explain its images.

    Args:
        here: (n,) the number of the person's images in the class.
        elsewhere: (n,) the number of the person's images in other classes.
        purity: (n,) a discount from 0 to 1. It is low if the class has many faces that match no class, because one of
            them may be its real owner.
        flip_odds: The number of closed-set images for each clean image in the whole set.
    """
    return here / elsewhere * purity > (_FLIP_MARGIN * flip_odds).clamp(max=_MAX_NEEDED_RATIO)


def is_comparable(second: _Array, main: _Array) -> _Array:
    """Return whether a `second` person has enough photos in a class, beside its `main` person's, to own it.

    Any stranger's face forms a group of one, so only the photos beyond `_MIN_SIZE` count.
    """
    return second - _MIN_SIZE > _COMPARABLE_SHARE * main


def is_likely_owner(second: Tensor, main: Tensor, is_ordinary: Tensor) -> Tensor:
    """Return (c,) whether each class's runner-up is prominent enough to be its real owner.

    If recurring strangers are common in the set, a runner-up is probably just another of them.

    Args:
        second: (c,) the number of the runner-up's photos in each class.
        main: (c,) the number of photos of each class's main face.
        is_ordinary: (c,) the classes from which to judge how common recurring strangers are.
    """
    ratios = (second / main.clamp(min=1)).where(second > _MIN_SIZE, 0)
    usual_ratios = ratios[is_ordinary].sort().values
    with_similar_stranger = len(usual_ratios) - torch.searchsorted(usual_ratios, _SIMILAR_STRANGER * ratios)
    return (ratios > 0) & (with_similar_stranger <= _RARE_STRANGERS * len(usual_ratios))


def best_in_group(groups: Tensor, scores: Tensor) -> Tensor:
    """Return (c,) for each class, the highest-scoring class in its group. `groups` and `scores` are (c,)."""
    by_score = scores.argsort(stable=True)
    best_rank = torch.zeros_like(groups).scatter_reduce_(0, groups, by_score.argsort(), "amax")
    return by_score[best_rank[groups]]


def follow_to_roots(parents: _Array) -> _Array:
    """Return the end of the chain from each position, where position i points to `parents[i]`.

    The end of a chain points to itself. A chain that runs into a loop ends somewhere in that loop. `parents` may be a
    tensor or an array.
    """
    for _ in range(len(parents).bit_length()):  # Each pass doubles the number of steps that have been taken.
        parents = parents[parents]
    return parents


def _all(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)
