"""Split identities: one person listed as two or more classes."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from facenoise.noise.search import Searcher
from facenoise.noise.store import EmbeddingStore

_MIN_WEIGHT = 1.2  # More than one image.
_PRIOR_PAIRS = 2  # A class's mean cosine starts from so many pairs' worth of the whole set's.
_NEIGHBOURS = 4  # The classes that each is compared with, itself among them. Larger splits link up through chains.
_LEVEL = 0.6  # Where two classes are linked: between a class's usual nearest other (0) and the same person (1).
_MAX_USUAL_RATIO = 0.6  # Where most classes are split, the usual nearest other class is the same person.
# A merge needs so many times the images that flips would explain, but never more than the cap. Higher values miss
# more split identities, and lower ones merge more classes that flips have flooded.
_FLIP_MARGIN = 2
_MAX_NEEDED_RATIO = 0.31


def find_shared_faces(
    embeddings: EmbeddingStore, labels: Tensor, weights: Tensor, classes: int, searcher: Searcher
) -> tuple[Tensor, Tensor]:
    """Finds the classes whose main face is also that of a class with more images of it.

    Args:
        embeddings: N centred unit vectors.
        labels: (N,) the classes.
        weights: (N,) how far each image shows the main face of its class.
        classes: c.
        searcher: Finds the nearest classes.

    Returns:
        (n,) those *lesser* classes, and (n,) for each, the *greater*: the class with the most images of that face.
    """
    sizes = labels.bincount(weights, classes)
    is_large_enough = sizes > _MIN_WEIGHT
    means = _scaled_means(embeddings, labels, weights, sizes) * is_large_enough[:, None]
    face_of_class = _link_classes(means, is_large_enough, searcher)

    # A much-photographed person floods several classes. Each is weighed against that person's own, not the others.
    by_size = sizes.argsort(stable=True)
    top_rank_of_face = torch.zeros_like(face_of_class).scatter_reduce(0, face_of_class, by_size.argsort(), "amax")
    greatest = by_size[top_rank_of_face][face_of_class]
    lesser = (greatest != torch.arange(classes)).nonzero()[:, 0]
    return lesser, greatest[lesser]


def _scaled_means(embeddings: EmbeddingStore, labels: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    """(c, d) class means, whose products are ratios: the mean cosine across two classes over that within them.

    Two images of one person are as alike across two classes as within one. So the ratio is near 1 however few the
    images, where a look-alike's is far lower.
    """
    sums = embeddings.own_sums(labels, weights, len(sizes))
    self_pairs = labels.bincount(weights.square(), len(sizes))
    pairs = sizes.square() - self_pairs
    cosine_sums = sums.square().sum(1) - self_pairs
    prior = _PRIOR_PAIRS * cosine_sums.sum() / pairs.sum().clamp(min=1e-6)
    cosine_within = ((cosine_sums + prior) / (pairs + _PRIOR_PAIRS)).clamp(min=1e-3)
    return sums / (sizes.clamp(min=1e-3) * cosine_within.sqrt())[:, None]


def _link_classes(means: Tensor, is_large_enough: Tensor, searcher: Searcher) -> Tensor:
    """(c,) a number for each class's main face, which linked classes share."""
    classes = len(means)
    ratios, neighbours = searcher(means, _NEIGHBOURS)(means)
    to_nearest_other = ratios.where(neighbours != torch.arange(classes)[:, None], -1).amax(1)
    usual = to_nearest_other[is_large_enough].median().nan_to_num(0).clamp(0, _MAX_USUAL_RATIO)
    linked, columns = (ratios > usual + _LEVEL * (1 - usual)).nonzero().T
    links = coo_array((np.ones(len(linked)), (linked, neighbours[linked, columns])), shape=(classes, classes))
    _, components = connected_components(links, directed=False)
    return torch.from_numpy(components).long()


def is_split_identity(here: Tensor, elsewhere: Tensor, purity: Tensor, flip_odds: float) -> Tensor:
    """Whether each of n classes is a second name of a person: it is if flipped labels cannot explain its images.

    Args:
        here: (n,) the class's images of the person.
        elsewhere: (n,) that person's images in other classes.
        purity: (n,) from 0 to 1. It falls with the faces that no class claims, which may be the class's real owner.
        flip_odds: Closed-set images for each clean one, in the whole set.

    Returns:
        (n,) bool.
    """
    return here / elsewhere * purity > min(_FLIP_MARGIN * flip_odds, _MAX_NEEDED_RATIO)
