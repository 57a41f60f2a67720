"""Thumbnails of faces for the pages. Each is encoded again, so that a browser never parses a user's file."""

import base64

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.images import BadImage, decode, encode_jpeg

_QUALITY = 75


def thumbnails(data: Dataset, ids: np.ndarray) -> list[str]:
    """Return each image as a base64 JPEG, or as "" if the image is bad."""
    return list(map(base64_thumbnail, data.images.previews(ids)))


def base64_thumbnail(encoded: bytes) -> str:
    """Return the `thumbnail` of an encoded crop in base64."""
    return base64.b64encode(thumbnail(encoded)).decode()


def thumbnail(encoded: bytes) -> bytes:
    """Return an encoded crop as a small JPEG file, or empty bytes if the crop is bad."""
    try:
        return encode_jpeg(decode(encoded), _QUALITY)
    except BadImage:
        return b""
