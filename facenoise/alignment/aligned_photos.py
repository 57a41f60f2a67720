"""Presents raw photos as aligned crops, which are kept in the cache."""

import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from facenoise.alignment.aligner import Aligner, Photo, is_temporary
from facenoise.alignment.crop_cache import CropCache, CroppedFace, Result
from facenoise.alignment.locator import Locator, listed_names
from facenoise.alignment.photo_faces import Box, PhotoFaces, face_at
from facenoise.alignment.photos import MAX_SIDE, read_photo
from facenoise.alignment.warp import misplacement
from facenoise.data.images import CROP, BadImage, Images, PhotoCrops, checksum_of, encode_jpeg
from facenoise.errors import UserError, require
from facenoise.progress import log, track

# A crop is aligned again if its landmarks are more than this many pixels from their aligned positions. The distance is
# up to about 2 for real aligned crops, up to 6 for profiles, and about 10 for a face at 0.7 of the right size.
_MOST_MISPLACEMENT = 7


class AlignedPhotos(PhotoCrops[Images]):
    """The aligned crop of each of `photos`, under the photo's name. A photo without a crop reads as empty bytes.

    The crop shows the photo's main face, unless another face has been chosen with `showing`.

    Args:
        photos: Raw photos, crops, or both.
        locator: The source of landmarks.
        choice: (n, 3) the position and the checksum of each image that may need aligning, and whether it is 112×112.
            All other images are read unchanged.
    """

    def __init__(self, photos: Images, locator: Locator, choice: np.ndarray) -> None:
        super().__init__(photos)
        self.cache = CropCache(locator.identity)
        self.aligned, checksums, self._is_crop = np.ascontiguousarray(choice.T)
        self._faces: PhotoFaces | None = None
        # A key is a checksum of the photo's bytes, so a photo that moves keeps its crop.
        self._keys = checksums.view(np.uint64)
        # A landmark file may select different faces in two copies of a photo, so the name counts too.
        if locator.table:
            digests = (checksum_of(photos.source_name(int(position)).encode()) for position in self.aligned)
            self._keys = self._keys ^ np.fromiter(digests, "S8", len(choice)).view(np.uint64)

    def showing(self, faces: PhotoFaces | None) -> "AlignedPhotos":
        """Return the same photos, each read as its chosen face in `faces`."""
        other = copy.copy(self)
        other._faces = faces
        vars(other).pop("contents", None)  # The cached checksums describe the earlier crops.
        return other

    def read(self, positions: np.ndarray) -> list[bytes]:
        results = [self._result(position) for position in positions]
        # An empty result means that the original image is aligned already.
        is_unchanged = np.array([result == Result() for result in results], bool)
        originals = iter(self.photos.read(positions[is_unchanged]))
        return [
            next(originals) if result == Result() else self._chosen_crop(position, result)
            for position, result in zip(positions, results, strict=True)
        ]

    def crop_of(self, position: int, box: Box) -> bytes:
        """Return the crop of the face at `box` in one photo.

        Faces are recognised by their boxes, because a detector's rounding errors on another machine may reorder them.

        Raises:
            UserError: If the photo has no face there.
        """
        faces = self._result(position).faces
        number = face_at([face.box for face in faces], box)
        require(number >= 0, f"The chosen face in {self.source_name(position)} is no longer detected. Audit again.")
        return faces[number].crop

    def detected_faces(self) -> PhotoFaces:
        """Return the boxes and the scores of all the faces, with each photo's main face chosen."""
        counts = np.ones(len(self), np.uint8)
        for position in self.aligned:
            result = self._result(position)
            counts[position] = len(result.faces) or not result.problem
        faces = PhotoFaces.without_boxes(counts)
        for position in self.aligned:
            for row, face in enumerate(self._result(position).faces, faces.starts[position]):
                faces.boxes[row] = face.box
                faces.scores[row] = face.score
        return faces

    def previews(self, positions: np.ndarray) -> list[bytes]:
        return [crop or self._shrunk(position) for position, crop in self.stream(positions)]

    def problem(self, position: int) -> str | None:
        """Return the reason why the photo has no crop, as in `Photo.problem`, or None."""
        return self._result(position).problem or None

    def align(self, locator: Locator, part: slice) -> None:
        """Align the images in this `part` of `aligned`, unless the cache already has an intact result for them.

        Raises:
            UserError: If a photo has become unreadable. That failure is not cached.
        """
        rows = np.arange(len(self.aligned))[part]
        new = rows[np.fromiter((self.cache.get(self._keys[row]) is None for row in rows), bool, len(rows))]
        if not len(new):
            return
        log.info("Images to align: %s. Their crops are kept in %s", f"{len(new):,}", self.cache.folder)
        positions = track(self.aligned[new], len(new), "Aligning")
        for photo in align_images(self.photos, positions, locator, every_face=True):
            if is_temporary(photo.problem):
                raise UserError(f"{photo.name} {photo.problem}. Run the command again to resume.")
            row = np.searchsorted(self.aligned, photo.position)
            self.cache.put(self._keys[row], result_of(photo, is_crop=self._is_crop[row]))

    def _chosen_crop(self, position: int, result: Result) -> bytes:
        if self._faces is None or self._faces.counts[position] < 2:
            return result.crop
        return self.crop_of(position, self._faces.chosen_boxes[position])

    def _result(self, position: int) -> Result:
        row = np.searchsorted(self.aligned, position)
        if row == len(self.aligned) or self.aligned[row] != position:
            return Result()
        result = self.cache.get(self._keys[row])
        if result is None:
            raise UserError(f"A crop in {self.cache.folder} was lost while in use. Run the command again.")
        return result

    def _shrunk(self, position: int) -> bytes:
        try:
            pixels = read_photo(source_of(self.photos, position))
        except BadImage:
            return b""
        return encode_jpeg(np.asarray(ImageOps.pad(Image.fromarray(pixels), (CROP, CROP))))


