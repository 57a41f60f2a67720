"""Chooses the face that stands for each group photo, before the labels are judged.

A folder's person is the one who appears in the most different photos. A photo is represented by the face that is most
like that person, or by its main face if none of its faces resembles them. A photo without a label is represented by
the first of its faces that recurs in the set.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.dataset import rank_in_class
from facenoise.distributed import all_sum, from_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.groups import KNOWN_WEIGHT, FaceGroups
from facenoise.noise.people import NEIGHBOURS, stranger_cosines
from facenoise.noise.scores import Centroids, class_totals
from facenoise.noise.search import nearest_others
from facenoise.noise.split_identities import ClassNeighbours, best_in_group
from facenoise.noise.whitening import whitened
from facenoise.seeding import generator

_COMPARED_FACES = 1024  # All pairs are compared, so a larger folder's person is found from a sample of its photos.
# The next three constants are in standard deviations of the cosines between different people.
_LINK_DEVIATIONS = 3.3  # Two faces are linked above this cosine.
_LINK_SOFTNESS = 0.5  # The width of the step from no link to a full link.
_PLAUSIBLE_DEVIATIONS = 2.5  # A face replaces the main face only if it is at least this similar to the folder's person.
# A person who is always the main face gains this many photos. That decides between two people who appear equally often.
_MAIN_FACE_BONUS = 0.5
# If a folder's commonest person also leads another folder, a runner-up with this share of their photos takes over.
_RUNNER_UP_SHARE = 0.5
_MIN_RUNNER_UP_PHOTOS = 1.5
_PEOPLE = 3  # This many people are found in each folder, before their photos are counted.
_REFINING_STEPS = 3
_LEAST_LENGTH = 0.1  # A sum of faces is not scaled up from below this length, so almost no faces match nobody.
_COPY_COSINE = 0.9  # Faces above this cosine come from copies of one photo, which count once.


@dataclass(frozen=True)
class EveryFace:
    """The F faces of N photos. The first N rows are the photos' main faces, in order.

    Attributes:
        embeddings: F unit vectors, with each class on one rank.
        photos: (F,) the photo that each face is in.
        labels: (F,) the label of that photo.
        is_usable: (F,) whether the row shows a face, and may be chosen.
        is_owner: (F,) `Known.is_owner` of that photo.
    """

    embeddings: EmbeddingStore
    photos: Tensor
    labels: Tensor
    is_usable: Tensor
    is_owner: Tensor

    @property
    def is_main(self) -> Tensor:
        return self.photos == torch.arange(len(self.photos), device=self.photos.device)


def choose_faces(every: EveryFace, classes: int, unlabelled: int) -> Tensor:
    """Return (N,) the row of the face that stands for each photo. Every rank must call this.

    Args:
        every: The faces.
        classes: The number of classes.
        unlabelled: The class of the photos that have no label, or −1.
    """
    rng = generator(0, "choosing")
    with whitened(every.embeddings, every.labels, classes, rng) as faces:
        groups = FaceGroups(faces, every.labels, rng)
        is_loose = every.labels == unlabelled
        leaders, runners_up = _commonest_people(faces, every, every.is_usable & ~is_loose, groups, rng)
        members = _without_borrowed_faces(faces, every.labels, classes, leaders, runners_up, groups.deviation)
        sums = faces.sums(every.labels, members, classes)

        def cosines_to_the_rest(ids: Tensor, rows: Tensor) -> Tensor:
            rest = sums[every.labels[ids]] - members[ids, None] * rows
            return (rows * F.normalize(rest, eps=_LEAST_LENGTH)).sum(1)

        deviations = (faces.for_each_row(cosines_to_the_rest) - groups.random_cosine) / groups.deviation
    merit = deviations.clamp(min=_PLAUSIBLE_DEVIATIONS).where(every.is_main, deviations)
    if (is_loose & ~every.is_main).any():
        merit = _recurs(every, is_loose & every.is_usable, members, classes).float().where(is_loose, merit)
    return from_main(_best_in_each_photo(merit.where(every.is_usable, -torch.inf), every.photos))


def _recurs(every: EveryFace, is_loose: Tensor, members: Tensor, classes: int) -> Tensor:
    """Return (F,) whether each face that `is_loose` matches a loose face in another photo, or a class's `members`."""
    ids = is_loose.nonzero()[:, 0]
    recurs = torch.zeros_like(is_loose)
    if len(ids) < 2:
        return recurs
    loose = every.embeddings.half_rows(ids)
    listed = F.normalize(every.embeddings.sums(every.labels, members, classes)).half()
    cosines, neighbours = nearest_others(
        torch.cat([loose, listed]), NEIGHBOURS, loose, torch.arange(len(ids), device=ids.device)
    )
    in_same_photo = F.pad(every.photos[ids], (0, classes), value=-1)[neighbours] == every.photos[ids, None]
    best = cosines.where(~in_same_photo & (cosines < _COPY_COSINE), -1).amax(1)

    sample = loose[:: len(ids) // _COMPARED_FACES + 1].float()
    mean, deviation = stranger_cosines(torch.pdist(sample).square().div(-2).add(1))
    # The best of n Gaussian scores lies about √(2 ln n) deviations above their mean.
    by_chance = math.sqrt(2 * math.log(len(ids) + classes))
    recurs[ids] = best > mean + (by_chance + 1) * deviation
    return recurs


def _best_in_each_photo(merit: Tensor, photos: Tensor) -> Tensor:
    """Return (N,) the position of each photo's face with the highest (F,) `merit`. A tie goes to the first face."""
    by_merit = merit.argsort(descending=True, stable=True)
    first = photos.new_full((int(photos.max()) + 1,), len(photos))
    return by_merit[first.scatter_reduce_(0, photos, by_merit.argsort(), "amin")]


def _commonest_people(
    faces: EmbeddingStore, every: EveryFace, is_allowed: Tensor, groups: FaceGroups, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return (F,) how far each face shows its folder's commonest person, and (F,) the same for the runner-up."""
    labels = every.labels
    random_key = torch.from_numpy(rng.random(int(every.photos.max()) + 1)).to(labels.device)
    shuffled = random_key[every.photos].argsort(stable=True)
    is_compared = torch.empty_like(every.is_usable)
    is_compared[shuffled] = torch.from_numpy(rank_in_class(labels[shuffled].cpu().numpy()) < _COMPARED_FACES).to(
        labels.device
    )

    def link(cosines: Tensor) -> Tensor:
        return (((cosines - groups.random_cosine) / groups.deviation - _LINK_DEVIATIONS) / _LINK_SOFTNESS).sigmoid()

    is_main = every.is_main
    members = torch.zeros(2, len(labels), device=labels.device)
    for ids, rows in faces.own_groups(labels.where(is_compared & is_allowed, -1)):
        photos = every.photos[ids].unique(return_inverse=True)[1]
        cosines = rows @ rows.T
        is_copy = cosines > _COPY_COSINE
        votes = 1 / is_copy.sum(1).clamp(min=1)
        # Two faces in one photo are never the same person, and a copy is no further photo.
        links = link(cosines) * ~is_copy * (photos[:, None] != photos)
        weights = votes * (1 + KNOWN_WEIGHT * every.is_owner[ids])
        is_free = torch.ones_like(votes)
        people = []
        for _ in range(_PEOPLE):
            person = _best_linked(links * is_free * is_free[:, None], photos, weights)
            for _ in range(_REFINING_STEPS):  # A centroid recognises hard faces that a single face misses.
                rest = (person * votes) @ rows - (is_copy * person * votes) @ rows
                to_rest = (rows * F.normalize(rest, eps=_LEAST_LENGTH)).sum(1)
                person = link(to_rest) * is_free * _is_best_in_photo(to_rest, photos)
            people.append(person)
            is_free = is_free * (person < 0.5)
        found = torch.stack(people)
        as_main_face = found @ is_main[ids].float() / found.sum(1).clamp(min=1)
        members[:, ids] = found[(found @ weights + _MAIN_FACE_BONUS * as_main_face).topk(2).indices] * votes
    leaders, runners_up = all_sum(members)
    return leaders, runners_up


def _best_linked(links: Tensor, photos: Tensor, weights: Tensor) -> Tensor:
    """Return (n,) how far each face is linked to the face that has links to the most photos.

    Args:
        links: (n, n) the probability that two faces show one person.
        photos: (n,) the photo of each face, numbered from 0.
        weights: (n,) how much each face's photo counts.
    """
    links = links * _is_best_in_photo(links, photos)
    strongest = links.amax(1)
    seed = (links @ weights + strongest * weights).argmax()
    return links[seed].index_fill(0, seed, strongest[seed])


def _is_best_in_photo(scores: Tensor, photos: Tensor) -> Tensor:
    """Return whether each of the (..., n) `scores` is the highest among the faces in its photo."""
    best = torch.full_like(scores, -torch.inf).scatter_reduce_(-1, photos.expand_as(scores), scores, "amax")
    return scores == best[..., photos]


def _without_borrowed_faces(
    faces: EmbeddingStore, labels: Tensor, classes: int, leaders: Tensor, runners_up: Tensor, deviation: float
) -> Tensor:
    """Return (F,) how far each face shows its folder's person.

    A famous companion may be in all the photos of a folder. If one person leads several folders, they keep the folder
    that has the weakest runner-up, and each of the others goes to its runner-up if that is nearly as frequent.
    """
    centroids = Centroids(faces, labels, classes, leaders, (leaders > 0).float())
    neighbours = ClassNeighbours.of(centroids, centroids.same_person(), deviation)
    runner_up_photos = class_totals(labels, runners_up, classes)
    share = runner_up_photos / centroids.sizes.clamp(min=1)
    keeper = best_in_group(from_main(neighbours.same_face_groups(centroids.sizes)), -share)
    has_rival = (share > _RUNNER_UP_SHARE) & (runner_up_photos > _MIN_RUNNER_UP_PHOTOS)
    gives_way = has_rival & (keeper != torch.arange(classes, device=labels.device))
    return runners_up.where(gives_way[labels], leaders)
