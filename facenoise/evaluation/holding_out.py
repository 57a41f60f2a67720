"""Takes some people out of a training set, and makes a verification benchmark of them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.formats.text import printable
from facenoise.data.formats.writing import write_set
from facenoise.data.images import BadImage, decode
from facenoise.errors import require
from facenoise.evaluation.bins import write_bin
from facenoise.evaluation.pair_set import FOLDS, PairSet, assign_folds
from facenoise.progress import log
from facenoise.seeding import generator

HELD_OUT = "held_out.bin"
_NAMES = "held_out.txt"
MOST_PEOPLE = 1000
# These limits keep a verification quick. The held-out people's extra photos are not trained on either.
_MOST_IMAGES = 4000
_MOST_EACH = 20
_MOST_MISMATCHES = 100_000
_PREFERRED_EACH = 5  # People with at least this many pictures are chosen first, because they give many more pairs.
_MISMATCHES_FOR_FAR = 10_000  # With this many, a FAR of 1e-3 allows ten false accepts.
_THUMBNAIL = (24, 24)
# Two crops count as one picture if their thumbnails correlate more than this. A few different photos do too, which
# costs only a few pairs.
_SAME_PICTURE = 0.93


def write_with_hold_out(
    data: Dataset,
    destination: Path,
    count: int,
    is_usable: np.ndarray | None = None,
    notes: Mapping[str, Iterable[str]] | None = None,
    *,
    bom: bool = False,
) -> dict[str, int]:
    """Write records without `count` people, and beside them a benchmark of those people and a list of their names.

    Args:
        data: Aligned crops, with one label for each person.
        destination: A new folder.
        count: The number of people to leave out. They are chosen at random, and are the same each time.
        is_usable: (N,) whether each image may be in the benchmark. By default all may.
        notes: The lines of each extra file, by its name.
        bom: Whether to start those files with a byte-order mark.

    Returns:
        The counts of `write_set`, and the numbers of `held_out_people` and `held_out_pairs`.

    Raises:
        UserError: If too few people have two pictures, too few would be left to train on, or there are too few pairs.
    """
    rng = generator(0, "hold-out")
    candidates = rng.permutation(len(data) if is_usable is None else np.flatnonzero(is_usable))
    sizes = np.bincount(data.labels[candidates], minlength=len(data.classes))
    most = min(np.count_nonzero(sizes >= 2), np.count_nonzero(data.class_sizes()) - 2)
    require(
        count <= most,
        f"--hold-out can be at most {max(most, 0)} for this set. Each of those people needs 2 different pictures, and "
        "2 people must be left to train on.",
    )
    people = rng.permutation(np.flatnonzero(sizes >= 2))
    people = people[np.argsort(sizes[people] < _PREFERRED_EACH, kind="stable")][:count]

    candidates = candidates[np.isin(data.labels[candidates], people)]
    each = min(_MOST_EACH, _MOST_IMAGES // count)
    chosen = np.sort(candidates[rank_in_class(data.labels[candidates]) < each])
    benchmark = _all_pairs(_distinct_pictures(data.select(chosen)), rng)
    rest = data.select(np.flatnonzero(~np.isin(data.labels, people)))
    notes = {**(notes or {}), _NAMES: (f"{printable(name)}\n" for name in data.classes[np.sort(people)])}
    counts = write_set(
        rest, destination, "records", notes, bom=bom, add_files=lambda folder: write_bin(benchmark, folder / HELD_OUT)
    )
    return counts | {"held_out_people": count, "held_out_pairs": len(benchmark.same)}


def _distinct_pictures(data: Dataset) -> Dataset:
    """Return the readable crops that are not a copy, or a mirrored copy, of an earlier one."""
    thumbnails = {}
    for position, encoded in data.images.stream(np.arange(len(data))):
        with suppress(BadImage):
            grey = cv2.cvtColor(decode(encoded), cv2.COLOR_RGB2GRAY)
            thumbnails[position] = cv2.resize(grey, _THUMBNAIL, interpolation=cv2.INTER_AREA)
    pixels = np.array(list(thumbnails.values()), np.float32).reshape(-1, *_THUMBNAIL)
    pixels -= pixels.mean((1, 2), keepdims=True)
    pixels /= np.linalg.norm(pixels, axis=(1, 2), keepdims=True).clip(min=1e-6)
    correlations = np.maximum(*(np.tensordot(pixels, other, ((1, 2), (1, 2))) for other in (pixels, pixels[..., ::-1])))
    is_copy = np.tril(correlations > _SAME_PICTURE, -1).any(1)
    return data.select(np.array(list(thumbnails), np.int64)[~is_copy])


def _all_pairs(data: Dataset, rng: np.random.Generator) -> PairSet:
    """Return every same-person pair, and every other pair up to a limit. No pair occurs twice."""
    pairs = np.transpose(np.triu_indices(len(data), 1))
    is_match = data.labels[pairs[:, 0]] == data.labels[pairs[:, 1]]
    matches = pairs[is_match]
    mismatches = pairs[rng.permutation(np.flatnonzero(~is_match))[:_MOST_MISMATCHES]]
    found = f"{len(matches):,} same-person pairs and {len(mismatches):,} others"
    require(
        min(len(matches), len(mismatches)) >= FOLDS,
        f"The held-out people give {found}, and a benchmark needs {FOLDS} of each. Raise --hold-out.",
    )
    if len(mismatches) < _MISMATCHES_FOR_FAR:
        log.warning(
            f"The held-out people give {found}. That is too few to measure TAR at a FAR of 0.001, which needs "
            f"{_MISMATCHES_FOR_FAR:,} others. Raise --hold-out if the set can spare the people."
        )
    same = np.arange(len(matches) + len(mismatches)) < len(matches)
    path = Path(HELD_OUT)
    return PairSet(path.stem, data.images, np.concatenate([matches, mismatches]), same, assign_folds(same, path))