class OtherFaces(Images):
    """The crops of the `faces` that are not the main face of their photo, in the order of `PhotoFaces.others`."""

    def __init__(self, crops: AlignedPhotos, faces: PhotoFaces) -> None:
        self.crops = crops
        self.photos, numbers = faces.others()
        self.boxes = faces.boxes[faces.starts[self.photos] + numbers]

    def __len__(self) -> int:
        return len(self.photos)

    def read(self, positions: np.ndarray) -> list[bytes]:
        return [self.crops.crop_of(self.photos[position], self.boxes[position]) for position in positions]

    def name(self, position: int) -> str:
        return f"a face in {self.crops.name(int(self.photos[position]))}"


def is_misplaced(photo: Photo) -> bool:
    """Return whether the face found in a 112×112 image is too far from its aligned position."""
    return bool(photo.crop and misplacement(photo.faces[0].landmarks) > _MOST_MISPLACEMENT)


def result_of(photo: Photo, *, is_crop: bool) -> Result:
    """Return the result for a photo from `align_images`. A 112×112 image is kept unless its face is out of place."""
    if is_crop and not is_misplaced(photo):
        return Result()
    faces = (
        CroppedFace(face.box.round().clip(0, MAX_SIDE), face.score, crop)
        for face, crop in zip(photo.faces, photo.crops, strict=False)
    )
    return Result(tuple(faces), photo.problem or "")


def align_images(
    images: Images,
    positions: Iterable[int],
    locator: Locator,
    names_of: Callable[[str], Iterable[str]] = listed_names,
    *,
    every_face: bool = False,
) -> Iterator[Photo]:
    """Yield the images at `positions` as aligned photos. `names_of` gives an image's names in a landmark file."""
    photos = (Photo(images.source_name(at), source_of(images, at), position=at) for at in map(int, positions))
    aligner = Aligner(locator.detector, every_face=every_face)
    return aligner.each(locator.look_up(photo, *names_of(photo.name)) for photo in photos)


def source_of(images: Images, position: int) -> Path | bytes:
    """Return the image's file, which the aligner's threads can read in parallel, or else its bytes."""
    return images.file(position) or images.read(np.array([position]))[0]
