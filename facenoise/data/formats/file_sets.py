"""Writes a data set as class folders, or as a list of its files."""

import operator
import os
import re
from itertools import chain, count
from pathlib import Path, PurePosixPath

import numpy as np

from facenoise.data.dataset import Dataset, distinct
from facenoise.data.formats.folders import is_hidden
from facenoise.data.formats.lists import open_list
from facenoise.data.formats.text import csv_line, new_csv
from facenoise.data.images import PHOTO_SUFFIXES, suffix_of
from facenoise.errors import UserError, require
from facenoise.progress import log, track

# Some systems forbid these characters in a name, hide a name that starts with a dot, or trim its end.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')


def write_class_folders(root: Path, data: Dataset, *, are_crops: bool = False) -> None:
    """Copy each image into the new folder `root`, as CLASS/FILE with its original file name.

    If the images `are_crops`, a crop of a photo in another format gets the suffix of its own format.

    Raises:
        UserError: If an image cannot be read. The caller must leave out the images that it knows to be unreadable.
    """
    root.mkdir()
    folders: dict[int, Path] = {}
    # Relabelled images come last, so that they are the images that get renamed if two file names collide.
    order = np.lexsort((_comes_from_elsewhere(data), data.labels))
    for position, encoded in track(data.images.stream(order), len(data), "Copying"):
        if not encoded:
            name = data.images.name(position)
            raise UserError(f"{name} became unreadable while it was being packed. Run the command again.")
        label = int(data.labels[position])
        if label not in folders:
            folders[label] = _new_class_folder(root, str(data.classes[label]))
        name = PurePosixPath(data.images.source_name(position)).name
        if not name.lower().endswith(PHOTO_SUFFIXES):  # An image from records is named by its key, which has no suffix.
            name += suffix_of(encoded)
        elif are_crops and data.images.file(position) is None:
            name = PurePosixPath(name).stem + suffix_of(encoded)
        _unused(folders[label] / _safe(name)).write_bytes(encoded)


def _comes_from_elsewhere(data: Dataset) -> np.ndarray:
    """Return (N,) whether the name of each image's source folder differs from the name of its class."""
    folders = (PurePosixPath(data.images.source_name(position)).parent.name for position in range(len(data)))
    return np.fromiter(map(operator.ne, folders, data.classes[data.labels]), bool, len(data))


def _new_class_folder(root: Path, name: str) -> Path:
    folder = root / (_safe(name) or "%00")
    require(not folder.exists(), f"Two identities would share the folder {folder.name}. Write records or a list.")
    if folder.name != name:
        log.warning("The identity %a cannot be a folder's name, and is written as %s.", name, folder.name)
    folder.mkdir()
    return folder


def _safe(name: str) -> str:
    """Return `name` as a portable file name, with the unsafe characters written as %XX."""
    escaped = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name)
    # A folder with the name of a system folder, such as #recycle, would be left out when the set is read.
    return f"%{ord(escaped[0]):02X}{escaped[1:]}" if is_hidden(escaped) else escaped


def _unused(path: Path) -> Path:
    """Return `path` if it is free. Otherwise 1.jpg becomes the first free name of 1.2.jpg, 1.3.jpg and so on."""
    numbered = (path.with_suffix(f".{copy}{path.suffix}") for copy in count(2))
    return next(candidate for candidate in chain([path], numbered) if not candidate.exists())


def write_list(path: Path, data: Dataset, *, bom: bool = False) -> None:
    """Write a CSV file of `path` and `label`. Paths are relative to its folder, and the images are not copied.

    Raises:
        UserError: If an image is not a separate file, or the list would not read back as the same set.
    """
    folder = path.parent.resolve()
    with new_csv(path, bom=bom) as file:
        file.write("path,label\n")
        for position, label in enumerate(data.labels):
            image = data.images.file(position)
            if image is None:
                raise UserError("A list names files, and these images are in records. Write records or folders.")
            relative = Path(os.path.relpath(image.parent.resolve() / image.name, folder)).as_posix()
            # The prefix ./ keeps a spreadsheet from running a path as a formula.
            file.write(csv_line([relative if relative.startswith("../") else f"./{relative}", data.classes[label]]))
    _require_same_set(path, data)


def _require_same_set(path: Path, data: Dataset) -> None:
    """Raise `UserError` unless the list at `path` reads back as `data`.

    The reader treats 007 and 7 as the same label, and a list cannot hold every character of a path.
    """
    cure = "Write records or folders instead."
    try:
        listed = open_list(path)
    except UserError as error:
        raise UserError(f"A list of this set would not read back: {error} {cure}") from None
    same_classes = len(listed.classes) == len(distinct(data.labels)[0])
    require(same_classes, f"In a list, some labels could not be told apart, as 7 and 007 cannot. {cure}")
    files = (listed.images.file(position) for position in range(len(listed)))
    missing = next((file for file in files if file and not file.is_file()), None)
    require(missing is None, f"A list cannot hold the name of {missing}. {cure}")
