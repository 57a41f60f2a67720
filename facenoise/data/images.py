"""Decodes and encodes images, and reads encoded images from files or from memory."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import cv2
import numpy as np
from PIL import Image, ImageFile

from facenoise.progress import track, warn_once

CROP = 112  # The side of an aligned face, in pixels.
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
# Only the aligner reads the additional formats.
PHOTO_SUFFIXES = (*SUFFIXES, ".heic", ".heif", ".avif", ".gif", ".jfif", ".jp2")
# This dtype stores many strings in one compact array, without a Python object for each.
TEXT = np.dtypes.StringDType()
# `stream` reads this many images at once. More would save calls, but each may be a photo of many megabytes.
_STREAMED_AT_ONCE = 64
_CROP_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")  # Pillow's names for the formats of `SUFFIXES`.
CANNOT_OPEN = "cannot be opened"


class BadImage(Exception):
    """An image cannot be used. The message is the reason, worded to follow the image's name."""


class WrongSize(BadImage):
    """The image is intact but has the wrong size, most likely because it was never aligned."""

    def __init__(self, size: tuple[int, int], wanted: tuple[int, int]) -> None:
        super().__init__(f"is {size[0]}×{size[1]}, not an aligned {wanted[0]}×{wanted[1]} crop")


class CannotOpen(BadImage):
    """The system could not read the file. The image itself may be intact, so a later try may succeed."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{CANNOT_OPEN}: {cause}")


class Unread(bytes):
    """A placeholder for the bytes of an unreadable file. It is empty, and decoding it raises `CannotOpen`."""

    cause: str  # The system's message, such as "Permission denied".


def read_file(path: Path) -> bytes:
    """Return the bytes of a file, or an `Unread` if the system cannot read it."""
    try:
        return path.read_bytes()
    except OSError as error:
        unread = Unread()
        unread.cause = error.strerror or str(error)
        return unread


def require_read(data: bytes) -> None:
    """Raise `CannotOpen` if `data` is the placeholder for an unreadable file."""
    if isinstance(data, Unread):
        raise CannotOpen(data.cause)


def read_header(data: bytes, formats: tuple[str, ...] | None = None) -> ImageFile.ImageFile | None:
    """Open an encoded image without decoding its pixels. Return None unless it is in one of Pillow's `formats`."""
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def size_of(data: bytes) -> tuple[int, int]:
    """Return (width, height) from the header alone, so that a huge image can be refused before it is decoded.

    Raises:
        BadImage: If `data` is not an image.
    """
    require_read(data)
    header = read_header(data)
    if header is None:
        raise BadImage("is not a readable image")
    return header.size


def suffix_of(data: bytes) -> str:
    """Return the file suffix for an encoded image's format, or .jpg if the format is unknown."""
    header = read_header(data)
    return ".jpg" if header is None or header.format == "JPEG" else f".{header.format}".lower()


