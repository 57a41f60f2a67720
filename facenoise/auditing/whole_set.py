"""Audits a data set with a model, using every process of the job."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.alignment.aligned_photos import AlignedPhotos, OtherFaces
from facenoise.alignment.aligner import NO_FACE
from facenoise.alignment.locator import NOT_LISTED
from facenoise.alignment.photo_faces import PhotoFaces
from facenoise.alignment.photos import TOO_LARGE, TOO_SMALL, read_photo
from facenoise.alignment.warp import ON_ONE_POINT, OUTSIDE
from facenoise.auditing.choosing import EveryFace, choose_faces
from facenoise.auditing.duplicates import best_copies
from facenoise.auditing.judging import audit_store, stored
from facenoise.auditing.junk import describe, embed_blanks, embed_patterns, likeness_to_no_face
from facenoise.auditing.known import Extras, Known
from facenoise.auditing.memorising import OwnTraining
from facenoise.auditing.quality import measure_sharpness
from facenoise.auditing.reasons import JUNK, Reason
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset, unlabelled_class
from facenoise.data.images import BadImage, Images
from facenoise.data.noise_types import OPEN
from facenoise.distributed import gather_rows, is_main
from facenoise.embedding.embedded_set import Embedder, embed_batches
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.store import EmbeddingStore
from facenoise.progress import log

# The reason for each problem that the aligner can have with a photo. Any other problem means that it is unreadable.
_BY_PROBLEM = {
    NO_FACE: Reason.NO_FACE,
    NOT_LISTED: Reason.NO_LANDMARKS,
    TOO_SMALL: Reason.TOO_SMALL,
    TOO_LARGE: Reason.TOO_LARGE,
    ON_ONE_POINT: Reason.BAD_LANDMARKS,
    OUTSIDE: Reason.BAD_LANDMARKS,
}


def audit_set(
    embedder: Embedder,
    batches: Iterable[Tensor],
    data: Dataset,
    device: torch.device,
    scratch: Path | None,
    training: OwnTraining | None = None,
    known: Known | None = None,
) -> Audit | None:
    """Audit a data set, and return the audit on rank 0 and None on the other ranks. Each rank judges its classes.

    Args:
        embedder: The model.
        batches: The model's unit embeddings of all the images, in order and the same on every rank.
        data: The images and their given labels.
        device: The device to compute on.
        scratch: A folder for this rank's temporary files of embeddings. None means the system's folder.
        training: How the model was trained on these images, if it was.
        known: What a user has decided about some of the images. It must be the same on every rank.
    """
    with audited(embedder, batches, data, device, scratch, training, known) as (_, audit):
        if not is_main():
            return None
    _refine_junk_reasons(audit.reasons, data.images)
    assert audit.faces
    photos = data.images.photos if isinstance(data.images, AlignedPhotos) else data.images
    is_kept = audit.noise_types != OPEN
    best = best_copies(audit.duplicate_of, audit.faces.chosen_sharpness, photos.contents.sizes, is_kept)
    return replace(audit, duplicate_of=best)


@contextmanager
def audited(
    embedder: Embedder,
    batches: Iterable[Tensor],
    data: Dataset,
    device: torch.device,
    scratch: Path | None,
    training: OwnTraining | None = None,
    known: Known | None = None,
) -> Iterator[tuple[EmbeddingStore, Audit]]:
    """Provide every rank with the embedding of each photo's chosen face, and the audit. See `audit_set`."""
    known = known or Known(np.zeros(len(data), np.int8))
    faces = _measured_faces(data.images)
    tried = np.ones(len(data), np.uint8)
    photos, numbers = np.empty((2, 0), np.int64)
    # A file of embeddings has only the main faces.
    if isinstance(data.images, AlignedPhotos) and isinstance(embedder, ImageEmbedder) and (faces.counts > 1).any():
        log.info("Photos with several faces: %s.", f"{np.sum(faces.counts > 1):,}")
        tried = faces.counts.clip(min=1)
        photos, numbers = faces.others()
        others = embed_batches(embedder, OtherFaces(data.images, faces), device, cached=True, mirror=False)
        batches = chain(batches, others)
    photo_of_row = np.concatenate([np.arange(len(data)), photos])
    number_of_row = np.concatenate([np.zeros(len(data), np.uint8), numbers.astype(np.uint8)])

    embeddings = stored(batches, data.labels[photo_of_row], len(data.classes), device, scratch)
    without_face = _examples_without_face(embedder, embeddings, data.images)
    if len(photos):
        with embeddings as every_embedding:
            is_usable = likeness_to_no_face(every_embedding, without_face) == 0
            is_usable &= ~torch.from_numpy(_passed_over(faces, known, photo_of_row, number_of_row)).to(device)
            about_photos = (photo_of_row, data.labels[photo_of_row].astype(np.int64), known.is_owner[photo_of_row])
            photo_ids, labels, is_owner = (torch.from_numpy(array).to(device) for array in about_photos)
            every = EveryFace(every_embedding, photo_ids, labels, is_usable, is_owner)
            rows = choose_faces(every, len(data.classes), unlabelled_class(data.classes))
            embeddings = every_embedding.select(rows)
        faces = replace(faces, chosen=number_of_row[rows.cpu().numpy()])

    crops = with_chosen_faces(data, faces).images
    extras = Extras(without_face, training, crops, tried, known.is_owner)
    with embeddings:
        yield embeddings, replace(audit_store(embeddings, data.labels, data.classes, extras), faces=faces)


