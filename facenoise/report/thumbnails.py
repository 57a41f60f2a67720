"""Small faces for a page."""

import base64

import cv2
import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.images import BadImage, decode, encode_jpeg

_SIDE = 72
_QUALITY = 70


def thumbnails(data: Dataset, ids: np.ndarray) -> list[str]:
    """Each image as a base64 JPEG, or "" if it is bad. It is encoded afresh: no bytes of the user's reach a browser."""
    return [_thumbnail(image) for image in data.images.previews(ids)]


def _thumbnail(image: bytes) -> str:
    try:
        pixels = decode(image)
    except BadImage:
        return ""
    small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_LINEAR)
    return base64.b64encode(encode_jpeg(small, _QUALITY)).decode()