def decode(data: bytes, size: tuple[int, int] = (CROP, CROP)) -> np.ndarray:
    """Decode an image to (height, width, 3) uint8 RGB.

    Raises:
        WrongSize: If its (width, height) is not `size`. Resizing an unaligned photo would silently cost accuracy.
        BadImage: If it cannot be decoded.
    """
    return cv2.cvtColor(_decode(data, size, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def decode_grey(data: bytes) -> np.ndarray:
    """Decode a crop to (112, 112) uint8 grey levels. It raises the same errors as `decode`."""
    return _decode(data, (CROP, CROP), cv2.IMREAD_GRAYSCALE)


def _decode(data: bytes, size: tuple[int, int], mode: int) -> np.ndarray:
    found = size_of(data)
    if found != size:
        raise WrongSize(found, size)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), mode | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise BadImage("is damaged or cut short")
    return pixels


def decoding_error(data: bytes) -> BadImage | None:
    """Return the reason why `data` cannot be decoded as a 112×112 image, or None if it can be."""
    try:
        decode(data)
    except BadImage as error:
        return error.with_traceback(None)  # The traceback would keep the image in memory.
    return None


def encode(rgb: np.ndarray, suffix: str, *options: int) -> bytes:
    """Encode (height, width, 3) uint8 RGB as a file with this `suffix`. The `options` are OpenCV's."""
    _, encoded = cv2.imencode(suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)
    return encoded.tobytes()


def encode_jpeg(rgb: np.ndarray, quality: int = 95) -> bytes:
    """Encode (height, width, 3) uint8 RGB as a JPEG file."""
    return encode(rgb, ".jpg", cv2.IMWRITE_JPEG_QUALITY, quality)


def encode_png(rgb: np.ndarray) -> bytes:
    """Encode (height, width, 3) uint8 RGB as a PNG file."""
    return encode(rgb, ".png")


def checksum_of(encoded: bytes) -> bytes:
    """Return the first 64 bits of an encoded image's SHA-256."""
    return hashlib.sha256(encoded).digest()[:8]


def evenly_spaced(total: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced positions from 0 to `total` - 1."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(np.int64)


class Contents(NamedTuple):
    """The checksums and the sizes of N encoded images."""

    checksums: np.ndarray  # (N,) each image's `checksum_of`, as a little-endian number.
    sizes: np.ndarray  # (N,) each image's size in bytes.


class Images(ABC):
    """A collection of encoded images, addressed by position."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, positions: np.ndarray) -> list[bytes]:
        """Return the encoded images at `positions`, in that order. An unreadable file gives an `Unread`."""

    @abstractmethod
    def name(self, position: int) -> str:
        """Return the name by which a user can find the image: a relative path, or a record's key."""

    def names(self, positions: np.ndarray) -> np.ndarray:
        """Return the `name` of each of `positions`, as an array of text."""
        return np.array([self.name(position) for position in positions], TEXT)

    def source_name(self, position: int) -> str:
        """Return the image's name in tables and reports: the file that it was packed from if known, or else `name`."""
        return self.name(position)

    def source_names(self, positions: np.ndarray) -> list[str]:
        """Return the `source_name` of each of `positions`."""
        return [self.source_name(position) for position in positions.tolist()]

    def file(self, position: int) -> Path | None:
        """Return the image's file, or None if the image is not a separate file."""
        return None

    def previews(self, positions: np.ndarray) -> list[bytes]:
        """Return the images to show on a page. Unlike `read`, this may give a substitute for a missing crop."""
        return self.read(positions)

    @cached_property
    def contents(self) -> Contents:
        """The checksums and sizes. The first use reads every image, and warns about unreadable files."""
        return self._read_all(lambda position, encoded: None)

    def find_crops(self) -> np.ndarray:
        """Return (N,) whether each image is 112×112 in a format that `decode` reads, judging by its header.

        The same pass fills in `contents`, so that the set is read only once.
        """
        is_crop = np.ones(len(self), bool)
        # Crops from one encoder share their JPEG header, and comparing it is much faster than parsing it.
        known_header: tuple[bytes, ...] = ()

        def look(position: int, encoded: bytes) -> None:
            nonlocal known_header
            if encoded.startswith(known_header):
                return
            header = read_header(encoded, _CROP_FORMATS)
            if header is None or header.size != (CROP, CROP):
                is_crop[position] = False
            elif header.format == "JPEG" and header.fp:
                known_header = (encoded[: header.fp.tell()],)

        self.contents = self._read_all(look)
        return is_crop

    def _read_all(self, look: Callable[[int, bytes], None]) -> Contents:
        """Read every image, and call `look` with its position and its bytes."""
        contents = Contents(np.empty(len(self), "<u8"), np.empty(len(self), np.int64))
        unread_count = 0
        example = ""
        for position, encoded in track(self.stream(np.arange(len(self))), len(self), "Taking checksums"):
            contents.checksums[position] = int.from_bytes(checksum_of(encoded), "little")
            contents.sizes[position] = len(encoded)
            look(position, encoded)
            if isinstance(encoded, Unread):
                unread_count += 1
                example = example or f"{self.name(position)} ({encoded.cause})"
        if unread_count:
            warn_once(f"Files that {CANNOT_OPEN}: {unread_count:,}, such as {example}.")
        return contents

    def array(self) -> np.ndarray | None:
        """Return all the images as (N, H, W, 3) RGB if they are held decoded, and otherwise None."""
        return None

    def stream(self, positions: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Yield the position and the bytes of each image, in bounded memory."""
        for start in range(0, len(positions), _STREAMED_AT_ONCE):
            chunk = positions[start : start + _STREAMED_AT_ONCE]
            yield from zip(chunk.tolist(), self.read(chunk), strict=True)

    def spread(self, count: int) -> np.ndarray:
        """Return up to `count` evenly spaced positions, for spot checks."""
        return evenly_spaced(len(self), count)


class FileImages(Images):
    """Images that are separate files. `paths` is an array of text. Each path is absolute or relative to `root`."""

    def __init__(self, root: Path, paths: np.ndarray) -> None:
        self.root = root
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, positions: np.ndarray) -> list[bytes]:
        return [read_file(self.root / path) for path in self.paths[positions]]

    def name(self, position: int) -> str:
        return str(self.paths[position])

    def names(self, positions: np.ndarray) -> np.ndarray:
        return self.paths[positions]

    def file(self, position: int) -> Path:
        return self.root / self.name(position)


_Photos = TypeVar("_Photos", bound=Images)


class PhotoCrops(Images, Generic[_Photos]):
    """The crop of each of the `photos`, under the photo's name. A subclass defines how the crops are read."""

    def __init__(self, photos: _Photos) -> None:
        self.photos = photos

    def __len__(self) -> int:
        return len(self.photos)

    def name(self, position: int) -> str:
        return self.photos.name(position)

    def names(self, positions: np.ndarray) -> np.ndarray:
        return self.photos.names(positions)

    def source_name(self, position: int) -> str:
        return self.photos.source_name(position)

    def source_names(self, positions: np.ndarray) -> list[str]:
        return self.photos.source_names(positions)


class MemoryImages(Images):
    """Encoded images held in a list. This suits only small sets, such as pair sets and the demo."""

    def __init__(self, encoded: Sequence[bytes], names: Sequence[str] | None = None) -> None:
        self.encoded = encoded
        self.titles = names

    def __len__(self) -> int:
        return len(self.encoded)

    def read(self, positions: np.ndarray) -> list[bytes]:
        return [self.encoded[i] for i in positions]

    def name(self, position: int) -> str:
        return self.titles[position] if self.titles else f"image {position}"


class ArrayImages(Images):
    """Decoded (N, H, W, 3) uint8 RGB images, such as CIFAR's. Each is named by `origin` and its position."""

    def __init__(self, pixels: np.ndarray, origin: str) -> None:
        self.pixels = pixels
        self.origin = origin

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, positions: np.ndarray) -> list[bytes]:
        return [encode_png(rgb) for rgb in self.pixels[positions]]

    def name(self, position: int) -> str:
        return f"{self.origin}#{position}"

    def array(self) -> np.ndarray:
        return self.pixels


class Selection(Images):
    """The images at chosen `positions` of one or more sources. The positions count through the sources in order."""

    def __init__(self, sources: Sequence[Images], positions: np.ndarray) -> None:
        self.sources = sources
        self.positions = positions
        self.starts = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return len(self.positions)

    def read(self, positions: np.ndarray) -> list[bytes]:
        chosen = self.positions[positions]
        owners = np.searchsorted(self.starts, chosen, side="right") - 1
        by_source = {}
        for owner in set(owners):
            in_source = chosen[owners == owner] - self.starts[owner]
            by_source[owner] = iter(self.sources[owner].read(in_source))
        return [next(by_source[owner]) for owner in owners]

    def name(self, position: int) -> str:
        source, in_source = self._locate(position)
        return source.name(in_source)

    def source_name(self, position: int) -> str:
        source, in_source = self._locate(position)
        return source.source_name(in_source)

    def file(self, position: int) -> Path | None:
        source, in_source = self._locate(position)
        return source.file(in_source)

    def _locate(self, position: int) -> tuple[Images, int]:
        """Return the source that holds an image, and the image's position in that source."""
        chosen = self.positions[position]
        owner = np.searchsorted(self.starts, chosen, side="right") - 1
        return self.sources[owner], int(chosen - self.starts[owner])

    def names(self, positions: np.ndarray) -> np.ndarray:
        chosen = self.positions[positions]
        names = np.empty(len(positions), TEXT)
        for source, start in zip(self.sources, self.starts, strict=False):
            own = (chosen >= start) & (chosen < start + len(source))
            names[own] = source.names(chosen[own] - start)
        return names

    def array(self) -> np.ndarray | None:
        arrays = [pixels for source in self.sources if (pixels := source.array()) is not None]
        return np.concatenate(arrays)[self.positions] if len(arrays) == len(self.sources) else None
