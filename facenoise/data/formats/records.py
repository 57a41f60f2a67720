"""Opens and writes RecordIO data sets."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.formats import recordio
from facenoise.data.formats.record_index import load_index
from facenoise.data.formats.text import printable, refuse_lfs_pointer
from facenoise.data.images import CROP, TEXT, Images
from facenoise.errors import UserError, require
from facenoise.files import read_json, write_json
from facenoise.progress import log

LABEL_MAP = "label_map.json"
RECORD_FILES = ("train.rec", "train.idx", "train.lst")
# float32 holds every integer up to this value exactly.
_EXACT_IN_FLOAT32 = 1 << 24
# This many lines of train.lst are parsed at once.
_LISTED_AT_ONCE = 1 << 14


class RecordImages(Images):
    """The images in the .rec file `path`, given each one's key, byte offset and label."""

    def __init__(self, path: Path, keys: np.ndarray, offsets: np.ndarray, labels: np.ndarray) -> None:
        self.path = path
        self.keys = keys
        self.offsets = offsets
        self.labels = labels

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, positions: np.ndarray) -> list[bytes]:
        # The file is opened for each batch, so that loader processes do not share a file position.
        with self.path.open("rb") as file:
            try:
                return [recordio.read_record(file, offset)[1] for offset in self.offsets[positions].tolist()]
            except recordio.BrokenRecord as error:
                cure = "Run the command again when nothing is writing to it."
                raise UserError(f"{self.path} changed while in use: a record {error}. {cure}") from None

    def name(self, position: int) -> str:
        return f"{self.path.name}#{self.keys[position]}"

    def names(self, positions: np.ndarray) -> np.ndarray:
        return f"{self.path.name}#" + self.keys[positions].astype(TEXT)

    def source_name(self, position: int) -> str:
        source = "" if self._sources is None else str(self._sources[position])
        return source or self.name(position)

    def source_names(self, positions: np.ndarray) -> list[str]:
        names = self.names(positions).tolist()
        if self._sources is None:
            return names
        return [source or name for source, name in zip(self._sources[positions].tolist(), names, strict=True)]

    @cached_property
    def _sources(self) -> np.ndarray | None:
        """(N,) each image's source from train.lst, or None if facenoise did not write that file.

        Other tools' lists have different columns, and come without a label map.
        """
        listing = self.path.with_suffix(".lst")
        if not (_has_label_map(self.path) and listing.is_file()):
            return None
        try:
            return _read_sources(listing, self.keys, self.labels)
        except (ValueError, OverflowError):
            log.warning("%s does not list the records of %s, so images are named by key.", listing, self.path.name)
            return None


