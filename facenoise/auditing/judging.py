"""Turns embeddings and labels into an `Audit`.

The noise model judges the images that have a label. The faces that it rejects, and those without a label, are then
sorted into people. Junk and near-duplicates are found along the way.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from facenoise.auditing.duplicates import find_duplicates
from facenoise.auditing.junk import likeness_to_no_face
from facenoise.auditing.memorising import OwnTraining, allow_for_memorising
from facenoise.auditing.near_misses import with_near_misses
from facenoise.auditing.new_identities import Claims, People, centred, sort_unclaimed
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.data.dataset import NO_LABEL, distinct
from facenoise.data.images import Images, Selection
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.devices import pick_device
from facenoise.distributed import alone
from facenoise.embedding.embedded_set import NOT_FINITE, unit_batches
from facenoise.embedding.store import EmbeddingStore
from facenoise.errors import require
from facenoise.noise.estimate import MAX_OVERLAP, MIN_CLASS_SIZE, Estimator
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.noise.scores import class_totals
from facenoise.noise.split_identities import is_comparable
from facenoise.noise.whitening import whitened
from facenoise.progress import log
from facenoise.seeding import generator

# A picture that cannot be checked is junk if it has this many names. With two names, one of them may still be right.
_MANY_NAMES = 3
# Groups of faces without labels are reliable if the mean cosine within them is this many deviations above strangers'.
_MIN_SEPARATION = 3.5
_MOST_SHARED_COSINE = 0.3  # If random pairs are more alike than this, they may all show one person.
_OVERLAP_DEVIATIONS = 2.33  # The 99th percentile of a Gaussian.


@dataclass(frozen=True)
class Extras:
    """What may be known about N images, beyond their embeddings and labels.

    Attributes:
        without_face: (n, d) the embeddings of pictures that contain no face.
        training: How the model was trained on these images, if it was.
        crops: The crops that were embedded. Their pixels confirm near-duplicates.
        faces_tried: (N,) the number of faces in each photo from which the embedded face was chosen.
        is_owner: (N,) `Known.is_owner`.
    """

    without_face: Tensor | None = None
    training: OwnTraining | None = None
    crops: Images | None = None
    faces_tried: np.ndarray | None = None
    is_owner: np.ndarray | None = None


def audit_embeddings(embeddings: Any, labels: Any = None) -> Audit:
    """Find the wrong labels in a data set, from the embeddings of its images. Nothing is left on disk.

    Args:
        embeddings: (N, d) real numbers of any type. They need not be normalised. A memory map is read in chunks. A row
            of zeros marks an unreadable image.
        labels: (N,) each image's identity, as numbers or text. The text "(no label)" marks an image that has none. By
            default, no image has a label, and the faces are sorted into new identities.

    Returns:
        An object with arrays. For each image, it has `verdict` ("clean", "closed" or "open"), `suggested_label`, the
            `probabilities` of the three verdicts, and `duplicate_of`. For each identity in `classes`, it has
            `noise_rate`, `second_person`, `contested` and `same_as`. New identities are at the end of `classes`.

    Raises:
        UserError: If the shapes do not match, an embedding is not finite, or there are neither 2 identities nor
            faces without a label.
    """
    embeddings = np.asarray(embeddings)
    labels = np.full(embeddings.shape[:1], NO_LABEL) if labels is None else np.asarray(labels)
    require(
        embeddings.ndim == 2 and labels.shape == embeddings.shape[:1],
        f"An audit takes (N, d) numbers and (N,) labels, not {embeddings.shape} and {labels.shape}.",
    )
    require(embeddings.dtype.kind in "fiub", f"The embeddings must be real numbers, not of type {embeddings.dtype}.")
    classes, given = distinct(labels)
    device = pick_device()
    with alone(), stored(unit_batches(embeddings, device), given, len(classes), device) as store:
        return audit_store(store, given, classes)


def stored(
    batches: Iterable[Tensor], given: np.ndarray, classes: int, device: torch.device, scratch: Path | None = None
) -> EmbeddingStore:
    """Return a store of the unit embeddings in `batches`, in which each class of the (N,) `given` is on one rank."""
    store = EmbeddingStore.by_class(torch.from_numpy(given.astype(np.int64)).to(device), classes, scratch)
    for rows in batches:
        require(rows.isfinite().all(), NOT_FINITE)
        store.append(rows)
    return store


def audit_store(
    embeddings: EmbeddingStore,
    given: np.ndarray,
    classes: np.ndarray,
    extras: Extras | None = None,
) -> Audit:
    """Audit N images. Every rank must call this, and all get the same result.

    Args:
        embeddings: The store that `stored` returned.
        given: (N,) the labels, as positions in `classes`.
        classes: (c,) the names of the labels.
        extras: Whatever else is known about the images.
    """
    extras = extras or Extras()
    audit = Audit.unjudged(classes, given)
    is_loose = given == audit.unlabelled
    labels = torch.from_numpy(audit.given).to(embeddings.device)
    has_no_embedding = _has_no_embedding(embeddings)
    no_face = torch.zeros_like(labels, dtype=torch.float)
    if extras.without_face is not None:
        no_face = likeness_to_no_face(embeddings, extras.without_face)
    is_readable = ~has_no_embedding.cpu().numpy()
    is_face = is_readable & (no_face == 0).cpu().numpy()

    audit.reasons[~is_face] = np.where(is_readable[~is_face], Reason.NO_FACE, Reason.NO_EMBEDDING)
    audit.noise_types[~is_face] = OPEN
    audit.probabilities[~is_face] = np.eye(3)[OPEN]
    votes = is_face.astype(np.float32)
    no_contest = np.zeros(len(classes), bool)
    claims = Claims(votes * ~is_loose, votes, votes.copy(), is_face & is_loose, np.zeros(len(classes)), no_contest)

    rng = generator(0, "audit")
    has_two_identities = len(np.unique(given[is_readable & ~is_loose])) >= 2
    require(
        has_two_identities or claims.is_unclaimed.any(),
        "An audit needs readable images of at least 2 identities, or faces that have no label. "
        "To sort one folder of photos into people, give the folder that holds the photos themselves.",
    )
    if has_two_identities:
        ids = torch.from_numpy(np.flatnonzero(~is_loose)).to(embeddings.device)
        with embeddings.select(ids) if is_loose.any() else nullcontext(embeddings) as labelled:
            audit = _judge_labels(labelled, ids, audit, claims, extras, no_face[ids], has_no_embedding[ids], rng)

    log.info("Sorting the faces that no label accounts for.")
    listed = centred(embeddings, audit, claims, rng)
    with listed.faces:
        audit, people = sort_unclaimed(audit, claims, listed)
        if is_loose.any():
            audit = _after_sorting_loose(audit, people, extras.crops)
        return with_near_misses(audit, people)


def _judge_labels(
    embeddings: EmbeddingStore,
    ids: Tensor,
    audit: Audit,
    claims: Claims,
    extras: Extras,
    no_face: Tensor,
    has_no_embedding: Tensor,
    rng: np.random.Generator,
) -> Audit:
    """Run the noise model on the n labelled images, write their rows of `audit` and `claims`, and return the audit.

    Args:
        embeddings: The n embeddings.
        ids: (n,) the positions of these images in the whole set.
        audit: The unjudged audit of the whole set.
        claims: The claims of that audit.
        extras: What else is known about the whole set.
        no_face: (n,) the result of `likeness_to_no_face`.
        has_no_embedding: (n,) whether each embedding is unusable.
        rng: A generator that is in the same state on every rank.
    """
    log.info("Judging the labels.")
    rows = ids.cpu().numpy()
    classes = len(audit.classes)
    labels = torch.from_numpy(audit.given[rows]).to(ids.device)
    faces_tried, is_owner = (
        None if array is None else torch.from_numpy(array[rows]).to(ids.device)
        for array in (extras.faces_tried, extras.is_owner)
    )
    with whitened(embeddings, labels, classes, rng) as faces:
        estimator = Estimator(faces, labels, classes, rng, has_no_embedding | (no_face > 0), faces_tried, is_owner)
        estimate = estimator.run()
        doubt = _weakness(estimate)
        if extras.training:
            estimate, memorising = allow_for_memorising(estimate, extras.training)
            doubt = doubt or memorising

        log.info("Looking for near-duplicates.")
        crops = extras.crops and Selection([extras.crops], rows)
        duplicate_of = find_duplicates(faces, estimator.candidates, estimator.groups.usual_cosine, crops)
        reasons = _reasons(estimate, duplicate_of, no_face, estimator).where(~has_no_embedding, Reason.NO_EMBEDDING)
        per_class, per_image = _findings(estimate, reasons, estimator)
        per_image["duplicate_of"] = ids[duplicate_of].where(duplicate_of >= 0, NOBODY)
        would_be_dropped = (per_image["noise_types"] == OPEN) & ~torch.isin(reasons, reasons.new_tensor(JUNK))
        claims_per_class, claims_per_image = _claims(estimator, estimate, would_be_dropped)

    for target, arrays, place in (
        (audit, per_class, slice(None)),
        (audit, per_image, rows),
        (claims, claims_per_class, slice(None)),
        (claims, claims_per_image, rows),
    ):
        for name, values in arrays.items():
            getattr(target, name)[place] = values.cpu().numpy()
    return replace(audit, overlap=estimate.overlap, unreliable_because=doubt)


def _claims(
    estimator: Estimator, estimate: LabelEstimate, would_be_dropped: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the arrays of `Claims` for the classes and for the images, given the faces that `would_be_dropped`."""
    # Only faces that this embedder itself rejects are clustered. A run's audit may also drop faces on the word of an
    # earlier estimate, but a model that has memorised those cannot tell them from the main person. An unreliable
    # embedder would find people in any crowd, so it gets no candidates at all.
    is_unclaimed = would_be_dropped & (estimator.votes > 0) & (estimator.beliefs < 0.5) & estimator.reliable

    def photos_in_folders(values: Tensor) -> Tensor:
        return class_totals(estimator.given_labels, values * estimator.photo_weights, estimator.classes)

    # If a folder's main face also leads another folder, its name may belong to somebody else. Even a small group is
    # then kept.
    photos_to_match = photos_in_folders(estimator.beliefs).where(~estimator.shared_a_face, 0)
    # The soft count of the commonest stranger is quick but rather low, so it is doubled.
    strangers = estimator.groups.largest(is_unclaimed.float(), estimator.photo_weights)
    may_be_contested = is_comparable(2 * photos_in_folders(strangers), photos_to_match)
    beliefs = estimator.beliefs.where(estimate.checked, estimate.p_clean)  # An unchecked label is mostly accepted.
    per_image = {"beliefs": beliefs, "votes": estimator.votes, "photo_weights": estimator.photo_weights}
    per_class = {"photos_to_match": photos_to_match, "may_be_contested": may_be_contested}
    return per_class, per_image | {"is_unclaimed": is_unclaimed}


