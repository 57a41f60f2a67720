"""Judges the images that have a label: runs the noise model, and adds the reasons and the near-duplicates."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from facenoise.auditing.duplicates import find_duplicates
from facenoise.auditing.known import Extras
from facenoise.auditing.memorising import allow_for_memorising
from facenoise.auditing.new_identities import Claims
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.data.images import Selection
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.estimate import MAX_OVERLAP, MIN_CLASS_SIZE, Estimator
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.noise.scores import class_totals
from facenoise.noise.split_identities import is_comparable
from facenoise.noise.whitening import whitened
from facenoise.progress import log

# A picture that cannot be checked is junk if it has this many names. With two names, one of them may still be right.
_MANY_NAMES = 3


def judge_labels(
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
