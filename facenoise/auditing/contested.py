"""Finds the people who contest a folder with its main person, so that cleaning neither drops nor mixes them.

If a folder holds two people in comparable numbers, and neither has another folder, the faces cannot say whose name it
bears. The person with more photos keeps the name. The other, who is called the *second person*, becomes a new identity.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.data.dataset import rank_in_class
from facenoise.data.formats.text import folded
from facenoise.data.images import TEXT
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.distributed import all_sum, from_main
from facenoise.noise.estimate import Estimator
from facenoise.noise.groups import FaceGroups
from facenoise.noise.scores import Centroids, class_totals
from facenoise.noise.split_identities import is_comparable

_MOST_CLUSTERED = 4096  # Clustering compares all pairs, so a larger folder is clustered in parts of this size.
# On a scale where a random pair's cosine is 0 and one person's mean cosine is 1, faces form a group above this level.
# It is lower than the level of a single link, because a mean over several pairs is less noisy.
_GROUP_LEVEL = 0.45
_JOIN_LEVEL = 0.35  # Once a group is known to be a person, a hard face needs only this level to join it.
# With a weak embedder, those levels lie among the cosines of random pairs. So both have this floor, in deviations.
_MIN_DEVIATIONS = 2
_CHANCE_MARGIN = 0.75  # In deviations. Real strangers resemble each other more often than independent draws would.


def keep_second_people(audit: Audit, estimator: Estimator) -> Audit:
    """Return `audit` with the second people of contested folders moved to identities of their own.

    Every rank must call this, and all get the same result. `estimator` is the noise model behind the audit.
    """
    would_be_dropped = (audit.noise_types == OPEN) & ~np.isin(audit.reasons, JUNK)
    labels, found_in = _find_second_people(estimator, torch.from_numpy(would_be_dropped).to(estimator.faces.device))
    moved = (labels != NOBODY).nonzero()[:, 0]
    if not len(moved):
        return audit

    centroids = _centroids_with(estimator, labels, audit.listed + len(found_in))
    scores = centroids.cosines(estimator.faces.rows(moved), labels[moved, None])[:, 0]
    near_miss, similarity = estimator.compare(centroids).near_misses()
    ids, new_labels, new_scores, folders, new_near_miss, new_similarity = (
        values.cpu().numpy()
        for values in (moved, labels[moved], scores, found_in, near_miss[audit.listed :], similarity[audit.listed :])
    )

    def for_moved(array: np.ndarray, values: np.ndarray | int) -> np.ndarray:
        changed = array.copy()
        changed[ids] = values
        return changed

    def for_new(array: np.ndarray, value: int) -> np.ndarray:
        return np.pad(array, (0, len(folders)), constant_values=value)

    p_clean = audit.probabilities[ids, CLEAN]
    moved_strangers = np.bincount(audit.given[ids], audit.shows_stranger[ids], audit.listed)
    return replace(
        audit,
        classes=with_new_labels(audit.classes, folders),
        found_in=folders,
        same_as=for_new(audit.same_as, NOBODY),
        near_miss=np.concatenate([audit.near_miss, new_near_miss]),
        similarity=np.concatenate([audit.similarity, new_similarity]),
        checked=for_new(audit.checked, True),
        stranger_images=for_new((audit.stranger_images - moved_strangers).clip(min=0), 0),
        noise_types=for_moved(audit.noise_types, CLOSED),
        reasons=for_moved(audit.reasons, np.where(new_labels >= audit.listed, Reason.SECOND_PERSON, Reason.OTHER)),
        probabilities=for_moved(audit.probabilities, np.stack([p_clean, 1 - p_clean, 0 * p_clean], axis=1)),
        nearest_other=for_moved(audit.nearest_other, new_labels),
        other_scores=for_moved(audit.other_scores, new_scores),
        shows_stranger=for_moved(audit.shows_stranger, False),
    )


def _find_second_people(estimator: Estimator, would_be_dropped: Tensor) -> tuple[Tensor, Tensor]:
    """Find the second people among the (N,) images that `would_be_dropped`, in c folders.

    Returns:
        (N,) the identity that each image moves to, or `NOBODY`; and (m,) the folder that has the most photos of each
        new identity. The new identities are numbered from c. A second person who is listed gets no new identity.
    """
    folders = estimator.given_labels
    classes = estimator.classes
    # Only faces that this embedder itself rejects are clustered. A run's audit may also drop faces on the word of an
    # earlier estimate, but a model that has memorised those cannot tell them from the main person. An unreliable
    # embedder would find people in any crowd, so it gets no candidates at all.
    is_unclaimed = would_be_dropped & (estimator.votes > 0) & (estimator.beliefs < 0.5) & estimator.reliable

    def photos_in_folders(values: Tensor) -> Tensor:
        return class_totals(folders, values * estimator.photo_weights, classes)

    # If a folder's main face also leads another folder, its name may belong to somebody else. Even a small group is
    # then kept.
    photos_to_match = photos_in_folders(estimator.beliefs).where(~estimator.shared_a_face, 0)
    # The soft count of the commonest stranger is quick but rather low, so it only selects the folders to cluster.
    strangers = estimator.groups.largest(is_unclaimed.float(), estimator.photo_weights)
    may_be_contested = is_comparable(2 * photos_in_folders(strangers), photos_to_match)
    first_of_group = _cluster_folders(estimator, is_unclaimed & may_be_contested[folders], photos_to_match)

    is_member = first_of_group != NOBODY
    firsts, group_of_member = first_of_group[is_member].unique(return_inverse=True)
    labels = torch.full_like(folders, NOBODY)
    if not len(firsts):
        return labels, firsts
    labels[is_member] = classes + group_of_member
    return _one_identity_for_each_person(estimator, labels, folder_of_group=folders[firsts])


def _cluster_folders(estimator: Estimator, is_candidate: Tensor, photos_to_match: Tensor) -> Tensor:
    """Return (N,) the first image of each image's group, or −1 if it is in no group that contests its folder.

    Args:
        estimator: The noise model.
        is_candidate: (N,) the images to cluster, each within its own folder.
        photos_to_match: (c,) the number of photos with which a group in each folder must be comparable.
    """
    folders = estimator.given_labels
    part = torch.from_numpy(rank_in_class(folders[is_candidate].cpu().numpy()) // _MOST_CLUSTERED)
    parts = torch.full_like(folders, NOBODY)
    parts[is_candidate] = part.to(folders.device) * estimator.classes + folders[is_candidate]

    first_plus_one = torch.zeros_like(folders)  # Zero stands for no group, so that the ranks' results can be summed.
    for ids, rows in estimator.faces.own_groups(parts):
        cosines = (rows @ rows.T).fill_diagonal_(0)
        members = _coherent_groups(cosines, estimator.groups)
        members = members[:, is_comparable(estimator.photo_weights[ids] @ members, photos_to_match[folders[ids[0]]])]
        if not members.shape[1]:
            continue
        to_group, group = _mean_cosines(cosines, members).max(1)
        joins = to_group > _threshold(estimator.groups, _JOIN_LEVEL)
        first_plus_one[ids] = (ids[members.argmax(0)][group] + 1) * joins
    return all_sum(first_plus_one) - 1


def _coherent_groups(cosines: Tensor, groups: FaceGroups) -> Tensor:
    """Cluster n faces by average linkage, and return (n, g) the members of each group that is surely one person.

    Args:
        cosines: (n, n) between the faces, with zeros on the diagonal.
        groups: Says how alike two photos of one person are.
    """
    if len(cosines) < 2:
        return cosines[:, :0]
    distances = squareform((1 - cosines).clamp(min=0).cpu().numpy(), checks=False)
    clusters = fcluster(linkage(distances, "average"), 1 - _threshold(groups, _GROUP_LEVEL), "distance")
    members = F.one_hot(torch.from_numpy(clusters - 1).long()).to(cosines)

    # Among n strangers, the most alike k have a mean cosine of up to √(4 ln(en/k) / (k − 1)) deviations by chance.
    sizes = members.sum(0)
    mean_cosine = (_mean_cosines(cosines, members) * members).sum(0) / sizes
    by_chance = (4 * (1 + (len(cosines) / sizes).log()) / (sizes - 1).clamp(min=1)).sqrt()
    return members[:, mean_cosine > groups.random_cosine + (by_chance + _CHANCE_MARGIN) * groups.deviation]


def _threshold(groups: FaceGroups, level: float) -> float:
    return groups.random_cosine + max(level * groups.same_person, _MIN_DEVIATIONS * groups.deviation)


def _mean_cosines(cosines: Tensor, members: Tensor) -> Tensor:
    """Return (n, g) each face's mean cosine to the other `members` (n, g) of each group."""
    return cosines @ members / (members.sum(0) - members).clamp(min=1)


