"""The faces that were detected in the photos of a data set, and the face that stands for each photo."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

# Two boxes show the same face if their intersection covers this share of the smaller box.
_SAME_FACE_SHARE = 0.5
_PREFIX = "face_"

Box = Sequence[float] | np.ndarray  # Left, top, right and bottom, in the pixels of the upright photo.


@dataclass(frozen=True)
class PhotoFaces:
    """The F faces of N photos, ordered by photo. Within a photo, the faces are numbered from 0, which is its main face.

    Attributes:
        counts: (N,) uint8, the number of faces in each photo. An image that is already a crop has one.
        chosen: (N,) uint8, the number of the face that stands for each photo.
        boxes: (F, 4) int16, each face's `Box`. It is all zeros for an image that is already a crop.
        scores: (F,) the detector's score, or NaN if no detector found the face.
        sharpness: (F,) the sharpness of the face's crop, or NaN if it has not been measured.
    """

    counts: np.ndarray
    chosen: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    sharpness: np.ndarray

    @classmethod
    def without_boxes(cls, counts: np.ndarray) -> "PhotoFaces":
        """Return the table for photos with these (N,) `counts`, before anything is known about their faces."""
        unknown = np.full(int(counts.sum()), np.nan, np.float16)
        boxes = np.zeros((len(unknown), 4), np.int16)
        return cls(counts.astype(np.uint8), np.zeros(len(counts), np.uint8), boxes, unknown, unknown.copy())

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "PhotoFaces | None":
        """Return the table that `as_arrays` gave, or None if the `arrays` hold none."""
        if f"{_PREFIX}counts" not in arrays:
            return None
        return cls(*(arrays[_PREFIX + field.name] for field in fields(cls)))

    def as_arrays(self) -> dict[str, Any]:
        """Return the attributes under the names that they have in an .npz file."""
        return {_PREFIX + field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def starts(self) -> np.ndarray:
        """Return (N,) the position of each photo's main face among all the faces."""
        return self.counts.cumsum(dtype=np.int64) - self.counts

    def of(self, photo: int) -> slice:
        """Return the positions of one photo's faces."""
        return slice(self.starts[photo], self.starts[photo] + self.counts[photo])

    def others(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the photo of each face that is not a main face, and the face's number in that photo."""
        with_others = np.flatnonzero(self.counts > 1)
        photos = with_others.repeat(self.counts[with_others] - 1)
        return photos, 1 + np.arange(len(photos)) - np.searchsorted(photos, photos)

    def number_of(self, photo: int, box: Box) -> int:
        """Return the number of the photo's face that is at `box`, or −1 if there is none."""
        return face_at(self.boxes[self.of(photo)], box)

    def choosing(self, photos: Sequence[int] | np.ndarray, numbers: Sequence[int] | np.ndarray) -> "PhotoFaces":
        """Return a copy in which the faces with these `numbers` stand for the `photos`."""
        chosen = self.chosen.copy()
        chosen[np.asarray(photos, np.int64)] = numbers
        return replace(self, chosen=chosen)

    @cached_property
    def chosen_boxes(self) -> np.ndarray:
        """Return (N, 4) the box of each photo's chosen face, or zeros."""
        return self._of_chosen(self.boxes, 0)

    @cached_property
    def chosen_sizes(self) -> np.ndarray:
        """Return (N,) the shorter side of each chosen face's box, in the photo's pixels, or NaN."""
        sizes = (self.chosen_boxes[:, 2:] - self.chosen_boxes[:, :2]).min(1).astype(np.float32)
        return np.where(sizes > 0, sizes, np.nan)

    @cached_property
    def chosen_scores(self) -> np.ndarray:
        """Return (N,) the detector's score for each chosen face, or NaN."""
        return self._of_chosen(self.scores, np.nan)

    @cached_property
    def chosen_sharpness(self) -> np.ndarray:
        """Return (N,) the sharpness of each chosen face, or NaN."""
        return self._of_chosen(self.sharpness, np.nan)

    def _of_chosen(self, values: np.ndarray, if_no_face: float) -> np.ndarray:
        has_face = self.counts > 0
        result = np.full((len(self.counts), *values.shape[1:]), if_no_face, values.dtype)
        result[has_face] = values[(self.starts + self.chosen)[has_face]]
        return result


def face_at(boxes: Sequence[Box] | np.ndarray, box: Box) -> int:
    """Return the position of the one of `boxes` that shows the same face as `box`, or −1 if none does."""
    candidates = np.asarray(boxes, float).reshape(-1, 4)
    wanted = np.asarray(box, float)
    corners = np.hstack([np.maximum(candidates[:, :2], wanted[:2]), np.minimum(candidates[:, 2:], wanted[2:])])
    shared = _areas(corners)
    is_same_face = shared > _SAME_FACE_SHARE * np.minimum(_areas(candidates), _areas(wanted))
    if not is_same_face.any():
        return -1
    return int(np.where(is_same_face, np.abs(candidates - wanted).sum(1), np.inf).argmin())


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)
