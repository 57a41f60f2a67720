"""Reads pickles of plain values and arrays, and refuses any pickle that could run code."""

import pickle
from typing import IO, Any

import numpy as np


class _Dtype:
    """A substitute for NumPy's dtypes that allows only plain numbers."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code
        if self.code not in ("b1", "u1", "i1", "i2", "i4", "i8", "f4", "f8"):
            raise pickle.UnpicklingError(f"it holds an array of type {self.code!r}")

    def __setstate__(self, state: object) -> None:
        """Ignore the stored byte order, because all the supported files are little-endian."""


class _Array:
    """A substitute for NumPy's arrays, whose real constructors can be made to read any memory address."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, by_column, data = state
        self.values = _values(data, dtype, shape, "F" if by_column else "C")


def _values(data: bytes, dtype: _Dtype, shape: Any = -1, order: Any = "C") -> np.ndarray:
    # The type is checked again, because a pickle can pass any object, or alter a checked object.
    checked = _Dtype(dtype.code)
    by_column = order in ("F", b"F")
    return np.frombuffer(data, checked.code).reshape(shape, order="F" if by_column else "C")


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
        numpy_1_module = module.replace("._core", ".core")
        try:
            return _STAND_INS[f"{numpy_1_module}.{name}"]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code") from None


def unpickle(file: IO[bytes]) -> Any:
    """Return a pickle's content. Python 2's strings become bytes. Pass each possible array through `plain`.

    Raises:
        pickle.UnpicklingError: If it holds more than plain values and arrays of numbers. A damaged file can raise
            nearly anything.
    """
    return _Unpickler(file, encoding="bytes").load()


def plain(item: Any) -> Any:
    """Return the NumPy array that an unpickled `item` stands for. Any other item is returned unchanged."""
    return item.values if isinstance(item, _Array) else item
