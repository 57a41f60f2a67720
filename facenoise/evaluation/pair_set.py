"""A verification benchmark, whatever file it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from facenoise.data.dataset import distinct
from facenoise.data.formats.folders import find_root
from facenoise.data.formats.sources import ALIGN_FIRST, require_files
from facenoise.data.formats.text import is_image_path
from facenoise.data.images import CROP, SUFFIXES, TEXT, BadImage, FileImages, Images, WrongSize, decode
from facenoise.errors import UserError, require

FOLDS = 10


@dataclass(frozen=True)
class ListedImages:
    """Images as a protocol names them. They are looked for only when needed: ready embeddings need none."""

    folder: Path
    paths: list[str]  # With no suffix, where the protocol gives none.

    def find(self) -> Images:
        for suffix in ("",) if is_image_path(self.paths[0]) else (*SUFFIXES, ".JPG", ".PNG"):
            if root := find_root(self.folder, [path + suffix for path in self.paths[:8]]):
                images = FileImages(root, np.array(self.paths, TEXT) + suffix)
                require_files(images)
                return images
        raise UserError(
            f"{self.paths[0]} is not in {self.folder} or in a folder just below it. Put the list beside its images."
        )


@dataclass(frozen=True)
class PairSet:
    name: str
    source: Images | ListedImages
    pairs: np.ndarray  # (P, 2) positions of images
    same: np.ndarray  # (P,) bool
    folds: np.ndarray  # (P,) from 0 up
    sha256: str | None = None  # Of a .bin: copies with one name differ.

    @cached_property
    def images(self) -> Images:
        return self.source.find() if isinstance(self.source, ListedImages) else self.source

    def decode(self, size: tuple[int, int] = (CROP, CROP), part: slice = slice(None)) -> Iterator[np.ndarray]:
        """Every image of `part` in order. A bad one is an error: skipping it would change the benchmark."""
        for position, data in self.images.stream(np.arange(len(self.images))[part]):
            try:
                yield decode(data, size)
            except BadImage as error:
                cure = ALIGN_FIRST if isinstance(error, WrongSize) else "Restore it."
                raise UserError(f"{self.name}: {self.images.name(position)} {error}. {cure}") from None

    def check_images(self) -> None:
        for _ in self.decode():
            pass


def from_paths(
    name: str, file: Path, pairs: Sequence[tuple[str, str]], same: Sequence[bool], folds: Sequence[int] | None = None
) -> PairSet:
    """A benchmark whose images lie beside `file`. Each is embedded once, however many pairs it is in."""
    is_same = np.array(same, bool)
    chosen = assign_folds(is_same, file)  # Also refuses too few pairs.
    paths, positions = distinct(np.array(pairs, TEXT).ravel())
    source = ListedImages(file.parent, paths.tolist())
    return PairSet(name, source, positions.reshape(-1, 2), is_same, chosen if folds is None else np.array(folds))


def assign_folds(same: np.ndarray, origin: Path) -> np.ndarray:
    """Ten contiguous folds, as published figures use, unless the pairs are grouped by kind.

    Then fold k is the k-th tenth of the same-person pairs with the k-th tenth of the others.
    """
    require(
        min(same.sum(), (~same).sum()) >= FOLDS,
        f"{origin} has {same.sum()} same-person pairs and {(~same).sum()} others. "
        f"Ten-fold verification needs at least {FOLDS} of each.",
    )
    folds = _tenths(len(same))
    shares = np.bincount(folds, same) / np.bincount(folds)
    if shares.min() == 0 or shares.max() == 1 or np.abs(shares - same.mean()).max() > 0.2:
        folds[same], folds[~same] = _tenths(same.sum()), _tenths((~same).sum())
    return folds


def _tenths(count: int) -> np.ndarray:
    return np.repeat(np.arange(FOLDS), count // FOLDS + (np.arange(FOLDS) < count % FOLDS))
