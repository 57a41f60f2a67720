"""Decodes photos of any common format to upright RGB."""

import errno
import io
import stat
from functools import cache
from pathlib import Path

import numpy as np
from pi_heif import register_heif_opener
from PIL import Image, ImageOps, UnidentifiedImageError

from facenoise.data.images import BadImage, CannotOpen, require_read

MAX_PIXELS = 120_000_000  # A photo of this size takes 360 MB once decoded, and every thread may hold such a photo.
MAX_SIDE = 32_000  # OpenCV cannot warp a larger image.
MIN_SIDE = 16  # This is the side of the detector's smallest anchor.
TOO_SMALL = f"is under {MIN_SIDE} pixels a side"
TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} million pixels, or {MAX_SIDE:,} a side"


@cache
def _formats() -> list[str]:
    """Return the formats that Pillow may decode. Others are unsafe: Pillow hands EPS to a PostScript interpreter."""
    register_heif_opener(thumbnails=False)
    Image.init()
    wanted = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
    return [name for name in wanted if name in Image.OPEN]


def read_photo(source: Path | bytes) -> np.ndarray:
    """Return a photo as upright (height, width, 3) uint8 RGB. The format comes from the content, not the name.

    Raises:
        CannotOpen: If the system cannot read the file, or has too little memory to decode it.
        BadImage: If the photo is damaged, too small or too large. The size is checked before decoding.
    """
    try:
        if isinstance(source, bytes):
            require_read(source)
        elif not stat.S_ISREG(source.stat().st_mode):  # Opening a named pipe would wait for ever.
            raise BadImage("is not a regular file")
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_formats()) as photo:
            _check_size(photo)
            return _upright_rgb(photo)
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadImage("is not an image") from None
    except MemoryError:
        raise CannotOpen("Out of memory") from None
    except Exception as error:  # Each decoder raises different errors.
        # An error from the operating system has an errno. EINVAL still means damage, because a bad header can cause an
        # invalid seek.
        if isinstance(error, OSError) and error.strerror and error.errno != errno.EINVAL:
            raise CannotOpen(error.strerror) from None
        raise BadImage("is damaged or cut short") from None


def _check_size(photo: Image.Image) -> None:
    if photo.width * photo.height > MAX_PIXELS or max(photo.size) > MAX_SIDE:
        raise BadImage(TOO_LARGE)
    if min(photo.size) < MIN_SIDE:
        raise BadImage(TOO_SMALL)


def _upright_rgb(photo: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(photo, in_place=True)
    if photo.mode.startswith("I"):  # The photo is 16-bit grey, which `convert` would clip to white.
        grey = (np.asarray(photo) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    return np.asarray(photo if photo.mode == "RGB" else photo.convert("RGB"))  # `convert` would copy it.