def with_chosen_faces(crops: Dataset, faces: PhotoFaces | None) -> Dataset:
    """Return the result of `as_crops` with each photo read as its chosen face in `faces`."""
    return replace(crops, images=crops.images.showing(faces)) if isinstance(crops.images, AlignedPhotos) else crops


def _measured_faces(crops: Images) -> PhotoFaces:
    """Return the faces in the images, with their sharpness. The main faces are chosen."""
    if not isinstance(crops, AlignedPhotos):
        sharpness = measure_sharpness(crops)
        is_readable = ~np.isnan(sharpness)
        return replace(PhotoFaces.without_boxes(is_readable), sharpness=sharpness[is_readable])
    faces = crops.detected_faces()
    has_face = faces.counts > 0
    photos, numbers = faces.others()
    faces.sharpness[faces.starts[has_face]] = measure_sharpness(crops)[has_face]
    faces.sharpness[faces.starts[photos] + numbers] = measure_sharpness(OtherFaces(crops, faces))
    return faces


def _passed_over(faces: PhotoFaces, known: Known, photos: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return (F,) whether the user chose another face of the photo, given each face's photo and number."""
    wanted = np.full(len(faces.counts), -1, np.int8)
    for photo, box in known.face_boxes.items():
        wanted[photo] = faces.number_of(photo, box)
    return (wanted[photos] >= 0) & (wanted[photos] != numbers)


def _examples_without_face(embedder: Embedder, embeddings: EmbeddingStore, images: Images) -> Tensor:
    """Return (n, d) the model's embeddings of pictures that show no face. With an .npz, n may be 0."""
    if isinstance(embedder, ImageEmbedder):
        return embed_patterns(embedder)
    in_file = embedder.without_face if embedder else None
    examples = gather_rows(torch.empty(0, embeddings.width) if in_file is None else torch.from_numpy(in_file).float())
    return examples if len(examples) else embed_blanks(embeddings, images)


def _refine_junk_reasons(reasons: np.ndarray, images: Images) -> None:
    """Make the (N,) `reasons` of the junk images more specific, from their pixels or the aligner's result."""
    for i, encoded in images.stream(np.flatnonzero(np.isin(reasons, JUNK))):
        content = describe(encoded)
        if content == "blank":
            reasons[i] = Reason.BLANK
        elif content == "unreadable":
            problem = images.problem(i) if isinstance(images, AlignedPhotos) else None
            reasons[i] = _BY_PROBLEM.get(problem or _problem_with(encoded), Reason.UNREADABLE)


def _problem_with(encoded: bytes) -> str:
    """Return why the aligner would refuse an image, or empty text."""
    try:
        read_photo(encoded)
    except BadImage as error:
        return str(error)
    return ""
