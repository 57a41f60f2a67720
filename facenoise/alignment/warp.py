"""Warps a photo to the standard 112×112 crop, given five landmarks."""

import cv2
import numpy as np

from facenoise.data.images import CROP, BadImage

# InsightFace's template gives the (x, y) of the eyes, the nose and the corners of the mouth. In each pair, the point on
# the image's left comes first.
TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)], np.float32
)
_TEMPLATE_BOX = np.array([18, 8, 94, 114])  # A detector's usual box around a face that is in the template's position.
ON_ONE_POINT = "has landmarks that all lie on one point"
OUTSIDE = "has landmarks outside the photo"


def similarity(landmarks: np.ndarray) -> np.ndarray:
    """Return the 2×3 similarity transform that maps (5, 2) landmarks to the template with the least squared error.

    With the points written as complex numbers, this is a linear regression: target = gain · source + shift.

    Raises:
        BadImage: If the landmarks all lie within about a pixel.
    """
    # InsightFace centres the template in float32. Doing the same makes the crops identical to InsightFace's.
    template_mean = TEMPLATE.mean(0)
    centred_target = _as_complex(TEMPLATE - template_mean)
    source = _as_complex(landmarks)
    centred_source = source - source.mean()
    spread = np.vdot(centred_source, centred_source).real
    if not spread > 1:  # This form also rejects NaN.
        raise BadImage(ON_ONE_POINT)
    gain = np.vdot(centred_source, centred_target) / spread
    shift = _as_complex(template_mean) - gain * source.mean()
    return np.array([[gain.real, -gain.imag, shift.real], [gain.imag, gain.real, shift.imag]])


def box_around(landmarks: np.ndarray) -> np.ndarray:
    """Return the (4,) box that a detector would typically draw around a face with these (5, 2) landmarks."""
    spread = np.linalg.norm(landmarks.std(0)) / np.linalg.norm(TEMPLATE.std(0))
    return np.tile(landmarks.mean(0), 2) + spread * (_TEMPLATE_BOX - np.tile(TEMPLATE.mean(0), 2))


def misplacement(landmarks: np.ndarray) -> float:
    """Return the mean distance in pixels by which aligning would move the (5, 2) landmarks."""
    return float(np.linalg.norm(_warped(landmarks) - landmarks, axis=1).mean())


def misfit(landmarks: np.ndarray) -> float:
    """Return the mean distance in pixels between aligned landmarks and the template. It is small for a real face."""
    return float(np.linalg.norm(_warped(landmarks) - TEMPLATE, axis=1).mean())


def _warped(landmarks: np.ndarray) -> np.ndarray:
    warp = similarity(landmarks)
    return landmarks @ warp[:, :2].T + warp[:, 2]


def _as_complex(points: np.ndarray) -> np.ndarray:
    return points @ np.array([1, 1j])


def crop_face(photo: np.ndarray, landmarks: np.ndarray, *, anywhere: bool = False) -> np.ndarray:
    """Return the (112, 112, 3) crop for (5, 2) landmarks.

    As in InsightFace's `norm_crop`, the interpolation is bilinear and the border is black.

    Raises:
        BadImage: If the landmarks all lie on one point or, unless `anywhere`, are centred outside the photo.
    """
    height, width = photo.shape[:2]
    x, y = landmarks.mean(0)
    if not (anywhere or (0 <= x <= width and 0 <= y <= height)):
        raise BadImage(OUTSIDE)
    return cv2.warpAffine(photo, similarity(landmarks), (CROP, CROP))
