"""Makes landmarks independent of a photo's size, by detecting them again in a standard view of the face.

RetinaFace's landmarks move by several pixels with the scale, tilt and position of the face in its input.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from facenoise.alignment.detector import Faces
from facenoise.alignment.retinaface import SURE_SCORE, RetinaFace
from facenoise.alignment.warp import TEMPLATE, similarity
from facenoise.data.images import BadImage

# The view shows the face upright in its centre. Of the sizes tried on LFW, this gave the most stable landmarks.
_SIDE = 192
_ZOOM = 1.5  # The face is this much larger in the view than in a crop.
_SHIFT = (_SIDE - 1) / 2 - _ZOOM * TEMPLATE.mean(0)
_EXPECTED = _ZOOM * TEMPLATE + _SHIFT
_MOST_MOVE = _SIDE / 8  # Landmarks further than this from their expected positions belong to another face.
_CORNERS = np.array([(x, y) for x in (-2.0, _SIDE + 2) for y in (-2.0, _SIDE + 2)])  # With a margin for interpolation.
_MIRRORED_ORDER = [1, 0, 2, 4, 3]  # In a mirror image, the eyes swap places, and so do the corners of the mouth.


def refine_landmarks(
    detector: RetinaFace, photos: Sequence[np.ndarray], landmarks: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return more precise (5, 2) `landmarks` for one face in each photo.

    There are two passes. The second pass averages the landmarks of the view and of its mirror image.
    """
    once = _look(detector, photos, landmarks, with_mirror=False)
    return _look(detector, photos, once, with_mirror=True)


def _look(
    detector: RetinaFace, photos: Sequence[np.ndarray], landmarks: Sequence[np.ndarray], *, with_mirror: bool
) -> list[np.ndarray]:
    warps = [_warp_to_view(points) for points in landmarks]
    views = [_view(photo, warp) for photo, warp in zip(photos, warps, strict=True)]
    found = [[_middle_face(faces)] for faces in detector.detect(views, SURE_SCORE, small_faces=False)]
    if with_mirror:
        mirrors = detector.detect([view[:, ::-1] for view in views], SURE_SCORE, small_faces=False)
        for sightings, faces in zip(found, mirrors, strict=True):
            unmirrored = (faces.landmarks * (-1, 1) + (_SIDE - 1, 0))[:, _MIRRORED_ORDER]
            sightings.append(_middle_face(faces._replace(landmarks=unmirrored)))

    better = []
    for before, warp, sightings in zip(landmarks, warps, found, strict=True):
        seen = [points for points in sightings if points is not None]
        better.append(cv2.transform(np.mean(seen, 0)[None], cv2.invertAffineTransform(warp))[0] if seen else before)
    return better


def _warp_to_view(landmarks: np.ndarray) -> np.ndarray:
    """Return the 2×3 transform from the photo's pixels to the view's pixels."""
    try:
        warp = _ZOOM * similarity(landmarks)
    except BadImage:  # `crop_face` will reject these landmarks.
        return np.eye(2, 3)
    warp[:, 2] += _SHIFT
    return warp


def _view(photo: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Return the standard view. Around a large face, blocks of pixels are averaged first, as a warp would skip some."""
    block = round(1 / np.hypot(*warp[0, :2]))
    corners = cv2.transform(_CORNERS[None], cv2.invertAffineTransform(warp))[0]
    left, top = corners.min(0).clip(min=0).astype(int)
    right, bottom = corners.max(0).clip(min=0).astype(int)
    window = photo[top:bottom, left:right]
    if not 1 < block < min(window.shape[:2]):
        return cv2.warpAffine(photo, warp, (_SIDE, _SIDE))
    averaged = cv2.resize(window, None, fx=1 / block, fy=1 / block, interpolation=cv2.INTER_AREA)
    to_photo = np.array([[block, 0, left + (block - 1) / 2], [0, block, top + (block - 1) / 2], [0, 0, 1]])
    return cv2.warpAffine(averaged, warp @ to_photo, (_SIDE, _SIDE))


def _middle_face(faces: Faces) -> np.ndarray | None:
    """Return the (5, 2) landmarks of the face in the centre of the view, or None if it was not found."""
    moves = np.linalg.norm(faces.landmarks - _EXPECTED, axis=2).mean(1)
    return faces.landmarks[moves.argmin()].astype(float) if len(moves) and moves.min() < _MOST_MOVE else None
