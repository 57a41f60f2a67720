"""Finds the people and the pictures that two sets share. docs/overlap.md explains the steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from facenoise.auditing.duplicates import find_duplicates
from facenoise.auditing.reasons import JUNK
from facenoise.auditing.verdicts import Audit
from facenoise.data.images import Images, Selection
from facenoise.data.noise_types import CLEAN
from facenoise.distributed import from_main, gather_rows, own_span
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.candidates import SURE, nearest_classes
from facenoise.noise.groups import FaceGroups
from facenoise.noise.scores import Centroids
from facenoise.noise.search import index
from facenoise.noise.split_identities import NEAR_MISS, SAME_FACE, fidelity, levels, similarities
from facenoise.noise.whitening import whitened
from facenoise.progress import log
from facenoise.seeding import generator

_NEIGHBOURS = 4  # Each class is compared with this many nearest classes of the other set.
_STRAYS_AT_ONCE = 1 << 15
_LEAST_SIZE = 0.5  # A class with fewer expected pictures of its own person than this has no face to match.


class AuditedSet(NamedTuple):
    embeddings: EmbeddingStore
    audit: Audit
    crops: Images | None = None  # The pixels confirm that two images are the same picture.


@dataclass(frozen=True)
class Overlap:
    """What the sets A and B have in common.

    Attributes:
        people: (m, 2) pairs of a label in A and a label in B, the most similar first.
        similarity: (m,) the similarity of each pair. It is near 1 for one person, and near 0 for two.
        is_same: (m,) whether the pair is surely one person. The other pairs are near misses.
        duplicates: (k, 2) pairs of an image in A and an image in B that are nearly the same picture.
        strays: For A and then for B, (s, 2) a mislabelled image, and the label in the other set whose face it shows.
    """

    people: np.ndarray
    similarity: np.ndarray
    is_same: np.ndarray
    duplicates: np.ndarray
    strays: tuple[np.ndarray, np.ndarray]


def find_overlap(a: AuditedSet, b: AuditedSet, scratch: Path | None = None) -> Overlap:
    """Compare two sets, discounting the wrong labels in each. Every rank must call this."""
    log.info("Comparing the two sets.")
    device = a.embeddings.device
    classes_of_a = a.audit.listed
    classes = classes_of_a + b.audit.listed
    images_of_a = len(a.embeddings)
    # B's images and classes are numbered after A's.
    person = np.concatenate([a.audit.person[:classes_of_a], b.audit.person[: b.audit.listed] + classes_of_a])
    labels = torch.from_numpy(person[np.concatenate([a.audit.given, b.audit.given + classes_of_a])]).to(device)
    beliefs = torch.from_numpy(np.concatenate([side.audit.probabilities[:, CLEAN] for side in (a, b)])).to(device)
    votes = torch.from_numpy(np.concatenate([_has_vote(side.audit) for side in (a, b)])).to(device).float()

    is_junk = np.isin(np.concatenate([a.audit.reasons, b.audit.reasons]), JUNK)
    is_mislabelled = (np.concatenate([a.audit.noise_types, b.audit.noise_types]) != CLEAN) & ~is_junk

    rng = generator(0, "overlap")
    with EmbeddingStore.by_class(labels, classes, scratch) as joined:
        for side in (a, b):
            for _, rows in side.embeddings.chunks():
                joined.append(rows)
        faces = whitened(joined, labels, classes, rng)
    with faces:
        groups = FaceGroups(faces, labels, rng)
        centroids = Centroids(faces, labels, classes, beliefs, votes)
        pairs, similarity, level = _match_people(centroids, groups, classes_of_a)
        strays = _match_strays(centroids, groups, classes_of_a, torch.from_numpy(is_mislabelled).to(device))
        candidates = nearest_classes(centroids, wanted=beliefs < SURE)
        crops = Selection([a.crops, b.crops], np.arange(len(labels))) if a.crops and b.crops else None
        duplicate_of = find_duplicates(faces, candidates, groups.usual_cosine, crops).cpu().numpy()

    people, row_of_pair = _under_every_name(pairs, person)
    is_in_a = strays[:, 0] < images_of_a
    return Overlap(
        people=people - [0, classes_of_a],
        similarity=similarity[row_of_pair],
        is_same=level[row_of_pair] > SAME_FACE,
        duplicates=_across_sets(duplicate_of, is_junk, images_of_a),
        strays=(strays[is_in_a] - [0, classes_of_a], strays[~is_in_a] - [images_of_a, 0]),
    )


def _has_vote(audit: Audit) -> np.ndarray:
    """Return (N,) whether each image counts towards its centroid. Junk and further copies of a picture do not."""
    is_repeat = (audit.duplicate_of >= 0) & (audit.given[audit.duplicate_of] == audit.given)
    return ~is_repeat & ~np.isin(audit.reasons, JUNK)


def _classes_with_a_face(centroids: Centroids, classes_of_a: int) -> tuple[Tensor, Tensor]:
    with_face = (centroids.sizes > _LEAST_SIZE).nonzero()[:, 0]
    return with_face[with_face < classes_of_a], with_face[with_face >= classes_of_a]


def _match_people(
    centroids: Centroids, groups: FaceGroups, classes_of_a: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairs of classes that are at least near misses: (m, 2) labels, (m,) similarities and (m,) levels."""
    of_a, of_b = _classes_with_a_face(centroids, classes_of_a)
    if not (len(of_a) and len(of_b)):
        return np.empty((0, 2), np.int64), np.empty(0), np.empty(0)
    # The search runs in both directions, because a person may have many classes in either set, as in a benchmark
    # without names.
    from_a = _nearest_among(of_a, of_b, centroids, groups)
    from_b = _nearest_among(of_b, of_a, centroids, groups)
    pairs = np.concatenate([from_a[0], from_b[0][:, ::-1]])
    similarity = np.concatenate([from_a[1], from_b[1]])
    level = np.concatenate([from_a[2], from_b[2]])

    by_level = np.argsort(-level, kind="stable")
    kept = by_level[np.unique(pairs[by_level], axis=0, return_index=True)[1]]
    # A near miss adds nothing if both classes have a sure match. If only one has, the other may be a second name.
    are_both_matched = np.isin(pairs[kept], pairs[level > SAME_FACE]).all(1)
    kept = kept[(level[kept] > SAME_FACE) | ~are_both_matched]
    kept = kept[np.argsort(-similarity[kept], kind="stable")]
    return pairs[kept], similarity[kept], level[kept]


