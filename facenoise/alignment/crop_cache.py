"""The aligner's result for each photo, kept in the cache so that no photo is aligned twice."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from facenoise.data.images import checksum_of
from facenoise.files import cache_subfolder, staged

_VERSION = 2  # Raise it whenever the files' format or the aligner's results change.
_CHECKSUM_BYTES = len(checksum_of(b""))


class Result(NamedTuple):
    """What became of one photo. If it has neither a crop nor a problem, it was an aligned crop already."""

    crop: bytes = b""
    problem: str = ""  # Worded as `Photo.problem` is.


class CropCache:
    """A file for each result of the locator that has the given `identity`.

    Syncing millions of small files would be too slow, so a power cut can damage some. Each file therefore starts with
    a checksum of the rest, which is the problem, a zero byte, and the crop.
    """

    def __init__(self, identity: str) -> None:
        self.folder = cache_subfolder("crops", hashlib.sha256(f"{_VERSION} {identity}".encode()).hexdigest()[:16])

    def get(self, key: int) -> Result | None:
        """The result that was stored under the 64-bit `key`, or None if it is absent or damaged."""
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