def _one_identity_for_each_person(
    estimator: Estimator, labels: Tensor, folder_of_group: Tensor
) -> tuple[Tensor, Tensor]:
    """Join the groups that show one person, and give a group that shows a listed person to that identity.

    Args:
        estimator: The noise model.
        labels: (N,) c plus each image's group, or −1.
        folder_of_group: (g,) the folder that each group is in.
    """
    classes = estimator.classes
    centroids = _centroids_with(estimator, labels, classes + len(folder_of_group))
    is_listed = torch.arange(centroids.classes, device=labels.device) < classes
    precedence = centroids.sizes + is_listed * centroids.sizes.max()
    person = from_main(estimator.compare(centroids).same_face_groups(precedence))[classes:]

    # A group that is mostly judged closed-set gets no new identity, because its person probably has a folder already.
    is_member = labels != NOBODY
    p_closed = estimator.posterior.probabilities[:, CLOSED] * is_member
    closed_photos = class_totals(labels.clamp(min=0), p_closed * estimator.votes, centroids.classes)
    may_be_listed = (person >= classes) & (closed_photos > centroids.sizes / 2)[person]
    person = person.where(~may_be_listed, NOBODY)

    new_people = person[person >= classes].unique()
    identity = (classes + torch.searchsorted(new_people, person)).where(person >= classes, person)
    # A group that shows the folder's own person consists of hard faces. Their verdicts stand.
    identity = identity.where(identity != estimator.main_class[folder_of_group], NOBODY)
    moved_to = identity[(labels - classes).clamp(min=0)].where(is_member, NOBODY)
    return moved_to, folder_of_group[new_people - classes]


