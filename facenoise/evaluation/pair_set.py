"""The pairs of a verification benchmark, whatever file they came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from facenoise.data.dataset import Dataset, distinct
from facenoise.data.formats.folders import PROBED_PATHS, find_root
from facenoise.data.formats.opening import require_files
from facenoise.data.formats.text import is_image_path
from facenoise.data.images import CROP, SUFFIXES, TEXT, BadImage, CannotOpen, FileImages, Images, WrongSize, decode
from facenoise.data.placement import check_placement
from facenoise.errors import UserError, require

FOLDS = 10
# If a contiguous fold's share of same-person pairs differs from the whole set's by more than this, the list groups
# those pairs together. A lower limit would also catch small lists that are merely shuffled.
_MAX_SKEW = 0.2
_SPOT_CHECK_STEP = 1000  # A set of templates has up to half a million images, so one in this many is checked.
_ALIGN_FIRST = "`facenoise import-pairs` aligns a benchmark."
_CURES = {WrongSize: _ALIGN_FIRST, CannotOpen: "Make it readable.", BadImage: "Restore it."}


@dataclass(frozen=True)
class ListedImages:
    """The images that a protocol names. They are found only when needed, since an .npz needs no image files."""

    folder: Path
    paths: list[str]  # A path has no suffix if the protocol gives none.

    def find(self) -> Images:
        """Return the files, from `folder` or a folder just below it. Raise `UserError` if any is missing."""
        require(self.folder.is_dir(), f"{self.folder}, which should hold the listed images, does not exist.")
        suffixes = [""] if is_image_path(self.paths[0]) else [*SUFFIXES, ".JPG", ".PNG"]
        for suffix in suffixes:
            root = find_root(self.folder, [path + suffix for path in self.paths[:PROBED_PATHS]])
            if root:
                images = FileImages(root, np.array(self.paths, TEXT) + suffix)
                require_files(images)
                return images
        raise UserError(
            f"{self.paths[0]} is not in {self.folder} or in a folder just below it. Put the list beside its images."
        )


@dataclass(frozen=True)
class Templates:
    """Sets of images. Each set is compared as a whole, by the weighted sum of its images' embeddings.

    Attributes:
        of_image: (N,) each image's template, from 0 up.
        weights: (N,) each image's weight in its template.
    """

    of_image: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return int(self.of_image.max()) + 1

    def weightiest(self, template: int) -> int:
        """Return the image that has the largest weight in `template`."""
        return int(np.argmax(np.where(self.of_image == template, self.weights, -np.inf)))


@dataclass(frozen=True)
class PairSet:
    """P pairs of images. Each pair shows one person or two.

    Attributes:
        name: The name in results, such as "lfw".
        source: The distinct images, or the list of their paths.
        pairs: (P, 2) positions among the images, or among the `templates`.
        same: (P,) bool, whether the pair shows one person.
        folds: (P,) each pair's fold, from 0 up.
        sha256: The hash of a .bin file. Different files circulate under the same name.
        templates: The sets of images that the pairs compare, as in IJB. None if they compare single images.
    """

    name: str
    source: Images | ListedImages
    pairs: np.ndarray
    same: np.ndarray
    folds: np.ndarray
    sha256: str | None = None
    templates: Templates | None = None

    @cached_property
    def images(self) -> Images:
        """The images. Listed files are found on first use, which raises `UserError` if any is missing."""
        return self.source.find() if isinstance(self.source, ListedImages) else self.source

    @cached_property
    def _aligned_images(self) -> Images:
        """The images, after one check of their alignment. IJB's are not checked, since its landmarks align them."""
        if not self.templates:
            check_placement(self.images, _ALIGN_FIRST, prefix=f"{self.name}: ")
        return self.images

    def decode(self, size: tuple[int, int] = (CROP, CROP), part: slice = slice(None)) -> Iterator[np.ndarray]:
        """Yield the images in the slice `part` in order, each as (height, width, 3) uint8 RGB.

        Raises:
            UserError: If an image is damaged or is not of `size`. Skipping it would change the benchmark.
                Also if the images are 112×112, but their faces are not where aligned crops have them.
        """
        for position, data in self._aligned_images.stream(np.arange(len(self.images))[part]):
            try:
                yield decode(data, size)
            except BadImage as error:
                cure = _CURES[type(error)]
                raise UserError(f"{self.name}: {self.images.name(position)} {error}. {cure}") from None

    def as_dataset(self) -> Dataset:
        """Return the images, labelled by person as far as the same-person pairs link them."""
        if not self.templates:
            return named_by_first_image(self.images, linked_people(self.pairs, self.same, len(self.images)))
        person_of_template = linked_people(self.pairs, self.same, len(self.templates))
        return named_by_first_image(self.images, person_of_template[self.templates.of_image])

    def check_images(self) -> None:
        """Raise `UserError` unless every image is a readable 112×112 crop. Templates get only a spot check."""
        for _ in self.decode(part=slice(None, None, _SPOT_CHECK_STEP if self.templates else 1)):
            pass


