"""Caches the aligner's result for each photo, so that no photo is aligned twice."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.alignment.photo_faces import Box
from facenoise.caching import cache_subfolder, short_digest
from facenoise.data.images import checksum_of
from facenoise.files import staged

_VERSION = 3  # Increase this whenever the file format or the aligner's results change.
_CHECKSUM_BYTES = len(checksum_of(b""))
# A file describes each face by its box, its score and the length of its crop.
_FACE = np.dtype([("box", "<i2", 4), ("score", "<f4"), ("length", "<u4")])


class CroppedFace(NamedTuple):
    box: Box
    score: float
    crop: bytes


class Result(NamedTuple):
    """The result of aligning one photo. If it has no face and no problem, the photo was already an aligned crop."""

    faces: tuple[CroppedFace, ...] = ()  # The main face is the first.
    problem: str = ""  # The same text as in `Photo.problem`.

    @property
    def crop(self) -> bytes:
        """The crop of the main face, or empty bytes."""
        return self.faces[0].crop if self.faces else b""


class CropCache:
    """A cache with one file for each photo that was aligned with the locator of the given `identity`.

    Syncing millions of small files would be too slow, so a power cut can damage some files. Each file therefore starts
    with a checksum of its remaining bytes, which are the problem, a zero byte, the number of faces, their descriptions
    and their crops.
    """

    def __init__(self, identity: str) -> None:
        self.folder = cache_subfolder("crops", short_digest(f"{_VERSION} {identity}"))

    def get(self, key: int) -> Result | None:
        """Return the result stored under the 64-bit `key`, or None if it is absent or damaged."""
        try:
            stored = self._file(key).read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        if checksum_of(content) != stored[:_CHECKSUM_BYTES]:
            return None
        problem, _, rest = content.partition(b"\0")
        described = np.frombuffer(rest, _FACE, count=rest[0], offset=1)
        crops = io.BytesIO(rest[1 + described.nbytes :])
        faces = (CroppedFace(box, score, crops.read(length)) for box, score, length in described.tolist())
        return Result(tuple(faces), problem.decode())

    def put(self, key: int, result: Result) -> None:
        described = np.array([(face.box, face.score, len(face.crop)) for face in result.faces], _FACE)
        header = result.problem.encode() + bytes([0, len(described)]) + described.tobytes()
        content = b"".join([header, *(face.crop for face in result.faces)])
        with staged(self._file(key), durable=False) as scratch:
            scratch.write_bytes(checksum_of(content) + content)

    def _file(self, key: int) -> Path:
        name = f"{key:016x}"
        return self.folder / name[:3] / f"{name}.crop"
