"""Thumbnails of faces for the pages. Each is encoded again, so that a browser never parses a user's file."""

import base64
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from facenoise.alignment.photos import read_photo
from facenoise.data.dataset import Dataset
from facenoise.data.images import BadImage, decode, encode_jpeg
from facenoise.report.html import data_url

_QUALITY = 75


class ShrunkPhoto(NamedTuple):
    """A whole photo at a size that suits a page."""

    pixels: np.ndarray
    original_size: tuple[int, int]  # The width and the height of the upright photo.

    def url(self) -> str:
        """Return the photo as a data URL."""
        return data_url("image/jpeg", encode_jpeg(self.pixels, _QUALITY))


def shrunk_photo(source: Path | bytes, side: int) -> ShrunkPhoto | None:
    """Return a photo whose longer side is at most `side` pixels, or None if it is unreadable."""
    try:
        pixels = read_photo(source)
    except BadImage:
        return None
    height, width = pixels.shape[:2]
    scale = min(side / max(width, height), 1)
    size = [max(round(length * scale), 1) for length in (width, height)]
    return ShrunkPhoto(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), (width, height))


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