def _after_sorting_loose(audit: Audit, people: People, crops: Images | None) -> Audit:
    """Return `audit` with the copies among all its images. If no label could be checked, the groups judge the model."""
    log.info("Looking for near-duplicates among the images without a label.")
    is_moved = audit.noise_types == CLOSED
    identities = torch.from_numpy(audit.person[np.where(is_moved, audit.nearest_other, audit.given)])
    same_person = people.spread.same_person
    duplicate_of = find_duplicates(people.faces, identities[:, None].to(people.faces.device), same_person, crops)
    audit = replace(audit, duplicate_of=duplicate_of.cpu().numpy())
    if audit.checked[: audit.listed].any():
        return audit
    separation = same_person / people.spread.deviation if (people.sizes > 1.5).any() else 0
    if people.shared > _MOST_SHARED_COSINE and 2 * len(audit.found_in) > people.sizes.sum():
        separation = 0
    # The overlap assumes that the cosines of one person spread like those of strangers.
    overlap = float(ndtr(_OVERLAP_DEVIATIONS - separation))
    doubt = (
        "The model finds no clear groups among these faces. Either it is too weak, nobody appears twice, or nearly "
        "all the faces are one person's. Audit with a stronger model, or put some people in folders."
    )
    return replace(audit, overlap=overlap, unreliable_because=None if separation > _MIN_SEPARATION else doubt)


