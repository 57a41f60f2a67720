"""Sorts the faces that no label accounts for into people: rejected faces, and faces that have no label.

A group of such faces joins a listed identity if it clearly matches one. Otherwise it becomes a new identity if

- it has no label, or
- it *contests* a folder, by having a number of photos there that is comparable to the main person's, or
- it is a stranger with several photos anywhere in the set.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.auditing.names import with_new_labels
from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.distributed import from_main, is_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.people import Matches, Spread, cluster_faces, components, nearest_people, stranger_cosines
from facenoise.noise.scores import Centroids
from facenoise.noise.split_identities import NEAR_MISS, SAME_FACE, is_comparable

_JOIN_LEVEL = 0.3  # Two groups of unclaimed faces are joined above this `Matches.level`.
_JOIN_LEVEL_IN_FOLDER = 0.2  # Sharing a folder that may be contested is evidence, so a lower level suffices there.
_JOIN_PASSES = 2
# Two single faces match by chance more often than two centroids. To join a listed identity, a group needs this much
# more than `SAME_FACE`, divided by the root of the number of pairs between the two.
_SMALL_GROUP_MARGIN = 0.3
# A stranger needs this soft count of photos to become an identity. Smaller groups often mix look-alikes.
_RECURRING_PHOTOS = 4.5
# The group's faces must also be this alike, as a share of the usual cosine within a person. Junk forms looser groups.
_LEAST_COHERENCE = 0.8
# A group without a label that may be a listed person is kept apart from this size. A smaller group is left out.
_DOUBTFUL_PHOTOS = 3
_SAMPLE = 4000  # The number of faces from which the mean and the cosines of different people are estimated.
_PAIRS = 20_000
_CHUNK = 1 << 14


@dataclass(frozen=True)
class Claims:
    """What the labels account for, in a set of N images and c classes. The arrays are in the host's memory.

    Attributes:
        beliefs: (N,) the probability that each image shows its class's person. It is 0 without a label.
        votes: (N,) 1 for an ordinary image, 1/k for each of k copies, and 0 for junk.
        photo_weights: (N,) the votes, reduced further for the frames of a video.
        is_unclaimed: (N,) whether the image shows a face that is to be sorted.
        photos_to_match: (c,) the number of photos with which a group must be comparable to contest each folder.
        may_be_contested: (c,) whether the folder's commonest stranger may have that many.
    """

    beliefs: np.ndarray
    votes: np.ndarray
    photo_weights: np.ndarray
    is_unclaimed: np.ndarray
    photos_to_match: np.ndarray
    may_be_contested: np.ndarray


@dataclass(frozen=True)
class People:
    """The people of a set, in a space where the embeddings are centred.

    Attributes:
        faces: N centred unit embeddings.
        spread: The distribution of their cosines.
        sums: (c, d) the sum of each identity's accepted faces.
        sizes: (c,) the soft number of those faces.
        shared: The mean cosine between different people before centring.
    """

    faces: EmbeddingStore
    spread: Spread
    sums: Tensor
    sizes: Tensor
    shared: float


def centred(embeddings: EmbeddingStore, audit: Audit, claims: Claims, rng: np.random.Generator) -> People:
    """Return the listed people, with a new store that the caller must close. Every rank must call this.

    The embeddings are not whitened, because clustering was no better with that, and needed labels to fit it.
    """
    ids, sample = embeddings.sample(_SAMPLE, rng)
    has_vote = torch.from_numpy(claims.votes > 0).to(ids.device)[ids]
    ids, sample = ids[has_vote], sample[has_vote]
    pairs = torch.from_numpy(rng.integers(max(len(ids), 1), size=(2, _PAIRS if len(ids) else 0))).to(ids.device)
    labels = torch.from_numpy(audit.person[audit.given]).to(ids.device)
    first, second = labels[ids[pairs]]
    pairs = pairs[:, (pairs[0] != pairs[1]) & ((first != second) | (first == audit.unlabelled))]

    # The mean of a few people's faces is mostly those people. Only the part that strangers share too is removed.
    shared = stranger_cosines((sample @ sample.T)[pairs[0], pairs[1]])[0]
    centre = from_main(F.normalize(sample.sum(0), dim=0) * math.sqrt(max(shared, 0)))
    faces = embeddings.transformed(lambda rows: F.normalize(rows - centre) * rows.any(1, keepdim=True))
    sample = F.normalize(sample - centre)
    deviation = stranger_cosines((sample @ sample.T)[pairs[0], pairs[1]])[1]

    beliefs, votes = (torch.from_numpy(array).to(ids.device) for array in (claims.beliefs, claims.votes))
    centroids = Centroids(faces, labels, len(audit.classes), beliefs, votes * (labels != audit.unlabelled))
    same_person = float(centroids.same_person()) if (centroids.sizes > 1.5).any() else math.nan
    shared, *spread = from_main(centre.new_tensor([shared, deviation, same_person])).tolist()
    return People(
        faces, Spread(*spread), centroids.directions.mul_(centroids.lengths[:, None]), centroids.sizes, shared
    )


def sort_unclaimed(audit: Audit, claims: Claims, listed: People) -> tuple[Audit, People]:
    """Return the audit and its people, after the unclaimed faces have been sorted.

    Every rank must call this. Rank 0 does the work, and all ranks get the same result.
    """
    ids = np.flatnonzero(claims.is_unclaimed)
    if not len(ids):
        return audit, listed
    device = listed.faces.device
    rows = listed.faces.half_rows(torch.from_numpy(ids).to(device))
    folders = audit.given[ids]

    group = torch.zeros(len(ids), dtype=torch.long, device=device)
    if is_main():
        within = np.where(claims.may_be_contested[folders], folders, NOBODY)
        group = _joined(
            rows,
            torch.from_numpy(cluster_faces(rows, listed.spread, within)).to(device),
            torch.from_numpy(within).to(device),
            listed,
        )
    group = from_main(group)
    groups = _with_groups(listed, rows, group)
    classes = len(audit.classes)
    # A single rejected face is not matched again, because the noise model has already judged it.
    is_asking = (groups.sizes[classes:] > 1).index_fill_(0, group[folders == audit.unlabelled], True)
    matches = _matches_of(groups, classes + is_asking.nonzero()[:, 0], among=(listed.sizes > 0.5).nonzero()[:, 0])
    person, _, level = (from_main(values)[classes:].cpu().numpy() for values in matches)

    group_of = group.cpu().numpy()
    sizes = groups.sizes[classes:]
    within = (groups.sums[classes:].norm(dim=1).square() - sizes) / (sizes * (sizes - 1)).clamp(min=1)
    coherence = from_main(within / groups.spread.same_person).cpu().numpy()
    pairs = (sizes * groups.sizes[matches.person[classes:]]).clamp(min=1).cpu().numpy()
    is_listed = level > SAME_FACE + _SMALL_GROUP_MARGIN / np.sqrt(pairs)
    fates = _fates(audit, claims, ids, group_of, person, level, is_listed, coherence)
    kept = torch.cat([torch.arange(classes), classes + torch.from_numpy(fates.new_groups)]).to(device)
    people = replace(groups, sums=groups.sums[kept], sizes=groups.sizes[kept])
    return _recorded(audit, ids, rows, fates, people, level[group_of]), people


def _with_groups(listed: People, rows: Tensor, group: Tensor) -> People:
    """Return the `listed` people, followed by the groups of the (n, d) `rows`."""
    sums = F.pad(listed.sums, (0, 0, 0, int(group.max()) + 1))
    for part, groups in zip(rows.split(_CHUNK), group.split(_CHUNK), strict=True):
        sums.index_add_(0, len(listed.sizes) + groups, part.float())
    sizes = torch.cat([listed.sizes, group.bincount().float()])
    spread = listed.spread
    # The groups overstate how alike one person's photos are, so labelled classes are a better guide.
    if math.isnan(spread.same_person):
        is_group = sizes > 1.5
        within = (sums.square().sum(1) - sizes)[is_group] / (sizes - 1)[is_group]
        spread = spread._replace(same_person=float(within.sum() / sizes[is_group].sum()) if is_group.any() else 1)
    return replace(listed, spread=spread, sums=sums, sizes=sizes)


def _joined(rows: Tensor, group: Tensor, folders: Tensor, listed: People) -> Tensor:
    """Return (n,) each face's group, after each group has joined a larger group that clearly shows the same person.

    A centroid is less noisy than a face, so this finds hard faces, and people whom the pieces divided. `folders` is as
    in `cluster_faces`.
    """
    classes = len(listed.sizes)
    for _ in range(_JOIN_PASSES):
        people = _with_groups(listed, rows, group)
        every_group = torch.arange(classes, len(people.sizes), device=group.device)
        match = nearest_people(
            people.sums, people.sizes, every_group, (people.sizes > 1.5).nonzero()[:, 0], people.spread
        )
        is_larger_group = (match.person >= classes) & (people.sizes[match.person] >= people.sizes[classes:])
        folder = torch.full_like(every_group, NOBODY).scatter_reduce_(0, group, folders, "amax")
        shares_a_folder = (folder != NOBODY) & (folder == folder[(match.person - classes).clamp(min=0)])
        needed = torch.where(shares_a_folder, _JOIN_LEVEL_IN_FOLDER, _JOIN_LEVEL)
        joining = ((match.level > needed) & is_larger_group).nonzero()[:, 0]
        if not len(joining):
            break
        joined = components(len(every_group), joining.cpu().numpy(), (match.person[joining] - classes).cpu().numpy())
        group = torch.from_numpy(joined).to(group.device)[group]
    return group


def _matches_of(people: People, asking: Tensor, among: Tensor) -> Matches:
    """Return a match for each of the `people`. Its level is 0 for those who are not `asking`."""
    found = nearest_people(people.sums, people.sizes, asking, among, people.spread)
    return Matches(*(values.new_zeros(len(people.sizes)).index_copy_(0, asking, values) for values in found))


@dataclass(frozen=True)
class _Fates:
    """What happens to n unclaimed faces.

    Attributes:
        identity: (n,) the identity that each face moves to or, with `PERHAPS_OTHER`, may belong to.
        reasons: (n,) the `Reason`. It is `NONE` if the face's verdict stands.
        new_groups: (m,) the group that each new identity is made from.
        found_in: (m,) the class that holds the most photos of each new identity.
    """

    identity: np.ndarray
    reasons: np.ndarray
    new_groups: np.ndarray
    found_in: np.ndarray


def _fates(
    audit: Audit,
    claims: Claims,
    ids: np.ndarray,
    group: np.ndarray,
    person: np.ndarray,
    level: np.ndarray,
    is_listed: np.ndarray,
    coherence: np.ndarray,
) -> _Fates:
    """Decide what becomes of the faces `ids`, given each face's `group`.

    Each group has a nearest listed `person`, the `level` of that match, and whether it surely `is_listed`. Its
    `coherence` is its mean cosine as a share of the usual one within a person.
    """
    classes = len(audit.classes)
    folders = audit.given[ids]
    is_loose = folders == audit.unlabelled
    weights = claims.photo_weights[ids]
    photos = np.bincount(group, weights)

    # A *visit* is the part of a group that lies in one folder.
    visits, visit = np.unique(group * classes + folders, return_inverse=True)
    visit_photos = np.bincount(visit, weights)
    contests = is_comparable(visit_photos, claims.photos_to_match[visits % classes])[visit] & ~is_loose
    has_contest = np.bincount(group, contests) > 0
    has_loose = np.bincount(group, is_loose) > 0

    resembles_listed = level > NEAR_MISS
    # A group that is mostly judged closed-set gets no new identity, because its person probably has a folder already.
    is_mostly_closed = np.bincount(group, weights * audit.probabilities[ids, CLOSED] * ~is_loose) > photos / 2
    is_recurring = (photos > _RECURRING_PHOTOS) & (coherence > _LEAST_COHERENCE) & ~resembles_listed
    is_new_loose = has_loose & (~resembles_listed | (photos >= _DOUBTFUL_PHOTOS))
    is_new = ~is_listed & (is_new_loose | ((has_contest | is_recurring) & ~is_mostly_closed))

    # The new identities are numbered from the largest to the smallest.
    new_groups = np.flatnonzero(is_new)
    new_groups = new_groups[np.argsort(-np.bincount(group)[new_groups], kind="stable")]
    identity = person.copy()
    identity[new_groups] = classes + np.arange(len(new_groups))
    largest_first = visits[np.lexsort((-visit_photos, visits // classes))]
    found_in = largest_first[np.searchsorted(largest_first // classes, new_groups)] % classes

    # Rejected faces that match their own folder's person are hard faces. Their verdicts stand.
    is_moved = (is_listed & (has_contest | has_loose))[group] & (person[group] != audit.person[folders])
    applies = {
        Reason.UNLABELLED_NEW: is_loose & is_new[group],
        Reason.UNLABELLED_MATCH: is_loose & is_listed[group],
        Reason.PERHAPS_OTHER: is_loose,
        Reason.SECOND_PERSON: contests & is_new[group],
        Reason.RECURRING_STRANGER: is_new[group],
        Reason.OTHER: is_moved,
    }
    return _Fates(identity[group], np.select(list(applies.values()), list(applies), Reason.NONE), new_groups, found_in)


def _recorded(audit: Audit, ids: np.ndarray, rows: Tensor, fates: _Fates, people: People, level: np.ndarray) -> Audit:
    """Return `audit` with the `fates` of the faces `ids`, whose groups match a listed person at the (n,) `level`."""
    identity = torch.from_numpy(fates.identity).to(rows.device)
    parts = zip(rows.split(_CHUNK), identity.split(_CHUNK), strict=True)
    scores = torch.cat([(part.float() * F.normalize(people.sums[whose])).sum(1) for part, whose in parts]).cpu().numpy()
    is_changed = fates.reasons != Reason.NONE
    is_doubtful = fates.reasons == Reason.PERHAPS_OTHER
    changed = ids[is_changed]

    def for_changed(array: np.ndarray, values: np.ndarray) -> np.ndarray:
        result = array.copy()
        result[changed] = values[is_changed]
        return result

    def for_new(array: np.ndarray, value: int) -> np.ndarray:
        return np.pad(array, (0, len(fates.found_in)), constant_values=value)

    p_clean = audit.probabilities[ids, CLEAN]
    p_closed = np.where(is_doubtful, level.clip(0, SAME_FACE), 1 - p_clean)
    moved_strangers = np.bincount(audit.given[changed], audit.shows_stranger[changed], audit.listed)
    return replace(
        audit,
        classes=with_new_labels(audit.classes, fates.found_in),
        found_in=fates.found_in,
        same_as=for_new(audit.same_as, NOBODY),
        near_miss=for_new(audit.near_miss, NOBODY),
        similarity=for_new(audit.similarity, 0),
        checked=for_new(audit.checked, True),
        stranger_images=for_new((audit.stranger_images - moved_strangers).clip(min=0), 0),
        noise_types=for_changed(audit.noise_types, np.where(is_doubtful, OPEN, CLOSED)),
        reasons=for_changed(audit.reasons, fates.reasons),
        probabilities=for_changed(audit.probabilities, np.stack([p_clean, p_closed, 1 - p_clean - p_closed], axis=1)),
        nearest_other=for_changed(audit.nearest_other, fates.identity),
        other_scores=for_changed(audit.other_scores, scores),
        shows_stranger=for_changed(audit.shows_stranger, np.zeros(len(ids), bool)),
    )
