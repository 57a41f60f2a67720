"""Sorts faces into people, with no threshold to set. docs/noise-model.md explains the steps.

1. Each face is blended with its nearest neighbours, which steadies hard faces.
2. The graph of nearest neighbours is divided into pieces that are small enough to compare all pairs.
3. SciPy's average linkage builds a tree of each piece.
4. The trees are cut where one person becomes less likely than two. That level is fitted to the faces.

`nearest_people` then compares whole groups, to join a person's fragments and to recognise listed people. Everything
here runs in one process.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import linkage
from scipy.optimize import brentq
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor

from facenoise.data.dataset import rank_in_class
from facenoise.noise.search import nearest_others
from facenoise.noise.split_identities import follow_to_roots
from facenoise.progress import track

_FEWEST_PAIRS = 10
_MOST_PAIRS = 25_000
_MODE_DEVIATIONS = 3  # Pairs of one person form a mode of their own if it is this far above that of strangers.
NEIGHBOURS = 5
_BLEND = 0.5  # Each neighbour is added with this weight times its cosine cubed, as in α-weighted query expansion.
_PIECE = 512  # A piece stops growing at this many faces, although other pieces may still attach themselves to it.
_LARGEST_PIECE = 4096
_CHUNK = 1 << 14
# Two groups of a and b faces are merged if their mean cosine exceeds
#     _LEVEL × same_person + _VARIANCE × deviation² × ln(1 + concentration / √(ab)) / same_person.
# Two Gaussians of equal variance give even odds there, if the prior odds are those of a Chinese restaurant
# process. The theory gives 0.5 and 1. Both are larger here, because real look-alikes are commoner than Gaussian ones.
_LEVEL = 0.55
_VARIANCE = 1.5
_FIT_STEPS = 8
_FIRST_DEVIATIONS = 3  # The fit starts from a cut at this many deviations above a random pair's cosine.
_PRIOR_MERGES = 20  # The cosine that labelled classes show between photos of one person counts as this many merges.
# A merge above this cosine probably joins copies, which say little about how alike two photos are. It keeps some
# weight, because a set may have only very uniform photos.
_COPY_COSINE = 0.95
_COPY_WEIGHT = 0.1
_RUNNERS_UP = 3  # A group's usual cosine to other people is the mean over this many of them, after the nearest.
_LEAST_USUAL = 1.5  # The floor on that cosine, in deviations. It matters in a set of very few people.
_MOST_USUAL = 0.8  # The cap on it, as a share of the cosine that is expected for the same person.
_LEAST_LEAD = 1  # The nearest person must lead the usual cosine by this many deviations, or it is no match at all.


class Spread(NamedTuple):
    """The distribution of cosines between centred faces.

    Attributes:
        deviation: The standard deviation of the cosines between different people, whose mean is 0.
        same_person: The mean cosine between two photos of a person, or NaN if that is not known.
    """

    deviation: float
    same_person: float


class Matches(NamedTuple):
    """The nearest person to each of n groups of faces.

    Attributes:
        person: (n,) that person.
        similarity: (n,) the cosine of the two centroids, divided by its expected value if they were one person.
        level: (n,) that cosine on a scale from the group's usual other person (0) to the same person (1).
    """

    person: Tensor
    similarity: Tensor
    level: Tensor


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (count,) the connected component of each node, in a graph with edges from `first` to `second`."""
    graph = coo_matrix((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def stranger_cosines(cosines: Tensor) -> tuple[float, float]:
    """Return the mean and the deviation of the cosines between different people, from those of random pairs.

    In a set of few people, many random pairs show one person. They form a second mode, which is left out.
    """
    if len(cosines) < _FEWEST_PAIRS:
        return 0, 1
    values = cosines[:: len(cosines) // _MOST_PAIRS + 1].cpu().numpy()[:, None].astype(float)
    start = {
        "means_init": np.quantile(values, [0.1, 0.99])[:, None],
        "weights_init": [0.5, 0.5],
        "precisions_init": [4 / (values.var() + 1e-6)] * 2,
    }
    mixture = GaussianMixture(2, covariance_type="spherical", **start)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(values)
    lower = mixture.means_.argmin()
    deviation = math.sqrt(mixture.covariances_[lower])
    if np.ptp(mixture.means_) > _MODE_DEVIATIONS * deviation:
        return float(mixture.means_.min()), deviation
    return float(values.mean()), max(float(values.std()), 1e-3)


def cluster_faces(rows: Tensor, spread: Spread, folders: np.ndarray) -> np.ndarray:
    """Return (n,) the group of each face. The groups are numbered from 0, and many may have a single face.

    Args:
        rows: (n, d) centred unit embeddings, in any floating type.
        spread: What is known about the cosines.
        folders: (n,) for a face that is to be compared only within its folder, that folder, and otherwise −1. Sharing a
            folder is evidence, so a lower cosine suffices there.
    """
    count = len(rows)
    if count < 2:
        return np.zeros(count, np.int64)
    cosines, neighbours = nearest_others(rows, NEIGHBOURS)
    is_free = folders < 0
    pieces = np.where(is_free, _pieces(cosines.cpu().numpy(), neighbours.cpu().numpy(), is_free), count + folders)
    pieces = np.unique(pieces, return_inverse=True)[1]
    pieces = pieces + count * (rank_in_class(pieces) // _LARGEST_PIECE)
    order = np.argsort(pieces, kind="stable")
    parts = [part for part in np.split(order, np.flatnonzero(np.diff(pieces[order])) + 1) if len(part) > 1]
    if not parts:
        return np.arange(count)

    def blended(ids: np.ndarray) -> Tensor:
        weights = _BLEND * cosines[ids].clamp(min=0) ** 3
        return F.normalize(rows[ids].float() + (weights[..., None] * rows[neighbours[ids]].float()).sum(1))

    trees = [_tree(blended(ids), ids, is_free[ids[0]]) for ids in track(parts, len(parts), "Clustering")]
    merges = _Merges(*map(np.concatenate, zip(*trees, strict=True)))
    is_made = _fit_cut(merges, count, spread)
    return components(count, merges.first[is_made], merges.second[is_made])


def _pieces(cosines: np.ndarray, neighbours: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Return (n,) the piece of each face that `is_free`, given the (n, k) graph of nearest neighbours.

    As in Borůvka's algorithm, every small piece joins the piece at the end of its strongest edge. A person's faces
    therefore come together before anybody else's are added.
    """
    count = len(cosines)
    if is_free.sum() <= _LARGEST_PIECE:
        return np.zeros(count, np.int64)
    strongest_first = np.argsort(-cosines, axis=None, kind="stable")
    sources = strongest_first // cosines.shape[1]
    targets = neighbours.ravel()[strongest_first]
    pieces = np.arange(count)
    while True:
        is_small = np.bincount(pieces)[pieces] < _PIECE
        is_open = is_small[sources] & (pieces[sources] != pieces[targets]) & is_free[sources] & is_free[targets]
        sources, targets = sources[is_open], targets[is_open]
        if not len(sources):
            return pieces
        strongest = np.unique(pieces[sources], return_index=True)[1]
        pieces = components(pieces.max() + 1, pieces[sources[strongest]], pieces[targets[strongest]])[pieces]


class _Merges(NamedTuple):
    """The m merges of some trees. Each joins two groups of faces."""

    first: np.ndarray  # (m,) a face of one group.
    second: np.ndarray  # (m,) a face of the other group.
    cosines: np.ndarray  # (m,) the mean cosine between the two groups.
    sizes: np.ndarray  # (m, 2) the sizes of the two groups.
    most_people: np.ndarray  # (m,) the number of people that the faces could be, if a folder limits it.


def _tree(rows: Tensor, ids: np.ndarray, is_free: bool) -> _Merges:
    """Return the merges of average linkage on the (n, d) `rows` of the faces `ids`."""
    count = len(ids)
    tree = linkage(squareform((1 - rows @ rows.T).clamp(min=0).cpu().numpy(), checks=False), "average")
    children = tree[:, :2].astype(np.int64)
    a_leaf = follow_to_roots(np.concatenate([np.arange(count), children[:, 0]]))
    sizes = np.concatenate([np.ones(count), tree[:, 3]])[children]
    first, second = ids[a_leaf[children]].T
    return _Merges(first, second, 1 - tree[:, 2], sizes, np.full(count - 1, np.inf if is_free else count))


def _fit_cut(merges: _Merges, count: int, spread: Spread) -> np.ndarray:
    """Return (m,) which `merges` of the `count` faces to make. The cut and the parameters are fitted in turn."""
    prior = 0 if math.isnan(spread.same_person) else _PRIOR_MERGES
    weights = merges.sizes.min(1) * np.where(merges.cosines > _COPY_COSINE, _COPY_WEIGHT, 1)
    is_made = merges.cosines > _FIRST_DEVIATIONS * spread.deviation
    for _ in range(_FIT_STEPS):
        evidence = weights @ is_made + prior
        if not evidence:
            break
        same_person = ((weights * is_made) @ merges.cosines + prior * np.nan_to_num(spread.same_person)) / evidence
        concentration = np.minimum(_concentration(count, count - int(is_made.sum())), merges.most_people)
        log_odds = np.log1p(concentration / np.sqrt(merges.sizes.prod(1)))
        is_made = merges.cosines > _LEVEL * same_person + _VARIANCE * spread.deviation**2 * log_odds / same_person
    return is_made


def _concentration(faces: int, people: int) -> float:
    """Return the concentration of the Chinese restaurant process that expects so many `people` among the `faces`."""
    expected = min(people, 0.95 * faces)  # If no face recurs, the concentration would be infinite.
    return float(brentq(lambda value: value * math.log1p(faces / value) - expected, 1e-3, 100 * faces))


def nearest_people(sums: Tensor, sizes: Tensor, asking: Tensor, among: Tensor, spread: Spread) -> Matches:
    """Find the nearest other person to each of some groups of faces.

    Args:
        sums: (g, d) the sum of each group's centred unit embeddings.
        sizes: (g,) the number of faces in each group.
        asking: (n,) the groups to find a match for.
        among: (m,) the sorted groups that may be a match.
        spread: The distribution of the cosines.
    """
    if not (len(asking) and len(among)):
        return Matches(asking, torch.zeros_like(sizes[asking]), torch.zeros_like(sizes[asking]))
    place = torch.searchsorted(among, asking).clamp(max=len(among) - 1)
    own_place = place.where(among[place] == asking, -1)
    base, queries = (_directions(sums, ids) for ids in (among, asking))
    cosines, places = nearest_others(base, 1 + _RUNNERS_UP, queries, own_place)
    person = among[places[:, 0]]

    # This is the expected cosine between a group's centroid and its person's true mean.
    fidelity = (spread.same_person / (spread.same_person + (1 - spread.same_person) / sizes.clamp(min=1))).sqrt()
    if_one_person = fidelity[asking] * fidelity[person]
    runners_up = F.pad(cosines[:, 1:].clamp(min=0), (0, 1 + _RUNNERS_UP - cosines.shape[1]))
    # If a person is in many fragments, the runners-up are that person too. The cap lets them match all the same.
    usual = runners_up.mean(1).clamp(min=_LEAST_USUAL * spread.deviation).minimum(_MOST_USUAL * if_one_person)
    lead = cosines[:, 0] - usual
    level = (lead / (if_one_person - usual)).where(lead > _LEAST_LEAD * spread.deviation, 0)
    return Matches(person, cosines[:, 0] / if_one_person, level)


def _directions(sums: Tensor, ids: Tensor) -> Tensor:
    """Return the unit vectors of the `sums` at `ids`, in half precision to save memory."""
    return torch.cat([F.normalize(sums[part]).half() for part in ids.split(_CHUNK)])
