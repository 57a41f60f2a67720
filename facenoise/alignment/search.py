"""Finds the one face that a photo is of. docs/alignment.md states the rule."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from facenoise.alignment.detector import Detector, Faces

MIN_SCORE = 0.3
_CANDIDATE = 0.5  # Weaker faces count only where there is no such face.
_SURE = 0.9
_SHARP_SPAN = 30  # Pixels from the eyes to the mouth, as the detector sees them.


class Face(NamedTuple):
    landmarks: np.ndarray  # (5, 2) in the photo's pixels
    score: float
    others: int  # How many more faces were found.


class _View(NamedTuple):
    shortest: int  # The photo's long side is scaled into this range.
    longest: int
    border: int


_WHOLE = _View(128, 640, 0)
_PADDED = _View(130, 130, 40)  # A face that fills the frame is missed, or its landmarks are pulled inwards.
_CLOSE = _View(128, 1600, 0)  # For a small face in a large photo.


def find_faces(detector: Detector, photos: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Face | None]:
    faces = _search(detector, photos, min_score)
    return [face and _look_closer(detector, photo, face) for photo, face in zip(photos, faces, strict=True)]


def _look_closer(detector: Detector, photo: np.ndarray, face: Face) -> Face:
    """A face that was small in the shrunken photo has rough landmarks. Find them again in a window around it."""
    side, span = max(photo.shape[:2]), np.ptp(face.landmarks, axis=0).max()
    if side <= _WHOLE.longest or span * _WHOLE.longest / side >= _SHARP_SPAN:
        return face
    low, high = ((face.landmarks.mean(0) + reach * span).astype(int).clip(min=0) for reach in (-3, 3))
    window = photo[low[1] : high[1], low[0] : high[0]]
    closer = _search(detector, [window], _SURE)[0] if window.size else None
    if not closer or np.abs(closer.landmarks + low - face.landmarks).mean() > span / 2:  # Somebody else.
        return face
    return face._replace(landmarks=closer.landmarks + low)


def _search(detector: Detector, photos: Sequence[np.ndarray], min_score: float) -> list[Face | None]:
    best: list[Face | None] = [None] * len(photos)
    for view in (_WHOLE, _PADDED, _CLOSE):
        wanted = [i for i, face in enumerate(best) if not face or face.score < _SURE]
        if view is _CLOSE:
            wanted = [i for i in wanted if max(photos[i].shape) > _WHOLE.longest]
        shown = [_show(photos[i], view) for i in wanted]
        for i, image, faces in zip(wanted, shown, detector.detect(shown, min_score), strict=True):
            if len(faces.scores):
                chosen, others = _choose(faces, image)
                scale = (np.array(image.shape[1::-1]) - 2 * view.border) / photos[i].shape[1::-1]
                face = Face((faces.landmarks[chosen] - view.border) / scale, float(faces.scores[chosen]), others)
                best[i] = max(filter(None, (best[i], face)), key=lambda one: one.score)
    return best


def _show(photo: np.ndarray, view: _View) -> np.ndarray:
    side = max(photo.shape[:2])
    if (scale := min(max(side, view.shortest), view.longest) / side) != 1:
        size = [max(round(length * scale), 1) for length in photo.shape[1::-1]]
        photo = cv2.resize(photo, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    pad = view.border
    return cv2.copyMakeBorder(photo, pad, pad, pad, pad, cv2.BORDER_CONSTANT) if pad else photo


def _choose(faces: Faces, image: np.ndarray) -> tuple[int, int]:
    """The face with the largest area − 2 × its squared distance from the centre, and the number of others."""
    candidates = np.flatnonzero(faces.scores >= min(_CANDIDATE, faces.scores.max()))
    low, high = faces.boxes[candidates, :2], faces.boxes[candidates, 2:]
    off_centre = (low + high - image.shape[1::-1]) / 2
    return int(candidates[((high - low).prod(1) - 2 * (off_centre**2).sum(1)).argmax()]), len(candidates) - 1
