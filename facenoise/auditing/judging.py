"""Turns embeddings and labels into an `Audit`.

The noise model judges the images that have a label. The faces that it rejects, and those without a label, are then
sorted into people. Junk and near-duplicates are found along the way.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from facenoise.auditing.duplicates import find_duplicates
from facenoise.auditing.junk import likeness_to_no_face
from facenoise.auditing.known import Extras
from facenoise.auditing.labelled import judge_labels
from facenoise.auditing.near_misses import with_near_misses
from facenoise.auditing.new_identities import Claims, People, centred, sort_unclaimed
from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import NO_LABEL, distinct
from facenoise.data.images import Images
from facenoise.data.noise_types import CLOSED, OPEN
from facenoise.devices import pick_device
from facenoise.distributed import alone
from facenoise.embedding.embedded_set import NOT_FINITE, unit_batches
from facenoise.embedding.store import EmbeddingStore
from facenoise.errors import require
from facenoise.noise.score_mixture import OVERLAP_DEVIATIONS
from facenoise.progress import log
from facenoise.seeding import generator

# Groups of faces without labels are reliable if the mean cosine within them is this many deviations above strangers'.
_MIN_SEPARATION = 3.5
_MOST_SHARED_COSINE = 0.3  # If random pairs are more alike than this, they may all show one person.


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
            audit = judge_labels(labelled, ids, audit, claims, extras, no_face[ids], has_no_embedding[ids], rng)

    log.info("Sorting the faces that no label accounts for.")
    listed = centred(embeddings, audit, claims, rng)
    with listed.faces:
        audit, people = sort_unclaimed(audit, claims, listed)
        if is_loose.any():
            audit = _after_sorting_loose(audit, people, extras.crops)
        return with_near_misses(audit, people)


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
    overlap = float(ndtr(OVERLAP_DEVIATIONS - separation))
    doubt = (
        "The model finds no clear groups among these faces. Either it is too weak, nobody appears twice, or nearly "
        "all the faces are one person's. Audit with a stronger model, or put some people in folders."
    )
    return replace(audit, overlap=overlap, unreliable_because=None if separation > _MIN_SEPARATION else doubt)


def _has_no_embedding(embeddings: EmbeddingStore) -> Tensor:
    """Return (N,) whether each row is zero, or is constant in a set whose other rows are not."""
    spread, length = embeddings.for_each_row(
        lambda _, rows: torch.stack([rows.diff().norm(dim=1), rows.norm(dim=1)], 1)
    ).T
    return spread == 0 if spread.any() else length == 0
