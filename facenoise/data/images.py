"""Encoded images: decoding them, and the places that they are kept."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

CROP = 112
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
# One compact array instead of a Python object per image.
TEXT = np.dtypes.StringDType()


class BadImage(Exception):
    """One image cannot be used. The message is the reason, worded to follow the image's name."""


class WrongSize(BadImage):
    def __init__(self, size: tuple[int, int], wanted: tuple[int, int]) -> None:
        super().__init__(f"is {size[0]}×{size[1]}, not an aligned {wanted[0]}×{wanted[1]} crop")


def size_of(data: bytes) -> tuple[int, int]:
    """(width, height) from the header alone, so that a huge image is refused before it is decoded."""
    try:
        return Image.open(io.BytesIO(data)).size
    except (OSError, ValueError, Image.DecompressionBombError):
        raise BadImage("is not a readable image") from None


def decode(data: bytes, size: tuple[int, int] = (CROP, CROP)) -> np.ndarray:
    """(height, width, 3) uint8 RGB. Nothing is resized: an unaligned photo would silently cost accuracy."""
    if (found := size_of(data)) != size:
        raise WrongSize(found, size)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise BadImage("is damaged or cut short")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def encode_jpeg(rgb: np.ndarray, quality: int = 95) -> bytes:
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def encode_png(rgb: np.ndarray) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes()


class Images(ABC):
    """Encoded images, addressed by position."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, positions: np.ndarray) -> list[bytes]: ...

    @abstractmethod
    def name(self, position: int) -> str:
        """What a user needs to find the image: a relative path, or a record's key."""

    def names(self, positions: np.ndarray) -> np.ndarray:
        return np.array([self.name(position) for position in positions], TEXT)

    def array(self) -> np.ndarray | None:
        """(N, H, W, 3) RGB, if the images are held decoded."""
        return None

    def stream(self, positions: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """(position, bytes) for any number of images, in bounded memory."""
        for start in range(0, len(positions), 256):
            chunk = positions[start : start + 256]
            yield from zip(chunk.tolist(), self.read(chunk), strict=True)

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` evenly spaced positions, for spot checks."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(np.int64)


class FileImages(Images):
    def __init__(self, root: Path, paths: np.ndarray) -> None:
        self.root, self.paths = root, paths

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, positions: np.ndarray) -> list[bytes]:
        return [self._read(path) for path in self.paths[positions]]

    def _read(self, path: str) -> bytes:
        try:
            return (self.root / path).read_bytes()
        except (FileNotFoundError, PermissionError):
            return b""  # Fails to decode, so it is counted and named like any other bad image.

    def name(self, position: int) -> str:
        return str(self.paths[position])

    def names(self, positions: np.ndarray) -> np.ndarray:
        return self.paths[positions]

    def missing(self) -> np.ndarray:
        return np.flatnonzero(np.fromiter((not (self.root / p).is_file() for p in self.paths), bool))


class MemoryImages(Images):
    """For small sets only: benchmarks and the demo."""

    def __init__(self, encoded: Sequence[bytes], names: Sequence[str] | None = None) -> None:
        self.encoded, self.titles = encoded, names

    def __len__(self) -> int:
        return len(self.encoded)

    def read(self, positions: np.ndarray) -> list[bytes]:
        return [self.encoded[i] for i in positions]

    def name(self, position: int) -> str:
        return self.titles[position] if self.titles else f"image {position}"


class ArrayImages(Images):
    def __init__(self, pixels: np.ndarray, origin: str) -> None:
        self.pixels, self.origin = pixels, origin

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, positions: np.ndarray) -> list[bytes]:
        return [encode_png(rgb) for rgb in self.pixels[positions]]

    def name(self, position: int) -> str:
        return f"{self.origin}#{position}"

    def array(self) -> np.ndarray:
        return self.pixels


class Selection(Images):
    """Chosen positions of one or more sources, which are numbered as if laid end to end."""

    def __init__(self, sources: Sequence[Images], positions: np.ndarray) -> None:
        self.sources, self.positions = sources, positions
        self.starts = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return len(self.positions)

    def read(self, positions: np.ndarray) -> list[bytes]:
        chosen = self.positions[positions]
        owners = np.searchsorted(self.starts, chosen, side="right") - 1
        parts = {i: iter(self.sources[i].read(chosen[owners == i] - self.starts[i])) for i in set(owners)}
        return [next(parts[owner]) for owner in owners]

    def names(self, positions: np.ndarray) -> np.ndarray:
        chosen, names = self.positions[positions], np.empty(len(positions), TEXT)
        for source, start in zip(self.sources, self.starts, strict=False):
            own = (chosen >= start) & (chosen < start + len(source))
            names[own] = source.names(chosen[own] - start)
        return names

    def array(self) -> np.ndarray | None:
        arrays = [array for source in self.sources if (array := source.array()) is not None]
        return np.concatenate(arrays)[self.positions] if len(arrays) == len(self.sources) else None

    def name(self, position: int) -> str:
        chosen = self.positions[position]
        owner = np.searchsorted(self.starts, chosen, side="right") - 1
        return self.sources[owner].name(int(chosen - self.starts[owner]))
