"""Finds the main face of a photo. docs/alignment.md states the rule that chooses it."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from facenoise.alignment.detector import Detector, Faces
from facenoise.alignment.refinement import refine_landmarks
from facenoise.alignment.retinaface import RetinaFace

MIN_SCORE = 0.3  # With the `_PADDED` view, this threshold misses 6 of CFP's 7,000 tight crops.
_CANDIDATE_SCORE = 0.5  # A face with a lower score is chosen only if no face reaches this score.
_OFF_CENTRE_PENALTY = 2  # The area that a face must gain for each squared pixel of distance from the centre.
# A face's span is the longer side of the box around its landmarks.
_SHARP_SPAN = 30  # A face with a smaller span in the detector's input has imprecise landmarks, and gets a second pass.
_WINDOW_SPANS = 3  # The second pass sees this many spans on each side of the face's centre.


class Face(NamedTuple):
    """The main face of a photo."""

    landmarks: np.ndarray  # (5, 2) in the photo's pixels
    score: float
    others: int  # The number of other faces in the photo.
    sure_score: float = 1.0  # The detector's `Faces.sure_score`.

    @property
    def is_sure(self) -> bool:
        """Whether the detector is sure of this face. A sure face ends the search."""
        return self.score >= self.sure_score


class _View(NamedTuple):
    """A way to show a photo to the detector. The long side is scaled into a range, and a black border is added."""

    shortest: int
    longest: int
    border: int


_WHOLE = _View(shortest=128, longest=640, border=0)
# Without a border, a face that fills the frame is missed, or its landmarks are pulled inwards.
_PADDED = _View(shortest=130, longest=130, border=40)
_CLOSE = _View(shortest=128, longest=1600, border=0)  # This view finds a small face in a large photo.


def find_faces(detector: Detector, photos: Sequence[np.ndarray], min_score: float = MIN_SCORE) -> list[Face | None]:
    """Return the main face of each (height, width, 3) uint8 RGB photo, or None if no score exceeds `min_score`."""
    found = _search(detector, photos, min_score)
    faces = {i: _look_closer(detector, photos[i], face) for i, face in enumerate(found) if face}
    # A user who chooses an InsightFace pack expects that pack's landmarks unchanged.
    if isinstance(detector, RetinaFace):
        landmarks = refine_landmarks(detector, [photos[i] for i in faces], [face.landmarks for face in faces.values()])
        faces = {i: face._replace(landmarks=points) for (i, face), points in zip(faces.items(), landmarks, strict=True)}
    return [faces.get(i) for i in range(len(photos))]


def _search(detector: Detector, photos: Sequence[np.ndarray], min_score: float) -> list[Face | None]:
    """Try each view in turn on the photos that have no sure face yet, and return each photo's best face."""
    best: list[Face | None] = [None] * len(photos)
    for view in (_WHOLE, _PADDED, _CLOSE):
        unsure = [i for i, face in enumerate(best) if not (face and face.is_sure)]
        if view is _CLOSE:
            unsure = [i for i in unsure if max(photos[i].shape) > _WHOLE.longest]
        shown = [_show(photos[i], view) for i in unsure]
        for i, image, faces in zip(unsure, shown, detector.detect(shown, min_score), strict=True):
            if not len(faces.scores):
                continue
            face = _main_face(faces, image)
            earlier = best[i]
            if not earlier or face.score > earlier.score:
                scale = (_width_height(image) - 2 * view.border) / _width_height(photos[i])
                best[i] = face._replace(landmarks=(face.landmarks - view.border) / scale)
    return best


def _look_closer(detector: Detector, photo: np.ndarray, face: Face) -> Face:
    """Find the landmarks again in a window around `face`, if it was too small in the shrunken photo."""
    long_side = max(photo.shape[:2])
    span = np.ptp(face.landmarks, axis=0).max()
    if long_side <= _WHOLE.longest or span * _WHOLE.longest / long_side >= _SHARP_SPAN:
        return face
    centre = face.landmarks.mean(0)
    top_left = (centre - _WINDOW_SPANS * span).astype(int).clip(min=0)
    bottom_right = (centre + _WINDOW_SPANS * span).astype(int).clip(min=0)
    window = photo[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]]
    if not window.size:
        return face
    (closer,) = _search(detector, [window], face.sure_score)
    if not closer:
        return face
    landmarks = closer.landmarks + top_left
    is_somebody_else = np.abs(landmarks - face.landmarks).mean() > span / 2
    return face if is_somebody_else else face._replace(landmarks=landmarks)


def _show(photo: np.ndarray, view: _View) -> np.ndarray:
    height, width = photo.shape[:2]
    long_side = max(height, width)
    scale = min(max(long_side, view.shortest), view.longest) / long_side
    size = [max(round(length * scale), 1) for length in (width, height)]
    scaled = cv2.resize(photo, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    return cv2.copyMakeBorder(scaled, view.border, view.border, view.border, view.border, cv2.BORDER_CONSTANT)


def _main_face(faces: Faces, image: np.ndarray) -> Face:
    """Return the largest and most central of `faces`, in the pixels of `image`."""
    candidates = np.flatnonzero(faces.scores >= min(_CANDIDATE_SCORE, faces.scores.max()))
    top_left = faces.boxes[candidates, :2]
    bottom_right = faces.boxes[candidates, 2:]
    areas = (bottom_right - top_left).prod(1)
    off_centre = (top_left + bottom_right - _width_height(image)) / 2
    merit = areas - _OFF_CENTRE_PENALTY * (off_centre**2).sum(1)
    chosen = candidates[merit.argmax()]
    return Face(faces.landmarks[chosen], float(faces.scores[chosen]), len(candidates) - 1, faces.sure_score)


def _width_height(image: np.ndarray) -> np.ndarray:
    return np.array([image.shape[1], image.shape[0]])
