"""Finds the faces of a photo. docs/alignment.md states the rule that chooses the main face."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from facenoise.alignment.detector import Detector, Faces
from facenoise.alignment.photo_faces import face_at
from facenoise.alignment.refinement import refine_landmarks
from facenoise.alignment.retinaface import RetinaFace

MIN_SCORE = 0.3  # With the `_PADDED` view, this threshold misses 6 of CFP's 7,000 tight crops.
_CANDIDATE_SCORE = 0.5  # A face with a lower score is chosen only if no face reaches this score.
_OFF_CENTRE_PENALTY = 2  # The area that a face must gain for each squared pixel of distance from the centre.
# A face's span is the longer side of the box around its landmarks.
_SHARP_SPAN = 30  # A face with a smaller span in the detector's input has imprecise landmarks, and gets a second pass.
_WINDOW_SPANS = 3  # The second pass sees this many spans on each side of the face's centre.
# Beside the main face, a face is usable from this size in the photo's pixels. Embedders cannot recognise a smaller one.
_MIN_OTHER_SIZE = 20
_MOST_FACES = 100  # This limit bounds the time that a crowd takes.
# If a face is smaller than this in the `_WHOLE` view, the photo may hold others that this view misses.
_CROWD_SIZE = 24


class Face(NamedTuple):
    """A face in a photo. Coordinates are in the photo's pixels."""

    landmarks: np.ndarray  # (5, 2)
    box: np.ndarray  # (4,) left, top, right, bottom
    score: float  # This is NaN for a face from a landmark file.
    sure_score: float = 1.0  # The detector's `Faces.sure_score`.

    @property
    def size(self) -> float:
        return float((self.box[2:] - self.box[:2]).min())

    @property
    def is_sure(self) -> bool:
        """Whether the detector is sure of this face. A sure face ends the search."""
        return not self.score < self.sure_score


class _View(NamedTuple):
    """A way to show a photo to the detector. The long side is scaled into a range, and a black border is added."""

    shortest: int
    longest: int
    border: int


_WHOLE = _View(shortest=128, longest=640, border=0)
# Without a border, a face that fills the frame is missed, or its landmarks are pulled inwards.
_PADDED = _View(shortest=130, longest=130, border=40)
_CLOSE = _View(shortest=128, longest=1600, border=0)  # This view finds a small face in a large photo.


def find_faces(
    detector: Detector, photos: Sequence[np.ndarray], min_score: float = MIN_SCORE, *, every_face: bool = False
) -> list[list[Face]]:
    """Return the usable faces of each photo, starting with its main face.

    Args:
        detector: The face detector.
        photos: (height, width, 3) uint8 RGB photos.
        min_score: The score that a main face must exceed.
        every_face: Whether the other faces will be cropped too. Only then do they get precise landmarks.
    """
    found = _search(detector, photos, min_score, every_face=every_face)
    wanted = [(i, number) for i, faces in enumerate(found) for number in range(len(faces)) if every_face or not number]
    closer = [_look_closer(detector, photos[i], found[i][number]) for i, number in wanted]
    landmarks = [face.landmarks for face in closer]
    # A user who chooses an InsightFace pack expects that pack's landmarks unchanged.
    if isinstance(detector, RetinaFace):
        landmarks = refine_landmarks(detector, [photos[i] for i, _ in wanted], landmarks)
    for (i, number), points in zip(wanted, landmarks, strict=True):
        found[i][number] = found[i][number]._replace(landmarks=points)
    return found


def _search(
    detector: Detector, photos: Sequence[np.ndarray], min_score: float, *, every_face: bool = False
) -> list[list[Face]]:
    """Try each view in turn on the photos that have no sure face yet, and return each photo's faces."""
    found: list[list[Face]] = [[] for _ in photos]

    def needs(view: _View, photo: np.ndarray, faces: list[Face]) -> bool:
        is_unsure = not (faces and faces[0].is_sure)
        if view is not _CLOSE:
            return is_unsure
        shrinking = _WHOLE.longest / max(photo.shape)
        is_crowd = every_face and any(face.size * shrinking < _CROWD_SIZE for face in faces)
        return shrinking < 1 and (is_unsure or is_crowd)

    for view in (_WHOLE, _PADDED, _CLOSE):
        searched = [i for i, photo in enumerate(photos) if needs(view, photo, found[i])]
        shown = [_show(photos[i], view) for i in searched]
        for i, image, faces in zip(searched, shown, detector.detect(shown, min_score), strict=True):
            if len(faces.scores):
                scale = (_width_height(image) - 2 * view.border) / _width_height(photos[i])
                found[i] = _combined(found[i], _candidates(faces, image, view.border, scale))
    return found


def _combined(earlier: list[Face], new: list[Face]) -> list[Face]:
    """Return the usable faces of two views, each only once. The main face stays, unless it was unsure and is beaten."""
    is_beaten = not earlier or (not earlier[0].is_sure and new[0].score > earlier[0].score)
    main, *others = new + earlier if is_beaten else earlier + new
    faces = [main]
    for face in others:
        is_usable = face.score >= _CANDIDATE_SCORE and face.size >= _MIN_OTHER_SIZE
        if is_usable and len(faces) < _MOST_FACES and face_at([each.box for each in faces], face.box) < 0:
            faces.append(face)
    return faces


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
    sightings = [each.landmarks + top_left for each in closer]
    landmarks = min(sightings, key=lambda points: np.abs(points - face.landmarks).mean())
    is_somebody_else = np.abs(landmarks - face.landmarks).mean() > span / 2
    return face if is_somebody_else else face._replace(landmarks=landmarks)


def _show(photo: np.ndarray, view: _View) -> np.ndarray:
    height, width = photo.shape[:2]
    long_side = max(height, width)
    scale = min(max(long_side, view.shortest), view.longest) / long_side
    size = [max(round(length * scale), 1) for length in (width, height)]
    # Averaging whole blocks of pixels is several times faster than averaging over a fractional area.
    block = min(int(1 / scale), height, width)
    if block > 1:
        photo = cv2.resize(photo, None, fx=1 / block, fy=1 / block, interpolation=cv2.INTER_AREA)
    scaled = cv2.resize(photo, size, interpolation=cv2.INTER_AREA if scale < 1 and block == 1 else cv2.INTER_LINEAR)
    return cv2.copyMakeBorder(scaled, view.border, view.border, view.border, view.border, cv2.BORDER_CONSTANT)


def _candidates(faces: Faces, image: np.ndarray, border: int, scale: np.ndarray) -> list[Face]:
    """Return the likely `faces` of the view `image` in the photo's pixels, the largest and most central first."""
    candidates = np.flatnonzero(faces.scores >= min(_CANDIDATE_SCORE, faces.scores.max()))
    top_left = faces.boxes[candidates, :2]
    bottom_right = faces.boxes[candidates, 2:]
    areas = (bottom_right - top_left).prod(1)
    off_centre = (top_left + bottom_right - _width_height(image)) / 2
    merit = areas - _OFF_CENTRE_PENALTY * (off_centre**2).sum(1)
    landmarks = (faces.landmarks - border) / scale
    boxes = (faces.boxes - border) / np.tile(scale, 2)
    by_merit = candidates[np.argsort(-merit, kind="stable")]
    return [Face(landmarks[i], boxes[i], float(faces.scores[i]), faces.sure_score) for i in by_merit]


def _width_height(image: np.ndarray) -> np.ndarray:
    return np.array([image.shape[1], image.shape[0]])
