"""Caches the aligner's result for each photo, so that no photo is aligned twice."""

from pathlib import Path
from typing import NamedTuple

from facenoise.caching import cache_subfolder, short_digest
from facenoise.data.images import checksum_of
from facenoise.files import staged

_VERSION = 2  # Increase this whenever the file format or the aligner's results change.
_CHECKSUM_BYTES = len(checksum_of(b""))


class Result(NamedTuple):
    """The result of aligning one photo. If it has no crop and no problem, the photo was already an aligned crop."""

    crop: bytes = b""
    problem: str = ""  # The same text as in `Photo.problem`.


class CropCache:
    """A cache with one file for each photo that was aligned with the locator of the given `identity`.

    Syncing millions of small files would be too slow, so a power cut can damage some files. Each file therefore starts
    with a checksum of its remaining bytes, which are the problem, a zero byte and the crop.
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
        problem, _, crop = content.partition(b"\0")
        return Result(crop, problem.decode())

    def put(self, key: int, result: Result) -> None:
        content = result.problem.encode() + b"\0" + result.crop
        with staged(self._file(key), durable=False) as scratch:
            scratch.write_bytes(checksum_of(content) + content)

    def _file(self, key: int) -> Path:
        name = f"{key:016x}"
        return self.folder / name[:3] / f"{name}.crop"
