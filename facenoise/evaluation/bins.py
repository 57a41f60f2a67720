"""Reads and writes InsightFace's .bin benchmarks. Each is a pickle of (2P encoded images, P booleans)."""

import pickle
from pathlib import Path

import numpy as np

from facenoise.data.formats.pickles import plain, unpickle
from facenoise.data.images import MemoryImages
from facenoise.errors import UserError, require
from facenoise.evaluation.pair_set import PairSet, assign_folds
from facenoise.files import sha256_of, staged


def read_bin(path: Path) -> PairSet:
    """Return the pair set in a .bin file, with its images in memory. Reading runs no code from the file.

    Raises:
        UserError: If the file is damaged, holds anything else, or has too few pairs for ten folds.
    """
    with path.open("rb") as file:
        try:
            images, flags = unpickle(file)
            items = list(images)
            # Many pairs may share one object, which is then converted only once.
            distinct_items = {id(item): item for item in items}
            converted = {key: memoryview(plain(item)).tobytes() for key, item in distinct_items.items()}
            encoded = [converted[id(item)] for item in items]
            same = np.array(plain(flags), np.int64).ravel() > 0
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(
                f"{path} is not a whole .bin benchmark of images and booleans: {error}. Get another copy."
            ) from None
    require(
        len(encoded) == 2 * len(same),
        f"{path} has {len(encoded)} images for {len(same)} pairs, and needs two for each. Get another copy.",
    )
    # The official files repeat an image for each pair that it is in.
    positions = {image: position for position, image in enumerate(dict.fromkeys(encoded))}
    pairs = np.array([positions[image] for image in encoded]).reshape(-1, 2)
    distinct_images = MemoryImages(list(positions))
    return PairSet(path.stem, distinct_images, pairs, same, assign_folds(same, path), sha256_of(path))


def write_bin(pair_set: PairSet, path: Path) -> None:
    """Write a .bin file. The pairs are ordered by fold, because every reader of a .bin assumes contiguous folds."""
    order = np.argsort(pair_set.folds, kind="stable")
    # The pickle stores a repeated object once, so each image takes space once however many pairs it is in.
    images = pair_set.images.read(np.arange(len(pair_set.images)))
    encoded = [images[position] for position in pair_set.pairs[order].ravel()]
    with staged(path) as scratch, scratch.open("wb") as file:
        pickle.dump((encoded, pair_set.same[order].tolist()), file, protocol=4)
