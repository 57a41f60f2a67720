"""Aligns raw photos into the cache, so that a command that needs crops also accepts photos, or a mix of both.

An image that is not 112×112 is always a raw photo. Three steps decide whether the 112×112 images are aligned, so
that an aligned set needs no detector:

1. A test without a model scores a sample of the images (`data/placement.py`).
2. If the test raises doubt, or if a detector is needed anyway, the detector checks the sampled `suspects`.
3. If it finds faces in the wrong place, it checks every image. An image whose face is in place is not changed.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from facenoise.alignment.aligned_photos import AlignedPhotos, align_images, is_misplaced, source_of
from facenoise.alignment.locator import Locator, open_locator
from facenoise.alignment.photo_faces import PhotoFaces
from facenoise.alignment.photos import read_photo
from facenoise.data.dataset import Dataset
from facenoise.data.formats.opening import require_readable
from facenoise.data.images import CROP, BadImage, Images, PhotoCrops
from facenoise.data.placement import ASSUME_ALIGNED, Placement, clearly_exceeds, is_assumed_aligned, sample_placement
from facenoise.distributed import barrier, gather_rows, is_main, own_span, world_size
from facenoise.errors import UserError, require
from facenoise.files import StrPath
from facenoise.progress import log

# Even in an aligned set of masked faces, up to this share of the images fail both the placement score and the detector.
_USUAL_MISPLACED_SHARE = 0.02
_NO_CHOICE = np.empty((0, 3), np.int64)


@dataclass(frozen=True)
class AlignOptions:
    """The options that select the source of landmarks.

    Attributes:
        weights: A file of RetinaFace's weights.
        landmarks: A landmark file.
        detector: The name or folder of an InsightFace pack.
        identity: The `Locator.identity` that an audit or an overlap recorded, when the same crops must be made again.
    """

    weights: StrPath | None = None
    landmarks: StrPath | None = None
    detector: StrPath | None = None
    identity: str | None = None

    def chosen(self) -> dict[str, str]:
        """Return the options that the user set, with paths made absolute so that they work from any folder."""
        options = {"weights": self.weights, "landmarks": self.landmarks, "detector": self.detector}
        paths = {name: Path(value) for name, value in options.items() if value}
        return {name: str(path.resolve() if path.exists() else path) for name, path in paths.items()}

    def given(self) -> dict[str, str]:
        """Return the record to store with the crops. `AlignOptions(**record)` makes the same crops, or refuses."""
        return self.chosen() | {"identity": self.locator.identity}

    @cached_property
    def locator(self) -> Locator:
        """The source of landmarks, which is opened on first use.

        Raises:
            UserError: If it cannot be opened, or does not have the recorded `identity`.
        """
        cure = "Restore the original file, or run the audit or overlap again."
        for path in map(Path, self.chosen().values()):
            is_gone = self.identity and path.is_absolute() and not path.exists()
            require(not is_gone, f"The photos were aligned with {path}, which is gone. {cure}")
        locator = open_locator(self.weights, self.detector, self.landmarks)
        require(
            not self.identity or locator.identity == self.identity,
            f"{self.landmarks or self.detector or 'The detector'} has changed since the photos were aligned with it, "
            f"so it would give crops that nobody has checked. {cure}",
        )
        return locator


def as_crops(data: Dataset, options: AlignOptions, faces: PhotoFaces | None = None) -> Dataset:
    """Return `data` itself if it is aligned, and otherwise the same set with its raw photos aligned.

    Every rank must call this function, and the ranks share the work.

    Args:
        data: Raw photos, crops, or both.
        options: The source of landmarks.
        faces: An audit's choice of a face in each photo. By default, each photo's main face is cropped.

    Raises:
        UserError: If many images are unreadable, the source of landmarks cannot be used, or no photo gives a crop.
    """
    images = data.images
    if isinstance(images, PhotoCrops):  # IJB's images are aligned by its own landmarks as they are read.
        return data
    # Only rank 0 reads the whole set. It sends its choice of images to the other ranks.
    choice = gather_rows(torch.from_numpy(_choose(images, options) if is_main() else _NO_CHOICE)).numpy()
    if not len(choice):
        require_readable(images)
        for option in options.chosen():
            log.info("The images are taken as aligned crops, so --%s changes none of them.", option)
        return data

    locator = options.locator
    locator.require_match(map(images.source_name, range(len(images))), "the data")
    crops = AlignedPhotos(images, locator, choice)
    crops.align(locator, own_span(len(choice)))
    barrier()
    if world_size() > 1:
        crops.align(locator, slice(None))  # This has no work to do, unless each machine has a separate cache.
    has_a_crop = any(encoded for _, encoded in crops.stream(np.arange(len(crops))))
    first = int(crops.aligned[0])
    require(has_a_crop, f"No photo could be aligned: {crops.source_name(first)} {crops.problem(first)}.")
    if locator.table and (placement := sample_placement(crops, crops.aligned)).is_doubtful:
        log.warning("%s Check that %s was made for these photos.", placement.describe(crops), locator.table.path)
    return replace(data, images=crops.showing(faces))


def _choose(images: Images, options: AlignOptions) -> np.ndarray:
    """Choose the images to pass to the aligner. This reads every image.

    Returns:
        (n, 3) int64, sorted by position: each chosen image's position, its checksum, and whether it is 112×112.
    """
    if is_assumed_aligned() and not options.identity:
        log.warning("%s is set, so no image is aligned.", ASSUME_ALIGNED)
        return _NO_CHOICE
    is_crop = images.find_crops()
    checksums, sizes = images.contents
    is_other = ~is_crop & (sizes > 0)
    raw_photo = _first_photo(images, np.flatnonzero(is_other))
    placement = sample_placement(images, np.flatnonzero(is_crop))

    if raw_photo is not None:
        example = images.source_name(raw_photo)
        finding = f"Images that are not {CROP}×{CROP} crops: {is_other.sum():,}, such as {example}."
        can_check = _open_locator_for(finding, options, is_essential=True)
    elif placement.is_doubtful:
        can_check = _open_locator_for(placement.describe(images), options, is_essential=placement.is_unaligned)
    else:
        can_check = bool(options.weights or options.detector)

    is_chosen = is_other & (raw_photo is not None)
    if can_check and has_misplaced_faces(images, placement, options):
        is_chosen |= is_crop
    return np.stack([np.flatnonzero(is_chosen), checksums[is_chosen].view(np.int64), is_crop[is_chosen]], axis=1)


def _open_locator_for(finding: str, options: AlignOptions, *, is_essential: bool) -> bool:
    """Log the sentence `finding`, which says why a locator is needed. Return whether `options.locator` opens.

    Raises:
        UserError: If the locator cannot be opened. A failed default download is only a warning unless `is_essential`.
    """
    log.info("%s", finding)
    try:
        return bool(options.locator)
    except UserError as error:
        if options.identity or options.chosen():
            raise
        if is_essential:
            way_past = f"To use the images as they are, set {ASSUME_ALIGNED}=1."
            raise UserError(f"{finding} Aligning them needs a detector. {error} {way_past}") from None
        log.warning("%s No detector could check them, so they are used as they are. %s", finding, error)
        return False


def _first_photo(images: Images, positions: np.ndarray) -> int | None:
    """Return the first of `positions` that the aligner can read, so that a damaged file loads no detector."""
    for position in map(int, positions):
        with suppress(BadImage):
            read_photo(source_of(images, position))
            return position
    return None


def has_misplaced_faces(images: Images, placement: Placement, options: AlignOptions) -> bool:
    """Return whether the locator confirms that some 112×112 images in the sample are not aligned."""
    # A landmark file may describe the photos that these crops were cut from, so it is no evidence by itself.
    if not len(placement.suspects) or (options.landmarks and not placement.is_doubtful):
        return False
    photos = align_images(images, placement.suspects, options.locator)
    misplaced = sum(is_misplaced(photo) for photo in photos if photo.faces and photo.faces[0].is_sure)
    sampled = len(placement.scores)
    if misplaced > sampled / 2 or clearly_exceeds(misplaced, sampled, _USUAL_MISPLACED_SHARE):
        log.info("Faces are out of place in %d of %d sampled %d×%d images.", misplaced, sampled, CROP, CROP)
        return True
    if placement.is_doubtful:
        log.warning(
            "%s Few faces were found out of place, so the images are used as they are.", placement.describe(images)
        )
    return False
