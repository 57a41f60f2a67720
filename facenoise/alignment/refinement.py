"""Makes landmarks independent of a photo's size, by detecting them again in a standard view of the face.

RetinaFace's landmarks move by several pixels with the scale, tilt and position of the face in its input.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from facenoise.alignment.detector import Detector, Faces
from facenoise.alignment.retinaface import SURE_SCORE
from facenoise.alignment.warp import TEMPLATE, similarity
from facenoise.data.images import BadImage

# The view shows the face upright in its centre. Of the sizes tried on LFW, this gave the most stable landmarks.
_SIDE = 192
_ZOOM = 1.5  # The face is this much larger in the view than in a crop.
_SHIFT = (_SIDE - 1) / 2 - _ZOOM * TEMPLATE.mean(0)
_EXPECTED = _ZOOM * TEMPLATE + _SHIFT
_MOST_MOVE = _SIDE / 8  # Landmarks further than this from their expected positions belong to another face.
_MOST_SUPERSAMPLING = 8
_MIRRORED_ORDER = [1, 0, 2, 4, 3]  # In a mirror image, the eyes swap places, and so do the corners of the mouth.


def refine_landmarks(
    detector: Detector, photos: Sequence[np.ndarray], landmarks: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return more precise (5, 2) `landmarks` for one face in each photo.

    There are two passes. The second pass averages the landmarks of the view and of its mirror image.
    """
    once = _look(detector, photos, landmarks, with_mirror=False)
    return _look(detector, photos, once, with_mirror=True)


def _look(
    detector: Detector, photos: Sequence[np.ndarray], landmarks: Sequence[np.ndarray], *, with_mirror: bool
) -> list[np.ndarray]:
    warps = [_warp_to_view(points) for points in landmarks]
    views = [_view(photo, warp) for photo, warp in zip(photos, warps, strict=True)]
    found = [[_middle_face(faces)] for faces in detector.detect(views, SURE_SCORE)]
    if with_mirror:
        mirrors = detector.detect([view[:, ::-1] for view in views], SURE_SCORE)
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
    """Return the standard view. A large face is supersampled, because a warp alone would skip pixels."""
    times = int(np.clip(round(1 / np.hypot(*warp[0, :2])), 1, _MOST_SUPERSAMPLING))
    larger = times * warp
    larger[:, 2] += (times - 1) / 2
    view = cv2.warpAffine(photo, larger, (times * _SIDE, times * _SIDE))
    return cv2.resize(view, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)


def _middle_face(faces: Faces) -> np.ndarray | None:
    """Return the (5, 2) landmarks of the face in the centre of the view, or None if it was not found."""
    moves = np.linalg.norm(faces.landmarks - _EXPECTED, axis=2).mean(1)
    return faces.landmarks[moves.argmin()].astype(float) if len(moves) and moves.min() < _MOST_MOVE else None