def _read_sources(listing: Path, keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (N,) the last column of train.lst. Raise `ValueError` if its keys and labels are not the given ones."""
    sources = np.empty(len(keys), TEXT)
    with listing.open(encoding="utf-8-sig") as file:
        lines = filter(None, map(str.strip, file))
        for start in range(0, len(keys), _LISTED_AT_ONCE):
            part = slice(start, start + _LISTED_AT_ONCE)
            tab = np.array("\t", TEXT)
            key, _, rest = np.strings.partition(np.array(list(islice(lines, _LISTED_AT_ONCE)), TEXT), tab)
            label, _, source = np.strings.partition(rest, tab)
            if not (
                np.array_equal(key.astype(np.int64), keys[part])
                and np.array_equal(label.astype(np.int64), labels[part])
            ):
                raise ValueError(listing)
            # A source such as old.rec#7 is dropped, because it would be mistaken for a key in this file.
            sources[part] = np.where(np.strings.endswith(np.strings.rstrip(source, "0123456789"), ".rec#"), "", source)
        if next(lines, None):
            raise ValueError(listing)
    return sources


def open_records(path: Path, index_folder: Path | None = None) -> Dataset:
    """Open the data set in a .rec file. `path` is that file or its .idx. `index_folder` goes to `load_index`.

    Raises:
        UserError: If either file is missing or damaged, or the label map beside them belongs to other data.
    """
    rec = path.with_suffix(".rec")
    idx = path.with_suffix(".idx")
    for needed in (rec, idx):
        require(needed.is_file(), f"{needed} is missing. A .rec file and its .idx must lie side by side.")
        refuse_lfs_pointer(needed)
    index = load_index(rec, idx, index_folder)
    classes = _class_names(rec, index.classes)
    faults = _check_property(rec.with_name("property"), len(classes))
    return Dataset(RecordImages(rec, index.keys, index.offsets, index.labels), index.labels, classes, faults)


def _has_label_map(rec: Path) -> bool:
    """Return whether `rec` has a label map from facenoise.

    Other tools also write a label_map.json, which is ignored. A damaged file counts as a label map, so that the damage
    is reported.
    """
    label_map = rec.with_name(LABEL_MAP)
    if rec.name != "train.rec" or not label_map.is_file():
        return False
    try:
        content = json.loads(label_map.read_bytes())
    except ValueError:
        return True
    return isinstance(content, dict) and "format" in content


def _class_names(rec: Path, stored_labels: np.ndarray) -> np.ndarray:
    """Return the class name of each of the sorted `stored_labels`. Without a label map, it is the number as text."""
    if not _has_label_map(rec):
        return stored_labels.astype(TEXT)
    label_map = rec.with_name(LABEL_MAP)
    names = read_label_map(label_map)
    require(
        stored_labels[-1] < len(names),
        f"{label_map} names {len(names)} classes, but {rec.name} has the label {stored_labels[-1]}. "
        "It belongs to other data: remove it.",
    )
    return names[stored_labels]


def _check_property(path: Path, classes: int) -> tuple[str, ...]:
    """Return a fault if InsightFace's `property` file gives a different number of classes."""
    declared = re.search(rb"\d+", path.read_bytes()) if path.is_file() else None
    if declared and int(declared[0]) != classes:
        return (f"{path.name} declares {int(declared[0])} classes, but the records hold {classes}.",)
    return ()


def read_label_map(path: Path) -> np.ndarray:
    """Return the (c,) class names that `write_label_map` wrote to the file `path`."""
    listed = read_json(path).get("classes")
    require(
        isinstance(listed, list) and all(isinstance(name, str | int) for name in listed),
        f"{path} must have `classes`, a list of each label's name. Correct it, or remove it to use numbers.",
    )
    return np.array(listed, TEXT)


def write_label_map(folder: Path, classes: Iterable[str]) -> None:
    """Write label_map.json: the name of each class, in order of label."""
    write_json(folder / LABEL_MAP, {"classes": list(classes)})


def samples_of(data: Dataset) -> Iterator[tuple[bytes, str, str]]:
    """Yield the samples of `data` class by class, in the form that `write_records` takes."""
    for position, encoded in data.images.stream(np.argsort(data.labels, kind="stable")):
        yield encoded, data.classes[data.labels[position]], data.images.source_name(position)


def write_records(folder: Path, samples: Iterable[tuple[bytes, str, str]]) -> tuple[int, int]:
    """Write a RecordIO folder in InsightFace's indexed layout.

    The images have the keys from 1. They are followed by one index record for each class, which gives the class's range
    of keys. Record 0 gives the range of the index records' keys.

    Args:
        folder: The folder for train.rec, train.idx, train.lst, property and label_map.json.
        samples: (encoded image, class name, source name) for each image. A class's samples must be consecutive.

    Returns:
        The numbers of images and of classes.

    Raises:
        UserError: If there are no samples.
    """
    classes: list[str] = []
    first_keys: list[int] = []
    with _new_record_files(folder) as files:
        append_record(files, 0, [0, 0])  # This is overwritten below, once the counts are known.
        key = 1
        for encoded, class_name, source in samples:
            if not classes or classes[-1] != class_name:
                classes.append(class_name)
                first_keys.append(key)
            append_record(files, key, len(classes) - 1, encoded, source)
            key += 1
        require(classes, "There is no usable image to pack. Run `facenoise inspect` on the source.")

        images_end = key
        for label, key_range in enumerate(pairwise([*first_keys, images_end])):
            append_record(files, images_end + label, list(key_range))
        rec = files[0]
        rec.seek(0)
        rec.write(recordio.frame_record(0, [_round_down(images_end), images_end + len(classes)]))
    describe_records(folder, classes)
    return images_end - 1, len(classes)


def write_flat_records(folder: Path, samples: Iterable[tuple[bytes, str, str]]) -> None:
    """Write a RecordIO folder in the flat layout, which accepts samples in any order.

    The arguments are as for `write_records`. Classes are numbered in order of first appearance.
    """
    labels: dict[str, int] = {}
    with _new_record_files(folder) as files:
        for key, (encoded, class_name, source) in enumerate(samples):
            append_record(files, key, labels.setdefault(class_name, len(labels)), encoded, source)
    require(labels, "The data set holds no images.")
    describe_records(folder, list(labels))


@contextmanager
def _new_record_files(folder: Path) -> Iterator[list[BinaryIO]]:
    """Create the `RECORD_FILES` in `folder`, and yield them open for writing."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        yield [stack.enter_context((folder / name).open("wb")) for name in RECORD_FILES]


def append_record(
    files: Sequence[BinaryIO], key: int, label: int | list[int], encoded: bytes = b"", source: str = ""
) -> None:
    """Append a record to the open `RECORD_FILES`. An index record has a list as its label, and no image."""
    rec, idx, lst = files
    idx.write(f"{key}\t{rec.tell()}\n".encode())
    rec.write(recordio.frame_record(key, label, encoded))
    if isinstance(label, int):
        lst.write(f"{key}\t{label}\t{printable(source)}\n".encode())


def describe_records(folder: Path, classes: list[str]) -> None:
    """Write the files that go beside train.rec: InsightFace's `property`, and the label map."""
    (folder / "property").write_text(f"{len(classes)},{CROP},{CROP}\n")
    write_label_map(folder, classes)


def _round_down(key: int) -> int:
    """Round `key` down to a value that float32 holds, so that no reader takes an index record for an image."""
    spacing = 1 << ((key - 1) // _EXACT_IN_FLOAT32).bit_length()
    return key - key % spacing
