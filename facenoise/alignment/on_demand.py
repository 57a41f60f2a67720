"""Aligns raw photos into the cache, so that a command that needs crops also accepts photos, or a mix of both.

An image that is not 112×112 is always a raw photo. Three steps decide whether the 112×112 images are aligned, so
that an aligned set needs no detector:

1. A test without a model scores a sample of the images (`data/placement.py`).
2. If the test raises doubt, or if a detector is needed anyway, the detector checks the sampled `suspects`.
3. If it finds faces in the wrong place, it checks every image. An image whose face is in place is not changed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import torch

from facenoise.alignment.aligner import Aligner, Photo, is_temporary
from facenoise.alignment.crop_cache import CropCache, Result
from facenoise.alignment.locator import Locator, listed_names, open_locator
from facenoise.alignment.photos import read_photo
from facenoise.alignment.warp import misplacement
from facenoise.data.dataset import Dataset
from facenoise.data.formats.opening import require_readable
from facenoise.data.images import CROP, BadImage, Images, PhotoCrops, checksum_of, encode_jpeg
from facenoise.data.placement import ASSUME_ALIGNED, Placement, clearly_exceeds, is_assumed_aligned, sample_placement
from facenoise.distributed import barrier, gather_rows, is_main, own_span, world_size
from facenoise.errors import UserError, require
from facenoise.files import StrPath
from facenoise.progress import log, track

# A crop is aligned again if its landmarks are more than this many pixels from their aligned positions. The distance is
# up to about 2 for real aligned crops, up to 6 for profiles, and about 10 for a face at 0.7 of the right size.
_MOST_MISPLACEMENT = 7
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


class AlignedPhotos(PhotoCrops[Images]):
    """The aligned crop of each of `photos`, under the photo's name. A photo without a crop reads as empty bytes.

    Args:
        photos: Raw photos, crops, or both.
        locator: The source of landmarks.
        choice: (n, 3) the images that may need aligning, from `_choose`. All other images are read unchanged.
    """

    def __init__(self, photos: Images, locator: Locator, choice: np.ndarray) -> None:
        super().__init__(photos)
        self.cache = CropCache(locator.identity)
        self.chosen, checksums, self._is_crop = np.ascontiguousarray(choice.T)
        # A key is a checksum of the photo's bytes, so a photo that moves keeps its crop.
        self._keys = checksums.view(np.uint64)
        # A landmark file may select different faces in two copies of a photo, so the name counts too.
        if locator.table:
            digests = (checksum_of(photos.source_name(int(position)).encode()) for position in self.chosen)
            self._keys = self._keys ^ np.fromiter(digests, "S8", len(choice)).view(np.uint64)

    def read(self, positions: np.ndarray) -> list[bytes]:
        results = [self._result(position) for position in positions]
        # An empty result means that the original image is aligned already.
        is_unchanged = np.array([result == Result() for result in results], bool)
        originals = iter(self.photos.read(positions[is_unchanged]))
        return [next(originals) if result == Result() else result.crop for result in results]

    def previews(self, positions: np.ndarray) -> list[bytes]:
        return [crop or self._shrunk(position) for position, crop in self.stream(positions)]

    def problem(self, position: int) -> str | None:
        """Return the reason why the photo has no crop, as in `Photo.problem`, or None."""
        return self._result(position).problem or None

    def align(self, locator: Locator, part: slice) -> None:
        """Align the images in this `part` of `chosen`, unless the cache already has an intact result for them.

        Raises:
            UserError: If a photo has become unreadable. That failure is not cached.
        """
        rows = np.arange(len(self.chosen))[part]
        new = rows[np.fromiter((self.cache.get(self._keys[row]) is None for row in rows), bool, len(rows))]
        if not len(new):
            return
        log.info("Images to align: %s. Their crops are kept in %s", f"{len(new):,}", self.cache.folder)
        for photo in align_images(self.photos, track(self.chosen[new], len(new), "Aligning"), locator):
            if is_temporary(photo.problem):
                raise UserError(f"{photo.name} {photo.problem}. Run the command again to resume.")
            row = np.searchsorted(self.chosen, photo.position)
            self.cache.put(self._keys[row], result_of(photo, is_crop=self._is_crop[row]))

    def _result(self, position: int) -> Result:
        row = np.searchsorted(self.chosen, position)
        if row == len(self.chosen) or self.chosen[row] != position:
            return Result()
        result = self.cache.get(self._keys[row])
        if result is None:
            raise UserError(f"A crop in {self.cache.folder} was lost while in use. Run the command again.")
        return result

    def _shrunk(self, position: int) -> bytes:
        try:
            pixels = read_photo(_source(self.photos, position))
        except BadImage:
            return b""
        return encode_jpeg(cv2.resize(pixels, (CROP, CROP), interpolation=cv2.INTER_AREA))


def as_crops(data: Dataset, options: AlignOptions) -> Dataset:
    """Return `data` itself if it is aligned, and otherwise the same set with its raw photos aligned.

    Every rank must call this function, and the ranks share the work.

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
    first = int(crops.chosen[0])
    require(has_a_crop, f"No photo could be aligned: {crops.source_name(first)} {crops.problem(first)}.")
    if locator.table and (placement := sample_placement(crops, crops.chosen)).is_doubtful:
        log.warning("%s Check that %s was made for these photos.", placement.describe(crops), locator.table.path)
    return replace(data, images=crops)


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
            read_photo(_source(images, position))
            return position
    return None


def has_misplaced_faces(images: Images, placement: Placement, options: AlignOptions) -> bool:
    """Return whether the locator confirms that some 112×112 images in the sample are not aligned."""
    # A landmark file may describe the photos that these crops were cut from, so it is no evidence by itself.
    if not len(placement.suspects) or (options.landmarks and not placement.is_doubtful):
        return False
    photos = align_images(images, placement.suspects, options.locator)
    misplaced = sum(_is_misplaced(photo) for photo in photos if photo.face and photo.face.is_sure)
    sampled = len(placement.scores)
    if misplaced > sampled / 2 or clearly_exceeds(misplaced, sampled, _USUAL_MISPLACED_SHARE):
        log.info("Faces are out of place in %d of %d sampled %d×%d images.", misplaced, sampled, CROP, CROP)
        return True
    if placement.is_doubtful:
        log.warning(
            "%s Few faces were found out of place, so the images are used as they are.", placement.describe(images)
        )
    return False


def _is_misplaced(photo: Photo) -> bool:
    """Return whether the face found in a 112×112 image is too far from its aligned position."""
    return bool(photo.crop and photo.face and misplacement(photo.face.landmarks) > _MOST_MISPLACEMENT)


def result_of(photo: Photo, *, is_crop: bool) -> Result:
    """Return the result for a photo from `align_images`. A 112×112 image is kept unless its face is out of place."""
    return Result() if is_crop and not _is_misplaced(photo) else Result(photo.crop or b"", photo.problem or "")


def align_images(
    images: Images, positions: Iterable[int], locator: Locator, names_of: Callable[[str], Iterable[str]] = listed_names
) -> Iterator[Photo]:
    """Yield the images at `positions` as aligned photos. `names_of` gives an image's names in a landmark file."""
    photos = (Photo(images.source_name(at), _source(images, at), position=at) for at in map(int, positions))
    return Aligner(locator.detector).each(locator.look_up(photo, *names_of(photo.name)) for photo in photos)


def _source(images: Images, position: int) -> Path | bytes:
    """Return the image's file, which the aligner's threads can read in parallel, or else its bytes."""
    return images.file(position) or images.read(np.array([position]))[0]
