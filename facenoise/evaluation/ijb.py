"""Reads IJB-B and IJB-C as InsightFace releases them: loose crops with landmarks, and pairs of templates."""

import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from facenoise.alignment.warp import crop_face
from facenoise.data.formats import text
from facenoise.data.formats.opening import require_files
from facenoise.data.images import (
    CROP,
    TEXT,
    BadImage,
    Contents,
    FileImages,
    PhotoCrops,
    checksum_of,
    decode,
    encode_png,
    size_of,
)
from facenoise.errors import UserError, first_line, require
from facenoise.evaluation.pair_set import PairSet, Templates, assign_folds
from facenoise.progress import track

_PAIRS = "_template_pair_label.txt"
_LANDMARK_NUMBERS = 10


class LooseCrops(PhotoCrops):
    """The `photos`, warped by their (N, 5, 2) `landmarks` as they are read. A damaged photo reads as no bytes."""

    def __init__(self, photos: FileImages, landmarks: np.ndarray) -> None:
        super().__init__(photos)
        self.landmarks = landmarks

    def read(self, positions: np.ndarray) -> list[bytes]:
        return list(map(self._crop, self.photos.read(positions), self.landmarks[positions]))

    @staticmethod
    def _crop(encoded: bytes, landmarks: np.ndarray) -> bytes:
        try:
            photo = decode(encoded, size_of(encoded))  # Any size will do, since no detector has to see it.
        except BadImage:
            return b""
        try:
            return encode_png(crop_face(photo, landmarks, anywhere=True))
        except BadImage:  # The photo is so small that its landmarks coincide. It is still part of the benchmark.
            return encode_png(np.zeros((CROP, CROP, 3), np.uint8))

    @cached_property
    def contents(self) -> Contents:
        """The checksums cover each photo's bytes and landmarks. A file that is not an image gets the size 0."""
        require_files(self.photos)
        contents = Contents(np.empty(len(self), "<u8"), np.zeros(len(self), np.int64))
        for position, encoded in track(self.photos.stream(np.arange(len(self))), len(self), "Taking checksums"):
            checksum = checksum_of(encoded + self.landmarks[position].tobytes())
            contents.checksums[position] = int.from_bytes(checksum, "little")
            with suppress(BadImage):
                size_of(encoded)
                contents.sizes[position] = len(encoded)
        return contents


def ijb_pair_lists(folder: Path) -> list[Path]:
    """Return the pair list of the IJB benchmark in `folder`, or of each in its subfolders IJBB and IJBC."""
    return sorted([*folder.glob(f"meta/[!.]*{_PAIRS}"), *folder.glob(f"[Ii][Jj][Bb]*/meta/[!.]*{_PAIRS}")])


def is_ijb_pair_list(path: Path) -> bool:
    return path.name.endswith(_PAIRS)


def read_ijb(pair_list: Path) -> PairSet:
    """Return the benchmark whose `pair_list` is meta/NAME_template_pair_label.txt.

    Raises:
        UserError: If one of the three lists is missing or damaged, or they do not agree.
    """
    name = pair_list.name.removesuffix(_PAIRS)
    faces_list = pair_list.with_name(f"{name}_name_5pts_score.txt")
    members_list = pair_list.with_name(f"{name}_face_tid_mid.txt")
    paths, faces = _read_images_and_numbers(faces_list, _LANDMARK_NUMBERS + 1)
    members, template_and_media = _read_images_and_numbers(members_list, 2)
    require(
        np.array_equal(paths, members),
        f"{faces_list} and {members_list} do not list the same images. Get complete copies.",
    )

    template_ids, template_of_image = np.unique(template_and_media[:, 0].astype(np.int64), return_inverse=True)
    _, media_of_image, media_sizes = np.unique(template_and_media, axis=0, return_inverse=True, return_counts=True)
    # Together, the frames of one video weigh as much as one photo.
    templates = Templates(template_of_image, weights=faces[:, -1] / media_sizes[media_of_image])

    pairs, same = _read_pairs(pair_list, template_ids)
    photos = FileImages(pair_list.resolve().parents[1] / "loose_crop", paths)
    images = LooseCrops(photos, faces[:, :-1].reshape(-1, 5, 2).astype(np.float32))
    return PairSet(name, images, pairs, same, assign_folds(same, pair_list), templates=templates)


def _read_images_and_numbers(path: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) image at the start of each line, and the (N, count) numbers after it."""
    require(path.is_file(), f"{path} is missing. Get a complete copy of the folder meta.")
    paths = []
    numbers = []
    for number, fields in text.read_table(path)[1]:
        try:
            row = np.array([field.replace(",", ".") for field in fields[1:]], float)
        except ValueError:
            row = np.empty(0)
        if len(row) != count or not np.isfinite(row).all():
            raise text.line_error(path, number, f"expected an image and {count} numbers")
        paths.append(text.as_path(fields[0]))
        numbers.append(row)
    return np.array(paths, TEXT), np.array(numbers)


def _read_pairs(path: Path, template_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (P, 2) positions in the sorted `template_ids`, and (P,) whether each pair shows one person."""
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file, which is refused below.
            table = np.loadtxt(path, np.int32, encoding="utf-8-sig", ndmin=2)
    except ValueError as error:
        raise UserError(f"{path} must have two templates and 1 or 0 on each line ({first_line(error)}).") from None
    is_valid = table.shape[1] == 3 and np.isin(table[:, 2], (0, 1)).all()
    require(is_valid, f"{path} must have two templates and 1 or 0 on each line. Get a complete copy.")
    pairs = np.searchsorted(template_ids, table[:, :2]).clip(max=len(template_ids) - 1).astype(np.int32)
    is_unknown = template_ids.astype(np.int32)[pairs] != table[:, :2]
    if is_unknown.any():
        raise UserError(
            f"{path} has the template {table[:, :2][is_unknown][0]}, which has no images. Get complete copies."
        )
    return pairs, table[:, 2] == 1
