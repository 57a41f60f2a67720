"""Warps a photo to the standard 112×112 crop, given five landmarks."""

import cv2
import numpy as np

from facenoise.data.images import CROP, BadImage

# InsightFace's template: the eyes, the nose and the mouth's corners, as (x, y), each pair from the image's left.
TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)], np.float32
)


def similarity(landmarks: np.ndarray) -> np.ndarray:
    """The 2×3 rotation, scale and shift that brings (5, 2) landmarks nearest the template, in least squares.

    With points as complex numbers, that is the regression line: target = gain · source + shift.

    Raises:
        BadImage: If the landmarks all lie within about a pixel.
    """
    # The template is centred in float32, as InsightFace's is, which makes the crops equal to the last bit.
    template_mean = TEMPLATE.mean(0)
    centred_target = _as_complex(TEMPLATE - template_mean)
    source = _as_complex(landmarks)
    centred_source = source - source.mean()
    spread = np.vdot(centred_source, centred_source).real
    if not spread > 1:  # Also true of NaN.
        raise BadImage("has landmarks that all lie on one point")
    gain = np.vdot(centred_source, centred_target) / spread
    shift = _as_complex(template_mean) - gain * source.mean()
    return np.array([[gain.real, -gain.imag, shift.real], [gain.imag, gain.real, shift.imag]])


def misplacement(landmarks: np.ndarray) -> float:
    """The mean distance in pixels by which aligning would move the (5, 2) landmarks."""
    return float(np.linalg.norm(_warped(landmarks) - landmarks, axis=1).mean())


def misfit(landmarks: np.ndarray) -> float:
    """The mean distance in pixels from the template that is left after aligning. It is small for a real face."""
    return float(np.linalg.norm(_warped(landmarks) - TEMPLATE, axis=1).mean())


def _warped(landmarks: np.ndarray) -> np.ndarray:
    warp = similarity(landmarks)
    return landmarks @ warp[:, :2].T + warp[:, 2]


def _as_complex(points: np.ndarray) -> np.ndarray:
    return points @ np.array([1, 1j])


def crop_face(photo: np.ndarray, landmarks: np.ndarray, *, anywhere: bool = False) -> np.ndarray:
    """The (112, 112, 3) crop for (5, 2) landmarks: bilinear, with a black border, as InsightFace's `norm_crop`.

    Raises:
        BadImage: If the landmarks all lie on one point or, unless `anywhere`, are centred outside the photo.
    """
    height, width = photo.shape[:2]
    x, y = landmarks.mean(0)
    if not (anywhere or (0 <= x <= width and 0 <= y <= height)):
        raise BadImage("has landmarks outside the photo")
    return cv2.warpAffine(photo, similarity(landmarks), (CROP, CROP))
