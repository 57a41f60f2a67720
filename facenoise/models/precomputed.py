"""Finds a data set's or a pair set's images among embeddings that were computed elsewhere."""

import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from facenoise.data.dataset import distinct
from facenoise.data.formats.text import as_path, is_image_path
from facenoise.data.images import TEXT
from facenoise.errors import UserError, require

_Parts = tuple[str, ...]  # A path, split at its slashes.

# Each guess at how two sets of paths correspond costs a sort of all of them, so only the likeliest are tried.
_GUESSES_PER_ENDING = 4
_GUESSES = 8


class PrecomputedEmbeddings:
    """An .npz of `paths` (M,) and `embeddings` (M, d). An image matches the path that ends the same way.

    Raises:
        UserError: If the file lacks either array, or their shapes do not agree.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with np.load(path) as stored:
                self.paths = stored["paths"].astype(str)
                self.embeddings = np.asarray(stored["embeddings"], np.float32)
        except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"{path} must hold the arrays `paths` (text, not objects) and `embeddings` ({error}). Save it again."
            ) from None
        require(
            self.embeddings.ndim == 2 and self.paths.shape == self.embeddings.shape[:1],
            f"{path} has paths of shape {self.paths.shape} and embeddings of {self.embeddings.shape}: give each a row.",
        )

    def rows_of(self, names: np.ndarray) -> np.ndarray:
        """(N, d) for a whole data set's image names, with no Python object for each image.

        The stored paths and the names may start from different folders, as long as all differ in the same way.

        Raises:
            UserError: If an image has no embedding.
        """
        stored = np.strings.replace(self.paths.astype(TEXT), "\\", "/")
        best = np.full(len(names), -1)
        for name_prefix, stored_prefix in _guess_prefixes(str(names[0]), stored):
            renamed = (
                np.strings.replace(stored, stored_prefix, name_prefix, 1) if stored_prefix else name_prefix + stored
            )
            rows = _positions_in(renamed, names)
            if rows.min() >= 0:
                needs_no_copy = np.array_equal(rows, np.arange(len(stored)))
                return self.embeddings if needs_no_copy else self.embeddings[rows]
            if (rows >= 0).sum() > (best >= 0).sum():
                best = rows
        raise UserError(
            f"{self.path} has no embedding for {(best < 0).sum():,} of {len(names):,} images, such as "
            f"{names[best.argmin()]}. Its paths look like {stored[0] if len(stored) else 'nothing'}."
        )

    def rows_of_listed(self, paths: list[str], name: str) -> np.ndarray:
        """(len(paths), d) for the images of the pair set `name`, whose paths may lack their suffix.

        Raises:
            UserError: If an image matches no stored path, or several.
        """
        by_whole_path: dict[_Parts, int] = {}
        by_ending: defaultdict[_Parts, list[int]] = defaultdict(list)
        for row, parts in enumerate(map(_parts, self.paths)):
            by_whole_path[parts] = row
            for ending in _endings(parts):
                by_ending[ending].append(row)

        def matches(parts: _Parts) -> list[int]:
            if parts in by_whole_path:
                return [by_whole_path[parts]]
            if parts in by_ending:  # The stored path is the longer: absolute, say.
                return by_ending[parts]
            for ending in _endings(parts):  # The listed path is the longer, as ../Data/Images/… is.
                if ending in by_whole_path:
                    return [by_whole_path[ending]]
            return []

        rows = []
        for path in paths:
            found = matches(_parts(path))
            require(
                len(found) == 1,
                f"{self.path} has {len(found)} embeddings for {path}, and {name} needs exactly one.",
            )
            rows += found
        return self.embeddings[rows]


def _guess_prefixes(name: str, stored: np.ndarray) -> list[tuple[str, str]]:
    """(start of `name`, start of a stored path) wherever the rest of the two is equal. The longest rest is first."""
    guesses = []
    for parts in _endings(tuple(name.split("/"))):
        if not parts[0]:  # The name is absolute.
            continue
        ending = "/".join(parts)
        alike = stored[(stored == ending) | np.strings.endswith(stored, "/" + ending)]
        guesses += [(name.removesuffix(ending), path.removesuffix(ending)) for path in alike[:_GUESSES_PER_ENDING]]
    return guesses[:_GUESSES]


def _positions_in(available: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands in `available`, or -1."""
    keys, codes = distinct(np.concatenate([available, wanted]))
    position_of_key = np.full(len(keys), -1)
    position_of_key[codes[: len(available)]] = np.arange(len(available))
    return position_of_key[codes[len(available) :]]


def _parts(path: str) -> _Parts:
    """Without the suffix, which some protocols leave out."""
    if is_image_path(path):
        path = path.rpartition(".")[0]
    return tuple(as_path(path).split("/"))


def _endings(parts: _Parts) -> list[_Parts]:
    """a/b/c, then b/c, then c."""
    return [parts[start:] for start in range(len(parts))]
