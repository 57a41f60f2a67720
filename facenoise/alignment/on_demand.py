"""Lets a command that needs crops take a data set of raw photos. They are aligned into the cache, once."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from facenoise.alignment.aligner import Aligner, Photo
from facenoise.alignment.locator import Locator, listed_names, open_locator
from facenoise.alignment.photos import read_photo
from facenoise.data.dataset import Dataset
from facenoise.data.formats.sources import are_raw_photos, require_crops
from facenoise.data.images import CROP, BadImage, FileImages, PhotoCrops, checksum_of, encode_jpeg
from facenoise.distributed import barrier, own_span
from facenoise.errors import require
from facenoise.files import StrPath, cache_subfolder, staged
from facenoise.progress import log, track


@dataclass(frozen=True)
class AlignOptions:
    """Where landmarks come from, as in `align`."""

    weights: StrPath | None = None
    landmarks: StrPath | None = None
    detector: StrPath | None = None

    def given(self) -> dict[str, str]:
        """Those that are set, in a form that means the same from any working folder."""
        options = {name: Path(value) for name, value in asdict(self).items() if value}
        return {name: str(path.resolve() if path.exists() else path) for name, path in options.items()}


class AlignedPhotos(PhotoCrops):
    """The crops of `photos`, under the photos' own names. One that has no crop reads as no bytes.

    A crop's file is named by its photo's checksum, so photos can be moved or renamed without being aligned again.
    """

    def __init__(self, photos: FileImages, locator: Locator) -> None:
        super().__init__(photos)
        self.folder = cache_subfolder("crops", hashlib.sha256(locator.name.encode()).hexdigest()[:16])
        self._keys = photos.contents.checksums
        if locator.table:  # It may name two faces in two copies of one photo.
            self._keys = self._keys ^ _checksums_of_names(photos)

    def read(self, positions: np.ndarray) -> list[bytes]:
        files = [self._cached(position, ".jpg") for position in positions]
        return [file.read_bytes() if file.exists() else b"" for file in files]

    def previews(self, positions: np.ndarray) -> list[bytes]:
        return [crop or self._shrunk(position) for position, crop in self.stream(positions)]

    def problem(self, position: int) -> str | None:
        """Why the photo has no crop, as `Photo.problem` says it."""
        file = self._cached(position, ".txt")
        return file.read_text(encoding="utf-8") if file.exists() else None

    def align(self, locator: Locator, positions: np.ndarray) -> None:
        """Aligns those of the photos at `positions` that are not in the cache yet."""
        is_done = np.fromiter((self._is_done(position) for position in positions), bool, len(positions))
        new = positions[~is_done]
        if not len(new):
            return
        log.info("%s photos to align. Their crops are kept in %s", f"{len(new):,}", self.folder)
        photos = (self._photo(position, locator) for position in track(map(int, new), len(new), "Aligning"))
        for chunk in Aligner(locator.detector).chunks(photos):
            for photo in chunk:
                with staged(self._cached(photo.position, ".jpg" if photo.crop else ".txt"), durable=False) as scratch:
                    scratch.write_bytes(photo.crop or str(photo.problem).encode())

    def _photo(self, position: int, locator: Locator) -> Photo:
        name = self.name(position)
        return locator.look_up(Photo(name, self.photos.file(position), position=position), *listed_names(name))

    def _cached(self, position: int, suffix: str) -> Path:
        key = f"{self._keys[position]:016x}"
        return self.folder / key[:3] / f"{key}{suffix}"

    def _is_done(self, position: int) -> bool:
        files = (self._cached(position, suffix) for suffix in (".jpg", ".txt"))
        return any(file.exists() and file.stat().st_size for file in files)  # A power cut can leave one empty.

    def _shrunk(self, position: int) -> bytes:
        try:
            pixels = read_photo(self.photos.file(position))
        except BadImage:
            return b""
        return encode_jpeg(cv2.resize(pixels, (CROP, CROP), interpolation=cv2.INTER_AREA))


def _checksums_of_names(photos: FileImages) -> np.ndarray:
    digests = (checksum_of(name.encode()) for name in photos.paths)
    return np.frombuffer(b"".join(digests), np.uint64)


def as_crops(data: Dataset, options: AlignOptions) -> Dataset:
    """`data` itself if it is aligned, and otherwise the crops of its photos. Every rank calls this.

    Raises:
        UserError: If the images are neither crops nor files of photos, or no photo gives a crop.
    """
    photos = data.images
    if not (isinstance(photos, FileImages) and are_raw_photos(photos)):
        require_crops(photos)
        for option in options.given():
            log.warning("The images are %d×%d, so they are taken as aligned, and --%s is not used.", CROP, CROP, option)
        return data

    log.info("The images are not %d×%d crops, so they are taken as raw photos.", CROP, CROP)
    locator = open_locator(options.weights, options.detector, options.landmarks)
    locator.require_match(photos.root)
    crops = AlignedPhotos(photos, locator)
    everything = np.arange(len(photos))
    crops.align(locator, everything[own_span(len(photos))])
    barrier()
    crops.align(locator, everything)  # Nothing is left, unless the machines have a cache each.
    require(crops.contents.sizes.any(), f"No photo could be aligned: {crops.name(0)} {crops.problem(0)}.")
    return replace(data, images=crops)