def from_paths(
    name: str,
    file: Path,
    pairs: Sequence[tuple[str, str]],
    same: Sequence[bool],
    folds: Sequence[int] | None = None,
    folder: Path | None = None,
) -> PairSet:
    """Return the pair set that a protocol lists.

    Args:
        name: The name in results.
        file: The protocol's file.
        pairs: The two paths of each pair.
        same: Whether each pair shows one person.
        folds: Each pair's fold, if the protocol defines them.
        folder: The images' folder. The default is the folder of `file`.

    Raises:
        UserError: If there are too few pairs for ten folds.
    """
    is_same = np.array(same, bool)
    default_folds = assign_folds(is_same, file)  # This also refuses too few pairs.
    paths, positions = distinct(np.array(pairs, TEXT).ravel())
    source = ListedImages(folder or file.parent, paths.tolist())
    return PairSet(name, source, positions.reshape(-1, 2), is_same, default_folds if folds is None else np.array(folds))


def assign_folds(same: np.ndarray, origin: Path) -> np.ndarray:
    """Return (P,) folds for pairs whose protocol defines none.

    They are contiguous tenths, as published figures use, unless same-person pairs are grouped together. Then fold k is
    the k-th tenth of the same-person pairs with the k-th tenth of the others.

    Raises:
        UserError: If there are under ten pairs of either kind. The message names `origin`.
    """
    require(
        min(same.sum(), (~same).sum()) >= FOLDS,
        f"{origin} has {same.sum()} same-person pairs and {(~same).sum()} others. "
        f"Ten-fold verification needs at least {FOLDS} of each.",
    )
    folds = _tenths(len(same))
    same_shares = np.bincount(folds, weights=same) / np.bincount(folds)
    has_one_kind = same_shares.min() == 0 or same_shares.max() == 1
    is_skewed = np.abs(same_shares - same.mean()).max() > _MAX_SKEW
    if has_one_kind or is_skewed:
        folds[same] = _tenths(same.sum())
        folds[~same] = _tenths((~same).sum())
    return folds


def _tenths(count: int) -> np.ndarray:
    """Return (count,) contiguous folds. The first folds take the remainder."""
    sizes = count // FOLDS + (np.arange(FOLDS) < count % FOLDS)
    return np.repeat(np.arange(FOLDS, dtype=np.int8), sizes)


def linked_people(pairs: np.ndarray, same: np.ndarray, images: int) -> np.ndarray:
    """Return (images,) a person number for each image, as far as the (P, 2) `pairs` that are (P,) `same` link them."""
    links = coo_array((np.ones(same.sum()), tuple(pairs[same].T)), shape=(images, images))
    return connected_components(links, directed=False)[1]


def named_by_first_image(images: Images, labels: np.ndarray) -> Dataset:
    """Return a data set with the (N,) `labels`, in which each person is named after their first image."""
    _, first_images = np.unique(labels, return_index=True)
    return Dataset(images, labels.astype(np.int32), images.names(first_images))
