"""Five landmarks to the standard crop."""

import cv2
import numpy as np

from facenoise.data.images import CROP, BadImage

# The eyes, the nose and the mouth's corners, as (x, y), each pair from the image's left.
TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)], np.float32
)


def similarity(landmarks: np.ndarray) -> np.ndarray:
    """The 2×3 rotation, scale and shift that brings (5, 2) landmarks nearest the template, in least squares."""
    # With points as complex numbers it is the straight line target = gain · source + shift.
    # The template is centred in float32, as InsightFace's is, which makes the crops equal to the last bit.
    middle = TEMPLATE.mean(0)
    source, target, target_mean = (points @ np.array([1, 1j]) for points in (landmarks, TEMPLATE - middle, middle))
    centred = source - source.mean()
    spread = np.vdot(centred, centred).real
    if not spread > 1:
        raise BadImage("has landmarks that all lie on one point")
    gain = np.vdot(centred, target) / spread
    shift = target_mean - gain * source.mean()
    return np.array([[gain.real, -gain.imag, shift.real], [gain.imag, gain.real, shift.imag]])


def crop_face(photo: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Bilinear, with a black border, as InsightFace's `norm_crop`."""
    x, y = landmarks.mean(0)
    if not (0 <= x <= photo.shape[1] and 0 <= y <= photo.shape[0]):
        raise BadImage("has landmarks outside the photo")
    return cv2.warpAffine(photo, similarity(landmarks), (CROP, CROP))
