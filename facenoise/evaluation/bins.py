"""InsightFace's .bin benchmarks: a pickle of (2P encoded images, P booleans)."""

import hashlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.data.images import MemoryImages
from facenoise.errors import UserError, require
from facenoise.evaluation.benchmark import Benchmark, assign_folds
from facenoise.files import staged


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code
        if self.code not in ("b1", "u1", "i1", "i4", "i8"):
            raise pickle.UnpicklingError(f"it holds an array of type {self.code!r}")

    def __setstate__(self, state: object) -> None:
        """Byte order does not matter to single bytes, nor to whether a number is zero."""


class _Array:
    """Stands in for numpy's arrays, whose own constructors can be made to read any memory address."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.values = _values(state[-1], state[-3])


def _values(data: bytes, dtype: _Dtype, *_: object) -> np.ndarray:
    return np.frombuffer(data, _Dtype(dtype.code).code)


_STAND_INS = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _values(data, dtype)[0],
    "numpy.core.numeric._frombuffer": _values,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _STAND_INS[f"{module.replace('._core', '.core')}.{name}"]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code") from None


def _plain(item: Any) -> Any:
    return item.values if isinstance(item, _Array) else item


def read_bin(path: Path) -> Benchmark:
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        try:
            items, flags = _Unpickler(file, encoding="bytes").load()
            encoded = [memoryview(_plain(item)).tobytes() for item in items]
            same = np.array(_plain(flags), np.int64).ravel() > 0
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(
                f"{path} is not a whole .bin benchmark of images and booleans: {error}. Get another copy."
            ) from None
    require(
        len(encoded) == 2 * len(same),
        f"{path} has {len(encoded)} images for {len(same)} pairs, and needs two for each. Get another copy.",
    )
    # The official files repeat an image for each pair that it is in.
    positions: dict[bytes, int] = {}
    pairs = np.array([positions.setdefault(data, len(positions)) for data in encoded]).reshape(-1, 2)
    return Benchmark(path.stem, MemoryImages(list(positions)), pairs, same, assign_folds(same, path), sha256)


def write_bin(benchmark: Benchmark, path: Path) -> None:
    """Pairs go fold by fold, as every reader of a .bin takes contiguous folds."""
    order = np.argsort(benchmark.folds, kind="stable")
    encoded = benchmark.images.read(benchmark.pairs[order].ravel())
    with staged(path) as scratch, scratch.open("wb") as file:
        pickle.dump((encoded, benchmark.same[order].tolist()), file, protocol=4)