def _centroids_with(estimator: Estimator, moved_to: Tensor, identities: int) -> Centroids:
    """Return the centroids of all `identities`, after each image has been `moved_to` its new one, if it has one."""
    is_moved = moved_to != NOBODY
    labels = moved_to.where(is_moved, estimator.labels)
    return Centroids(estimator.faces, labels, identities, estimator.beliefs.where(~is_moved, 1), estimator.votes)


def with_new_labels(classes: np.ndarray, found_in: np.ndarray) -> np.ndarray:
    """Return the (c,) `classes`, followed by a label for each new identity that was (m,) `found_in` one of them.

    A name is the folder's with " (2)", " (3)" and so on. If the labels are numbers, it is the next free number.
    """
    if not len(found_in):
        return classes
    if classes.dtype.kind in "biuf":
        return np.concatenate([classes, int(classes.max()) + 1 + np.arange(len(found_in))])
    names = classes.astype(TEXT)
    return np.concatenate([names, np.array(numbered_names(names[found_in].tolist(), names), TEXT)])


def numbered_names(wanted: list[str], existing: np.ndarray) -> list[str]:
    """Return each `wanted` name with the first suffix " (2)", " (3)" and so on that is free, ignoring letter case."""
    taken = set(map(folded, existing))
    names = []
    for name in wanted:
        number = 2
        while folded(f"{name} ({number})") in taken:
            number += 1
        names.append(f"{name} ({number})")
        taken.add(folded(names[-1]))
    return names
