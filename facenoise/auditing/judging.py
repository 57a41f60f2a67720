"""Turns embeddings and labels into an `Audit`, by adding junk, duplicates and new identities to the noise model."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from facenoise.auditing.contested import keep_second_people
from facenoise.auditing.duplicates import find_duplicates
from facenoise.auditing.junk import likeness_to_no_face
from facenoise.auditing.memorising import OwnTraining, allow_for_memorising
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.data.dataset import distinct
from facenoise.data.images import Images
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.devices import pick_device
from facenoise.distributed import alone
from facenoise.embedding.embedded_set import NOT_FINITE, unit_batches
from facenoise.embedding.store import EmbeddingStore
from facenoise.errors import require
from facenoise.noise.estimate import MAX_OVERLAP, MIN_CLASS_SIZE, Estimator
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.noise.scores import class_totals
from facenoise.noise.whitening import whitened
from facenoise.progress import log
from facenoise.seeding import generator

# A picture that cannot be checked is junk if it has this many names. With two names, one of them may still be right.
_MANY_NAMES = 3


@dataclass(frozen=True)
class Extras:
    """What may be known about N images, beyond their embeddings and labels.

    Attributes:
        without_face: (n, d) the embeddings of pictures that contain no face.
        training: How the model was trained on these images, if it was.
        crops: The crops that were embedded. Their pixels confirm near-duplicates.
        sharpness: (N,) the sharpness of each crop, which decides the best of several copies.
        faces_tried: (N,) the number of faces in each photo from which the embedded face was chosen.
        is_owner: (N,) `Known.is_owner`.
    """

    without_face: Tensor | None = None
    training: OwnTraining | None = None
    crops: Images | None = None
    sharpness: np.ndarray | None = None
    faces_tried: np.ndarray | None = None
    is_owner: np.ndarray | None = None


def audit_embeddings(embeddings: Any, labels: Any) -> Audit:
    """Find the wrong labels in a data set, from the embeddings of its images. Nothing is left on disk.

    Args:
        embeddings: (N, d) real numbers of any type. They need not be normalised. A memory map is read in chunks. A row
            of zeros marks an unreadable image.
        labels: (N,) each image's identity, as numbers or text.

    Returns:
        An object with arrays. For each image, it has `verdict` ("clean", "closed" or "open"), `suggested_label`, the
            `probabilities` of the three verdicts, and `duplicate_of`. For each identity in `classes`, it has
            `noise_rate`, `second_person`, `contested` and `same_as`. The second person of a contested identity becomes
            a new identity at the end of `classes`.

    Raises:
        UserError: If the shapes do not match, an embedding is not finite, or fewer than 2 identities have a readable
            image.
    """
    embeddings = np.asarray(embeddings)
    labels = np.asarray(labels)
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
    require(classes >= 2, "An audit needs images of at least 2 identities.")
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
    labels = torch.from_numpy(given.astype(np.int64)).to(embeddings.device)
    has_no_embedding = _has_no_embedding(embeddings, labels)
    no_face = torch.zeros_like(labels, dtype=torch.float)
    if extras.without_face is not None:
        no_face = likeness_to_no_face(embeddings, extras.without_face)

    log.info("Judging the labels.")
    rng = generator(0, "audit")
    with whitened(embeddings, labels, len(classes), rng) as faces:
        faces_tried, is_owner = (
            None if array is None else torch.from_numpy(array).to(labels.device)
            for array in (extras.faces_tried, extras.is_owner)
        )
        estimator = Estimator(faces, labels, len(classes), rng, has_no_embedding | (no_face > 0), faces_tried, is_owner)
        estimate = estimator.run()
        doubt = _weakness(estimate)
        if extras.training:
            estimate, memorising = allow_for_memorising(estimate, extras.training)
            doubt = doubt or memorising

        log.info("Looking for near-duplicates.")
        duplicate_of = find_duplicates(faces, estimator.candidates, estimator.groups.copy_cosine)
        reasons = _reasons(estimate, duplicate_of, no_face, estimator).where(~has_no_embedding, Reason.NO_EMBEDDING)
        arrays = _findings(estimate, reasons, estimator) | {"given": labels, "duplicate_of": duplicate_of}
        on_host = {name: tensor.cpu().numpy() for name, tensor in arrays.items()}
        audit = Audit(classes=classes, overlap=estimate.overlap, unreliable_because=doubt, faces=None, **on_host)

        log.info("Looking for folders that hold several people.")
        return keep_second_people(audit, estimator)


def _findings(estimate: LabelEstimate, reasons: Tensor, estimator: Estimator) -> dict[str, Tensor]:
    """Return the arrays of an `Audit` that follow from the estimate. Junk is open-set, whatever the estimate says."""
    labels = estimator.given_labels
    classes = len(estimate.main_class)
    is_junk = torch.isin(reasons, reasons.new_tensor(JUNK))
    noise_types = estimate.noise_types.where(~is_junk, OPEN)
    strangers = estimator.strangers * ~is_junk
    is_second_name = estimate.main_class != torch.arange(classes, device=labels.device)
    near_miss, similarity = estimator.compare(estimator.centroids()).near_misses()
    return {
        "found_in": labels[:0],
        "same_as": estimate.main_class.where(is_second_name, NOBODY),
        "near_miss": near_miss.where(~is_second_name & estimate.reliable, NOBODY),
        "similarity": estimator.merge_similarity.where(is_second_name, similarity),
        "checked": labels[estimate.checked].bincount(minlength=classes) > 0,
        "stranger_images": class_totals(labels, strangers * estimator.votes, classes),
        "noise_types": noise_types.byte(),
        "reasons": reasons.byte(),
        "probabilities": estimate.probabilities.where(~is_junk[:, None], torch.eye(3, device=labels.device)[OPEN]),
        "own_scores": estimate.own_scores,
        "nearest_other": estimate.nearest_other,
        "other_scores": estimate.other_scores,
        "shows_stranger": (strangers > 0.5) & (noise_types == OPEN),
    }


def _has_no_embedding(embeddings: EmbeddingStore, labels: Tensor) -> Tensor:
    """Return (N,) whether each row is zero, or is constant in a set whose other rows are not."""
    spread, length = embeddings.for_each_row(
        lambda _, rows: torch.stack([rows.diff().norm(dim=1), rows.norm(dim=1)], 1)
    ).T
    require(len(labels[length > 0].unique()) >= 2, "An audit needs readable images of at least 2 identities.")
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
