"""Opens a benchmark as a data set, in which the images are labelled by person."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset, distinct, remap
from facenoise.data.formats import text
from facenoise.data.formats.folders import subfolders, unwrap
from facenoise.data.formats.opening import open_photos
from facenoise.data.formats.shard_sets import find_shards
from facenoise.data.images import TEXT, FileImages, Images
from facenoise.errors import require
from facenoise.evaluation.benchmark_files import cfp_protocol, open_pair_sets, protocol_files
from facenoise.evaluation.ijb import ijb_pair_lists
from facenoise.evaluation.pair_set import PairSet, linked_people, named_by_first_image
from facenoise.progress import log

_MAX_ODD_PAIRS = 0.01  # Folders are people if all but this share of the pairs agree: a protocol has a few mistakes.
_MAX_IMAGE_FOLDERS = 3  # A pair list may lie beside a few folders of images. More folders than this are people.


def open_people(path: Path) -> Dataset:
    """Open the data set at `path` or, if it is a benchmark, its images labelled by person. They may be raw photos.

    Raises:
        UserError: If it is neither, or holds several benchmarks that do not share their images.
    """
    if not _is_benchmark(path):
        return open_photos(path, loose=True)
    pair_sets = open_pair_sets([path])
    if len(pair_sets) == 1 and pair_sets[0].templates:
        return pair_sets[0].as_dataset()
    images, pairs, same = _pooled(pair_sets, path)
    folders = _folder_of_each(images)
    if folders is not None and np.mean((folders[pairs[:, 0]] == folders[pairs[:, 1]]) != same) <= _MAX_ODD_PAIRS:
        log.info("%s is a benchmark. Each of its folders is taken for a person.", path)
        return Dataset(images, *remap(folders))

    log.info("%s is a benchmark with no names. Its same-person pairs link images into people.", path)
    return named_by_first_image(images, linked_people(pairs, same, len(images)))


def _is_benchmark(path: Path) -> bool:
    if path.is_dir():
        has_records = any(path.glob("*.rec"))  # InsightFace's sets come with .bin files.
        has_people = len(subfolders(unwrap(path))) > _MAX_IMAGE_FOLDERS
        return bool(cfp_protocol(path) or ijb_pair_lists(path)) or bool(
            protocol_files(path) and not (has_records or has_people)
        )
    if not path.is_file() or path.suffix.lower() in (".rec", ".idx") or find_shards(path):
        return False
    return (
        path.suffix.lower() in (".bin", ".mat")
        or text.images_in_first_row(path) != 1
        or path in protocol_files(path.parent)  # CALFW's and CPLFW's lines look like a training list's.
    )


def _pooled(pair_sets: Sequence[PairSet], path: Path) -> tuple[Images, np.ndarray, np.ndarray]:
    """Return the images, (P, 2) pairs and (P,) `same` of pair sets that share one folder, as CFP's two sets do."""
    first = pair_sets[0]
    if len(pair_sets) == 1:
        return first.images, first.pairs, first.same
    roots = {each.images.root if isinstance(each.images, FileImages) else None for each in pair_sets}
    root = roots.pop()
    names = ", ".join(each.name for each in pair_sets)
    require(root and not roots, f"{path} holds several benchmarks: {names}. Give one benchmark's file.")
    assert root is not None
    paths, positions = distinct(np.concatenate([each.images.names(each.pairs.ravel()) for each in pair_sets]))
    return FileImages(root, paths), positions.reshape(-1, 2), np.concatenate([each.same for each in pair_sets])


def _folder_of_each(images: Images) -> np.ndarray | None:
    """Return (N,) each image's first folder below the common folder, or None if some image has no such folder."""
    if not isinstance(images, FileImages):
        return None
    paths = images.paths.tolist()
    shared = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071
    parts = [path.removeprefix(f"{shared}/").split("/") for path in paths]
    return np.array([part[0] for part in parts], TEXT) if min(map(len, parts)) > 1 else None