def _findings(
    estimate: LabelEstimate, reasons: Tensor, estimator: Estimator
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return an `Audit`'s arrays for the classes and for the images. Junk is open-set, whatever the estimate says."""
    labels = estimator.given_labels
    classes = len(estimate.main_class)
    is_junk = torch.isin(reasons, reasons.new_tensor(JUNK))
    noise_types = estimate.noise_types.where(~is_junk, OPEN)
    strangers = estimator.strangers * ~is_junk
    is_second_name = estimate.main_class != torch.arange(classes, device=labels.device)
    near_miss, similarity = estimator.compare(estimator.centroids()).near_misses()
    per_class = {
        "same_as": estimate.main_class.where(is_second_name, NOBODY),
        "near_miss": near_miss.where(~is_second_name & estimate.reliable, NOBODY),
        "similarity": estimator.merge_similarity.where(is_second_name, similarity),
        "checked": labels[estimate.checked].bincount(minlength=classes) > 0,
        "stranger_images": class_totals(labels, strangers * estimator.votes, classes),
    }
    return per_class, {
        "noise_types": noise_types.byte(),
        "reasons": reasons.byte(),
        "probabilities": estimate.probabilities.where(~is_junk[:, None], torch.eye(3, device=labels.device)[OPEN]),
        "own_scores": estimate.own_scores,
        "nearest_other": estimate.nearest_other,
        "other_scores": estimate.other_scores,
        "shows_stranger": (strangers > 0.5) & (noise_types == OPEN),
    }


def _has_no_embedding(embeddings: EmbeddingStore) -> Tensor:
    """Return (N,) whether each row is zero, or is constant in a set whose other rows are not."""
    spread, length = embeddings.for_each_row(
        lambda _, rows: torch.stack([rows.diff().norm(dim=1), rows.norm(dim=1)], 1)
    ).T
    return spread == 0 if spread.any() else length == 0


def _weakness(estimate: LabelEstimate) -> str | None:
    """Return why the model is too weak for its verdicts to be acted on, or None."""
    if estimate.reliable:
        return None
    if not estimate.checked.any():
        return f"No identity has {MIN_CLASS_SIZE} different pictures, so there is nothing to check a label against."
    if estimate.overlap == 1:
        return "The model finds no more likeness within an identity than between two. Check the model and the labels."
    return (
        f"The model can hardly tell these people apart: {estimate.overlap:.0%} of the right labels score like wrong "
        f"ones, and the limit is {MAX_OVERLAP:.0%}. Audit with a stronger model."
    )


def _reasons(estimate: LabelEstimate, duplicate_of: Tensor, no_face: Tensor, estimator: Estimator) -> Tensor:
    """Return (N,) each image's `Reason`, as far as its embedding can tell."""
    noise_types = estimate.noise_types
    is_open = noise_types == OPEN
    is_confirmed = (noise_types == CLEAN) & estimate.checked
    names = _names_of_picture(duplicate_of, estimator.labels, estimator.classes)
    # A later reason overrules an earlier one.
    applies = {
        Reason.TOO_FEW: ~estimate.checked,
        Reason.UNLIKE: is_open,
        Reason.NO_AGREEMENT: is_open & (estimator.scores.support < 0.5),
        Reason.PERHAPS_OTHER: is_open & (estimate.p_nearest > 0.5),
        Reason.OTHER: noise_types == CLOSED,
        Reason.MANY_NAMES: (is_open & (names > 1)) | (~is_confirmed & (names >= _MANY_NAMES)),
        Reason.NO_FACE: (no_face > 0) & ~(is_confirmed & (estimate.own_scores > no_face)),
    }
    reasons = torch.full_like(noise_types, Reason.NONE)
    for reason, mask in applies.items():
        reasons.masked_fill_(mask, reason)
    return reasons


def _names_of_picture(duplicate_of: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return (N,) the number of different labels that each image and its copies have."""
    picture = duplicate_of.where(duplicate_of >= 0, torch.arange(len(labels), device=labels.device))
    pictures_by_label = (picture * classes + labels).unique() // classes
    return pictures_by_label.bincount(minlength=len(labels))[picture]