def _nearest_among(
    asking: Tensor, others: Tensor, centroids: Centroids, groups: FaceGroups
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `_match_people`, for the few classes among `others` that are nearest to each class in `asking`."""
    search = index(centroids.directions[others], _NEIGHBOURS)
    found = search(centroids.directions[asking[own_span(len(asking))]])
    cosines, columns = (gather_rows(part, len(asking)) for part in found)
    neighbours = others[columns]

    fidelities = fidelity(centroids, groups.same_person)
    similarity, surely = similarities(cosines, fidelities[asking, None] * fidelities[neighbours], groups.deviation)
    # The nearest class may be the same person in every case, so the second nearest represents the usual other person.
    runners_up = similarity[:, 1:2].flatten()
    level = from_main(levels(surely, runners_up))
    is_near = level > NEAR_MISS
    pairs = torch.stack([asking[:, None].expand_as(neighbours), neighbours], dim=2)
    return pairs[is_near].cpu().numpy(), similarity[is_near].cpu().numpy(), level[is_near].cpu().numpy()


def _match_strays(centroids: Centroids, groups: FaceGroups, classes_of_a: int, is_mislabelled: Tensor) -> np.ndarray:
    """Return (s, 2) each mislabelled image that is at least a near miss of a class in the other set, and that class.

    Such an image has no part in its own class's centroid, so comparing the classes cannot find it.
    """
    of_a, of_b = _classes_with_a_face(centroids, classes_of_a)
    is_in_a = centroids.labels < classes_of_a
    # The second factor is the fidelity of a single photo.
    fidelities = fidelity(centroids, groups.same_person) * groups.same_person**0.5
    strays = [np.empty((0, 2), np.int64)]
    for is_asking, others in ((is_in_a, of_b), (~is_in_a, of_a)):
        asking = (is_asking & is_mislabelled).nonzero()[:, 0]
        if not (len(asking) and len(others)):
            continue
        search = index(centroids.directions[others], _NEIGHBOURS)
        found = [search(centroids.faces.rows(ids)) for ids in asking.split(_STRAYS_AT_ONCE)]
        cosines, columns = (torch.cat(parts) for parts in zip(*found, strict=True))
        neighbours = others[columns]
        similarity, surely = similarities(cosines, fidelities[neighbours], groups.deviation)
        is_near = from_main(levels(surely[:, 0], similarity[:, 1:2].flatten())) > NEAR_MISS
        strays.append(torch.stack([asking, neighbours[:, 0]], dim=1)[is_near].cpu().numpy())
    return np.concatenate(strays)


def _under_every_name(pairs: np.ndarray, person: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat each of the (m, 2) `pairs` for all names of its two people. Also return the index of each row's pair."""
    second_names: dict[int, list[int]] = {}
    for label in np.flatnonzero(person != np.arange(len(person))).tolist():
        second_names.setdefault(int(person[label]), []).append(label)
    rows = [
        (name_in_a, name_in_b, row)
        for row, (a, b) in enumerate(pairs.tolist())
        for name_in_a in (a, *second_names.get(a, ()))
        for name_in_b in (b, *second_names.get(b, ()))
    ]
    table = np.array(rows, np.int64).reshape(-1, 3)
    return table[:, :2], table[:, 2]


def _across_sets(duplicate_of: np.ndarray, is_junk: np.ndarray, images_of_a: int) -> np.ndarray:
    """Return (k, 2) ids in A and in B, pairing each image that has a copy in the other set with the first such copy."""
    ids = np.arange(len(duplicate_of))
    # The first image of each picture. It is in A if A has the picture.
    picture = np.where(duplicate_of >= 0, duplicate_of, ids)
    in_b = np.flatnonzero((ids >= images_of_a) & (picture < images_of_a) & ~is_junk)
    first_in_b = np.full(len(ids), -1)
    first_in_b[picture[in_b[::-1]]] = in_b[::-1]
    further_in_a = np.flatnonzero((ids < images_of_a) & (picture != ids) & (first_in_b[picture] >= 0))
    from_a = np.concatenate([picture[in_b], further_in_a])
    from_b = np.concatenate([in_b, first_in_b[picture[further_in_a]]])
    return np.stack([from_a, from_b - images_of_a], axis=1)[np.lexsort((from_b, from_a))]
